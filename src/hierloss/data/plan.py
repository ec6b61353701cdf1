"""Training defaults as a function of the data set's statistics: batch size, frame span, weights, epochs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hierloss.data.layout import Span

if TYPE_CHECKING:
    import numpy as np

    from hierloss.data.labels import Label

SHARED_FRAME_WEIGHT = 0.3
"""The weight of frame labels that share a step with aggregate labels, each of which covers many frames."""

_MIN_DENSE_LABEL_FRACTION = 0.5  # From this fraction of labelled frames, each frame gets a step.
_LABELS_PER_STEP = 32
_MIN_LABELS_PER_STEP = 16
_FRAMES_PER_STEP = 1024
_MAX_BATCH_CLIPS = 32
_MAX_BATCH_BAGS = 64
_MAX_ENSEMBLE_STEPS = 1400


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """The settings of a run that determine its data's split and training defaults.

    Attributes:
        batch_size: The clips per batch, if the user has set it.
        joint: Whether the policy takes a single step per batch.
        takes_hints: Whether the model has a ``hints`` argument, and so supports ensembles and bags.
        members: The size of the ensemble, if the user has set it.
        needs_validation: Whether a component, such as early stopping, needs validation clips.
        stride: The number of frames per output of the model.
        has_teacher: Whether a teacher model provides targets for unlabelled clips.
        resumed: The data's stored state, if the run is resumed.
    """

    batch_size: int | None = None
    joint: bool = False
    takes_hints: bool = False
    members: int | None = None
    needs_validation: bool = False
    stride: int = 1
    has_teacher: bool = False
    resumed: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Plan:
    """The training defaults of a data set. The config overrides them, and None selects the global default.

    Attributes:
        batch_size: The number of clips per batch.
        epochs: The number of epochs.
        levels: Further arguments of `hierloss.Level`, by level name.
        mix: The fraction of a batch for each kind of clip, as `ClipLoader` takes it.
    """

    batch_size: int | None = None
    epochs: int | None = None
    levels: dict[str, dict[str, Any]] = field(default_factory=dict)
    mix: dict[str, float] | None = None

    def merge_levels(self, levels: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
        """Return ``levels`` updated with this plan's arguments."""
        return {name: {**arguments, **self.levels.get(name, {})} for name, arguments in levels.items()}


@dataclass(frozen=True)
class DatasetStatistics:
    """The size of the training data. ``spans`` has the span of each aggregate level."""

    clip_count: int
    frame_count: int
    frame_label_count: int
    aggregate_label_count: int
    spans: list[Span]

    @staticmethod
    def compute(clip_lengths: np.ndarray, labels: Mapping[str, Label]) -> DatasetStatistics:
        counts = {name: int(label.labelled_mask.sum()) for name, label in labels.items()}
        frame_label_count = counts.pop("frame", 0)
        spans = [label.span for label in labels.values() if label.span is not None]
        return DatasetStatistics(
            len(clip_lengths), int(clip_lengths.sum()), frame_label_count, sum(counts.values()), spans
        )

    @property
    def mean_length(self) -> float:
        return self.frame_count / self.clip_count

    @property
    def labelled_fraction(self) -> float:
        return self.frame_label_count / self.frame_count

    @property
    def shortest_span(self) -> Span:
        return min((span for span in self.spans if isinstance(span, int)), default="clip")

    def get_window_length(self, span: Span) -> float:
        """Return the typical number of frames in a window of ``span``."""
        return self.mean_length if isinstance(span, str) else min(span, self.mean_length)


def get_default_batch_size(clip_count: int) -> int:
    """Return the batch size for data without a plan. Small data needs small batches to get enough steps."""
    return min(_MAX_BATCH_CLIPS, max(4, clip_count // 16))


def round_epochs(epochs: float) -> int:
    """Round to an integer from 3 to 300. From 30 it is a multiple of ten, the number of validations."""
    return min(max(math.ceil(epochs), 3) if epochs < 30 else 10 * round(epochs / 10), 300)


def plan_training(
    statistics: DatasetStatistics,
    context: RunContext,
    *,
    member_count: int = 1,
    member_fraction: float = 1.0,
    has_bags: bool = False,
) -> Plan:
    """Plan for ``member_count`` networks, each of which trains on ``member_fraction`` of the clips.

    The number of steps grows with the square root of the number of labels.
    """
    if context.batch_size:
        batch_size = max(context.batch_size // member_count, 1)
    elif has_bags:  # A bag has one label at any length.
        batch_size = math.ceil(statistics.clip_count / math.ceil(statistics.clip_count / _MAX_BATCH_BAGS))
    else:
        batch_size = _select_batch_size(statistics, context.joint)
    spans = set(statistics.spans)
    levels: dict[str, dict[str, Any]] = {}
    if statistics.frame_label_count:
        span = _select_frame_span(statistics, batch_size)
        spans.add(span)
        if span != 1:
            levels["frame"] = {
                "span": span,
                "weight": SHARED_FRAME_WEIGHT if span in statistics.spans else 1.0,
            }
    steps_per_batch = 1.0
    if not context.joint:
        steps_per_batch = sum(statistics.mean_length / statistics.get_window_length(span) for span in spans)
    steps_per_epoch = steps_per_batch * math.ceil(member_fraction * statistics.clip_count / batch_size)
    sqrt_label_count = math.sqrt(statistics.frame_label_count + statistics.aggregate_label_count)
    if member_count > 1:
        step_count = min(70 * sqrt_label_count, _MAX_ENSEMBLE_STEPS)
    else:
        step_count = (20 if has_bags else 40) * sqrt_label_count
    epochs = round_epochs(max(step_count / steps_per_epoch, min(30, 30_000 / steps_per_epoch)))
    return Plan(batch_size * member_count, epochs, levels)


def _select_batch_size(statistics: DatasetStatistics, is_joint: bool) -> int:
    """Return the smallest batch size at which a step has enough frames and labels."""
    if statistics.labelled_fraction >= _MIN_DENSE_LABEL_FRACTION and not is_joint:
        return min(_MAX_BATCH_CLIPS, statistics.clip_count)
    frame_count = statistics.get_window_length("clip" if is_joint else statistics.shortest_span)
    label_count = statistics.labelled_fraction * frame_count + bool(statistics.spans)
    required_size = max(_FRAMES_PER_STEP / frame_count, _MIN_LABELS_PER_STEP / max(label_count, 1e-9), 2)
    return min(math.ceil(required_size), _MAX_BATCH_CLIPS, statistics.clip_count)


def _select_frame_span(statistics: DatasetStatistics, batch_size: int) -> Span:
    """Return a span at which each frame step has enough labels. Sparse labels share an aggregate's step."""
    if statistics.labelled_fraction >= _MIN_DENSE_LABEL_FRACTION:
        return 1
    max_span = statistics.shortest_span
    labels_per_frame = statistics.labelled_fraction * batch_size
    if labels_per_frame * statistics.get_window_length(max_span) <= 4 * _LABELS_PER_STEP:
        return max_span
    min_span = math.ceil(_LABELS_PER_STEP / labels_per_frame)
    if isinstance(max_span, str):
        return 2 ** math.ceil(math.log2(min_span))
    return next(span for span in range(min_span, max_span + 1) if max_span % span == 0)
