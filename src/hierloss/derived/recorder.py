"""Recording of the torch calls with which a constructor computes tensors from parameters."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from hierloss.derived.conversions import (
    CONVERSION_METHODS,
    SIZE_METHODS,
    Conversion,
    analyze_conversion,
    is_literal,
)
from hierloss.derived.replay import RecordedCall, RecordedInput, collect_nested, map_nested
from hierloss.diagnosis.torch_calls import (
    get_call_name,
    is_in_place_call,
    normalize_arguments,
    uses_only_metadata,
)
from hierloss.diagnosis.torch_internals import get_base_tensor

_OPERATOR_NAMES = {
    func: name for name, func in vars(Tensor).items() if name.startswith("__") and callable(func)
}
_DYNAMIC_SHAPE_FUNCTIONS = {
    "nonzero",
    "argwhere",
    "masked_select",
    "unique",
    "unique_consecutive",
    "bincount",
}


class CallRecorder(TorchFunctionMode):
    """Records each torch call that depends on a parameter.

    Attributes:
        call_by_tensor: The last recorded call that returned or modified each tensor.
        conversions: The calls that converted a parameter-dependent tensor to a Python or NumPy value.
        conversion_by_call: For each call whose arguments may depend on a conversion, the last conversion.
    """

    def __init__(self) -> None:
        super().__init__()
        self.call_by_tensor = WeakIdKeyDictionary()
        self.conversions: list[Conversion] = []
        self.conversion_by_call: dict[RecordedCall, Conversion] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = normalize_arguments(args, kwargs)
        name = get_call_name(func)
        inputs = collect_nested((args, kwargs), Tensor)
        in_place = is_in_place_call(name, kwargs)
        value_inputs = inputs[1:] if uses_only_metadata(name) else inputs
        if not any(map(self._is_tracked, value_inputs)) or (in_place and _is_parameter(inputs[0])):
            return func(*args, **kwargs)

        recorded_args, recorded_kwargs = map_nested(self._get_record, (args, kwargs), Tensor)
        base = get_base_tensor(inputs[0]) if in_place else inputs[0]
        base_record = None if base is inputs[0] or _is_parameter(base) else self._get_record(base)
        result = func(*args, **kwargs)

        input_calls = collect_nested((recorded_args, recorded_kwargs), RecordedCall)
        has_dynamic_input = any(call.has_dynamic_shape for call in input_calls)
        method_name = name.strip("_")
        is_conversion = method_name in CONVERSION_METHODS or (
            method_name in SIZE_METHODS and has_dynamic_input
        )
        if is_conversion and (conversion := analyze_conversion(method_name, result)):
            self.conversions.append(conversion)
        has_dynamic_shape = has_dynamic_input or self._selects_by_value(name, args, inputs)
        may_use_conversion = self.conversions and not _has_only_literals((recorded_args, recorded_kwargs))
        grad_enabled = torch.is_grad_enabled() and getattr(func, "__module__", None) != "torch.nn.init"

        # Property getters and some operator wrappers cannot be pickled, so they are recorded by name.
        if func.__name__ == "__get__":
            func = getattr
            recorded_args = (recorded_args[0], name)
        elif func in _OPERATOR_NAMES:
            recorded_args = (recorded_args[0], _OPERATOR_NAMES[func], *recorded_args[1:])
            func = _call_operator
        for index, output in enumerate(inputs[:1] if in_place else collect_nested(result)):
            if isinstance(output, Tensor) and (in_place or all(output is not tensor for tensor in inputs)):
                call = RecordedCall(
                    func, recorded_args, recorded_kwargs, index, in_place, grad_enabled, has_dynamic_shape
                )
                self.call_by_tensor[output] = call
                if may_use_conversion:
                    self.conversion_by_call[call] = self.conversions[-1]
        if base_record is not None:  # A write to a view also modifies its base.
            view = inputs[0]
            layout = (tuple(view.shape), view.stride(), view.storage_offset())
            self.call_by_tensor[base] = RecordedCall(
                _write_view, (base_record, self.call_by_tensor[view], layout), {}
            )
        return result

    def _is_tracked(self, tensor: Tensor) -> bool:
        return tensor in self.call_by_tensor or tensor.requires_grad or isinstance(tensor, nn.Parameter)

    def _get_record(self, tensor: Tensor) -> RecordedInput | RecordedCall:
        if _is_parameter(tensor):
            return RecordedInput(tensor)
        return self.call_by_tensor.get(tensor) or RecordedInput(tensor, tensor.detach().clone())

    def _selects_by_value(self, name: str, args: tuple[Any, ...], inputs: list[Tensor]) -> bool:
        """Return whether the output shape of the call ``name`` depends on the values of a parameter."""
        if name == "__getitem__":
            return any(index.dtype == torch.bool and self._is_tracked(index) for index in inputs[1:])
        return name in _DYNAMIC_SHAPE_FUNCTIONS or (name == "where" and len(args) == 1)


def _has_only_literals(arguments: object) -> bool:
    """Return whether ``arguments`` contain no constant tensor, and no float that is not a literal."""
    numbers = collect_nested(arguments, float | complex | np.ndarray | np.generic)
    inputs = collect_nested(arguments, RecordedInput)
    return all(item.constant_value is None for item in inputs) and all(map(is_literal, numbers))


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.is_leaf and tensor.requires_grad)


def _call_operator(tensor: Tensor, name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(tensor, name)(*args, **kwargs)


def _write_view(base: Tensor, view: Tensor, layout: tuple[tuple[int, ...], tuple[int, ...], int]) -> Tensor:
    """Return a copy of ``base`` with ``view`` written at ``layout``: a shape, strides and an offset."""
    result = base.clone()
    result.as_strided(*layout).copy_(view)
    return result
