"""Loss functions for pooled probabilities, rates and partial labels, and a ramp-up weight schedule."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hierloss.errors import InputError

__all__ = ["RampUp", "binary_loss", "ignore_nan", "poisson_loss", "proportion_loss", "rmse_loss"]

_EPS = 1e-12  # Added, not used as a clamp bound, so that a prediction of zero has a nonzero gradient.
_ROUNDING_TOLERANCE = 1e-3


def proportion_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the KL divergence between the class proportions ``target`` and ``prediction``.

    Both are ``[N, classes]``. The rows of ``target`` are normalized, so they may be counts or percentages.
    Use this loss with ``readout=nn.Softmax(-1), aggregate="mean"``, where ``cross_entropy`` would apply
    softmax twice.
    """
    if prediction.ndim < 2 or prediction.shape != target.shape or prediction.shape[-1] < 2:
        raise InputError(
            "proportion_loss requires prediction and target of shape [N, classes] with classes >= 2, got "
            f"{list(prediction.shape)} and {list(target.shape)}. For a single proportion, use binary_loss."
        )
    prediction, target = _promote_to_float32(prediction, target)
    proportions = target / target.sum(-1, keepdim=True).clamp_min(_EPS)
    return _compute_relative_entropy(proportions, prediction).sum(-1).mean()


def binary_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the binary cross-entropy minus the entropy of ``target``. Both arguments are in [0, 1].

    Unlike ``F.binary_cross_entropy`` it supports autocast, and accepts a ``prediction`` that exceeds 1
    by a rounding error.
    """
    prediction, target = _promote_to_float32(prediction, target)
    return (
        _compute_relative_entropy(target, prediction) + _compute_relative_entropy(1 - target, 1 - prediction)
    ).mean()


def poisson_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Return half the mean Poisson deviance. ``prediction`` is a rate per frame, or a sum of rates."""
    prediction, target = _promote_to_float32(prediction, target)
    return (_compute_relative_entropy(target, prediction) + prediction - target).mean()


def rmse_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the root mean squared error, computed in at least float32.

    ``mse_loss(...).sqrt()`` has a NaN gradient where the error is zero. This function has the same
    value, without an epsilon, and a zero gradient at that point.
    """
    if prediction.shape != target.shape:
        raise InputError(
            f"target must have the prediction's shape, {tuple(prediction.shape)}, got {tuple(target.shape)}"
        )
    error = prediction.to(torch.promote_types(prediction.dtype, torch.float32)) - target
    return torch.linalg.vector_norm(error) / math.sqrt(error.numel())


class ignore_nan(nn.Module):
    """Wrap an element-wise loss to exclude the elements where the target is NaN.

    Example:
        `Level("tags", ignore_nan(F.binary_cross_entropy_with_logits))`
    """

    masks_nan = True

    def __init__(self, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        is_labelled = ~target.isnan()
        return self.loss(prediction[is_labelled], target[is_labelled])

    def row_weights(self, target: Tensor) -> Tensor:
        """Return the number of non-NaN elements in each row of ``target``, which is the row's weight."""
        return (~target.isnan()).reshape(len(target), -1).sum(1)


@dataclass(frozen=True)
class RampUp:
    """Schedule that increases to ``weight`` over ``batches`` batches, as ``exp(-5 (1 - t)**2)``."""

    weight: float
    batches: float

    def __post_init__(self) -> None:
        if self.batches < 1:
            raise InputError(f"RampUp's batches must be at least 1, got {self.batches}.")

    def __call__(self, batches_done: int) -> float:
        return self.weight * math.exp(-5 * (1 - min(batches_done / self.batches, 1)) ** 2)


def _promote_to_float32(prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(prediction.dtype, torch.float32)
    return prediction.to(dtype), target.to(dtype)


def _compute_relative_entropy(target: Tensor, prediction: Tensor) -> Tensor:
    """Return ``target * log(target / prediction)``, which is finite even where an argument is zero."""
    # Zero only rounding errors, so that a logit passed as a probability still produces NaN and stops the run.
    # `clamp` is unsuitable, because its gradient is zero at the bound.
    prediction = prediction.masked_fill((prediction > -_ROUNDING_TOLERANCE) & (prediction < 0), 0)
    return target * (torch.log(target + _EPS) - torch.log(prediction + _EPS))
