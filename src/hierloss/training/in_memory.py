"""Python objects in a config, such as the data frames, models and losses that `train_run` receives.

A config is stored as YAML, with a placeholder string for each such object.
"""

import copy
import sys
from collections.abc import Callable, Mapping
from typing import Any

_PLACEHOLDER_PREFIX = "<in memory: "


class Opaque:
    """Wrapper that passes `value` through OmegaConf and Hydra without a copy or an interpolation."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: dict[int, Any]) -> "Opaque":
        return self


class InstanceTarget:
    """A `_target_` that returns a deep copy of `instance`, so that folds do not share weights."""

    def __init__(self, instance: Any) -> None:
        self.instance = instance

    def __call__(self) -> Any:
        return copy.deepcopy(self.instance)


def map_leaves(node: Any, function: Callable[[Any], Any]) -> Any:
    """Return a copy of nested dicts, lists and tuples, with `function` applied to every other value."""
    if isinstance(node, dict):
        return {key: map_leaves(value, function) for key, value in node.items()}
    if type(node) in (list, tuple):
        return [map_leaves(value, function) for value in node]
    return function(node)


def is_primitive(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def unwrap_value(value: Any) -> Any:
    return value.value if isinstance(value, Opaque) else value


def is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_PLACEHOLDER_PREFIX)


def get_placeholder(value: Any) -> str:
    value = value.instance if isinstance(value, InstanceTarget) else value
    return f"{_PLACEHOLDER_PREFIX}{getattr(value, '__name__', type(value).__name__)}>"


def get_import_path(target: Any) -> str | None:
    """Return the dotted path by which another process can import the class or function `target`, if any."""
    module_name = getattr(target, "__module__", "__main__")
    name = getattr(target, "__qualname__", "")
    is_importable = module_name != "__main__" and getattr(sys.modules.get(module_name), name, None) is target
    return f"{module_name}.{name}" if is_importable else None


def replace_objects(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `config` with a placeholder for each Python object."""
    return map_leaves(config, lambda value: value if is_primitive(value) else get_placeholder(value))


def restore_objects(stored: Any, provided: Any) -> Any:
    """Return `stored` with each placeholder replaced by the value at the same key of `provided`, if any."""
    if isinstance(stored, dict) and isinstance(provided, Mapping):
        return {key: restore_objects(value, provided.get(key)) for key, value in stored.items()}
    has_placeholder = any(map(is_placeholder, stored if isinstance(stored, list) else [stored]))
    return provided if has_placeholder and provided is not None else stored
