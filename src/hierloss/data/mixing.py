"""Stratified batches with fixed proportions of strongly labelled, weakly labelled and unlabelled clips."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real

import numpy as np
import torch

from hierloss.core.clips import Clips
from hierloss.core.collation import collate
from hierloss.core.level import Level
from hierloss.data.base import ClipSet
from hierloss.errors import InputError


def label_kinds(clips: ClipSet, levels: Iterable[Level]) -> list[str]:
    """Classify each of `clips` by its labels for `levels`.

    Returns:
        Per clip: "strong" if it has a frame label, "weak" if it has only coarser labels, else "unlabelled".
    """
    supervised_levels = [level for level in levels if level.target == "batch"]
    return [_classify_clip(collate([clips[index]]), supervised_levels) for index in range(len(clips))]


def _classify_clip(clip: Clips, levels: list[Level]) -> str:
    labelled_levels = [level for level in levels if _has_label(clip, level)]
    if any(level.per_frame for level in labelled_levels):
        return "strong"
    return "weak" if labelled_levels else "unlabelled"


def _has_label(clip: Clips, level: Level) -> bool:
    if (target := clip.targets.get(level.name)) is None:
        return False
    is_labelled = ~target.isnan() if target.is_floating_point() else target.long() != -100
    for mask in ((clip.labelled or {}).get(level.name), clip.mask if level.per_frame else None):
        # The engine raises `InputError` for a mask of any other shape.
        if mask is not None and mask.shape == is_labelled.shape[: mask.ndim]:
            is_labelled = is_labelled & mask.view(*mask.shape, *[1] * (is_labelled.ndim - mask.ndim))
    return bool(torch.any(is_labelled))


class MixedBatchSampler:
    """Sampler of global batches with a fixed number of clips of each kind.

    Each kind cycles through its clips, and its cycle continues across epochs. An epoch has
    `ceil(clip_count / batch_size)` batches, where `clip_count` excludes the kinds with weight 0.
    """

    def __init__(
        self, weights: Mapping[str, float], kinds: Sequence[str], batch_size: int, shuffle: bool, seed: int
    ) -> None:
        _validate_weights(weights, Counter(kinds))
        self.counts_per_batch = _apportion_batch(weights, batch_size)
        self.indices_by_kind = {
            kind: np.flatnonzero([clip_kind == kind for clip_kind in kinds]) for kind in self.counts_per_batch
        }
        self.shuffle = shuffle
        self.seed = seed
        self._batch_count = math.ceil(sum(map(len, self.indices_by_kind.values())) / batch_size)

    def __len__(self) -> int:
        return self._batch_count

    def sample_batches(self, epoch: int) -> list[np.ndarray]:
        """Return the clip indices of each global batch of `epoch`."""
        columns = []
        for kind_index, (kind, count_per_batch) in enumerate(self.counts_per_batch.items()):
            indices = self.indices_by_kind[kind]
            sample_count = count_per_batch * len(self)
            first_cycle, offset = divmod(epoch * sample_count, len(indices))
            cycle_count = math.ceil((offset + sample_count) / len(indices))
            cycles = [
                np.random.default_rng([self.seed, kind_index, cycle]).permutation(indices)
                if self.shuffle
                else indices
                for cycle in range(first_cycle, first_cycle + cycle_count)
            ]
            samples = np.concatenate(cycles)[offset : offset + sample_count]
            columns.append(samples.reshape(-1, count_per_batch))
        return list(np.hstack(columns))


def _validate_weights(weights: Mapping[str, float], clip_counts: Counter[str]) -> None:
    values = list(weights.values()) if isinstance(weights, Mapping) else []
    if not (all(isinstance(value, Real) and 0 <= float(value) < np.inf for value in values) and any(values)):
        raise InputError(
            "mix must map each kind to a finite non-negative weight, with at least one above 0, as in "
            f"{{strong: 1, weak: 3}}; got {weights!r}."
        )
    summary = ", ".join(f"{count:,} {kind}" for kind, count in clip_counts.items())
    for kind, weight in weights.items():
        if weight and kind not in clip_counts:
            raise InputError(
                f"mix requests {kind!r} clips, but the dataset has none. Clip counts: {summary}."
            )
    for kind in clip_counts:
        if kind not in weights:
            raise InputError(
                f"mix must have a weight for {kind!r} clips (0 excludes them). Clip counts: {summary}."
            )


def _apportion_batch(weights: Mapping[str, float], batch_size: int) -> dict[str, int]:
    """Divide `batch_size` in proportion to `weights`, with at least one clip per kind of non-zero weight."""
    counts = {kind: 1 for kind, weight in sorted(weights.items()) if weight}
    if batch_size < len(counts):
        raise InputError(
            f"batch_size must be at least {len(counts)}, the number of kinds in mix; got {batch_size}."
        )
    for _ in range(batch_size - len(counts)):  # Sainte-Laguë method.
        counts[max(counts, key=lambda kind: weights[kind] / (counts[kind] + 0.5))] += 1
    return counts
