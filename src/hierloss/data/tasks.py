"""Fitted tasks: label scaling, and the readout, loss and metrics of each level."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import MeanAbsoluteError, MeanSquaredError, Metric
from torchmetrics.classification import (
    BinaryAccuracy,
    BinaryAUROC,
    BinaryF1Score,
    MulticlassAccuracy,
    MulticlassF1Score,
)
from torchmetrics.wrappers import MetricInputTransformer

from hierloss import losses, pooling
from hierloss.data.labels import NUMERIC_TASKS, Label
from hierloss.data.layout import Layout, Span
from hierloss.losses import ignore_nan

UNLABELLED_CLASS = -100
_ATTENTION_POOLS = {
    "attention": pooling.AttentionPool,
    "gated_attention": pooling.GatedAttentionPool,
    "class_attention": pooling.ClassAttentionPool,
}
_EMBEDDING_SIZE = 32  # Additional outputs per frame, from which attention weights are computed.
_MAX_LOG_RATE = 10.0
_MIN_PROPORTION = 1e-9
_MAX_LOGIT_GAIN = 2.0
_MIN_ROBUST_COUNT_MEAN = 5  # Counts with a lower mean use the Poisson loss.
_HUBER_DELTA = 0.3  # In standard deviations.
_SQRT_OFFSET = 0.05  # A fraction of the mean. It keeps the square root's gradient finite at zero.


@dataclass(frozen=True)
class Target:
    """The type of one level's labels.

    Attributes:
        form: ``value`` or ``count`` (numbers), ``flag`` (binary), ``share`` (0 to 1) or ``class``.
        size: The mean number of frames in a summed label, and 1 for any other.
    """

    columns: list[str]
    form: str
    aggregate: str | None
    span: Span | None
    size: float

    @property
    def on_logits(self) -> bool:
        """Whether the loss takes logits, whose gradient does not vanish when a probability saturates."""
        pools_logits = self.aggregate in (None, "max", "log_sum_exp", "top_k", *_ATTENTION_POOLS)
        return self.form == "class" or (self.form == "flag" and pools_logits)


@dataclass(frozen=True)
class Task:
    """The task type and label scaling. A label is ``centre + scale * (output + offset)``.

    Centring a sum would depend on its number of frames. So if any level sums, ``centre`` is zero, and
    the mean is added to each frame's output as ``offset`` instead. A proportion is
    ``sigmoid(gain * output + offset)``.

    Attributes:
        signed: Whether a training label was negative.
        positive: Whether a regression's output is exponentiated. A count's always is.
        ceiling: The output above which the exponential is continued linearly.
        spread: The standard deviation that normalizes the robust loss, or None for a squared or Poisson loss.
        smoothing: The label smoothing factor.
    """

    kind: str
    classes: list[str]
    targets: dict[str, Target]
    scale: list[float]
    centre: list[float]
    offset: list[float]
    signed: bool
    positive: bool = False
    ceiling: float = _MAX_LOG_RATE
    spread: float | None = None
    smoothing: float = 0.0

    @staticmethod
    def fit(kind: str, classes: list[str], labels: dict[str, Label], layout: Layout, robust: bool) -> Task:
        """Fit on ``labels``, in which all but the training labels are NaN."""
        targets = {name: _fit_target(kind, label, layout) for name, label in labels.items()}
        width = len(classes) if kind == "multiclass" else len(next(iter(labels.values())).columns)
        zeros = [0.0] * width
        signed = any(bool((label.known_values < 0).any()) for label in labels.values())
        if kind not in NUMERIC_TASKS:
            return Task(kind, classes, targets, [1.0] * width, zeros, zeros, signed)
        mean, deviation = np.transpose([_estimate_moments(labels, column, layout) for column in range(width)])
        if kind == "proportion":
            mean = mean.clip(_MIN_PROPORTION, 1 - _MIN_PROPORTION)
            scale = np.where(deviation > 0, deviation, mean * (1 - mean))
            logits = np.log(mean / (1 - mean)).tolist()
            return Task(
                kind, classes, targets, scale.tolist(), zeros, logits, signed, spread=1.0 if robust else None
            )
        variation = np.divide(deviation, mean, out=np.zeros(width), where=mean > 0)
        positive = kind == "regression" and robust and not signed and bool(variation.min() > 0.3)
        if kind == "count" or positive:
            scale = np.where(mean > 0, mean, 1)
            task = Task(kind, classes, targets, scale.tolist(), zeros, zeros, signed, positive)
            if not robust:
                return task
            scaled_values = [_compute_per_frame_values(label, layout) / scale for label in labels.values()]
            max_value = max(np.nanmax(values, initial=1) for values in scaled_values)
            ceiling = math.log(
                max_value * (1 if "frame" in labels and labels["frame"].known_values.size >= 20 else 4)
            )
            # Under a robust loss, a count that is mostly zero would be predicted as zero.
            is_large = positive or mean.min() >= _MIN_ROBUST_COUNT_MEAN
            spread = float(np.clip(variation.mean() / 2, 1e-3, 0.5)) if is_large else None
            return replace(task, ceiling=ceiling, spread=spread)
        scale = np.where(deviation > 0, deviation, np.where(mean != 0, abs(mean), 1))
        is_summed = any(label.aggregate == "sum" for label in labels.values())
        centre = zeros if is_summed else mean.tolist()
        offset = (mean / scale).tolist() if is_summed else zeros
        return Task(
            kind, classes, targets, scale.tolist(), centre, offset, signed, spread=1.0 if robust else None
        )

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_state(state: dict[str, Any]) -> Task:
        targets = {name: Target(**target) for name, target in state["targets"].items()}
        return Task(**{**state, "targets": targets})

    @property
    def width(self) -> int:
        """The number of values predicted for a frame."""
        return len(self.scale)

    @property
    def exponential(self) -> bool:
        """Whether a frame's value is the ``exp`` of the model's output, and so never negative."""
        return self.kind == "count" or self.positive

    @property
    def outputs(self) -> int:
        """The number of values that the model must give for a frame."""
        uses_attention = any(target.aggregate in _ATTENTION_POOLS for target in self.targets.values())
        return self.width + _EMBEDDING_SIZE if uses_attention else self.width

    def encode(self, level: str, values: np.ndarray) -> np.ndarray:
        """Convert label ``values`` to the scale and dtype that the loss of ``level`` expects."""
        if self.targets[level].form == "class":
            return np.nan_to_num(values[:, 0], nan=UNLABELLED_CLASS).astype(np.int64)
        if self.classes:  # Class labels are not scaled.
            return values.astype(np.float32)
        return ((values - self.centre) / self.scale).astype(np.float32)

    def decode(self, level: str, prediction: Tensor) -> Tensor:
        """Convert a pooled or per-frame ``prediction`` of ``level`` to probabilities or data units."""
        prediction = prediction[..., : self.width]
        if self.targets[level].on_logits:
            return self._apply_inverse_link(prediction)
        values = self.unscale(prediction)
        return values if self.targets[level].aggregate == "sum" else self._clamp_proportions(values)

    def decode_frames(self, outputs: Tensor) -> Tensor:
        """Convert the model's ``outputs`` to probabilities or data units."""
        return self._clamp_proportions(self.unscale(self._apply_inverse_link(outputs[..., : self.width])))

    def _clamp_proportions(self, values: Tensor) -> Tensor:
        """Remove the excess over 1 that rounding or log-sum-exp pooling can cause."""
        return values.clamp(0, 1) if self.kind == "proportion" else values

    def unscale(self, values: Tensor) -> Tensor:
        return values * values.new_tensor(self.scale) + values.new_tensor(self.centre)

    def build_levels(self) -> dict[str, dict[str, Any]]:
        """Return the keyword arguments of ``hierloss.Level``, by level name."""
        levels = {}
        for name, target in self.targets.items():
            level: dict[str, Any] = {
                "loss": self._build_loss(target),
                "readout": partial(self._compute_readout, target),
            }
            level["metrics"] = {
                key: DataUnitsMetric(metric, self, name)
                for key, metric in self._build_metrics(target).items()
            }
            if target.aggregate is not None:
                level |= {"aggregate": self._build_aggregate(target.aggregate), "span": target.span}
            levels[name] = level
        return levels

    def _compute_readout(self, target: Target, output: Tensor) -> Tensor:
        scores = output[..., : self.width]
        scores = scores if target.on_logits else self._apply_inverse_link(scores)
        if target.aggregate in _ATTENTION_POOLS:
            return torch.cat([scores, output[..., self.width :].to(scores.dtype)], -1)
        return scores

    def _apply_inverse_link(self, scores: Tensor) -> Tensor:
        """Convert raw ``scores`` to the quantity that is additive over frames: value, rate or probability."""
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        if self.exponential:
            scores = scores * min(1.0, 3 * (self.spread or 1.0))  # A low-variance target needs a low gain.
            return scores.clamp_max(self.ceiling).exp() * (1 + F.relu(scores - self.ceiling))
        if self.kind == "proportion":
            scale = scores.new_tensor(self.scale)
            offset = scores.new_tensor(self.offset)
            # The gain gives the result a slope of 1 at the training mean, as in a regression.
            gain = (scale / (offset.sigmoid() * (-offset).sigmoid())).clamp_max(_MAX_LOGIT_GAIN)
            return (gain * scores + offset).sigmoid() / scale
        if self.kind == "regression":
            return scores + scores.new_tensor(self.offset)
        return scores.softmax(-1) if self.kind == "multiclass" else scores.sigmoid()

    def _build_aggregate(self, name: str) -> Any:
        if name in _ATTENTION_POOLS:
            return _ATTENTION_POOLS[name](self.outputs, outputs=self.width)
        return pooling.AutoPool(self.width) if name == "auto_pool" else name

    def _build_loss(self, target: Target) -> Callable[[Tensor, Tensor], Tensor]:
        loss: Callable[[Tensor, Tensor], Tensor]
        if target.form == "class":
            loss = partial(F.cross_entropy, label_smoothing=self.smoothing)
        elif target.form in ("value", "count"):
            loss = F.mse_loss if target.form == "value" else losses.poisson_loss
            if self.spread is not None:
                loss = partial(_compute_robust_loss, self.spread, self.exponential)
            if target.aggregate == "sum":
                loss = partial(_compute_per_frame_loss, loss, target.size)
        elif target.form == "share" and self.kind == "multiclass":
            loss = losses.proportion_loss
        else:
            loss = F.binary_cross_entropy_with_logits if target.on_logits else losses.binary_loss
            loss = partial(_compute_smoothed_loss, loss, self.smoothing) if self.smoothing else loss
        has_independent_columns = self.kind != "multiclass" and self.width > 1
        return ignore_nan(loss) if has_independent_columns else loss

    def _build_metrics(self, target: Target) -> dict[str, Metric]:
        if target.form == "class":
            return {
                "accuracy": MulticlassAccuracy(self.width, average="micro", validate_args=False),
                "f1": MulticlassF1Score(self.width, average="macro", validate_args=False),
            }
        if target.form == "flag":
            return {
                "accuracy": BinaryAccuracy(validate_args=False),
                "f1": BinaryF1Score(validate_args=False),
                # Fixed thresholds give a fixed-size state, which ranks without labels can synchronize.
                "auroc": _AUROC(thresholds=_build_auroc_thresholds(), validate_args=False),
            }
        return {"mae": MeanAbsoluteError(), "rmse": MeanSquaredError(squared=False)}


