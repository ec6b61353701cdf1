"""Training defaults for audio and video, as a function of the data set's statistics."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from hierloss.data.plan import SHARED_FRAME_WEIGHT, DatasetStatistics, Plan, RunContext, round_epochs

_MIN_STRONG_FRACTION = 0.25  # The fraction of a batch's labelled clips that has frame labels.
_UNLABELLED_FRACTION = 1 / 3  # Relative to a batch's labelled clips.


def plan_media_training(
    statistics: DatasetStatistics,
    context: RunContext,
    labelled_clips: Mapping[str, np.ndarray],
    get_batch_size_and_step_count: Callable[[float, int], tuple[int, float]],
    *,
    has_tags: bool,
    has_classes: bool,
) -> Plan:
    """Plan one step per batch for all levels. Unlabelled clips are used only if there is a teacher.

    Args:
        statistics: The size of the training data.
        context: The settings of the run.
        labelled_clips: The indices of the training clips that have a label, by level name.
        get_batch_size_and_step_count: The method of `MediaData` with this name.
        has_tags: Whether the labels are tags or events, so that a clip's frame labels count as one.
        has_classes: Whether the labels are categorical.
    """
    strong_count = len(labelled_clips.get("frame", []))
    labelled_count = len(np.unique(np.concatenate([*labelled_clips.values()])))
    if has_tags:
        label_count = max(statistics.aggregate_label_count, strong_count)
    else:
        label_count = statistics.frame_label_count + statistics.aggregate_label_count
    if statistics.aggregate_label_count:
        covered_rows = statistics.mean_length
    else:
        covered_rows = statistics.frame_label_count / strong_count
    labelled_per_batch, step_count = get_batch_size_and_step_count(covered_rows, label_count)

    strong_fraction = max(strong_count / labelled_count, _MIN_STRONG_FRACTION) if strong_count else 0
    fractions = {
        "strong": strong_fraction,
        "weak": 1 - strong_fraction,
        "unlabelled": _UNLABELLED_FRACTION if context.has_teacher else 0.0,
    }
    clip_counts = {
        "strong": strong_count,
        "weak": labelled_count - strong_count,
        "unlabelled": statistics.clip_count - labelled_count,
    }
    mix = {kind: fractions[kind] for kind, count in clip_counts.items() if count}
    batch_size = context.batch_size or max(
        round(min(labelled_per_batch, labelled_count) * sum(mix.values())), len(mix)
    )
    batches_per_epoch = math.ceil(sum(clip_counts[kind] for kind in mix if mix[kind]) / batch_size)
    frame_weight = 1.0 if has_classes or not statistics.spans else SHARED_FRAME_WEIGHT
    return Plan(
        batch_size,
        round_epochs(step_count / batches_per_epoch),
        {"frame": {"span": "clip", "weight": frame_weight}} if "frame" in labelled_clips else {},
        mix if 1 < len(mix) <= batch_size else None,
    )
