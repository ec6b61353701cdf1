"""Matching of class names across tables, and splitting of cells that list several tags."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

from hierloss.data.options import format_items, normalize_unicode
from hierloss.errors import InputError

MAX_CLASSES = 1000
_TAG_SEPARATOR = re.compile(r"[,;|]")
_TAG_PADDING = " '\""
_QUOTED_COLLECTION = re.compile(r"""[\[({]\s*(['"].*['"])?,?\s*[\])}]""")


def fold_name(name: str) -> str:
    """Return a comparison key that ignores case, Unicode form, spacing, a final period and ``.0``."""
    key = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return re.sub(r"^(-?\d+)\.0*$", r"\1", key).rstrip(".") or key


def _fold_class_name(name: str) -> str:
    """Return the `fold_name` key without leading zeros, and with a space for ``_`` or ``-`` between words."""
    key = re.sub(r"(?<=[^\W\d_])[ _-]+(?=[^\W\d_])", " ", fold_name(name))
    return re.sub(r"^0+(?=\d+$)", "", key)


def get_class_indices(names: Iterable[str], classes: Sequence[str]) -> list[int]:
    """Return the index in ``classes`` of each name, or -1. An exact match precedes a folded match."""
    exact_indices = {normalize_unicode(name): index for index, name in enumerate(classes)}
    folded_indices: dict[str, int] = {}
    for index, key in enumerate(map(_fold_class_name, classes)):
        folded_indices[key] = -1 if key in folded_indices else index
    return [
        exact_indices.get(normalize_unicode(name), folded_indices.get(_fold_class_name(name), -1))
        for name in names
    ]


def merge_class_names(
    tables: Iterable[Iterable[str]], requested: Sequence[str] = (), *, sort: bool = True
) -> list[str]:
    """Return one list of classes for the class names of several ``tables``.

    Names with equal folded keys are one class, with the first table's spelling. Two such names in
    one table may be distinct classes (``a`` and ``A``), so they require ``requested``.

    Args:
        tables: The class names of each table.
        requested: The value of ``data.classes``. If it is not empty, it is checked and returned.
        sort: Whether to sort the result. Otherwise it is in order of first occurrence.
    """
    name_lists = [list(dict.fromkeys(names)) for names in tables]
    classes = list(requested)
    if not classes:
        spellings: dict[str, str] = {}
        for names in name_lists:
            table_spellings: dict[str, str] = {}
            for name in names:
                other = table_spellings.setdefault(_fold_class_name(name), name)
                if normalize_unicode(other) != normalize_unicode(name):
                    raise InputError(
                        f"The labels contain both {other!r} and {name!r}, which may be one class or two. "
                        "List the classes in data.classes: one spelling merges them, and both separate them."
                    )
            spellings = spellings | table_spellings | spellings
        classes = sorted(spellings.values()) if sort else list(spellings.values())
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"The labels take {len(classes):,} different values, such as {format_items(classes[:3])}, and a "
            f"task may have {MAX_CLASSES:,} classes. "
            "Check that the label column is not an ID or a measurement."
        )
    for names in name_lists:
        require_class_indices(names, classes, "The labels")
    return classes


def require_class_indices(names: Sequence[str], classes: Sequence[str], subject: str) -> list[int]:
    """Return `get_class_indices`. For an unknown name, raise an `InputError` that starts with ``subject``."""
    indices = get_class_indices(names, classes)
    if unknown := [name for name, index in zip(names, indices, strict=True) if index < 0]:
        raise InputError(
            f"{subject} include {format_items(unknown, 5)}, but the classes are {format_items(classes)}."
        )
    return indices


def split_tags(cell: str, known: Collection[str] = ()) -> list[str]:
    """Split a cell such as ``cat, dog`` into tags.

    A printed Python collection or NumPy array is a list too. A name in ``known`` is not split at its
    separators, and any other name is split at its spaces if all of its words are in ``known``.
    """
    if match := _QUOTED_COLLECTION.fullmatch(cell):
        cell = re.sub(r"""['"]\s+['"]""", ",", match[1] or "")
    parts = [normalize_unicode(part.strip(_TAG_PADDING)) for part in _TAG_SEPARATOR.split(cell.strip("[]"))]
    parts = [part for part in parts if part]
    if len(parts) < 2:
        return [tag for part in parts for tag in _split_known_words(part, known)]
    compound_names = {
        tuple(map(_fold_class_name, split_tags(name))): normalize_unicode(name)
        for name in known
        if _TAG_SEPARATOR.search(name)
    }
    keys = tuple(map(_fold_class_name, parts))
    tags = []
    start = 0
    while start < len(parts):
        stops = (stop for stop in range(len(parts), start, -1) if keys[start:stop] in compound_names)
        stop = next(stops, start + 1)
        tags.append(compound_names.get(keys[start:stop], parts[start]))
        start = stop
    return tags


def _split_known_words(name: str, known: Collection[str]) -> list[str]:
    """Return the words of ``name`` if each is in ``known`` and ``name`` is not, and otherwise ``[name]``."""
    words = name.split()
    if len(words) < 2 or name in known:
        return [name]
    known_keys = set(map(_fold_class_name, known))
    is_list = _fold_class_name(name) not in known_keys and known_keys.issuperset(map(_fold_class_name, words))
    return words if is_list else [name]
