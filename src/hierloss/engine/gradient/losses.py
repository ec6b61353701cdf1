"""The predictions and loss of a level, as eager steps, compiled steps and evaluation all compute them."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.func import functional_call

from hierloss.core import rows
from hierloss.core.level import Level
from hierloss.core.rows import Rows, describe_value
from hierloss.engine.plan.loss_inspection import create_shape_error, requires_float_target
from hierloss.engine.plan.terms import Term
from hierloss.errors import InputError

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_NULL_CONTEXT = nullcontext()


def disable_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Return a reusable context that disables autocast, under which only the model and the readouts run."""
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return _NULL_CONTEXT


def apply_readout(
    level: Level, outputs: Rows, gather_index: Tensor | None = None, copy: bool = True
) -> Tensor:
    """Return the per-frame values of `level` in at least float32.

    Args:
        outputs: The model's outputs.
        gather_index: The rows of `outputs` to read. None means all.
        copy: Whether to protect `outputs` from a readout or loss that works in place.
    """
    readout = level.readout
    if isinstance(readout, str):
        if not isinstance(outputs, Mapping) or readout not in outputs:
            raise InputError(
                f"Level {level.name!r}: readout={readout!r} must be a key of the model's output; "
                f"got {describe_value(outputs)}."
            )
        outputs = outputs[readout]
        readout = None
    if gather_index is not None:
        outputs = rows.select_rows(outputs, gather_index)
    elif copy and (level.per_frame or readout is not None):
        outputs = rows.map_tensors(Tensor.clone, outputs)
    values = outputs if readout is None else readout(outputs)
    if not isinstance(values, Tensor) or (
        readout is not None and values.shape[:1] != rows.get_tensors(outputs)[0].shape[:1]
    ):
        raise InputError(
            f"Level {level.name!r} needs a readout (a key or a function) that gives one tensor with a row "
            f"per frame; got {describe_value(values)} from {describe_value(outputs)}."
        )
    return values.float() if values.dtype in _HALF_DTYPES else values


def apply_aggregate(level: Level, values: Tensor, term: Term) -> Tensor:
    """Pool the per-frame `values` into one prediction for each labelled row of `term`."""
    aggregate = level.aggregate
    mask = term.mask
    if aggregate is None or mask is None or term.scatter_index is None:
        return values
    if not values.is_floating_point() and not values.is_complex():
        values = values.float()
    padded = values.new_zeros(mask.shape[0] * mask.shape[1], *values.shape[1:])
    padded = padded.index_copy_(0, term.scatter_index, values).view(*mask.shape, *values.shape[1:])
    arguments = (padded, mask.clone())  # The mask belongs to a cached plan, so it must not be modified.
    parameters = aggregate.named_parameters() if isinstance(aggregate, nn.Module) else ()
    upcast = {name: parameter.float() for name, parameter in parameters if parameter.dtype in _HALF_DTYPES}
    pooled = functional_call(aggregate, upcast, arguments) if upcast else aggregate(*arguments)  # type: ignore[arg-type]
    if not isinstance(pooled, Tensor) or pooled.shape[:1] != mask.shape[:1]:
        raise InputError(
            f"Level {level.name!r}: aggregate must map values [N, L, ...] and mask [N, L] to [N, ...]; "
            f"got {describe_value(pooled)} from {describe_value(padded)}."
        )
    return pooled


def align_shapes(level: Level, prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return `prediction` and `target` with one shape and dtype, or raise. Class indices are unchanged."""
    if not level.align or level.target == "none":
        return prediction, target
    if target.dtype != prediction.dtype:
        if target.is_floating_point() or requires_float_target(level.loss):
            target = target.to(prediction.dtype) if prediction.is_floating_point() else target
        elif prediction.ndim > 1 and prediction.shape[1:] != (1,):
            return prediction, target  # `LossInspector` has verified that the loss reads class indices.
    if prediction.shape == target.shape:
        return prediction, target
    if prediction.shape == (*target.shape, 1):
        return prediction.squeeze(-1), target
    if target.shape == (*prediction.shape, 1):
        return prediction, target.squeeze(-1)
    raise create_shape_error(level, prediction.shape[1:], target.shape[1:])


def compute_loss(level: Level, prediction: Tensor, target: Tensor) -> Tensor:
    try:
        loss = level.loss(prediction) if level.target == "none" else level.loss(prediction, target)
    except IndexError as error:
        raise InputError(
            f"Level {level.name!r}: class indices must be below the number of outputs; "
            f"got {describe_value(target)} against {describe_value(prediction)}. {error}"
        ) from error
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise InputError(
            f"Level {level.name!r}: loss must return a scalar tensor, the mean over rows; "
            f"got {describe_value(loss)}."
        )
    return loss.reshape(()) if loss.ndim else loss


def compute_term_losses(
    levels: Sequence[Level],
    terms: Sequence[Term],
    outputs: Rows,
    targets: Sequence[Tensor],
    full_precision: AbstractContextManager[object],
    copy: bool = True,
) -> list[Tensor]:
    """Return the unweighted loss of each of `terms`.

    Args:
        terms: The terms of one step.
        outputs: The concatenated outputs of the step's calls.
        targets: The targets of each term.
        full_precision: The result of `disable_autocast`.
        copy: Whether `outputs` are used again, and so must not be modified in place.
    """
    term_losses = []
    for term, target in zip(terms, targets, strict=True):
        level = levels[term.level_index]
        values = apply_readout(level, outputs, term.gather_index, copy or len(terms) > 1)
        with full_precision:
            prediction = apply_aggregate(level, values, term)
            term_losses.append(compute_loss(level, *align_shapes(level, prediction, target)))
    return term_losses
