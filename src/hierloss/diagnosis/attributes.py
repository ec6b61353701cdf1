"""Enumeration of the tensors and modules that a model or a function references, with qualified names."""

import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform

_BUILTIN_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_MAX_CONTAINER_ITEMS = 256  # Bounds the cost of a data set that is stored in a list.
_SKIPPED_SCALAR_TYPES = {int, bool, str, type(None)}
_OPAQUE_TYPES = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.utils.data.DataLoader)


class Attribute(NamedTuple):
    """An attribute of the module ``owner`` that is neither a registered parameter nor a submodule."""

    path: str
    owner: nn.Module
    name: str
    value: Any


def iter_attributes(model: nn.Module) -> Iterator[Attribute]:
    """Yield the plain attributes and buffers of ``model`` and of its submodules."""
    for prefix, owner in model.named_modules():
        buffers = owner.named_buffers(recurse=False, remove_duplicate=False)
        for name, value in [*vars(owner).items(), *buffers]:
            # RNNBase caches its weights in a list, and refreshes that list before each forward pass.
            is_weight_cache = isinstance(owner, nn.RNNBase) and "flat_weight" in name
            if name not in _BUILTIN_MODULE_ATTRIBUTES and not is_weight_cache:
                yield Attribute(f"{prefix}.{name}" if prefix else name, owner, name, value)


def get_forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the forward hooks and pre-hooks of ``module``, for which torch has no public accessor."""
    values = (vars(module).get(name) for name in _BUILTIN_MODULE_ATTRIBUTES if "forward" in name)
    return [hook for hooks in values if isinstance(hooks, dict) for hook in hooks.values() if callable(hook)]


def iter_nested_values(
    path: str, value: Any, *, include_objects: bool = False, max_depth: int = 3
) -> Iterator[tuple[str, Any]]:
    """Yield the qualified name and value of each tensor, module, float and distribution in ``value``.

    Args:
        path: The qualified name of ``value``.
        value: The value to search. Modules and distributions are yielded without their contents.
        include_objects: Whether to search lambdas and object attributes, in addition to containers.
        max_depth: The number of nesting levels to search.
    """
    if type(value) is float or isinstance(value, nn.Module | Tensor) or is_distribution(value):
        yield path, value
    elif max_depth > 0 and type(value) not in _SKIPPED_SCALAR_TYPES:
        for item_path, item in list(islice(_iter_items(path, value, include_objects), _MAX_CONTAINER_ITEMS)):
            yield from iter_nested_values(
                item_path, item, include_objects=include_objects, max_depth=max_depth - 1
            )


def _iter_items(path: str, value: Any, include_objects: bool) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((f"{path}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | deque):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
    elif not include_objects or inspect.ismodule(value) or inspect.isclass(value):
        return
    elif inspect.isfunction(value) and value.__name__ == "<lambda>":
        yield from ((f"{path}.{name}", item) for name, item in get_referenced_variables(value, 0).items())
    elif not isinstance(value, _OPAQUE_TYPES):
        yield from ((f"{path}.{name}", item) for name, item in getattr(value, "__dict__", {}).items())


def is_distribution(value: object) -> bool:
    """Return whether ``value`` is a ``Distribution`` or a ``Transform`` that is not also a module."""
    return isinstance(value, Distribution | Transform) and not isinstance(value, nn.Module)


def iter_distribution_values(
    path: str, distribution: Distribution | Transform, ancestor_ids: frozenset[int] = frozenset()
) -> Iterator[tuple[str, Any]]:
    """Yield the named values in ``distribution``, and in its nested distributions at any depth."""
    ancestor_ids |= {id(distribution)}
    for name, attribute_value in list(vars(distribution).items()):
        for item_path, item in iter_nested_values(f"{path}.{name}", attribute_value, include_objects=True):
            yield item_path, item
            if is_distribution(item) and id(item) not in ancestor_ids:
                yield from iter_distribution_values(item_path, item, ancestor_ids)


def get_referenced_variables(function: Any, max_depth: int = 2) -> dict[str, Any]:
    """Return the closure variables, globals and bound arguments of ``function``, by name.

    The variables of the functions that it references are included, up to ``max_depth`` levels.
    """
    if isinstance(function, functools.partial):
        argument_names = getattr(getattr(function.func, "__code__", None), "co_varnames", ())
        bound_arguments = dict(zip(argument_names, function.args, strict=False))
        return {**get_referenced_variables(function.func, max_depth), **bound_arguments, **function.keywords}
    if inspect.ismethod(function):
        return {**get_referenced_variables(function.__func__, max_depth), "self": function.__self__}
    if not inspect.isfunction(function):
        return {"self": function}
    code = function.__code__
    variables = {name: function.__globals__[name] for name in code.co_names if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # The closure variable is unassigned.
            continue
    if max_depth > 0:
        for callee in list(filter(inspect.isfunction, variables.values())):
            variables = {**get_referenced_variables(callee, max_depth - 1), **variables}
    return variables
