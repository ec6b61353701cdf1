"""Snapshots of module state and random state, for replaying a call or undoing its side effects.

A snapshot covers what its roots hold through attributes: buffers, tensors, arrays, numbers, containers and
plain data objects. It never follows a function or a class, so it neither reads nor writes globals, closures
or class attributes.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from operator import is_
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hierloss.core import torch_internals
from hierloss.engine import random_state

_SCALAR_TYPES = {bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size}
_CONTAINER_TYPES = (OrderedDict, dict, list, set, deque, tuple)
_CODE_TYPES = (type, ModuleType, FunctionType, MethodType, BuiltinFunctionType, partial)
_DATA_TYPES = (*_SCALAR_TYPES, *_CONTAINER_TYPES, *_CODE_TYPES, Tensor, np.ndarray, np.generic)
INTEGER_DTYPE_BY_ITEMSIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_DATA_OBJECT_ELEMENTS = 4096  # A larger attribute of a data object is treated as a constant.
_MAX_FROZEN_PARAMETER_ELEMENTS = 2**20  # A larger frozen parameter is treated as a constant.


class ValueSnapshot:
    """Copies of the mutable values under `roots`. As a context manager, it restores them on exit.

    Values are restored in place, so every reference to a tensor or a container stays valid.

    Args:
        roots: Modules, optimizers, tensors, data objects, or containers of these.
        previous: An earlier snapshot, whose copies are shared where a value has not changed.
        exclude: Objects that are not traversed.
        keep_graphs: Whether a tensor attribute is saved with its autograd graph, which may be large.
        include_parameters: Whether to save all parameters. By default only small frozen ones are saved.
    """

    def __init__(
        self,
        roots: Iterable[object],
        *,
        previous: ValueSnapshot | None = None,
        exclude: Iterable[object] = (),
        keep_graphs: bool = True,
        include_parameters: bool = False,
    ) -> None:
        previous_entries = previous._entries if previous else {}
        self._entries: dict[int, tuple[Any, Any]] = {}  # (object, copy of its contents), by object id.
        for value in find_mutable_values(roots, exclude, include_parameters):
            entry = previous_entries.get(id(value))
            if entry is None or not _is_unchanged(*entry):
                entry = value, _copy_contents(value, keep_graphs)
            self._entries[id(value)] = entry

    def get_saved_tensor(self, tensor: Tensor) -> Tensor | None:
        """Return the saved copy of `tensor`, or None if the snapshot does not cover it."""
        entry = self._entries.get(id(tensor))
        return entry[1] if entry else None

    def get_changed_tensors(self) -> list[Tensor]:
        """Return the tensors whose values differ from their saved copies."""
        entries = self._entries.values()
        return [
            value for value, copy in entries if isinstance(value, Tensor) and not _is_unchanged(value, copy)
        ]

    def get_changed_container_ids(self) -> set[int]:
        """Return the ids of the containers and arrays whose contents differ from their saved copies."""
        return {
            value_id
            for value_id, (value, copy) in self._entries.items()
            if not isinstance(value, Tensor) and not _is_unchanged(value, copy)
        }

    def restore_state(self, container_ids: Collection[int] | None = None) -> None:
        """Restore all tensors, and the containers in `container_ids` (default: all)."""
        for value_id, (value, copy) in self._entries.items():
            if isinstance(value, Tensor):
                _restore_tensor(value, copy)
            elif (container_ids is None or value_id in container_ids) and not _is_unchanged(value, copy):
                _restore_container(value, copy)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore_state()


class StateSnapshot(ValueSnapshot):
    """A `ValueSnapshot` that also covers the global random generators, including those of `devices`."""

    def __init__(
        self,
        roots: Iterable[object],
        devices: Sequence[torch.device],
        *,
        previous: StateSnapshot | None = None,
        **options: Any,
    ) -> None:
        super().__init__(roots, previous=previous, **options)
        self._devices = devices
        self._random_states: dict[str, Any] = random_state.get_random_states(devices)
        if previous:
            for name, state in previous._random_states.items():
                if name in self._random_states and random_state.is_same_state(
                    state, self._random_states[name]
                ):
                    self._random_states[name] = state

    def restore_state(self, container_ids: Collection[int] | None = None) -> None:
        super().restore_state(container_ids)
        random_state.set_random_states(self._random_states, self._devices)


class BufferSnapshot(ValueSnapshot):
    """A snapshot of the buffers of `modules`. A buffer replaced by another shape is a cache, and is kept."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._buffers = [
            (module, name, buffer)
            for module in modules
            for name, buffer in torch_internals.get_direct_buffers(module)
        ]
        super().__init__(buffer for *_, buffer in self._buffers)

    def restore_state(self, container_ids: Collection[int] | None = None) -> None:
        super().restore_state()
        for module, name, buffer in self._buffers:
            current = getattr(module, name)
            if current is not buffer and getattr(current, "shape", None) == buffer.shape:
                setattr(module, name, buffer)


