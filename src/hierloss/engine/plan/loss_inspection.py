"""Inspection of a loss: whether it reads integer targets as classes, and the weight of each row in its mean.

For torch's built-in losses, as functions, partials or modules, both follow from the type and the arguments.
Any other loss is traced in a call without side effects.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hierloss.core.groups import BoolArray, FloatArray
from hierloss.core.level import Level, Loss
from hierloss.core.torch_internals import map_tree_leaves
from hierloss.engine.state_snapshot import StateSnapshot
from hierloss.errors import InputError
from hierloss.losses import binary_loss, ignore_nan

type PredictionSampler = Callable[[Level], Tensor | None]  # Returns one row of a level's predictions.

_DEFAULT_IGNORE_INDEX = -100
_MAX_TRACE_ROWS = 16
_NUMPY_FLOAT_DTYPES = {torch.float32, torch.float64}
_CROSS_ENTROPY_LOSSES = {F.cross_entropy, F.nll_loss}
_BINARY_LOSSES = {F.binary_cross_entropy, F.binary_cross_entropy_with_logits, binary_loss}
_REGRESSION_LOSSES = {F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.poisson_nll_loss}
_ELEMENTWISE_LOSSES = _BINARY_LOSSES | _REGRESSION_LOSSES
_FUNCTIONS_BY_MODULE: dict[type, Loss] = {
    nn.CrossEntropyLoss: F.cross_entropy,
    nn.NLLLoss: F.nll_loss,
    nn.BCELoss: F.binary_cross_entropy,
    nn.BCEWithLogitsLoss: F.binary_cross_entropy_with_logits,
    nn.MSELoss: F.mse_loss,
    nn.L1Loss: F.l1_loss,
    nn.SmoothL1Loss: F.smooth_l1_loss,
    nn.HuberLoss: F.huber_loss,
    nn.PoissonNLLLoss: F.poisson_nll_loss,
}
_CLASS_OPERATIONS = {"one_hot", "embedding", "multi_margin_loss", "multilabel_margin_loss", "ctc_loss"}
_INDEX_OPERATIONS = {
    "__getitem__",
    "__setitem__",
    "gather",
    "scatter",
    "index_select",
    "take_along_dim",
    "take",
}
_COMPARISON_OPERATIONS = {"eq", "ne", "lt", "le", "gt", "ge"}


def requires_float_target(loss: Loss) -> bool:
    """Return whether `loss` is a built-in element-wise loss, whose integer targets must be converted."""
    loss = _unwrap_loss(loss)
    functions = [function for cls, function in _FUNCTIONS_BY_MODULE.items() if isinstance(loss, cls)]
    function = functions[0] if functions else getattr(loss, "func", loss)
    return any(function is candidate for candidate in _ELEMENTWISE_LOSSES)


def create_shape_error(
    level: Level, prediction_shape: tuple[int, ...], target_shape: tuple[int, ...]
) -> InputError:
    return InputError(
        f"Level {level.name!r}: a row's prediction and target must have the same shape, or the loss would "
        f"broadcast them; got {list(prediction_shape)} and {list(target_shape)}. Class indices must be "
        "integers. If the loss expects these shapes, as survival and quantile losses do, pass align=False."
    )


@dataclass
class _CrossEntropyArguments:
    """The arguments that determine the denominator of a mean cross-entropy."""

    target: Tensor
    weight: Tensor | None
    ignore_index: int

    def get_row_weights(self, row_count: int) -> Tensor | None:
        """Return the weight of each of `row_count` rows, or None if all are 1."""
        target = self.target
        if target.is_floating_point() or not target.numel() or target.numel() % row_count:
            return None
        element_weights = target != self.ignore_index
        if self.weight is not None:
            class_weights = self.weight.detach().to(target.device)
            element_weights = element_weights * class_weights[target.long().clamp(0, len(class_weights) - 1)]
        row_weights = element_weights.reshape(row_count, -1).cpu().sum(1, dtype=torch.float64)
        return None if (row_weights == 1).all() else row_weights


class LossInspector:
    """Determines how the loss of `level` uses its target.

    In all methods, `target` has shape `[B * G, ...]`, and `mask [B, G]` marks its labelled rows.
    """

    def __init__(self, level: Level) -> None:
        self.level = level
        self._has_unknown_weights = False
        self._inspection_error: str | None = None  # An error that a call on real targets did not reproduce.
        self._identified_loss: Loss | None = None
        self._builtin_function: Loss | None = None  # The function that `_identified_loss` is equivalent to.
        self._traces: dict[Hashable, _TargetTracer] = {}  # By dtype and shape of a target row.

    def find_missing_elements(self, target: Tensor, mask: BoolArray, sample: PredictionSampler) -> BoolArray:
        """Return True for the elements of `target` that are NaN or an ignored class index."""
        if target.dtype in _NUMPY_FLOAT_DTYPES and target.is_cpu:
            return np.isnan(target.numpy())  # Several times faster than torch for a small batch.
        if target.is_floating_point() or target.is_complex():
            return target.isnan().numpy(force=True)
        function, arguments = self._identify_loss()
        values = target.numpy(force=True).astype(np.int64, copy=False)
        uses_classes = function not in _REGRESSION_LOSSES
        if function is None:
            uses_classes = self._get_cached_trace(target, mask, sample).uses_classes
            if not uses_classes and {*np.unique(values[mask.ravel()])} == {_DEFAULT_IGNORE_INDEX, 0, 1}:
                raise InputError(
                    f"targets[{self.level.name!r}] holds only 0, 1 and -100, which may be a value or mean "
                    "'no label'. Give the targets as floats, with NaN for a row without a label."
                )
        if not uses_classes:
            return np.zeros(1, bool)
        return (values == _DEFAULT_IGNORE_INDEX) | (
            values == arguments.get("ignore_index", _DEFAULT_IGNORE_INDEX)
        )

    def get_row_weights(
        self, target: Tensor, mask: BoolArray, sample: PredictionSampler
    ) -> FloatArray | None:
        """Return the weight of each row in the loss's mean, as `[B, G]`, or None if all are 1."""
        weight_method = getattr(self.level.loss, "row_weights", None)
        if isinstance(self.level.loss, ignore_nan) and not target.is_floating_point():
            weight_method = None
        function, arguments = self._identify_loss()
        if weight_method is None and function in _ELEMENTWISE_LOSSES:
            return None
        if not (row_count := int(np.count_nonzero(mask))):
            return None
        weights: Tensor | None = None
        if weight_method is not None:
            weights = self._validate_row_weights(weight_method(_select_labelled(target, mask)), row_count)
        elif function in _CROSS_ENTROPY_LOSSES:
            class_weights = arguments.get("weight")
            if not target.is_floating_point() and (class_weights is not None or target.ndim > 1):
                ignore_index = arguments.get("ignore_index", _DEFAULT_IGNORE_INDEX)
                cross_entropy = _CrossEntropyArguments(
                    _select_labelled(target, mask), class_weights, ignore_index
                )
                weights = cross_entropy.get_row_weights(row_count)
        elif function is None and self._get_cached_trace(target, mask, sample).cross_entropies:
            trace = self._trace_loss(_select_labelled(target, mask), sample)
            weights = self._merge_row_weights(trace.cross_entropies, row_count)
        if weights is None:
            return None
        row_weights = np.zeros(mask.shape)
        row_weights[mask] = weights.numpy(force=True)
        return row_weights

    def check_weights_known(self) -> None:
        """Raise if the row weights are unknown. A step on a subset of the batch's rows needs them."""
        if self._inspection_error:
            raise InputError(
                f"Level {self.level.name!r}: loss raised {self._inspection_error} when it was called with "
                "repeated rows, so hierloss cannot check whether it weights its rows. Give the loss a method "
                "row_weights(target) that returns each row's weight, or ones for an unweighted mean."
            )
        if self._has_unknown_weights:
            raise InputError(
                f"Level {self.level.name!r}: loss divides by custom weights, or by several sets of class "
                "weights, which would cancel in a step on few rows. Give the loss a method "
                "row_weights(target) that returns each row's weight, or use one level for each mean."
            )

    def _identify_loss(self) -> tuple[Loss | None, dict[str, Any]]:
        """Return the built-in function that the loss equals, or None, and its cross-entropy arguments."""
        loss = _unwrap_loss(self.level.loss)
        if self._identified_loss is not loss:
            function = _FUNCTIONS_BY_MODULE.get(type(loss)) or (
                loss.func if isinstance(loss, partial) else loss
            )
            is_builtin = any(
                function is builtin for builtin in (*_CROSS_ENTROPY_LOSSES, *_ELEMENTWISE_LOSSES)
            )
            self._identified_loss = loss
            self._builtin_function = function if is_builtin else None
        if self._builtin_function not in _CROSS_ENTROPY_LOSSES:
            return self._builtin_function, {}
        if isinstance(loss, nn.Module):
            return self._builtin_function, {"weight": loss.weight, "ignore_index": loss.ignore_index}
        return self._builtin_function, getattr(loss, "keywords", {})

    def _get_cached_trace(self, target: Tensor, mask: BoolArray, sample: PredictionSampler) -> _TargetTracer:
        """Trace the loss on a few rows, once for each dtype and row shape of `target`."""
        key = target.dtype, target.shape[1:]
        if key in self._traces:
            return self._traces[key]
        labelled_target = _select_labelled(target, mask)
        is_integer = not target.is_floating_point()
        if is_integer and target.dtype.is_signed:
            labelled_target = labelled_target.masked_fill(labelled_target == _DEFAULT_IGNORE_INDEX, 0)
        target = labelled_target[:_MAX_TRACE_ROWS]
        trace = self._trace_loss(target, sample)
        prediction = sample(self.level) if len(target) else None
        if prediction is None:
            return trace
        prediction_shape = prediction.shape[1:]
        target_shape = target.shape[1:]
        is_aligned = prediction_shape in (target_shape, (*target_shape, 1), target_shape[:-1])
        if self.level.align and is_integer and not is_aligned:
            if (trace.broadcasts or trace.has_failed) and not trace.uses_classes:
                raise create_shape_error(self.level, prediction_shape, target_shape)
            trace.uses_classes = True
            if prediction_shape and not target_shape:
                target = torch.arange(min(prediction_shape[0], _MAX_TRACE_ROWS)).to(target)
        if not trace.cross_entropies and not hasattr(self.level.loss, "row_weights"):
            self._inspect_weights(prediction, target, labelled_target)
        self._traces[key] = trace
        return trace

    def _trace_loss(self, target: Tensor, sample: PredictionSampler) -> _TargetTracer:
        prediction = sample(self.level) if len(target) else None
        target = target.clone()
        tracer = _TargetTracer(target, indexing_implies_classes=self.level.align)
        if prediction is None:
            tracer.uses_classes = True
        else:
            with suppress(Exception), self._isolate_loss(target.device), tracer:
                self._call_loss(_repeat_prediction(prediction, len(target)), target)
        return tracer

    def _inspect_weights(self, prediction: Tensor, target: Tensor, labelled_target: Tensor) -> None:
        """Record whether the loss has custom weights, or whether its errors prevent that check.

        The targets are compared one row at a time. A loss may need several rows or several classes, so the
        second attempt adds all of `target` to each row.
        """
        for context in (target[:0], target):
            try:
                with self._isolate_loss(target.device), warnings.catch_warnings(action="ignore"):
                    self._has_unknown_weights |= self._is_weighted_mean(prediction, target, context)
                return
            except Exception as error:
                message = repr(error)
        # If the loss also fails on the real targets, the training step raises that error.
        with suppress(Exception), self._isolate_loss(target.device):
            self._call_loss(_repeat_prediction(prediction, len(labelled_target)), labelled_target).item()
            self._inspection_error = message

    def _is_weighted_mean(self, prediction: Tensor, target: Tensor, context: Tensor) -> bool:
        """Return whether the loss is a mean with unequal weights that depend only on `target`."""
        blocks = [torch.cat([context, *[row] * max(len(context), 1)]) for row in target.split(1)]
        prediction = _repeat_prediction(prediction, len(blocks[0]))
        for block in blocks[1:]:
            if (weight := self._estimate_first_weight(prediction, blocks[0], block)) is not None:
                other_weight = self._estimate_first_weight(prediction * 0.5 + 0.3, blocks[0], block)
                return other_weight is not None and abs(other_weight - weight) < 1e-4
        return False

    def _estimate_first_weight(self, prediction: Tensor, *targets: Tensor) -> float | None:
        """Return the normalized weight of the first of two `targets`, which have equal row counts.

        Return None if the weight is 0.5, or if the loss on a duplicated first target is not a weighted mean.
        """
        first, second, combined, duplicated = (
            self._call_loss(
                torch.cat([prediction] * len(indices)), torch.cat([targets[index] for index in indices])
            ).item()
            for indices in ([0], [1], [0, 1], [0, 0, 1])
        )
        if abs(first - second) <= 0.01 * max(abs(first), abs(second)):
            return None
        weight = (combined - second) / (first - second)
        duplicated_weight = (duplicated - second) / (first - second)
        if 0.02 < abs(weight - 0.5) <= 0.5 and abs(duplicated_weight - 2 * weight / (1 + weight)) < 1e-4:
            return weight
        return None

    def _call_loss(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Call the loss with the gradient requirement, shapes and dtypes of a training step."""
        prediction = prediction.detach().requires_grad_(prediction.is_floating_point()).clone()
        if self.level.align:
            if prediction.is_floating_point() and target.is_floating_point():
                target = target.to(prediction.dtype)
            if prediction.shape == (*target.shape, 1):
                prediction = prediction.squeeze(-1)
            elif target.shape == (*prediction.shape, 1) and (
                prediction.ndim == 1 or target.is_floating_point()
            ):
                target = target.squeeze(-1)
        return self.level.loss(prediction, target)

    @contextmanager
    def _isolate_loss(self, device: torch.device) -> Iterator[None]:
        """Undo the side effects of loss calls."""
        with StateSnapshot([self.level], [device]), torch.enable_grad():
            yield

    def _merge_row_weights(
        self, cross_entropies: list[_CrossEntropyArguments], row_count: int
    ) -> Tensor | None:
        candidates = [
            weights
            for arguments in cross_entropies
            if (weights := arguments.get_row_weights(row_count)) is not None
        ]
        self._has_unknown_weights |= not all(
            torch.equal(candidates[0], weights) for weights in candidates[1:]
        )
        return candidates[0] if candidates else None

    def _validate_row_weights(self, weights: object, row_count: int) -> Tensor:
        if not (isinstance(weights, Tensor) and weights.shape == (row_count,) and (weights >= 0).all()):
            raise InputError(
                f"Level {self.level.name!r}: the loss's row_weights must return a number >= 0 for each of "
                f"the {row_count} rows; got {weights!r}."
            )
        return weights.cpu().double()


def _unwrap_loss(loss: Loss) -> Loss:
    return loss.loss if isinstance(loss, ignore_nan) else loss


def _repeat_prediction(prediction: Tensor, row_count: int) -> Tensor:
    """Repeat the single row `prediction`, scaled by up to 1%, because a loss may reject constant rows."""
    scales = torch.linspace(1, 0.99 if prediction.is_floating_point() else 1, row_count).to(prediction)
    return prediction * scales.view(-1, *[1] * (prediction.ndim - 1))


def _select_labelled(target: Tensor, mask: BoolArray) -> Tensor:
    return target.index_select(0, torch.from_numpy(np.flatnonzero(mask)).to(target.device))


class _TargetTracer(TorchFunctionMode):
    """Tracks `target`, and the tensors derived from it, through the torch calls of a loss.

    Attributes:
        uses_classes: The target was used as a class index.
        cross_entropies: The arguments of each mean cross-entropy that received it.
        broadcasts: An operation broadcast it against a larger tensor.
        has_failed: The loss raised an exception.
    """

    def __init__(self, target: Tensor, indexing_implies_classes: bool) -> None:
        super().__init__()
        self.uses_classes = False
        self.cross_entropies: list[_CrossEntropyArguments] = []
        self.broadcasts = False
        self.has_failed = False
        self._indexing_implies_classes = indexing_implies_classes
        self._tracked_tensors = {id(target): target}

    def __exit__(self, *exception_info: Any) -> None:
        self.has_failed = exception_info[0] is not None
        self._tracked_tensors = {}
        super().__exit__(*exception_info)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = _flatten_tensors([*args, *kwargs.values()])
        tracked = [tensor for tensor in inputs if id(tensor) in self._tracked_tensors]
        if not tracked:
            return func(*args, **kwargs)
        if func in _CROSS_ENTROPY_LOSSES:
            bound = inspect.signature(func).bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.arguments["reduction"] == "mean":
                values = [bound.arguments[key] for key in ("target", "weight", "ignore_index")]
                self.cross_entropies.append(_CrossEntropyArguments(*values))

        name = getattr(func, "__name__", "")
        integers = [tensor for tensor in tracked if tensor.dtype in (torch.int64, torch.int32)]
        has_untracked_input = len(tracked) < len(inputs)
        takes_classes = func in _CROSS_ENTROPY_LOSSES or name in _CLASS_OPERATIONS
        is_indexing = bool({name, name.rstrip("_")} & _INDEX_OPERATIONS) and any(
            tensor is not inputs[0] for tensor in integers
        )
        compares_with_classes = (
            name.strip("_") in _COMPARISON_OPERATIONS
            and has_untracked_input
            and bool(integers)
            and not any(tensor.is_floating_point() for tensor in inputs)
        )
        if takes_classes or func in _BINARY_LOSSES:
            self.uses_classes = True
        if self._indexing_implies_classes and (is_indexing or compares_with_classes):
            self.uses_classes = True
        if takes_classes or is_indexing:  # On a GPU, an index that is out of range would abort the process.
            zeros = {id(tensor): torch.zeros_like(tensor) for tensor in integers}
            args, kwargs = map_tree_leaves(lambda value: zeros.get(id(value), value), (args, kwargs))

        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and has_untracked_input and not is_indexing:
            self.broadcasts |= result.numel() > max(tensor.numel() for tensor in tracked)
        self._tracked_tensors |= {id(tensor): tensor for tensor in _flatten_tensors([result])}
        return result


def _flatten_tensors(values: list[Any]) -> list[Tensor]:
    sequences = (value if isinstance(value, tuple | list) else [value] for value in values)
    return [item for sequence in sequences for item in sequence if isinstance(item, Tensor)]
