"""A disk cache of decoded clips, which avoids both decoding them again and holding them in memory."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import IO

import numpy as np

_MAX_BYTES = 2**32
_MAX_FREE_SPACE_FRACTION = 0.25


@dataclass(frozen=True, slots=True)
class _Entry:
    file: IO[bytes]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def read_array(self) -> np.ndarray:
        if not hasattr(os, "pread"):  # Windows, where no process inherits the file.
            self.file.seek(self.offset)
            return np.fromfile(self.file, self.dtype, math.prod(self.shape)).reshape(self.shape)
        # pread does not move the file position, which forked processes share.
        content = os.pread(self.file.fileno(), math.prod(self.shape) * self.dtype.itemsize, self.offset)
        return np.frombuffer(content, self.dtype).reshape(self.shape).copy()


class DiskCache:
    """Stores arrays in an anonymous temporary file, which the system deletes when the process exits.

    Each process writes its own file, of at most 4 GiB and a quarter of the free disk space. A forked process
    also reads the entries that it inherits. A pickled cache is empty.
    """

    def __init__(self) -> None:
        self._owner_pid: int | None = None
        self._capacity_bytes = 0.0
        self._entries: dict[Hashable, _Entry] = {}

    def __reduce__(self) -> tuple[type[DiskCache], tuple[()]]:
        return DiskCache, ()

    def get_or_compute(self, key: Hashable, compute_array: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the array stored under `key`, or else call `compute_array` and store its result."""
        if key in self._entries:
            return self._entries[key].read_array()
        array = compute_array()
        file = self._get_file()
        offset = file.seek(0, os.SEEK_END)
        if offset + array.nbytes <= self._capacity_bytes:
            try:
                array.tofile(file)
                self._entries[key] = _Entry(file, offset, array.shape, array.dtype)
            except OSError:  # The disk is full.
                self._capacity_bytes = 0
        return array

    def _get_file(self) -> IO[bytes]:
        if self._owner_pid != os.getpid():
            self._owner_pid = os.getpid()
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
            self._capacity_bytes = min(_MAX_BYTES, _MAX_FREE_SPACE_FRACTION * free_bytes)
            weakref.finalize(self, self._file.close)
        return self._file
