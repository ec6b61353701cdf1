"""Map-style data sets of a source's clips, for one network or for an ensemble."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from hierloss.data.layout import Layout, Span
from hierloss.data.tasks import UNLABELLED_CLASS

_MAX_CACHED_VALUES = 2**25
_CACHE_OVERHEAD_VALUES = 1000  # The size of an item's Python objects, in units of one value.


class ClipDataset(torch.utils.data.Dataset):
    """The ``clips`` of ``layout``, with their holes padded and masked.

    Args:
        layout: The layout of the source.
        read_input: Returns the model's input for a clip index.
        clips: The clip indices.
        targets: The encoded labels of all clips and their span, by level name.
        cache: Whether to keep items in memory, up to a fixed size.
    """

    def __init__(
        self,
        layout: Layout,
        read_input: Callable[[int], np.ndarray],
        clips: np.ndarray,
        targets: Mapping[str, tuple[np.ndarray, Span | None]] | None = None,
        *,
        cache: bool = False,
    ) -> None:
        self.layout = layout
        self.read_input = read_input
        self.clips = clips
        self.lengths = layout.lengths[clips]
        self.targets = {
            name: (values, span, layout.get_window_bounds(span))
            for name, (values, span) in (targets or {}).items()
        }
        self._cache: dict[int, dict[str, Any]] = {}
        self._remaining_cache_values = _MAX_CACHED_VALUES if cache else 0

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if index in self._cache:
            return self._cache[index]
        clip = self.clips[index]
        rows = self.read_input(clip)
        targets = {}
        for name, (all_values, span, bounds) in self.targets.items():
            values = all_values[bounds[clip] : bounds[clip + 1]]
            if span is None:
                fill = np.nan if values.dtype.kind == "f" else UNLABELLED_CLASS
                values = self.layout.scatter_rows(clip, values, fill)
            targets[name] = torch.from_numpy(values)[0] if span == "clip" else torch.from_numpy(values)
        mask = np.ones(len(rows), bool)
        if self.layout.stride == 1:
            rows = self.layout.scatter_rows(clip, rows, 0)
            mask = self.layout.scatter_rows(clip, mask, False)
        item = {"frames": torch.from_numpy(rows), "targets": targets, "mask": torch.from_numpy(mask)}
        if self._remaining_cache_values > 0:
            self._remaining_cache_values -= rows.size + _CACHE_OVERHEAD_VALUES
            self._cache[index] = item
        return item


class EnsembleClipDataset(torch.utils.data.Dataset):
    """Pairs of a clip and the member of a :class:`~hierloss.models.Ensemble` that processes it.

    Args:
        dataset: The clips.
        is_assigned: Bool ``[clips, members]``, true for the pairs to include.
    """

    def __init__(self, dataset: ClipDataset, is_assigned: np.ndarray) -> None:
        self.dataset = dataset
        self.indices, self.members = np.nonzero(is_assigned)
        self.clips = dataset.clips[self.indices]
        self.lengths = dataset.lengths[self.indices]
        member_indices = torch.arange(is_assigned.shape[1])
        self._member_columns = member_indices[:, None].repeat(1, int(dataset.lengths.max())).unbind()

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = self.dataset[int(self.indices[index])]
        member = self._member_columns[self.members[index]][: len(item["mask"])]
        return item | {"frames": {"frames": item["frames"], "member": member}}
