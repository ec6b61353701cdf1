"""`Level`, which declares the labels at one timescale and the loss on them."""

import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hierloss.core.aggregates import Aggregate, create_aggregate
from hierloss.core.groups import FrameGroups, Span, get_span_groups
from hierloss.errors import InputError

type Loss = Callable[..., Tensor]


class Level(nn.Module):
    """The labels at one timescale. A loss, aggregate or readout that is a module is trained, moved and saved.

    Args:
        name: The key of this level's targets, losses and predictions.
        loss: A mean-reduced `loss(prediction, target)`. It receives only the labelled rows.
        aggregate: A name such as `"sum"`, `"mean"` or `"max"`, or a callable or module
            `(values [N, L, ...], mask [N, L]) -> [N, ...]`. If None, labels are per frame.
        span: The number of frames between this level's steps, or `"clip"`. Default: 1 without `aggregate`,
            and `"clip"` with it. For sparse per-frame labels, increase `span` until a step has a few dozen
            labelled rows, because steps on one or two rows are noisy.
        weight: A number, a function of the number of completed batches, or `"learned"`, which minimises
            `exp(-s) * loss + s` and trains s, the level's `log_variance`.
        readout: A key into the model's output, or a callable or module that is applied to each frame of it.
        metrics: torchmetrics for validation and testing: one metric, a list, a dict by name, or a collection.
        align: Whether to check that the prediction and the target have the same shape. If False, `loss`
            receives both unchanged, as survival, quantile and interval losses require.
        target: The source of the targets: `"batch"`, or `"teacher"` for the model average that `ema`
            maintains. With `"none"`, the loss is called as `loss(prediction)`. `"teacher"` and `"none"`
            apply to every real row.
    """

    def __init__(
        self,
        name: str,
        loss: Loss,
        *,
        aggregate: str | Aggregate | None = None,
        span: Span | None = None,
        weight: float | Callable[[int], float] | Literal["learned"] = 1.0,
        readout: str | Callable[[Any], Tensor] | None = None,
        metrics: Any = None,
        align: bool = True,
        target: Literal["batch", "teacher", "none"] = "batch",
    ) -> None:
        super().__init__()
        if not isinstance(name, str) or not name:
            raise InputError(f"A level's name must be a non-empty string; got {name!r}.")
        self.name = name
        self._check_argument("loss", loss, is_function(loss), "a function or a module instance")
        for argument, value in (("aggregate", aggregate), ("readout", readout)):
            is_valid = value is None or isinstance(value, str) or is_function(value)
            self._check_argument(argument, value, is_valid, "a string, a function or a module instance")
        is_valid = is_positive_integer(span) or span in (None, "clip")
        self._check_argument("span", span, is_valid, "a positive integer or 'clip'")
        reduction = getattr(loss, "keywords", {}).get("reduction", getattr(loss, "reduction", "mean"))
        self._check_argument("the loss's reduction", reduction, reduction in ("mean", "batchmean"), "'mean'")
        self._check_argument("align", align, isinstance(align, bool), "True or False")
        is_valid = target in ("batch", "teacher", "none")
        self._check_argument("target", target, is_valid, "'batch', 'teacher' or 'none'")

        self.loss = loss
        self.align = align
        self.target = target
        self.aggregate = create_aggregate(aggregate) if isinstance(aggregate, str) else aggregate
        self.has_explicit_span = span is not None
        if span is None:
            span = 1 if aggregate is None else "clip"
        self.span: Span = span if span == "clip" else int(span)
        self.weight = weight
        self.learns_weight = isinstance(weight, str) and weight == "learned"
        if self.learns_weight:
            self.log_variance = nn.Parameter(torch.zeros(()))
        self.readout = readout
        self.metrics = self._get_named_metrics(metrics)
        if not callable(weight):
            self.get_weight(0)  # Validates `weight`.

    @property
    def per_frame(self) -> bool:
        """Whether each frame has its own label."""
        return self.aggregate is None

    @property
    def frames_per_label(self) -> Span:
        return 1 if self.aggregate is None else self.span

    def get_label_groups(self, frame_count: int) -> FrameGroups:
        """Return the frames that each label covers, in clips of `frame_count` frames."""
        return get_span_groups(self.frames_per_label, frame_count)

    def get_weight(self, batches_done: int) -> float:
        """Return the weight after `batches_done` batches. It is 1 for a learned weight."""
        if self.learns_weight:
            return 1.0
        weight: Any = self.weight(batches_done) if callable(self.weight) else self.weight
        if isinstance(weight, Tensor) and weight.numel() == 1 and not weight.requires_grad:
            weight = weight.item()
        is_valid = isinstance(weight, float | Real) and 0 <= float(weight) < math.inf
        self._check_argument("weight", weight, is_valid, "a finite number >= 0, a function or 'learned'")
        return float(weight)

    def extra_repr(self) -> str:
        return f"{self.name!r}, span={self.span!r}, weight={self.weight!r}"

    def _check_argument(self, argument: str, value: object, is_valid: bool, rule: str) -> None:
        if not is_valid:
            raise InputError(f"Level {self.name!r}: {argument} must be {rule}; got {value!r}.")

    def _get_named_metrics(self, metrics: Any) -> dict[str, Any]:
        if metrics is None:
            return {}
        if isinstance(metrics, Mapping | nn.ModuleDict):
            named_metrics = dict(metrics.items())
        else:
            metric_list = [metrics] if isinstance(metrics, nn.Module | str) else list(metrics)
            named_metrics = {type(metric).__name__: metric for metric in metric_list}
            has_unique_names = len(named_metrics) == len(metric_list)
            self._check_argument("metrics", metrics, has_unique_names, "a dict, if two have the same class")
        is_valid = all(
            isinstance(metric, nn.Module) and hasattr(metric, "compute") for metric in named_metrics.values()
        )
        self._check_argument("metrics", metrics, is_valid, "torchmetrics instances")
        return named_metrics


def is_function(value: object) -> bool:
    """Return whether `value` is callable and not a class."""
    return callable(value) and not isinstance(value, type)


def is_positive_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def named_parameters(model: nn.Module, levels: Iterable[Level]) -> list[tuple[str, nn.Parameter]]:
    """Return the parameters of `model`, then those of `levels` with the prefix `levels.<name>`, each once."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    for level in levels:
        for name, parameter in level.named_parameters(prefix=f"levels.{level.name}"):
            names.setdefault(parameter, name)
    return [(name, parameter) for parameter, name in names.items()]


def parameters(model: nn.Module, levels: Iterable[Level]) -> list[nn.Parameter]:
    """Return every parameter of `model` and of `levels`, for an optimizer that all timescales share."""
    return [parameter for _, parameter in named_parameters(model, levels)]
