"""Start a job's ranks on this node, and supervise them until all have exited.

Lightning's `ddp` launcher reruns the complete command for each rank. In a sweep, that repeats every job and
can sample different settings for two ranks. Here each rank is a new process that receives one job.
"""

import atexit
import math
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, NoReturn

from hierloss.errors import HierLossError, InputError, NonFiniteError, OtherRankError
from hierloss.system.stop_request import StopRequest
from hierloss.training.config import Config
from hierloss.training.launch_environment import detect_launch_environment

_EXIT_TIMEOUT_SECONDS = 3  # The timeout for the other ranks to exit after one has failed.
_MULTI_NODE_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK")


class _Rank(NamedTuple):
    process: BaseProcess
    connection: Connection


class _RankResult(NamedTuple):
    """The job's return value or exception. The failure with the lowest `timestamp` is raised."""

    timestamp: float
    outcome: Any


def needs_new_processes(config: Config) -> bool:
    """Return whether `launch_job` runs the job in child processes, and not in this one."""
    trainer = config["trainer"]
    if detect_launch_environment().launcher:
        return False
    return _count_devices(trainer) > 1 or trainer.get("num_nodes", 1) != 1 or config["strategy"] != "auto"


def launch_job[T](config: Config, job: Callable[[], T]) -> T:
    """Run `job` on each of the config's ranks on this node, and return the first rank's result."""
    if not needs_new_processes(config):
        return job()
    rank_count = _count_devices(config["trainer"])
    variables = _get_shared_variables(rank_count, config["trainer"].get("num_nodes", 1))
    with ExitStack() as stack:
        stop_request = stack.enter_context(closing(StopRequest()))
        stop_request.install_handlers()
        ranks = [
            stack.enter_context(_start_rank(job, variables | {"LOCAL_RANK": str(index)}))
            for index in range(rank_count)
        ]
        return _supervise_ranks(ranks, stop_request)


def exit_rank(exit_code: int) -> NoReturn:
    """Exit without interpreter teardown, during which gloo sometimes aborts the process."""
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code)


def is_traceback_requested() -> bool:
    return os.environ.get("HYDRA_FULL_ERROR") == "1"


def _count_devices(trainer: Config) -> int:
    devices = trainer.get("devices", 1)
    if devices in ("auto", -1):
        import torch

        return 1 if trainer.get("accelerator") == "cpu" else max(torch.cuda.device_count(), 1)
    count = len(devices) if isinstance(devices, list) else devices
    if type(count) is not int or count < 1:
        raise InputError(
            f"trainer.devices must be a positive number, a list of GPUs or auto, got {devices!r}"
        )
    return count


def _get_shared_variables(rank_count: int, node_count: int) -> dict[str, str]:
    """Return the environment variables that are common to all ranks on this node."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(core_count // rank_count, 1)))}
    if node_count != 1:
        if missing_names := [name for name in _MULTI_NODE_VARIABLES if name not in os.environ]:
            raise InputError(
                f"trainer.num_nodes={node_count} needs torchrun, srun, or these environment variables: "
                f"{', '.join(missing_names)}."
            )
        return variables
    with socket.create_server(("127.0.0.1", 0)) as server:
        variables |= {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(server.getsockname()[1]),
            "NODE_RANK": "0",
        }
    if sys.platform == "linux":
        variables["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", "lo")
    return variables


@contextmanager
def _start_rank(job: Callable[[], Any], variables: dict[str, str]) -> Iterator[_Rank]:
    """Start a rank's process, and kill it when the context exits."""
    parent_connection, child_connection = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_run_rank, args=(job, variables, child_connection)
    )
    # A child inherits the default start method, and could not import that of a joblib worker.
    default_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        process.start()
    finally:
        multiprocessing.set_start_method(default_method, force=True)
        child_connection.close()
    with closing(parent_connection):
        try:
            yield _Rank(process, parent_connection)
        finally:
            process.kill()
            process.join()


def _run_rank(job: Callable[[], Any], variables: dict[str, str], connection: Connection) -> NoReturn:
    """Run `job`, send a `_RankResult` to the supervisor, and exit."""
    os.environ.update(variables)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The supervisor handles Ctrl-C until training starts.
    multiprocessing.set_start_method(None, force=True)  # Loader workers start as in a single process.
    threading.Thread(target=_relay_signals, args=(connection,), daemon=True).start()
    try:
        outcome = job()
        result = _RankResult(time.time(), outcome)
    except SystemExit as error:
        result = _RankResult(time.time(), SystemExit(error.code or 1))
    except BaseException as error:
        message = str(error)
        if not isinstance(error, HierLossError) or is_traceback_requested():
            message = f"Rank {variables['LOCAL_RANK']} crashed.\n{traceback.format_exc()}"
        error_class = next(
            (cls for cls in (NonFiniteError, InputError) if isinstance(error, cls)), HierLossError
        )
        result = _RankResult(
            math.inf if isinstance(error, OtherRankError) else time.time(), error_class(message)
        )
    connection.send(result)
    exit_rank(isinstance(result.outcome, BaseException))


def _relay_signals(connection: Connection) -> NoReturn:
    """Raise each signal that the supervisor sends, and exit when the supervisor's process ends.

    Signals arrive through a pipe because, on Windows, a signal from another process kills immediately.
    """
    with suppress(EOFError, OSError):
        while True:
            signal.raise_signal(connection.recv())
    os._exit(1)


def _supervise_ranks(ranks: Sequence[_Rank], stop_request: StopRequest) -> Any:
    """Return the first rank's result, or raise the earliest failure without waiting for blocked ranks."""
    results: dict[int, _RankResult] = {}
    failures: list[_RankResult] = []
    is_running = [True]
    is_stop_sent = False
    deadline = math.inf
    while any(is_running) and time.monotonic() < deadline:
        time.sleep(0.02)  # Poll, because the loader workers of a dead rank keep its pipe open.
        is_running = [rank.process.is_alive() for rank in ranks]
        should_send_stop = bool(stop_request.signal_number) and not is_stop_sent
        is_stop_sent |= should_send_stop
        for index, (process, connection) in enumerate(ranks):
            with suppress(EOFError, OSError):
                if connection.poll():
                    results[index] = connection.recv()
                if should_send_stop:
                    connection.send(signal.SIGTERM)
            if not is_running[index] and index not in results:
                error = HierLossError(f"Rank {index} died with exit code {process.exitcode}.")
                # The timestamp is 0, since this failure causes the errors that the other ranks report.
                results[index] = _RankResult(0.0, SystemExit(1) if stop_request.signal_number else error)
        if failures := [result for result in results.values() if isinstance(result.outcome, BaseException)]:
            deadline = min(deadline, time.monotonic() + _EXIT_TIMEOUT_SECONDS)
    outcome = (min(failures, key=lambda result: result.timestamp) if failures else results[0]).outcome
    if stop_request.signal_number and not isinstance(outcome, HierLossError):
        raise SystemExit(128 + stop_request.signal_number)
    if failures:
        raise outcome
    return outcome
