"""Model calls, and the grouping of a batch's rows into calls. It does not depend on the memory budget."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from hierloss.core.groups import BoolArray, IndexArray
from hierloss.engine.plan.labels import FlatBatch
from hierloss.engine.plan.schedule import Timescale, Window

type _CallRange = tuple[int, int, int]  # The `start`, `stop` and `step_index` of a call.


@dataclass(frozen=True, slots=True, eq=False)
class ForwardCall:
    """One call of the model.

    Attributes:
        rows: Indices into the flattened batch, ordered by frame and then by clip.
        index: `rows` as a tensor on the model's device.
        start: The first frame of `rows`.
        stop: One more than the last frame of `rows`.
        step_index: The call uses the weights that this step starts from.
        is_repeat: The first pass has evaluated these frames, so running statistics must not be updated.
        previous_call: The call whose output state is the input state of this call.
    """

    rows: IndexArray
    index: Tensor
    start: int
    stop: int
    step_index: int
    is_repeat: bool = False
    previous_call: ForwardCall | None = None


def convert_to_tensor(array: IndexArray | BoolArray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.to(device)


class RowSet:
    """The True entries of `mask [B, T]`, ordered by frame and then by clip.

    In this order the rows of any range of frames are a contiguous slice, so no step needs a search.

    Attributes:
        frames: The frame of each row.
        rows: The index of each row in the flattened batch.
        index: `rows` as a tensor on `device`.
        offsets: For each frame from 0 to `length`, the number of rows before that frame.
    """

    def __init__(self, mask: BoolArray, length: int, device: torch.device) -> None:
        self.mask = mask
        self.device = device
        self.frames, clips = mask.T.nonzero()
        self.rows = clips * mask.shape[1] + self.frames
        self.index = convert_to_tensor(self.rows, device)
        self.offsets: list[int] = self.frames.searchsorted(np.arange(length + 1)).tolist()

    @staticmethod
    def compute_union(row_sets: Sequence[RowSet]) -> RowSet:
        """Return the union of `row_sets`. If one of them contains the others, return that object."""
        largest = max(row_sets, key=lambda row_set: len(row_set.rows))
        if len(row_sets) == 1 or len(largest.rows) == largest.mask.size:
            return largest
        mask = reduce(np.logical_or, [row_set.mask for row_set in row_sets])
        if np.count_nonzero(mask) == len(largest.rows):
            return largest
        return RowSet(mask, len(largest.offsets) - 1, largest.device)

    def count_rows(self, start: int, stop: int) -> int:
        return self.offsets[stop] - self.offsets[start]

    def create_calls(self, start: int, stop: int, step_index: int, max_rows: int | None) -> list[ForwardCall]:
        """Split the rows of frames `start:stop` into the fewest near-equal calls of at most `max_rows`."""
        low = self.offsets[start]
        high = self.offsets[stop]
        if low == high:
            return []
        if max_rows is None or high - low <= max_rows:
            return [ForwardCall(self.rows[low:high], self.index[low:high], start, stop, step_index)]
        call_count = -((low - high) // max_rows)
        edges = [low + (high - low) * index // call_count for index in range(call_count + 1)]
        return [
            ForwardCall(
                self.rows[low:high],
                self.index[low:high],
                int(self.frames[low]),
                int(self.frames[high - 1]) + 1,
                step_index,
            )
            for low, high in pairwise(edges)
        ]


class Grouping:
    """The calls that a policy chooses from: those of the `first_pass`, or `fresh` ones.

    This base class is for models with independent rows. It evaluates only the rows that a loss needs.

    Args:
        timescales: The timescales, shortest first.
        windows: The windows of all steps, in order.
        required_rows: For each timescale, the rows whose outputs its losses read.
        length: The number of frames, as the maximum over ranks.
        max_rows: The maximum number of rows in one call.

    Attributes:
        old_weight_steps: The indices of the steps that use calls on earlier weights, on any rank.
    """

    def __init__(
        self,
        batch: FlatBatch,
        timescales: Sequence[Timescale],
        windows: Sequence[Window],
        required_rows: Sequence[RowSet],
        length: int,
        max_rows: int,
    ) -> None:
        self._batch = batch
        self._finest_timescale = timescales[0]
        self._required_rows = required_rows
        self._length = length
        self._max_rows = max_rows
        self._window_stops = [window.stop for window in windows]
        self.old_weight_steps: set[int] = set()

    def first_pass(self, window: Window) -> list[ForwardCall]:
        """Return the calls that evaluate each frame of `window` with the weights on reaching that frame."""
        if window.first_step_index < window.current_weights_index:
            self.old_weight_steps.add(window.step_index)
        required_rows = self._required_rows[window.timescale]
        return [
            call
            for call in self._get_overlapping_calls(window)
            if required_rows.count_rows(max(call.start, window.start), min(call.stop, window.stop))
        ]

    def fresh(self, window: Window) -> list[ForwardCall]:
        """Return calls that evaluate `window` with the current weights."""
        required_rows = self._required_rows[window.timescale]
        return required_rows.create_calls(window.start, window.stop, window.step_index, self._max_rows)

    def get_unconditional_calls(self) -> list[ForwardCall]:
        """Return the calls that run even if no step reads their outputs."""
        return []

    @cached_property
    def _first_pass_calls(self) -> list[ForwardCall]:
        """All required rows between two consecutive steps share their calls."""
        required_rows = RowSet.compute_union(self._required_rows)
        return [
            call
            for step_index, (start, stop) in enumerate(pairwise([0, *self._window_stops]))
            for call in required_rows.create_calls(start, stop, step_index, self._max_rows)
        ]

    def _get_overlapping_calls(self, window: Window) -> list[ForwardCall]:
        calls = self._first_pass_calls
        low = bisect_right(calls, window.start, key=lambda call: call.stop)
        return calls[low : bisect_left(calls, window.stop, low, key=lambda call: call.start)]

    def _has_required_rows(self, window: Window) -> bool:
        return self._required_rows[window.timescale].count_rows(window.start, window.stop) > 0

    def _get_finest_ranges(self, length: int) -> list[_CallRange]:
        """Return the groups of the finest timescale, up to frame `length` or the end of the last step."""
        groups = self._finest_timescale.get_step_groups(min(length, self._window_stops[-1]))
        return [(start, stop, bisect_right(self._window_stops, start)) for start, stop in groups.get_bounds()]


class BatchNormGrouping(Grouping):
    """A call has all real rows of its frames, labelled or not. Only the first pass updates statistics."""

    def fresh(self, window: Window) -> list[ForwardCall]:
        if window.timescale == 0:
            return self.first_pass(window)
        if not self._has_required_rows(window):
            return []
        calls = self._real_rows.create_calls(window.start, window.stop, window.step_index, self._max_rows)
        return [replace(call, is_repeat=True) for call in calls]

    def get_unconditional_calls(self) -> list[ForwardCall]:
        return self._first_pass_calls

    @cached_property
    def _real_rows(self) -> RowSet:
        return RowSet(self._batch.mask, self._length, self._batch.device)

    @cached_property
    def _first_pass_calls(self) -> list[ForwardCall]:
        return [
            call
            for start, stop, step_index in self._get_finest_ranges(self._length)
            if any(required_rows.count_rows(start, stop) for required_rows in self._required_rows)
            for call in self._real_rows.create_calls(start, stop, step_index, self._max_rows)
        ]


class TemporalGrouping(Grouping):
    """A call has a range of frames of all clips, and starts from the output state of the previous call.

    The state is backpropagated from the last call to the first, so these windows are never rewound.
    """

    def first_pass(self, window: Window) -> list[ForwardCall]:
        return self._get_overlapping_calls(window) if self._has_required_rows(window) else []

    def fresh(self, window: Window) -> list[ForwardCall]:
        first_pass = self.first_pass(window)
        if window.timescale == 0 or not first_pass:
            return first_pass
        group_size = min(self._finest_timescale.get_step_groups(self._length).max_size, self._length)
        call_length = group_size * max(1, self._max_rows // (group_size * len(self._batch.mask)))
        stop = first_pass[-1].stop
        ranges = [
            (start, min(start + call_length, stop), window.step_index)
            for start in range(window.start, stop, call_length)
        ]
        return self._chain_calls(ranges, first_pass[0].previous_call, is_repeat=True)

    def get_unconditional_calls(self) -> list[ForwardCall]:
        return self._first_pass_calls

    @cached_property
    def _first_pass_calls(self) -> list[ForwardCall]:
        return self._chain_calls(self._get_finest_ranges(self._batch.length), None, is_repeat=False)

    @cached_property
    def _all_rows(self) -> RowSet:
        return RowSet(np.ones_like(self._batch.mask), self._length, self._batch.device)

    def _chain_calls(
        self, ranges: list[_CallRange], previous: ForwardCall | None, is_repeat: bool
    ) -> list[ForwardCall]:
        calls = []
        for start, stop, step_index in ranges:
            for call in self._all_rows.create_calls(start, stop, step_index, None):
                previous = ForwardCall(call.rows, call.index, start, stop, step_index, is_repeat, previous)
                calls.append(previous)
        return calls
