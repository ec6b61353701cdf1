"""The level that the `consistency` setting adds, which penalises disagreement with the mean teacher."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from hierloss.core.aggregates import masked_sum
from hierloss.core.level import Level
from hierloss.losses import RampUp

CONSISTENCY_LEVEL = "consistency"
_RAMP_UP_FRACTION = 0.3  # The fraction of the run over which the weight ramps up.
_EMA_WINDOW_FRACTION = 0.05  # The fraction of the run over which the teacher averages.
_DEFAULT_TOTAL_BATCHES = 2000  # For a run of unknown length.


def get_consistency_arguments(
    levels: Sequence[Level], weight: float, total_batches: int | None
) -> dict[str, Any]:
    """Return the `Level` arguments for a squared error on the finest level's predictions or probabilities."""
    finest = min(levels, key=_get_coarseness)
    return {
        "loss": _find_probability_loss(finest.loss) or F.mse_loss,
        "readout": finest.readout,
        "aggregate": "mean" if finest.aggregate is masked_sum else finest.aggregate,
        "span": finest.span,
        "weight": RampUp(weight, max(_RAMP_UP_FRACTION * (total_batches or _DEFAULT_TOTAL_BATCHES), 1)),
        "target": "teacher",
    }


def get_default_ema(total_batches: int | None) -> float:
    window = _EMA_WINDOW_FRACTION * (total_batches or _DEFAULT_TOTAL_BATCHES)
    return 1 - 1 / min(max(window, 2), 1000)


def _get_coarseness(level: Level) -> tuple[bool, bool, float]:
    return level.target != "batch", not level.per_frame, math.inf if level.span == "clip" else level.span


def _find_probability_loss(loss: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Return a loss that compares probabilities if `loss`, or a loss that it wraps, takes logits."""
    if loss is F.cross_entropy or isinstance(loss, nn.CrossEntropyLoss):
        return _compute_softmax_mse
    if loss is F.binary_cross_entropy_with_logits or isinstance(loss, nn.BCEWithLogitsLoss):
        return _compute_sigmoid_mse
    wrapped = [loss.func, *loss.args] if isinstance(loss, partial) else [getattr(loss, "loss", None)]
    return next(filter(None, map(_find_probability_loss, filter(callable, wrapped))), None)


def _compute_softmax_mse(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    return F.mse_loss(logits.softmax(1), teacher_logits.softmax(1)) * logits.shape[1]


def _compute_sigmoid_mse(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    return F.mse_loss(logits.sigmoid(), teacher_logits.sigmoid())
