"""Reconciliation of per-frame predictions with known window totals."""

from collections.abc import Callable

import torch
from torch import Tensor

from hierloss.errors import InputError

__all__ = ["split_rows", "split_totals"]


def split_totals(
    predictions: Tensor,
    totals: Tensor,
    *,
    span: int | str = "clip",
    mask: Tensor | None = None,
    known: Tensor | None = None,
    method: str = "proportional",
) -> Tensor:
    """Adjust per-frame predictions so that each window adds up to its total.

    Args:
        predictions: ``[B, T, ...]``, in the totals' units. The other tensors are moved to its device.
        totals: ``[B, ...]``, or ``[B, ceil(T / span), ...]``. A window whose total is NaN is not adjusted.
        span: The frames per total, or ``"clip"``.
        mask: Bool ``[B, T]``, True on real frames. The result is zero on the others.
        known: Shaped like ``predictions``: the frames' true values, NaN where unknown. They are kept.
        method: ``"proportional"`` rescales the unknown frames, which suits amounts that cannot be
            negative. ``"additive"`` moves each of them by the same amount.

    Example:
        >>> split_totals(torch.tensor([[1.0, 1.0, 2.0]]), torch.tensor([8.0]))
        tensor([[2., 2., 4.]])
    """
    if predictions.ndim < 2:
        raise InputError(f"predictions must be [B, T, ...], got {list(predictions.shape)}.")
    if span != "clip" and (type(span) is not int or span < 1):
        raise InputError(f"span must be a positive integer or 'clip', got {span!r}.")
    clip_count, frame_count, *value_shape = predictions.shape
    window_size = span if isinstance(span, int) else max(frame_count, 1)
    window_count = -(-frame_count // window_size)
    totals = _reshape_argument(
        "totals", totals, [clip_count] if span == "clip" else [clip_count, window_count], value_shape
    )
    known = (
        None if known is None else _reshape_argument("known", known, [clip_count, frame_count], value_shape)
    )
    if mask is None:
        mask = predictions.new_ones(clip_count, frame_count, dtype=torch.bool)
    if mask.dtype != torch.bool or mask.shape != (clip_count, frame_count):
        raise InputError(
            f"mask must be bool of shape {[clip_count, frame_count]}, got {mask.dtype} {list(mask.shape)}."
        )

    def format_window(index: int) -> str:
        return (
            f"clip {index}"
            if span == "clip"
            else f"clip {index // window_count}, window {index % window_count}"
        )

    mask = mask.to(predictions.device)
    clip, frame = mask.nonzero(as_tuple=True)
    rows = split_rows(
        predictions[mask],
        totals.reshape(clip_count * window_count, *value_shape),
        clip * window_count + frame // window_size,
        known=None if known is None else known.to(mask.device)[mask],
        method=method,
        format_window=format_window,
    )
    return rows.new_zeros(predictions.shape).index_put((clip, frame), rows)


def split_rows(
    predictions: Tensor,
    totals: Tensor,
    window: Tensor,
    *,
    known: Tensor | None = None,
    method: str = "proportional",
    maximum: float | None = None,
    format_window: Callable[[int], str] = "window {}".format,
) -> Tensor:
    """Apply `split_totals` to unpadded rows: `window [N]` has each row's index into `totals [W, ...]`.

    An unknown row that would exceed `maximum` is set to it, and the excess goes to the window's other rows.
    `format_window` formats a window index for error messages.
    """
    if method not in ("proportional", "additive"):
        raise InputError(f"method must be 'proportional' or 'additive', got {method!r}.")
    dtype = torch.promote_types(torch.promote_types(predictions.dtype, totals.dtype), torch.float32)
    known = torch.full_like(predictions, torch.nan, dtype=dtype) if known is None else known
    predictions = predictions.to(torch.promote_types(dtype, known.dtype))
    window = window.to(predictions.device)
    totals = totals.to(predictions)
    known = known.to(predictions)
    if not predictions[known.isnan()].isfinite().all() or totals.isinf().any() or known.isinf().any():
        raise InputError("predictions must be finite, and totals and known finite or NaN.")
    while True:
        values = _reconcile_rows(predictions, totals, window, known, method, format_window)
        if maximum is None or not (exceeds := known.isnan() & (values > maximum)).any():
            return values
        known = known.masked_fill(exceeds, maximum)


def _reconcile_rows(
    predictions: Tensor,
    totals: Tensor,
    window: Tensor,
    known: Tensor,
    method: str,
    format_window: Callable[[int], str],
) -> Tensor:
    def sum_windows(values: Tensor) -> Tensor:
        return torch.zeros_like(totals).index_add(0, window, values.to(totals.dtype))

    is_unknown = known.isnan()
    has_total = ~totals.isnan()
    estimates = predictions.where(is_unknown, 0)
    known_values = known.where(~is_unknown, 0)
    unknown_count = sum_windows(is_unknown)
    remainder = totals.where(has_total, 0) - sum_windows(known_values)
    tolerance = 1e-5 * sum_windows(known_values.abs())
    has_rows = sum_windows(torch.ones_like(estimates)) > 0
    is_infeasible = (unknown_count == 0) & (remainder.abs() > tolerance)
    if method == "proportional":
        is_infeasible |= remainder < -tolerance
    if (is_infeasible := is_infeasible & has_total & has_rows).any():
        index = tuple(is_infeasible.nonzero()[0].tolist())
        reason = (
            "it has no unknown frame"
            if unknown_count[index] == 0
            else "the others would have to be negative, which only the additive method allows"
        )
        raise InputError(
            f"The total of {format_window(index[0])} is {totals[index]:g}, but its known frames add up to "
            f"{sum_windows(known_values)[index]:g}, and {reason}."
        )

    if method == "additive":
        values = estimates + ((remainder - sum_windows(estimates)) / unknown_count.clamp_min(1))[window]
    else:
        weights = estimates.clamp_min(0)
        weights = weights.where((sum_windows(weights) > 0)[window], is_unknown.to(totals.dtype))
        weight_sums = sum_windows(weights)
        values = weights / weight_sums.where(weight_sums > 0, 1)[window] * remainder.clamp_min(0)[window]
    return values.where(has_total[window], estimates).where(is_unknown, known_values)


def _reshape_argument(argument: str, value: Tensor, leading: list[int], value_shape: list[int]) -> Tensor:
    """Return ``value`` as ``[*leading, *value_shape]``. A last axis of size one may be present or not."""
    tails = [value_shape] + ([[], [1]] if value_shape in ([], [1]) else [])
    if list(value.shape) not in [leading + tail for tail in tails]:
        raise InputError(f"{argument} must have the shape {leading + value_shape}, got {list(value.shape)}.")
    return value.reshape(*leading, *value_shape)
