"""Workarounds for gloo's worker threads: their scheduling policy, and their shutdown."""

import atexit
import os
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

_EXIT_DELAY_SECONDS = 0.2


def set_batch_scheduling() -> None:
    """Set `SCHED_BATCH` on the gloo threads.

    Otherwise they preempt a thread that holds their lock, and then spin on that lock for milliseconds.
    """
    if sys.platform == "linux":
        for task in Path("/proc/self/task").glob("*"):
            with suppress(OSError):  # The thread has exited, or the system does not permit the change.
                if b"gloo" in (task / "comm").read_bytes():
                    os.sched_setscheduler(int(task.name), os.SCHED_BATCH, os.sched_param(0))


@cache
def register_exit_delay() -> None:
    """Delay interpreter exit. A gloo thread needs the GIL to free a tensor, and aborts after shutdown."""
    atexit.register(time.sleep, _EXIT_DELAY_SECONDS)
