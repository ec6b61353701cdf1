"""Start loader worker processes that survive the signals on which a run saves its checkpoint."""

import io
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hierloss.errors import InputError

_CAN_IDENTIFY_SENDER = hasattr(signal, "sigwaitinfo")  # False on macOS and Windows.


def select_start_method() -> str:
    """Return "fork" on Linux, unless the program has chosen "spawn", and "spawn" on other systems.

    Python's default on Linux, "forkserver", would make a worker the child of a server process, so the worker
    could tell neither that the training process has died nor that a SIGTERM comes from it.
    """
    can_fork = sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "spawn"
    return "fork" if can_fork else "spawn"


def serialize_by_value(value: Any, remedy: str) -> bytes:
    """Serialize `value` for a child process. Multiprocessing would open a file descriptor for each tensor."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"A spawned process needs inputs that can be pickled ({error}). "
            f"Define their classes and functions at module level, or {remedy}."
        ) from error
    return buffer.getvalue()


def deserialize_from_parent(serialized: bytes) -> Any:
    """Return the value that the parent process passed to `serialize_by_value`."""
    return torch.load(io.BytesIO(serialized), weights_only=False)


@contextmanager
def block_sigterm() -> Iterator[None]:
    """Block SIGTERM in this thread, so that every thread of a worker started here inherits the mask."""
    if not _CAN_IDENTIFY_SENDER:
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def initialize_worker(worker_index: int) -> None:
    """Ignore SIGINT, and any SIGTERM that is not the parent's: a worker's death would end the run unsaved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if _CAN_IDENTIFY_SENDER:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_on_sigterm_from, args=(os.getppid(),), daemon=True).start()


def _exit_on_sigterm_from(parent_pid: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent_pid:
        pass
    os._exit(0)