def find_mutable_values(
    roots: Iterable[object], exclude: Iterable[object] = (), include_parameters: bool = False
) -> list[Any]:
    """Return the containers, arrays and tensors that `roots` hold, directly or indirectly."""
    mutable_values: list[Any] = []
    visited_ids = {*map(id, exclude)}
    module_values: list[Any] = [*roots]
    data_object_values: list[Any] = []
    # Modules are traversed first, because their values have no size limit.
    for stack, max_size in ((module_values, np.inf), (data_object_values, _MAX_DATA_OBJECT_ELEMENTS)):
        while stack:
            value = stack.pop()
            if type(value) in _SCALAR_TYPES or id(value) in visited_ids:
                continue
            visited_ids.add(id(value))
            if isinstance(value, _CONTAINER_TYPES):
                items = _get_items(value)
                if len(items) <= max_size:
                    stack += items.values() if isinstance(items, dict) else items
                    if not isinstance(value, tuple):
                        mutable_values.append(value)
            elif isinstance(value, Tensor):
                if _is_mutable_tensor(value, include_parameters) and value.numel() <= max_size:
                    mutable_values.append(value)
            elif type(value) is np.ndarray:
                if value.size <= max_size and value.flags.writeable:
                    mutable_values.append(value)
            elif isinstance(value, torch.jit.ScriptModule):  # Its contents are not in `vars`.
                mutable_values.append(value)
                stack += [*value.children(), *value.parameters(recurse=False), *_get_items(value).values()]
            elif type(value) in (nn.RNN, nn.GRU, nn.LSTM):  # Their other attributes cache the last weights.
                stack += [attribute for attribute in vars(value).values() if isinstance(attribute, dict)]
            elif isinstance(value, nn.Module | Optimizer):
                stack.append(vars(value))
            elif _is_data_object(value):
                data_object_values.append(vars(value))
    return mutable_values


def _is_data_object(value: object) -> bool:
    """Return whether all attributes of `value` are data or functions, as in a dataclass or a running mean.

    An object that refers to other kinds of object, such as a logger, a queue or a trainer, is a service that
    the model uses, and not part of its state.
    """
    attributes = None if isinstance(value, _CODE_TYPES) else getattr(value, "__dict__", None)
    return type(attributes) is dict and all(isinstance(item, _DATA_TYPES) for item in attributes.values())


def _is_mutable_tensor(tensor: Tensor, include_parameters: bool) -> bool:
    if is_lazy(tensor) or tensor.is_nested or tensor.is_meta or tensor.is_inference():
        return False
    if tensor.requires_grad:
        return include_parameters and tensor.is_leaf
    if include_parameters or not isinstance(tensor, nn.Parameter):
        return True
    return type(tensor) is nn.Parameter and tensor.numel() <= _MAX_FROZEN_PARAMETER_ELEMENTS


def _get_builtin_type(container: object) -> Any:
    """Return the built-in base class of `container`. Overrides in a subclass may transform the items."""
    return next(base for base in _CONTAINER_TYPES if isinstance(container, base))


def _get_items(container: Any) -> Any:
    """Return the stored items of `container` as a built-in collection, which may be `container` itself."""
    if type(container) in _CONTAINER_TYPES:
        return container
    if isinstance(container, nn.Module):
        return dict(container.named_buffers(recurse=False))
    if isinstance(container, dict):
        return dict(dict.items(container))
    return [*_get_builtin_type(container).__iter__(container)]


def _copy_contents(value: Any, keep_graphs: bool) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    items = _get_items(value)
    if not isinstance(items, dict):
        return list(items)
    if keep_graphs:
        return dict(items)
    return {
        key: item.detach() if isinstance(item, Tensor) and item.grad_fn else item
        for key, item in items.items()
    }


def _is_unchanged(value: Any, copy: Any) -> bool:
    if isinstance(value, Tensor):
        is_dense = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
        return is_dense and value.shape == copy.shape and _is_bitwise_equal(value.detach(), copy)
    if isinstance(value, np.ndarray):
        return value.tobytes() == copy.tobytes()
    items = _get_items(value)
    if isinstance(copy, dict):
        return items.keys() == copy.keys() and all(map(is_, items.values(), copy.values()))
    return len(items) == len(copy) and all(map(is_, items, copy))


def _is_bitwise_equal(first: Tensor, second: Tensor) -> bool:
    """Compare like `torch.equal`, except that NaN equals NaN."""
    if first.is_floating_point() and first.dtype == second.dtype:
        first = first.view(INTEGER_DTYPE_BY_ITEMSIZE[first.itemsize])
        second = second.view(first.dtype)
        if first.is_cpu and second.is_cpu:
            return bool((first.numpy() == second.numpy()).all())  # NumPy is faster than torch here.
    return torch.equal(first, second)


def _restore_tensor(tensor: Tensor, copy: Tensor) -> None:
    """Write through `.data`, because live graphs that saved `tensor` would reject a version change."""
    if tensor.is_cpu and _is_unchanged(tensor, copy):  # Its memory may be read-only.
        return
    if tensor.shape == copy.shape and tensor.layout == torch.strided and 0 not in tensor.stride():
        tensor.data.copy_(copy)
    else:
        tensor.data = copy.clone()


def _restore_container(container: Any, copy: Any) -> None:
    if isinstance(container, np.ndarray):
        container[...] = copy
    elif isinstance(copy, dict):
        if isinstance(container, nn.Module):
            set_item: Any = setattr
            delete_item: Any = delattr
        else:
            set_item = _get_builtin_type(container).__setitem__
            delete_item = _get_builtin_type(container).__delitem__
        items = _get_items(container)
        for key in items.keys() - copy.keys():
            delete_item(container, key)
        for key, item in copy.items():
            if key not in items or items[key] is not item:
                set_item(container, key, item)
    else:
        builtin_type = _get_builtin_type(container)
        builtin_type.clear(container)
        add_items = set.update if builtin_type is set else builtin_type.extend
        add_items(container, copy)
