"""Check a config's values against the type annotations of their targets.

torch and Lightning store many arguments unchecked, so a value of the wrong type would fail during training
or be treated as true. Only their targets and hierloss's are checked: a user's annotations may be imprecise.
"""

import collections.abc
import inspect
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from hierloss.errors import InputError
from hierloss.training.config import Config
from hierloss.training.in_memory import is_primitive
from hierloss.training.instantiation import get_target

#: The targets of the config nodes that have no `_target_`.
IMPLIED_TARGETS = {"loader": "hierloss.data.ClipLoader", "checkpoint": "hierloss.lightning.Checkpoints"}
_CHECKED_PACKAGES = ("torch.", "lightning.", "hierloss.")
_CHECKED_GROUPS = (
    "data",
    "model",
    "optimizer",
    "scheduler",
    "trainer",
    "strategy",
    "logger",
    "callbacks",
    "augment",
)
#: Arguments that must be positive, although their targets accept 0 or less.
_POSITIVE_ARGUMENTS = {
    "scheduler": ("step_size", "T_max", "total_batches", "gamma"),
    "model": ("hidden", "channels", "layers", "heads", "outputs"),
}
_TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    dict: "a mapping",
    Mapping: "a mapping",
}
_LIST_DESCRIPTIONS = {
    int: "a list of integers, such as [8,16]",
    float: "a list of numbers, such as [0.1,0.5]",
}
_LIST_TYPES = (list, tuple, collections.abc.Sequence, collections.abc.Iterable)


def check_argument_types(config: Config) -> None:
    """Raise `InputError` for the first value whose type its target does not declare."""
    for group in _CHECKED_GROUPS:
        _check_node(group, config[group])
    for group, target in IMPLIED_TARGETS.items():
        arguments = {key: value for key, value in config[group].items() if value is not None}
        _check_node(group, {"_target_": target, **arguments})


def _check_node(name: str, node: Any) -> None:
    if not isinstance(node, Mapping):
        return
    annotations = _get_annotations(name, node)
    for key, value in node.items():
        description = _describe_type(annotations.get(key))
        if isinstance(value, Mapping) and ("_target_" in value or not description):
            _check_node(f"{name}.{key}", value)
        elif description and not _matches_type(value, annotations[key]):
            raise InputError(f"{name}.{key} must be {description}, got {value!r}")
        elif description and key in _POSITIVE_ARGUMENTS.get(name, ()):
            elements = value if isinstance(value, list) else [value]
            if any(element is not None and element <= 0 for element in elements):
                raise InputError(f"{name}.{key} must be above 0, got {value!r}")


def _get_annotations(name: str, node: Mapping[str, Any]) -> dict[str, Any]:
    if not str(node.get("_target_")).startswith(_CHECKED_PACKAGES):
        return {}
    target = get_target(name, node)
    try:
        # torch imports the names of `collections.abc` only under TYPE_CHECKING.
        parameters = inspect.signature(target, eval_str=True, locals=vars(collections.abc)).parameters
    except (AttributeError, NameError, TypeError, ValueError):  # A builtin, or an undefined annotation.
        return {}
    return {
        key: parameter.annotation
        for key, parameter in parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD
    }


def _iterate_union(annotation: Any) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Yield the class and the type arguments of each member of the union `annotation`."""
    if isinstance(annotation, typing.TypeAliasType):
        yield from _iterate_union(annotation.__value__)
    elif typing.get_origin(annotation) in (typing.Union, types.UnionType):
        for member in typing.get_args(annotation):
            yield from _iterate_union(member)
    else:
        yield typing.get_origin(annotation) or annotation, typing.get_args(annotation)


def _matches_type(value: Any, annotation: Any) -> bool:
    if not (is_primitive(value) or isinstance(value, list | Mapping)):
        return True  # A Python object from `train_run`.
    return any(_matches_member(value, *member) for member in _iterate_union(annotation))


def _matches_member(value: Any, origin: Any, type_arguments: tuple[Any, ...]) -> bool:
    if origin is bool:
        return value in (True, False, None)
    if origin in (int, float):
        return type(value) is int or (type(value) is float and (origin is float or value.is_integer()))
    if origin is str:  # The command line parses a name such as 3 as a number.
        return isinstance(value, str | int | float)
    if origin is typing.Literal:
        return value in type_arguments
    if origin in _LIST_TYPES:
        element_types = [argument for argument in type_arguments if argument is not ...] or [Any]
        return isinstance(value, list) and all(
            any(_matches_type(element, element_type) for element_type in element_types) for element in value
        )
    if origin is type(None):
        return value is None
    return origin is Any or isinstance(value, Mapping)  # Any other object is a config node.


def _describe_type(annotation: Any) -> str:
    """Describe the values of type `annotation` that a config can contain. Return "" if there are none."""
    descriptions: list[str] = []
    for origin, type_arguments in _iterate_union(annotation):
        if origin is typing.Literal:
            descriptions += map(str, type_arguments)
        elif origin in _LIST_TYPES:
            element_type = next(_iterate_union(type_arguments[0]))[0] if type_arguments else None
            descriptions.append(_LIST_DESCRIPTIONS.get(element_type, "a list"))  # type: ignore[arg-type]
        elif origin in _TYPE_DESCRIPTIONS:
            descriptions.append(_TYPE_DESCRIPTIONS[origin])
    if _TYPE_DESCRIPTIONS[float] in descriptions:
        descriptions = [text for text in descriptions if text != _TYPE_DESCRIPTIONS[int]]
    descriptions = list(dict.fromkeys(descriptions))
    return " or ".join(filter(None, [", ".join(descriptions[:-1]), *descriptions[-1:]]))
