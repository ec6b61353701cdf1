"""The step schedule: the optimizer steps of a batch and their order, derived from frame groups."""

from collections.abc import Sequence
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np

from hierloss.core.groups import FloatArray, FrameGroups, Span, get_max_size, get_span_groups
from hierloss.core.level import Level
from hierloss.engine.plan.labels import LevelLabels
from hierloss.errors import InputError


class Timescale(NamedTuple):
    """The levels that share an optimizer step every `span` frames."""

    span: Span
    level_indices: tuple[int, ...]

    def get_step_groups(self, frame_count: int) -> FrameGroups:
        """Return the frames that each step covers, in clips of `frame_count` frames."""
        return get_span_groups(self.span, frame_count)


class Window(NamedTuple):
    """A group of frames that has labels on some rank, and so has a step. It is equal on all ranks.

    Attributes:
        timescale: The index of the timescale.
        start: The first frame.
        stop: One more than the last frame.
        label_counts: By index of each level with labels here, the number of labelled rows on all ranks.
        updates_weights: False if all those levels have weight zero, so that their losses are only reported.
        step_index: The index of this window's step in the batch.
        first_step_index: The index of the first step inside this window, which may be `step_index`.
        current_weights_index: The index of the first step that starts from the same weights as this one.
    """

    timescale: int
    start: int
    stop: int
    label_counts: dict[int, int]
    updates_weights: bool
    step_index: int
    first_step_index: int
    current_weights_index: int


def create_timescales(levels: Sequence[Level]) -> list[Timescale]:
    """Return one timescale for each span of `levels`, shortest first."""
    timescales = [
        Timescale(span, tuple(index for index, level in enumerate(levels) if level.span == span))
        for span in sorted({level.span for level in levels}, key=get_max_size)
    ]
    for fine, coarse in pairwise(timescales):
        if isinstance(fine.span, int) and isinstance(coarse.span, int) and coarse.span % fine.span:
            raise InputError(
                f"Spans must nest, each dividing the next; got span={fine.span} for "
                f"{levels[fine.level_indices[0]].name!r} and span={coarse.span} for "
                f"{levels[coarse.level_indices[0]].name!r}."
            )
    return timescales


def count_labels(labels: Sequence[LevelLabels | None], length: int) -> FloatArray:
    """Return `[2, levels, length]`: the count and weight of the labelled rows that start at each frame."""
    counts = np.zeros((2, len(labels), length))
    for level_index, level_labels in enumerate(labels):
        if level_labels is not None:
            group_count = level_labels.groups.count_groups_before(length)
            starts = level_labels.groups.starts[:group_count]
            row_counts = np.add.reduce(level_labels.mask, 0)[:group_count]
            row_weights = level_labels.row_weights
            counts[0, level_index][starts] = row_counts
            counts[1, level_index][starts] = (
                row_counts if row_weights is None else row_weights.sum(0)[:group_count]
            )
    return counts


def schedule_windows(
    timescales: Sequence[Timescale], counts: FloatArray, is_active: Sequence[bool]
) -> list[Window]:
    """Return the windows that have labels, in the order of their steps.

    Args:
        timescales: The timescales, shortest first.
        counts: The result of `count_labels`, summed over ranks.
        is_active: For each level, whether its weight is non-zero.
    """
    row_counts, row_weights = counts.tolist()
    labelled_groups = []
    for timescale_index, timescale in enumerate(timescales):
        groups = timescale.get_step_groups(counts.shape[2])
        group_index = groups.index.tolist()
        bounds = groups.get_bounds()
        counts_by_group: dict[int, dict[int, int]] = {}
        for level in timescale.level_indices:
            for group in {*compress(group_index, row_weights[level])}:
                start, stop = bounds[group]
                counts_by_group.setdefault(group, {})[level] = int(sum(row_counts[level][start:stop]))
        labelled_groups += [
            (bounds[group][1], timescale_index, bounds[group][0], label_counts)
            for group, label_counts in counts_by_group.items()
        ]
    labelled_groups.sort()  # By last frame, and then by timescale.

    windows: list[Window] = []
    weights_index = 0
    for step_index, (stop, timescale_index, start, label_counts) in enumerate(labelled_groups):
        first_index = step_index
        while first_index and windows[first_index - 1].stop > start:
            first_index = windows[first_index - 1].first_step_index
        is_update = any([is_active[level] for level in label_counts])
        windows.append(
            Window(
                timescale_index, start, stop, label_counts, is_update, step_index, first_index, weights_index
            )
        )
        if is_update:
            weights_index = step_index + 1
    return windows
