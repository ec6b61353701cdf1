"""Loss terms: the indices of one level's predictions and targets in one step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hierloss.core.groups import BoolArray, FrameGroups, IndexArray
from hierloss.engine.plan.grouping import ForwardCall, RowSet, convert_to_tensor
from hierloss.engine.plan.labels import FlatBatch


class Term(NamedTuple):
    """The N labelled rows of one level in one step, on this rank.

    Attributes:
        level_index: The index of the level.
        label_rows: `[N]`, the rows of the level's flattened targets.
        label_index: `label_rows` as a tensor on the model's device.
        gather_index: The rows of the step's concatenated outputs that the level reads. None means all.
        scatter_index: For an aggregate, the position of each gathered row in the flattened `[N, L]` input.
        mask: For an aggregate, `[N, L]`, True on the positions in `scatter_index`.
    """

    level_index: int
    label_rows: IndexArray
    label_index: Tensor
    gather_index: Tensor | None = None
    scatter_index: Tensor | None = None
    mask: Tensor | None = None

    @property
    def layout(self) -> list[Tensor]:
        """Those of `gather_index`, `scatter_index` and `mask` that are not None."""
        return [tensor for tensor in (self.gather_index, self.scatter_index, self.mask) if tensor is not None]


class TermBuilder:
    """Creates the terms of one level in one batch.

    Args:
        level_index: The index of the level.
        groups: The frames that each label covers.
        label_mask: `[B, G]`, True on the labelled rows.
        length: The number of frames, as the maximum over ranks.
        is_pooled: Whether the level has an aggregate.

    Attributes:
        frame_rows: The rows of the batch whose outputs the level reads.
    """

    def __init__(
        self,
        level_index: int,
        groups: FrameGroups,
        label_mask: BoolArray,
        batch: FlatBatch,
        length: int,
        is_pooled: bool,
    ) -> None:
        self._level_index = level_index
        self._groups = groups
        self._device = batch.device
        self._is_pooled = is_pooled
        self._group_size = min(groups.max_size, length)
        self._output_positions = np.empty(batch.mask.size, np.int64)
        if not is_pooled:
            self.frame_rows = self._label_rows = RowSet(label_mask, length, batch.device)
            return
        self._label_rows = RowSet(label_mask, groups.group_count, batch.device)
        self.frame_rows = RowSet(batch.mask & groups.broadcast_to_frames(label_mask), length, batch.device)
        label_positions = np.empty(label_mask.size, np.int64)
        label_positions[self._label_rows.rows] = np.arange(len(self._label_rows.rows))
        frames = self.frame_rows.frames
        label_rows = self.frame_rows.rows // batch.mask.shape[1] * groups.group_count + groups.index[frames]
        self._scatter_index = label_positions[label_rows] * self._group_size + groups.position[frames]

    def create_term(self, start: int, stop: int, calls: Sequence[ForwardCall]) -> Term | None:
        """Return the term that reads frames `start:stop` from `calls`, or None without labels."""
        frame_low = self.frame_rows.offsets[start]
        frame_high = self.frame_rows.offsets[stop]
        if frame_low == frame_high:
            return None
        gather_index = None
        if sum([len(call.rows) for call in calls]) != frame_high - frame_low:
            output_rows = calls[0].rows if len(calls) == 1 else np.concatenate([call.rows for call in calls])
            self._output_positions[output_rows] = np.arange(len(output_rows))
            positions = self._output_positions[self.frame_rows.rows[frame_low:frame_high]]
            gather_index = convert_to_tensor(positions, self._device)
        labels = self._label_rows
        if not self._is_pooled:
            label_slice = slice(frame_low, frame_high)
            return Term(self._level_index, labels.rows[label_slice], labels.index[label_slice], gather_index)

        low = labels.offsets[self._groups.count_groups_before(start)]
        high = labels.offsets[self._groups.count_groups_before(stop)]
        scatter_index = self._scatter_index[frame_low:frame_high] - low * self._group_size
        mask = np.zeros((high - low, self._group_size), bool)
        mask.ravel()[scatter_index] = True
        return Term(
            self._level_index,
            labels.rows[low:high],
            labels.index[low:high],
            gather_index,
            convert_to_tensor(scatter_index, self._device),
            convert_to_tensor(mask, self._device),
        )
