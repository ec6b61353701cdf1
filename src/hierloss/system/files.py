"""Atomic file writes, which preserve the previous file after a crash or on a full disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hierloss.errors import HierLossError


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`. On success, fsync it and rename it to `path`.

    Raises:
        HierLossError: An `OSError` occurred. `path` is unchanged.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            os.replace(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        suffix = " The existing file is unchanged." if os.path.exists(path) else ""
        raise HierLossError(f"Could not write {path}: {error.strerror or error}.{suffix}") from error


def write_text_atomically(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
