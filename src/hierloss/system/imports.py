"""Garbage collector settings that reduce the startup and shutdown time of the commands."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def freeze_gc_after_import() -> Iterator[None]:
    """Disable garbage collection while torch is imported, then exclude its objects from later collections.

    Those objects are never freed, and traversing them takes seconds.
    """
    if "torch" in sys.modules or not gc.isenabled():  # A host application manages this process.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # Triton reports frozen objects as leaks at exit.
        gc.enable()
