"""Base class of the readers for video files, image stacks and image directories."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hierloss.data.media.timeline import Timeline
from hierloss.errors import InputError

_MAX_PIXELS = 2**26
_MAX_SKIPPED_FRAMES = 100  # A longer forward jump seeks instead of decoding the frames in between.
_thread_state = threading.local()

type Size = tuple[int, int]
"""Height and width in pixels."""


@dataclass(frozen=True)
class Orientation:
    """The transformation from stored to displayed pixels: an optional transposition, then flips."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    def transform_size(self, size: Size) -> Size:
        return (size[1], size[0]) if self.transpose else size

    def transform_pixels(self, pixels: np.ndarray) -> np.ndarray:
        if self.transpose:
            pixels = pixels.swapaxes(0, 1)
        return pixels[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]


@dataclass(frozen=True)
class _Cursor:
    """An open frame iterator. Each thread keeps one, so that consecutive reads do not reopen the file."""

    process_id: int
    reader: object
    frames: Iterator[tuple[int, Any]]
    next_index: int


class FrameReader[FrameT](ABC):
    """Random access to the frames of one recording.

    Attributes:
        count: The number of frames.
        size: The displayed size of the first frame.
        timeline: The times of the frames, or None if the recording has no timestamps.
        has_high_depth: Whether any frame has more than 8 bits per sample.
    """

    path: Path
    count: int
    size: Size
    timeline: Timeline | None = None
    has_high_depth: bool

    def read(self, indices: Sequence[int], size: Size, *, keep_depth: bool = True) -> Iterator[np.ndarray]:
        """Yield the frames at the ascending `indices` as upright RGB arrays `[H, W, 3]` of `size`.

        A frame is uint8, or float32 in the file's own units if it has more than 8 bits and `keep_depth`.
        """
        cursor: _Cursor | None = getattr(_thread_state, "cursor", None)
        _thread_state.cursor = None
        if (
            cursor is not None
            and cursor.process_id == os.getpid()
            and cursor.reader is self
            and 0 <= indices[0] - cursor.next_index < _MAX_SKIPPED_FRAMES
        ):
            frames = cursor.frames
        else:
            frames = self._iterate_frames(indices[0])
        for requested_index in indices:
            frame = next(frame for index, frame in frames if index == requested_index)
            yield self._convert_frame(frame, size, keep_depth)
        _thread_state.cursor = _Cursor(os.getpid(), self, frames, indices[-1] + 1)

    @abstractmethod
    def _iterate_frames(self, start: int) -> Iterator[tuple[int, FrameT]]:
        """Yield the index and the frame for each frame from index `start`."""

    @abstractmethod
    def _convert_frame(self, frame: FrameT, size: Size, keep_depth: bool) -> np.ndarray:
        """Convert `frame` to the array that `read` yields."""


def check_pixel_count(path: Path, height: int, width: int) -> None:
    if height * width > _MAX_PIXELS:
        raise InputError(
            f"{path} has frames of {height:,} x {width:,} pixels, and the limit is {_MAX_PIXELS:,}."
        )
