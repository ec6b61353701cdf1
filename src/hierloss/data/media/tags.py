"""File labels that list tags, such as the ``event_labels`` column of a DCASE table."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hierloss.data.class_names import get_class_indices, split_tags
from hierloss.data.labels import Label, infer_task
from hierloss.data.options import format_items
from hierloss.errors import InputError

_TAG_COLUMN_NAMES = ("event_labels", "tags")


@dataclass(frozen=True)
class FileLabels:
    """One level's labels, with one row per file.

    Attributes:
        is_listed: For each file, whether the table has a row for it. That row's label may be empty.
        aggregate: The level's `aggregate` option.
    """

    label: Label
    is_listed: np.ndarray
    aggregate: str | None

    @property
    def is_text_column(self) -> bool:
        return bool(self.label.classes) and len(self.label.columns) == 1

    @property
    def is_empty(self) -> np.ndarray:
        return self.is_listed & ~self.label.labelled_mask

    @property
    def has_empty_id_cells(self) -> bool:
        """Whether a column that is named as a tag column has numeric class IDs and empty cells."""
        return (
            self.label.classes is None
            and self.label.columns[0].casefold() in _TAG_COLUMN_NAMES
            and bool(self.is_empty.any() and self.label.known_values.size)
            and self._has_class_ids([])
        )

    def parse_tag_lists(self, known_tags: list[str]) -> Label | None:
        """Return the labels as text, with `""` for an empty cell, or None if they have a column per class."""
        label = self.label
        if label.classes is None and not self._has_class_ids(known_tags):
            return None
        label = label.as_classes()
        cells = [*(label.classes or []), ""]
        values = np.where(self.is_empty[:, None], len(cells) - 1, label.values)
        return Label(label.columns, values, cells)

    def get_class_names(self, known_tags: list[str]) -> list[str]:
        """Return the classes that the labels name. An entry of `known_tags` is not split at its commas."""
        tag_lists = self.parse_tag_lists(known_tags)
        if tag_lists is None:
            return self.label.columns if self.label.known_values.size else []
        return sorted({tag for cell in tag_lists.classes or [] for tag in split_tags(cell, known_tags)})

    def encode_multi_hot(self, tags: list[str]) -> np.ndarray:
        """Return `[file_count, len(tags)]` targets, with NaN where the table gives no information."""
        tag_lists = self.parse_tag_lists(tags)
        if tag_lists is not None:
            return tag_lists.as_tags(tags).values
        values = np.full((len(self.is_listed), len(tags)), np.nan)
        for index, column in zip(
            get_class_indices(self.label.columns, tags), self.label.values.T, strict=True
        ):
            if index >= 0:
                values[:, index] = column
        return values

    def _has_class_ids(self, known_tags: list[str]) -> bool:
        """Return whether the numbers are class IDs, and not scores for the class that names the column."""
        label = self.label
        if len(label.columns) > 1 or self.aggregate in ("sum", "mean"):
            return False
        if get_class_indices(label.columns, known_tags)[0] >= 0:
            return False
        is_known = min(get_class_indices(label.as_classes().classes or [], known_tags), default=0) >= 0
        return is_known or bool(
            (label.known_values == label.known_values.round()).all() and label.known_values.max() > 1
        )


def is_tagging_task(tables: list[FileLabels], task: str, *, check_empty_cells: bool = True) -> bool:
    """Return whether the labels in `tables` are tag lists. `task` is the value of ``data.task``.

    With `check_empty_cells`, a column of single names and empty cells is a tag column or is ambiguous.
    """
    if not tables or task not in ("auto", "multilabel"):
        return False
    if task == "multilabel":
        return all(
            len(table.label.columns) == 1 and table.parse_tag_lists([]) is not None for table in tables
        )
    if check_empty_cells and all(table.has_empty_id_cells for table in tables):
        return True
    if not all(table.is_text_column for table in tables):
        return False
    if infer_task([table.label for table in tables]) == "multilabel":
        return True
    for table in tables:
        if check_empty_cells and table.is_empty.any():
            (column,) = table.label.columns
            class_names = table.label.classes or []
            if len(class_names) == 1 or column.casefold() in _TAG_COLUMN_NAMES:
                return True
            raise InputError(
                f"Column {column!r} has the values {format_items(class_names, 5)} and "
                f"{table.is_empty.sum():,} empty cells, "
                "which is ambiguous. If an empty cell means that the file has none of these "
                "tags, set data.task=multilabel. If it means that the class is unknown, set "
                f"data.task={'binary' if len(class_names) == 2 else 'multiclass'}."
            )
    return False
