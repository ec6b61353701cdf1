"""Typed options, and formatting helpers for error messages.

An option is declared once, as a field of a frozen dataclass. `parse_options` validates a value against the
field's annotation: `bool`, a `Literal`, or `Annotated[T, parser]`, where `parser(option, value)` returns a T.
"""

from __future__ import annotations

import dataclasses
import difflib
import math
import numbers
import os
import re
import typing
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from types import NoneType
from typing import Annotated, Any, Literal

from hierloss.errors import InputError

Names = str | int | Sequence[str | int] | None
"""One name or several. The command line parses a name such as ``3`` as an integer."""

INTERNAL = {"internal": True}
"""The metadata of a dataclass field that is not an option."""


def to_name_list(value: object) -> list[str]:
    """Convert None, one name or a sequence of names to a list of strings."""
    if value is None:
        return []
    return [str(name) for name in value] if is_list(value) else [str(value)]


def is_list(value: object) -> typing.TypeGuard[Sequence[Any]]:
    """Return whether ``value`` is a sequence other than a string."""
    return isinstance(value, Sequence) and not isinstance(value, str)


def normalize_unicode(text: str) -> str:
    """Normalize ``text`` to NFC for comparison. macOS stores accents as combining characters."""
    return unicodedata.normalize("NFC", text)


def get_natural_sort_key(name: str) -> list[int | str]:
    """Return a sort key that orders clip_2 before clip_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def format_items(items: Iterable[object], max_items: int = 20) -> str:
    """Format the first ``max_items`` of ``items`` for a message."""
    formatted = [repr(item) for item in items]
    return ", ".join(formatted[:max_items]) + (
        f" and {len(formatted) - max_items} more" if len(formatted) > max_items else ""
    )


def format_suggestion(name: object, choices: Iterable[str]) -> str:
    """Return a message suffix that lists ``choices``, and the closest match for ``name``."""
    choices = list(choices)
    folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).casefold(), folded, n=1, cutoff=0.5)
    prefix = f"Did you mean {folded[nearest[0]]!r}? " if nearest else ""
    return f"{prefix}Choose from {format_items(choices)}."


def check_choice(option: str, value: object, choices: Iterable[str]) -> None:
    if value not in (choices := list(choices)):
        raise InputError(f"{option} cannot be {value!r}. {format_suggestion(value, choices)}")


def check_count(option: str, value: object, minimum: int = 1) -> int:
    """Return ``value`` as an int, or raise `InputError` unless it is an integer of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{option} must be an integer of at least {minimum}, got {value!r}.")
    return int(value)


def _parse_positive_number(option: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"{option} must be a positive number, got {value!r}.")
    return value


def _parse_fraction(option: str, value: object) -> float:
    if not (isinstance(value, int | float) and 0 <= value <= 1):
        raise InputError(f"{option} must be from 0 to 1, got {value!r}.")
    return value


def _parse_text(option: str, value: object) -> str:
    if not isinstance(value, str | numbers.Real | os.PathLike):
        raise InputError(f"{option} must be a string, got {value!r}.")
    return str(value)


def _parse_name_list(option: str, value: object) -> list[str]:
    if value is None:
        return []
    return [_parse_text(option, name) for name in (value if is_list(value) else [value])]


Count = Annotated[int, check_count]
Seed = Annotated[int, partial(check_count, minimum=0)]
PositiveNumber = Annotated[float, _parse_positive_number]
Fraction = Annotated[float, _parse_fraction]
Text = Annotated[str, _parse_text]
NameList = Annotated[list[str], _parse_name_list]


def parse_options[T](options_type: type[T], prefix: str, section: object) -> T:
    """Validate the config ``section`` at the path ``prefix``, and return it as an ``options_type``."""
    annotations = _get_option_annotations(options_type)  # type: ignore[arg-type]
    if not isinstance(section, Mapping):
        raise InputError(
            f"{prefix} must be a mapping with keys among {format_items(annotations)}, got {section!r}."
        )
    check_option_names(section, options_type, prefix=prefix)
    return options_type(
        **{
            name: _parse_value(f"{prefix}.{name}", value, annotations[name])
            for name, value in section.items()
        }
    )


def check_option_names(section: Mapping[str, object], *option_types: type, prefix: str = "data") -> None:
    """Raise `InputError` for a key of ``section`` that none of ``option_types`` declares."""
    names = [name for options_type in option_types for name in _get_option_annotations(options_type)]
    for key in section:
        if key not in names:
            raise InputError(f"{prefix} has no option {key!r}. {format_suggestion(key, names)}")


def select_options(options_type: type, section: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of ``section`` that ``options_type`` declares."""
    return {name: section[name] for name in _get_option_annotations(options_type) if name in section}


def extract_options[T](options_type: type[T], section: Mapping[str, object]) -> T:
    """Parse the entries of the ``data`` config ``section`` that ``options_type`` declares."""
    return parse_options(options_type, "data", select_options(options_type, section))


@cache
def _get_option_annotations(options_type: Any) -> dict[str, Any]:
    annotations = typing.get_type_hints(options_type, include_extras=True)
    fields = dataclasses.fields(options_type)
    return {field.name: annotations[field.name] for field in fields if field.metadata != INTERNAL}


def _parse_value(option: str, value: object, annotation: Any) -> Any:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Annotated:
        return arguments[1](option, value)
    if len(arguments) == 2 and arguments[1] is NoneType:
        return None if value is None else _parse_value(option, value, arguments[0])
    if origin is Literal:
        check_choice(option, value, arguments)
    elif annotation is bool:
        if value not in (True, False):  # 0 and 1 are accepted too.
            raise InputError(f"{option} must be true or false, got {value!r}.")
        return bool(value)
    return value