class DataUnitsMetric(MetricInputTransformer):
    """A wrapper that converts a level's predictions and labels to data units for ``metric``."""

    masks_nan = True

    def __init__(self, metric: Metric, task: Task, level: str) -> None:
        super().__init__(metric)
        self.task = task
        self.level = level

    def update(self, prediction: Tensor, target: Tensor) -> None:  # type: ignore[override]
        prediction = self.task.decode(self.level, prediction)
        form = self.task.targets[self.level].form
        if form != "class":
            is_labelled = ~target.isnan()
            prediction = prediction.reshape(target.shape)[is_labelled]
            target = self.task.unscale(target)[is_labelled]
        if form == "flag":
            prediction = prediction.clamp(0, 1)
            target = target.round().long()
        self.wrapped_metric.update(prediction, target)

    def forward(self, prediction: Tensor, target: Tensor) -> None:  # type: ignore[override]
        self.update(prediction, target)


class _AUROC(BinaryAUROC):
    """AUROC that is NaN if all labels are of one class. torchmetrics returns 0 in that case."""

    def compute(self) -> Tensor:  # type: ignore[override]
        has_both_classes = self.confmat[0].sum(1).all()
        return super().compute() if has_both_classes else torch.tensor(math.nan, device=self.device)


def _build_auroc_thresholds() -> Tensor:
    """Return thresholds evenly spaced in logit space, which resolve confident predictions."""
    return F.pad(torch.linspace(-12, 12, 400).sigmoid(), (1, 0))


