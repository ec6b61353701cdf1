"""Frame groups: the windows of a level, represented as the group index of each frame.

This is the only module that interprets a `span`. Label shapes, pooling and the step schedule are all derived
from `FrameGroups`.
"""

import sys
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

type Span = int | Literal["clip"]
type BoolArray = NDArray[np.bool_]
type IndexArray = NDArray[np.int64]
type FloatArray = NDArray[np.float64]

_MAX_CACHED_FRAMES = 1024


@dataclass(frozen=True, slots=True, eq=False)
class FrameGroups:
    """A partition of T frames into G groups, which is the same for every clip of a batch.

    Each group is a contiguous range of frames, so the methods use slices in place of scatter operations.

    Attributes:
        index: `[T]`, the group of each frame.
        position: `[T]`, the position of each frame in its group.
        starts: `[G]`, the first frame of each group.
        max_size: The number of frames in a complete group. It may exceed T.
        label_axes: The leading axes of a target, for error messages.
        has_group_axis: False if a target has shape `[B, ...]` and not `[B, G, ...]`.
    """

    index: IndexArray
    position: IndexArray
    starts: IndexArray
    max_size: int
    label_axes: str
    has_group_axis: bool

    @property
    def group_count(self) -> int:
        return len(self.starts)

    def get_label_shape(self, clip_count: int) -> tuple[int, ...]:
        """Return the leading shape of the targets and predictions of `clip_count` clips."""
        return (clip_count, self.group_count) if self.has_group_axis else (clip_count,)

    def get_bounds(self) -> list[tuple[int, int]]:
        """Return the `(start, stop)` frames of each group."""
        starts = self.starts.tolist()
        return [*zip(starts, [*starts[1:], len(self.index)], strict=False)]

    def count_groups_before(self, frame: int) -> int:
        """Return the number of groups that start before `frame`."""
        if frame >= len(self.index):
            return len(self.starts)
        return self.index.item(frame - 1) + 1 if frame else 0

    def reduce_any(self, frame_mask: BoolArray) -> BoolArray:
        """Map `frame_mask [B, T]` to `[B, G]`, True where any frame of the group is True."""
        if self.group_count == len(self.index):
            return frame_mask
        if self.group_count == 1:
            return np.logical_or.reduce(frame_mask, 1, keepdims=True)
        return np.logical_or.reduceat(frame_mask, self.starts, axis=1)

    def broadcast_to_frames(self, group_mask: BoolArray) -> BoolArray:
        """Map `group_mask [B, G]` to an array that broadcasts to `[B, T]`."""
        return group_mask if self.group_count == 1 else group_mask[:, self.index]


def get_span_groups(span: Span, frame_count: int) -> FrameGroups:
    """Return the groups of `span` frames that start at frame 0. The last group may be shorter."""
    create_groups = _create_cached_groups if frame_count <= _MAX_CACHED_FRAMES else _create_groups
    return create_groups(span, frame_count)


def get_max_size(span: Span) -> int:
    """Return the number of frames in a complete group. `"clip"` is larger than every integer span."""
    return sys.maxsize if span == "clip" else min(span, sys.maxsize - 1)


def _create_groups(span: Span, frame_count: int) -> FrameGroups:
    max_size = get_max_size(span)
    index, position = np.divmod(np.arange(frame_count), max_size)
    label_axes = {"clip": "B", 1: "B, T"}.get(span, f"B, ceil(T / {span})")
    return FrameGroups(index, position, np.flatnonzero(position == 0), max_size, label_axes, span != "clip")


_create_cached_groups = lru_cache(1024)(_create_groups)
