"""A module that is a proxy for the tensor that its ``forward()`` returns."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hierloss.diagnosis.torch_calls import get_call_name, is_in_place_call
from hierloss.errors import InputError

_BINARY_OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"]
_COMPARISON_OPERATORS = ["lt", "le", "gt", "ge", "eq", "ne"]
_UNARY_SPECIAL_METHODS = [
    "neg",
    "pos",
    "abs",
    "invert",
    "bool",
    "int",
    "float",
    "complex",
    "len",
    "array",
    "dlpack_device",
]
# These override the nn.Module methods, which would cast the sources in place.
_CAST_METHODS = ["to", "type", "float", "double", "half", "bfloat16", "cpu", "cuda", "xpu"]
_TENSOR_ATTRIBUTES = frozenset(name for name in dir(Tensor) if not name.startswith("_"))
_TENSOR_METHODS = frozenset(name for name in _TENSOR_ATTRIBUTES if callable(getattr(Tensor, name)))


class TensorLike(nn.Module):
    """Calls ``forward()`` whenever it is used in a torch function, an operator, indexing or a method."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call_function(func, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name not in _TENSOR_ATTRIBUTES:
            return super().__getattr__(name)
        if name.endswith("_"):
            raise _create_write_error(f"{name}()")
        if name in _TENSOR_METHODS:
            return partial(_call_method, name, self)
        value = self.forward()
        return _protect_view(getattr(value, name), value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("data", "grad", "requires_grad"):
            raise _create_write_error(f"assigning .{name}")
        super().__setattr__(name, value)

    def __getitem__(self, index: Any) -> Tensor:
        value = self.forward()
        return _protect_view(value[index], value)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise _create_write_error("item assignment")

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())  # type: ignore[operator]

    def __format__(self, spec: str) -> str:
        return format(self.forward(), spec) if spec else str(self)

    def __dlpack__(self, **options: Any) -> Any:
        # Without this method, torch.as_tensor would read a sequence of numbers and drop the gradient.
        value = self.forward()
        if value.requires_grad:
            raise InputError("converting a Derived would lose its gradient: call it, d(), to get the tensor")
        return value.__dlpack__(**options)

    __hash__ = nn.Module.__hash__
    __array_priority__ = Tensor.__array_priority__  # Makes `np.sqrt(2) * d` call __rmul__.


class ReadOnlyTensor(Tensor):
    """A view of a derived value, such as ``d.data`` or ``d[0]``. In-place operations on it raise."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(argument_type, TensorLike) for argument_type in types):
            return NotImplemented
        _check_no_write(func, args, kwargs or {})
        result = Tensor.__torch_function__(func, (), args, kwargs)
        if not args or not isinstance(args[0], ReadOnlyTensor) or isinstance(args[0], nn.Parameter):
            return result
        return result if func is Tensor.untyped_storage else _protect_view(result, args[0])

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


def _call_function(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    is_proxy_input = len(args) > 0 and isinstance(args[0], (TensorLike, ReadOnlyTensor))
    if (is_proxy_input or kwargs) and not torch.compiler.is_compiling():
        _check_no_write(func, args, kwargs)
    values = _evaluate_arguments(args)
    if kwargs:
        kwargs = dict(zip(kwargs, _evaluate_arguments(kwargs.values()), strict=True))
    result = func(*values, **kwargs)
    return _protect_view(result, values[0]) if is_proxy_input else result


def _call_method(name: str, derived: TensorLike, /, *args: Any, **kwargs: Any) -> Any:
    value = derived.forward()
    return _protect_view(getattr(value, name)(*args, **kwargs), value)


def _protect_view(result: Any, value: Tensor) -> Any:
    """Return ``result``, made read-only if it shares the storage of ``value``."""
    if torch.compiler.is_compiling():
        return result
    if type(result) is tuple:
        return tuple(_protect_view(part, value) for part in result)
    if isinstance(result, np.ndarray):
        result.flags.writeable = False
    try:
        shares_storage = type(result) is Tensor and result.untyped_storage() is value.untyped_storage()
    except (NotImplementedError, RuntimeError):  # Sparse tensors and tensors under vmap have no storage.
        return result
    return result.as_subclass(ReadOnlyTensor) if shares_storage else result


def _evaluate_arguments(values: Any) -> list[Any]:
    result = []
    for value in values:
        if isinstance(value, TensorLike):
            value = value.forward()
        elif type(value) in (list, tuple):
            value = type(value)(_evaluate_arguments(value))
        result.append(value)
    return result


def _check_no_write(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    name = get_call_name(func)
    in_place = is_in_place_call(name, kwargs) or name == "data="
    target = (args[0] if args else kwargs.get("tensor")) if in_place else kwargs.get("out")
    if isinstance(target, TensorLike | ReadOnlyTensor) and not isinstance(target, nn.Parameter):
        raise _create_write_error(f"{name}()")


def _create_write_error(action: str) -> InputError:
    return InputError(
        f"a Derived is recomputed on every use, so {action} would have no effect. "
        "Modify its .sources, or a copy: d().clone()"
    )


def _create_method(name: str) -> Callable[..., Any]:
    def forwarding_method(self: TensorLike, *args: Any, **kwargs: Any) -> Any:
        return _call_method(name, self, *args, **kwargs)

    return forwarding_method


def _create_operator(
    operator_function: Callable[[Any, Any], Any], *, reflected: bool = False
) -> Callable[..., Any]:
    def operator_method(self: TensorLike, other: Any) -> Any:
        if isinstance(other, TensorLike):
            other = other.forward()
        elif isinstance(other, nn.Module):  # `module in modules` compares modules by identity.
            return NotImplemented
        return (
            operator_function(other, self.forward())
            if reflected
            else operator_function(self.forward(), other)
        )

    return operator_method


for _name in [*_CAST_METHODS, *(f"__{name}__" for name in _UNARY_SPECIAL_METHODS)]:
    setattr(TensorLike, _name, _create_method(_name))
for _name in _BINARY_OPERATORS + _COMPARISON_OPERATORS:
    setattr(TensorLike, f"__{_name}__", _create_operator(getattr(operator, f"__{_name}__")))
for _name in _BINARY_OPERATORS:
    setattr(TensorLike, f"__r{_name}__", _create_operator(getattr(operator, f"__{_name}__"), reflected=True))