def _compute_per_frame_loss(
    loss: Callable[[Tensor, Tensor], Tensor], size: float, sums: Tensor, totals: Tensor
) -> Tensor:
    """Divide by the mean window ``size`` before ``loss``, so that all levels have the same scale."""
    return loss(sums / size, totals / size)


def _compute_smoothed_loss(
    loss: Callable[[Tensor, Tensor], Tensor], smoothing: float, scores: Tensor, targets: Tensor
) -> Tensor:
    return loss(scores, targets * (1 - smoothing) + smoothing / 2)


def _compute_robust_loss(std: float, use_sqrt: bool, prediction: Tensor, target: Tensor) -> Tensor:
    """Compute the Huber loss. ``use_sqrt`` stabilizes a variance that grows with the target."""
    if use_sqrt:
        prediction = (prediction.clamp_min(0) + _SQRT_OFFSET).sqrt()
        target = (target.clamp_min(0) + _SQRT_OFFSET).sqrt()
    return F.smooth_l1_loss(prediction / std, target / std, beta=_HUBER_DELTA)


def _compute_per_frame_values(label: Label, layout: Layout) -> np.ndarray:
    if label.aggregate == "sum" and label.span is not None:
        return label.values / np.maximum(layout.get_window_sizes(label.span), 1)[:, None]
    return label.values


