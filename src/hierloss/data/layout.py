"""The mapping of rows to clips, frame positions and label windows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import polars as pl

Span = int | str


@dataclass(frozen=True)
class Layout:
    """The unmasked frames of all clips as one sequence of rows, sorted by clip and position.

    Attributes:
        keys: The key columns, with one row per clip.
        bounds: Clip ``c`` consists of the rows ``bounds[c]:bounds[c + 1]``.
        position: Each row's frame index within its clip. A frame without a row is a hole.
        group: For each clip, the index of its recording. A group is never divided between splits.
        in_time_order: Whether the groups are known to be numbered from earliest to latest.
        is_truncated: For each clip, whether it has fewer frames than expected.
        stride: The number of input frames per row. If it exceeds 1, there are no holes.
    """

    keys: pl.DataFrame
    bounds: np.ndarray
    position: np.ndarray
    group: np.ndarray
    in_time_order: bool = True
    is_truncated: np.ndarray | bool = False
    stride: int = 1

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @cached_property
    def clip(self) -> np.ndarray:
        """Each row's clip index."""
        return np.repeat(np.arange(len(self)), np.diff(self.bounds))

    @cached_property
    def lengths(self) -> np.ndarray:
        """Each clip's number of frames, holes included."""
        return self.position[self.bounds[1:] - 1] + 1

    def group_clips(self, values: np.ndarray) -> Layout:
        """Return a copy with the clips grouped by ``values``, numbered in order of first occurrence."""
        _, first_indices, group = np.unique(values, axis=0, return_index=True, return_inverse=True)
        return replace(self, group=first_indices.argsort().argsort()[group.ravel()])

    def build_index(self) -> pl.DataFrame:
        """Return each row's clip key, and its position as the column ``frame``."""
        return self.keys[self.clip].with_columns(frame=self.position)

    def get_row_slice(self, clip: int) -> slice:
        return slice(self.bounds[clip], self.bounds[clip + 1])

    def format_key(self, clip: int | np.integer) -> str:
        """Return the key of ``clip`` as text, for messages and plots."""
        return " ".join(str(part) for part in self.keys.row(int(clip)))

    def get_window_bounds(self, span: Span | None) -> np.ndarray:
        """Return each clip's range of windows, in the form of ``bounds``. None means one window per row."""
        if span is None:
            return self.bounds
        counts = np.ones(len(self), int) if isinstance(span, str) else -(-self.lengths // span)
        return compute_bounds(counts)

    def get_window_indices(self, span: Span) -> np.ndarray:
        """Return each row's window index. Windows are numbered consecutively across clips."""
        if isinstance(span, str):
            return self.clip
        return self.get_window_bounds(span)[self.clip] + self.position // span

    def get_window_clips(self, span: Span | None) -> np.ndarray:
        """Return each window's clip index."""
        return np.repeat(np.arange(len(self)), np.diff(self.get_window_bounds(span)))

    def get_window_sizes(self, span: Span) -> np.ndarray:
        """Return each window's number of rows."""
        return np.bincount(self.get_window_indices(span), minlength=self.get_window_bounds(span)[-1])

    def find_incomplete_windows(self, span: Span) -> np.ndarray:
        """Return a mask of the windows in which some frame has no row."""
        if isinstance(span, str):
            return (np.diff(self.bounds) < self.lengths) | self.is_truncated
        bounds = self.get_window_bounds(span)
        expected_sizes = np.full(bounds[-1], span)
        expected_sizes[bounds[1:] - 1] = np.where(self.is_truncated, span, (self.lengths - 1) % span + 1)
        return self.get_window_sizes(span) < expected_sizes

    def select_windows(self, clips: np.ndarray, span: Span | None) -> np.ndarray:
        """Return the window indices of ``clips``, concatenated in that order."""
        bounds = self.get_window_bounds(span)
        counts = np.diff(bounds)[clips]
        return np.repeat(bounds[clips] - compute_bounds(counts)[:-1], counts) + np.arange(counts.sum())

    def scatter_rows(self, clip: int, rows: np.ndarray, fill: float) -> np.ndarray:
        """Scatter the ``rows`` of ``clip`` to their frame positions, with ``fill`` in the holes."""
        if len(rows) == self.lengths[clip]:
            return rows
        frames = np.full((self.lengths[clip], *rows.shape[1:]), fill, rows.dtype)
        frames[self.position[self.get_row_slice(clip)]] = rows
        return frames


def compute_bounds(counts: np.ndarray | list[int]) -> np.ndarray:
    """Return the cumulative sums of ``counts`` with a leading zero."""
    return np.concatenate([[0], np.cumsum(counts)])
