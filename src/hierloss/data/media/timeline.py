"""Frame times of a video, and the selection of frames for ``data.fps``."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

_EPSILON = 1e-6  # Absorbs floating-point error in a position that is measured in frames.
_RATE_TOLERANCE = 1.01  # A video that exceeds data.fps by less than this factor keeps all frames.
_MAX_REORDER_DISTANCE = 16  # The size of the H.264 and HEVC reference picture buffer.
_MAX_ROUNDING_SECONDS = 1e-3  # Matroska, FLV and ASF store milliseconds.


@dataclass(frozen=True)
class Timeline:
    """The display interval of each frame.

    Attributes:
        edges: `[frame_count + 1]` increasing times in seconds. Frame `i` lasts from edge `i` to `i + 1`.
        rate: The mean number of frames per second.
        stored_rate: The mean rate of the stored timestamps, if `edges` undoes their rounding.
    """

    edges: np.ndarray
    rate: float
    stored_rate: float | None = None

    @staticmethod
    def from_rate(frame_count: int, rate: float, start: float = 0.0) -> Timeline:
        return Timeline(start + np.arange(frame_count + 1) / rate, rate)

    @staticmethod
    def from_timestamps(
        timestamps: np.ndarray, *, origin: float | None, last_duration: float, nominal_rate: float | None
    ) -> Timeline:
        """Build the timeline of decoded frames.

        Args:
            timestamps: Each frame's presentation time in seconds, or NaN. At least one must be finite.
            origin: The timestamp of time 0. Default: that of the first frame.
            last_duration: The duration of the last frame in seconds.
            nominal_rate: The declared frame rate. It only undoes the rounding of timestamps that match it.
        """
        times = _repair_timestamps(timestamps, last_duration)
        times = times - (times[0] if origin is None else min(origin, times[0]))
        rate = float((len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 1 / last_duration)
        if nominal_rate:
            uniform = Timeline.from_rate(len(times), nominal_rate, times[0])
            if np.abs(uniform.edges[:-1] - times).max() <= _MAX_ROUNDING_SECONDS:
                return replace(uniform, stored_rate=rate)
        return Timeline(np.append(times, times[-1] + last_duration), rate)

    def select_frames(self, fps: float) -> FrameSelection:
        """Select the frame on display at each multiple of `1 / fps`, without repeating a frame."""
        times = self.edges[:-1]
        lag = min(math.ceil(fps), len(times) - 1)
        peak_rate = lag / (times[lag:] - times[:-lag]).min() if lag else 0
        if peak_rate <= _RATE_TOLERANCE * fps:
            return FrameSelection(self, np.arange(len(times)), self.rate)
        tick_counts = np.ceil((self.edges - self.edges[0]) * fps - _EPSILON)  # the ticks before each edge
        indices = np.flatnonzero(np.diff(tick_counts))
        return FrameSelection(self, indices, fps * len(indices) / tick_counts[-1])

    def select_by_mean_rate(self, fps: float) -> FrameSelection:
        """Select evenly spaced frame indices, as reader version 1 did."""
        frame_count = len(self.edges) - 1
        rate = self.stored_rate or self.rate
        if rate <= _RATE_TOLERANCE * fps:
            return FrameSelection(self, np.arange(frame_count), self.rate)
        step = rate / fps
        rows = np.arange(math.ceil(frame_count / step - _EPSILON))
        return FrameSelection(self, (rows * step + _EPSILON).astype(int), fps)


@dataclass(frozen=True)
class FrameSelection:
    """The frames of one recording that the model sees. Row `i` is frame `indices[i]` of `timeline`.

    Attributes:
        rate: The mean number of rows per second.
    """

    timeline: Timeline
    indices: np.ndarray
    rate: float

    def get_row_edges(self) -> np.ndarray:
        return np.append(self.timeline.edges[self.indices], self.timeline.edges[-1])

    def get_event_rows(self, intervals: np.ndarray) -> np.ndarray:
        """Convert `[N, 2]` onsets and offsets in seconds to the start and stop rows that they label.

        An event labels a row if it covers the midpoint of that row's frame. An event that covers none labels
        the row nearest to its own midpoint, unless it ends before the first frame.
        """
        edges = self.timeline.edges
        positions = np.interp(intervals, edges, np.arange(len(edges))).round(6)
        row_ranges = np.searchsorted(self.indices, np.rint(positions))
        is_missed = (row_ranges[:, 0] == row_ranges[:, 1]) & (intervals[:, 1] > edges[0])
        middle_frames = np.searchsorted(edges[1:-1], intervals[is_missed].mean(1), "right")
        row_ranges[is_missed] = self._find_nearest_rows(middle_frames)[:, None] + [0, 1]
        return row_ranges

    def assign_nearest_rows(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pair `frames` with the rows nearest in time. Return each such row, and its nearest frame."""
        edges = self.timeline.edges
        if len(self.indices) == len(edges) - 1:
            return frames, frames
        rows = self._find_nearest_rows(frames)
        distances = np.abs(edges[self.indices[rows]] - edges[frames]).round(9)
        order = np.lexsort((-frames, distances))  # Of two equally near frames, the later one wins.
        unique_rows, first_positions = np.unique(rows[order], return_index=True)
        return unique_rows, frames[order[first_positions]]

    def _find_nearest_rows(self, frames: np.ndarray) -> np.ndarray:
        edges = self.timeline.edges
        positions = np.interp(edges[frames], edges[self.indices], np.arange(len(self.indices)))
        return np.rint(positions.round(6)).astype(int)


def _repair_timestamps(timestamps: np.ndarray, frame_duration: float) -> np.ndarray:
    """Return strictly increasing times for frames in presentation order. Valid `timestamps` are unchanged."""
    indices = np.flatnonzero(np.isfinite(timestamps))
    times = timestamps[indices]
    # AVI stores no presentation times, so reordered frames carry the times of their neighbours.
    order = np.argsort(times, kind="stable")
    if np.abs(order - np.arange(len(order))).max() <= _MAX_REORDER_DISTANCE:
        times = times[order]
    # The clock restarts where streams were concatenated.
    steps = np.diff(times, prepend=times[0])
    times = times + np.cumsum(np.where(steps < 0, frame_duration - steps, 0))
    # Missing and repeated timestamps are interpolated, and extrapolated at both ends.
    is_new = np.diff(times, prepend=-np.inf) > 0
    indices = indices[is_new]
    all_indices = np.arange(len(timestamps))
    distances = all_indices - all_indices.clip(indices[0], indices[-1])
    return np.interp(all_indices, indices, times[is_new]) + distances * frame_duration