def _fit_target(kind: str, label: Label, layout: Layout) -> Target:
    size = 1.0
    if label.aggregate == "sum" and label.span is not None and label.labelled_mask.any():
        size = float(layout.get_window_sizes(label.span)[label.labelled_mask].mean())
    if kind in ("regression", "proportion"):
        form = "value"
    elif kind == "multiclass" and label.classes is not None:
        form = "class"
    elif kind == "count" or label.aggregate == "sum":
        form = "count"
    else:
        is_fractional = kind == "multiclass" or (label.known_values % 1).any()
        form = "share" if label.aggregate == "mean" and is_fractional else "flag"
    return Target(label.columns, form, label.aggregate, label.span, size)


def _estimate_moments(labels: dict[str, Label], column: int, layout: Layout) -> tuple[float, float]:
    """Estimate the per-frame mean and standard deviation from the finest level with enough labels."""
    estimates = []
    for label in labels.values():
        values = label.values[:, column]
        is_labelled = ~np.isnan(values)
        if is_labelled.any():
            is_summed = label.aggregate == "sum" and label.span is not None
            sizes = layout.get_window_sizes(label.span or 1)[is_labelled] if is_summed else np.ones(1)
            means = values[is_labelled] / sizes
            deviation = float(means.std()) * math.sqrt(sizes.mean()) if np.ptp(means) else 0.0
            estimates.append((min(len(means), 20), float(means.mean()), deviation))
    return max(estimates, key=lambda estimate: estimate[0], default=(0, 0.0, 0.0))[1:]
