"""Show an expected error as a message, without a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from hierloss.errors import HierLossError
from hierloss.training.launch import is_traceback_requested


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print a `HierLossError` and exit with code 1. `HYDRA_FULL_ERROR=1` keeps the traceback."""
    try:
        yield
    except HierLossError as error:
        if is_traceback_requested():
            raise
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
