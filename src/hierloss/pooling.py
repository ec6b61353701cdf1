"""Pooling functions for multiple instance learning, which reduce frame scores to a window or bag score.

Each is an ``aggregate`` for a :class:`~hierloss.Level`: it maps ``values [N, L, ...]`` and
``mask [N, L]`` to ``[N, ...]``. Masked elements, including NaN, affect neither the output nor the
gradients, and a fully masked row gives zero. All of them support ``torch.compile``.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from hierloss.core.rows import unsqueeze_mask
from hierloss.errors import InputError

__all__ = [
    "POOLING_REGISTRY",
    "AttentionPool",
    "AutoPool",
    "ClassAttentionPool",
    "GatedAttentionPool",
    "exp_softmax",
    "linear_softmax",
    "log_sum_exp",
    "noisy_or",
    "top_k",
]


def linear_softmax(values: Tensor, mask: Tensor) -> Tensor:
    """Return ``sum(p**2) / sum(p)`` for the probabilities ``p`` in ``values``."""
    values = _mask_probabilities("linear_softmax", values, mask)
    weights = values.clamp_min(0)
    total = weights.sum(1, keepdim=True)
    total = torch.where(total > torch.finfo(total.dtype).tiny, total, 1)
    return (weights / total * values).sum(1)


def exp_softmax(values: Tensor, mask: Tensor) -> Tensor:
    """Return ``sum(x * softmax(x))`` for the scores ``x`` in ``values``."""
    values, mask = _apply_mask(values, mask)
    return (_compute_masked_softmax(values, mask) * values).sum(1)


def log_sum_exp(values: Tensor, mask: Tensor, *, sharpness: float = 1.0) -> Tensor:
    """Return ``log(mean(exp(sharpness * values))) / sharpness``.

    The result tends to the mean as ``sharpness`` tends to 0, and to the maximum as it increases. It lies
    within the range of ``values`` for any window length.
    """
    if not sharpness > 0:
        raise InputError(f"sharpness must be positive, got {sharpness}.")
    values, mask = _apply_mask(values, mask)
    count = mask.sum(1).to(values.dtype)
    pooled = _fill_masked_with_min(sharpness * values, mask).logsumexp(1) - count.clamp_min(1).log()
    return torch.where(count > 0, pooled, 0) / sharpness


def noisy_or(values: Tensor, mask: Tensor) -> Tensor:
    """Return ``1 - prod(1 - values)``, the probability that at least one independent frame is positive."""
    values = _mask_probabilities("noisy_or", values, mask)
    clamped = values.clamp(0, 1 - torch.finfo(values.dtype).eps)
    return -torch.expm1(torch.log1p(-clamped).sum(1))


def top_k(values: Tensor, mask: Tensor, *, k: int | float = 0.1) -> Tensor:
    """Return the mean of the ``k`` largest values per class. ``k < 1`` is a fraction of the frames."""
    if isinstance(k, bool) or not (0 < k < 1 or (isinstance(k, int) and k >= 1)):
        raise InputError(f"k must be a positive integer, or a fraction between 0 and 1, got {k!r}.")
    values, mask = _apply_mask(values, mask)
    frame_count = mask.sum(1, keepdim=True)
    count = frame_count.clamp_max(k) if k >= 1 else (frame_count.double() * k - 1e-9).ceil().long()
    sorted_values = _fill_masked_with_min(values, mask).sort(1, descending=True).values
    is_selected = torch.ones_like(mask).cumsum(1) <= count
    return (torch.where(is_selected, sorted_values, 0) / count.clamp_min(1)).sum(1)


class AutoPool(nn.Module):
    """Computes ``sum(x * softmax(alpha * x))`` with a learned ``alpha`` (McFee, Salamon and Bello, 2018).

    ``alpha`` is a scalar, or has one element per class if ``features`` is given. The result is the mean at
    ``alpha=0``, equals :func:`exp_softmax` at ``alpha=1``, and tends to the maximum as ``alpha`` increases.
    """

    def __init__(self, features: int | None = None, *, alpha: float = 1.0) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.full(() if features is None else (features,), float(alpha)))

    def forward(self, values: Tensor, mask: Tensor) -> Tensor:
        values, mask = _apply_mask(values, mask)
        return (_compute_masked_softmax(self.alpha * values, mask) * values).sum(1)


class AttentionPool(nn.Module):
    """Computes a mean weighted by ``softmax(w . tanh(V x))`` (Ilse, Tomczak and Welling, 2018).

    Args:
        features: The number of values in a frame.
        hidden: The width of ``V``.
        outputs: The number of leading values to pool. The attention weights depend on all ``features``, so
            a model can output per-frame class scores followed by an embedding.
    """

    def __init__(self, features: int = 1, *, hidden: int = 64, outputs: int | None = None) -> None:
        super().__init__()
        if outputs is not None and not 0 < outputs <= features:
            raise InputError(f"outputs must be between 1 and features={features}, got {outputs}.")
        self.outputs = outputs
        self.project = nn.Linear(features, hidden)
        self.score = nn.Linear(hidden, 1, bias=False)  # Softmax is invariant to a bias.

    def forward(self, values: Tensor, mask: Tensor) -> Tensor:
        weights = self.weights(values, mask)
        values, _ = _apply_mask(values, mask)
        pooled = (unsqueeze_mask(weights, values) * values).sum(1)
        return pooled if self.outputs is None else pooled[..., : self.outputs]

    def weights(self, values: Tensor, mask: Tensor) -> Tensor:
        """Return the attention weights, ``[N, L]`` or per class ``[N, L, C]``, which sum to 1 over ``L``."""
        values, _ = _apply_mask(values, mask)
        frames = values.unsqueeze(-1).flatten(2)
        if frames.shape[-1] != self.project.in_features:
            name = type(self).__name__
            raise InputError(
                f"{name} was built for {self.project.in_features} value(s) per frame, got "
                f"{frames.shape[-1]}. Pass aggregate=hierloss.pooling.{name}({frames.shape[-1]})."
            )
        scores = self.score(self._embed_frames(frames.to(self.score.weight.dtype)))
        scores = scores.squeeze(-1).to(values.dtype)
        return _compute_masked_softmax(scores, unsqueeze_mask(mask, scores))

    def _embed_frames(self, frames: Tensor) -> Tensor:
        return torch.tanh(self.project(frames))


class GatedAttentionPool(AttentionPool):
    """:class:`AttentionPool` with the weights ``softmax(w . (tanh(V x) * sigmoid(U x)))``."""

    def __init__(self, features: int = 1, *, hidden: int = 64, outputs: int | None = None) -> None:
        super().__init__(features, hidden=hidden, outputs=outputs)
        self.gate = nn.Linear(features, hidden)

    def _embed_frames(self, frames: Tensor) -> Tensor:
        return super()._embed_frames(frames) * torch.sigmoid(self.gate(frames))


class ClassAttentionPool(AttentionPool):
    """:class:`AttentionPool` with separate weights for each pooled value, such as each class."""

    def __init__(self, features: int = 1, *, hidden: int = 64, outputs: int | None = None) -> None:
        super().__init__(features, hidden=hidden, outputs=outputs)
        self.score = nn.Linear(hidden, outputs or features, bias=False)

    def forward(self, values: Tensor, mask: Tensor) -> Tensor:
        weights = self.weights(values, mask)
        values, _ = _apply_mask(values, mask)
        frames = values.unsqueeze(-1).flatten(2)[..., : self.outputs]
        pooled = (weights.view(frames.shape) * frames).sum(1)
        return pooled if self.outputs else pooled.view(-1, *values.shape[2:])


POOLING_REGISTRY: dict[str, Callable[[Tensor, Tensor], Tensor] | type[nn.Module]] = {
    "linear_softmax": linear_softmax,
    "exp_softmax": exp_softmax,
    "log_sum_exp": log_sum_exp,
    "noisy_or": noisy_or,
    "top_k": top_k,
    "auto_pool": AutoPool,
    "attention": AttentionPool,
    "gated_attention": GatedAttentionPool,
    "class_attention": ClassAttentionPool,
}
"""Names for ``Level(aggregate=...)`` besides sum, mean and max. Classes are instantiated with defaults."""


def _apply_mask(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``values`` in at least float32 with masked elements zeroed, and a broadcastable ``mask``."""
    mask = unsqueeze_mask(mask, values)
    return torch.where(mask, values.to(torch.promote_types(values.dtype, torch.float32)), 0), mask


def _mask_probabilities(name: str, values: Tensor, mask: Tensor) -> Tensor:
    """Return the masked ``values``. Raise ``InputError`` if one is outside [0, 1] by more than 0.001."""
    values, _ = _apply_mask(values, mask)
    out_of_range = (values - 0.5).abs() > 0.501
    if torch.compiler.is_compiling():  # A compiled kernel cannot raise, but a NaN loss stops the run.
        return values * torch.where(out_of_range, torch.nan, 1.0)
    if out_of_range.any():
        raise InputError(
            f"{name} pools probabilities, from 0 to 1; got {values[out_of_range][0].item():.3g}. Set "
            "readout=torch.sigmoid and use a loss on probabilities, such as hierloss.losses.binary_loss."
        )
    return values


def _fill_masked_with_min(scores: Tensor, mask: Tensor) -> Tensor:
    # The fill value is finite, because -inf would produce NaN in a fully masked row.
    return torch.where(mask, scores, torch.finfo(scores.dtype).min)


def _compute_masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    return _fill_masked_with_min(scores, mask).softmax(1) * mask
