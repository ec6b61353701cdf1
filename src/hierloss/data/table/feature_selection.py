"""Selection of the model's input columns, and of the columns that get context features."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np

from hierloss.data.data_frames import UNNAMED_PREFIX
from hierloss.data.layout import Layout
from hierloss.data.options import INTERNAL, Count, NameList, format_items
from hierloss.data.table.columns import Table
from hierloss.data.table.features import Feature
from hierloss.errors import InputError

_MIN_CONTEXT_CLIPS = 30
_MAX_SAMPLED_CLIPS = 2000
_MAX_CONTEXT_COLUMNS = 100
_MAX_CONTEXT_CATEGORIES = 10
_INDEX_PREFIXES = (UNNAMED_PREFIX, "Unnamed: ", "__index_level_")  # Row indices written by R and pandas.


def _parse_periods(option: str, value: object) -> dict[str, float]:
    if not isinstance(value, Mapping | None):
        raise InputError(f"{option} must give each column's period, as in {{hour:24}}, got {value!r}.")
    periods = {str(name): period for name, period in (value or {}).items()}
    for name, period in periods.items():
        if not (isinstance(period, int | float) and period > 0):
            raise InputError(f"{option}.{name} must be a positive period, got {period!r}.")
    return periods


@dataclass(frozen=True)
class FeatureOptions:
    """The options that select and encode the model's input columns.

    Attributes:
        features: The input columns. By default, all but keys, labels and ``exclude``.
        exclude: The columns that are not inputs.
        categorical: Numeric columns to encode as categories. Text columns always are.
        cyclic: The period of each periodic numeric column, such as ``{hour: 24}``.
        labels: The label columns of all levels.
        max_categories: The maximum number of categories in a column.
        calendar: Whether the rows' dates, also in key columns, give cycles, a weekend flag and a trend.
        context: Whether a frame also gets its features' means over the clip and over nearby frames.
        limit_inputs: Whether to clip numbers to an extended training range.
    """

    features: NameList = field(default_factory=list)
    exclude: NameList = field(default_factory=list)
    categorical: NameList = field(default_factory=list)
    cyclic: Annotated[dict[str, float], _parse_periods] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list, metadata=INTERNAL)
    max_categories: Count = 300
    calendar: bool = True
    context: bool = True
    limit_inputs: bool = True

    def select_columns(self, table: Table, keys: list[str]) -> dict[str, str]:
        """Return the kind of each input column, sorted by name so that column order is irrelevant."""
        labels = {table.resolve_name(name) for name in self.labels if table.has_column(name)}
        categorical = set(map(table.resolve_name, self.categorical))
        cyclic = set(map(table.resolve_name, self.cyclic))
        selected = {*map(table.resolve_name, self.features), *categorical, *cyclic}
        if leaked := labels & selected:
            raise InputError(
                f"A level's labels cannot be a feature as well, got {format_items(sorted(leaked))}."
            )
        if conflicts := categorical & cyclic:
            raise InputError(
                f"A column is either categorical or cyclic, got both for {format_items(sorted(conflicts))}."
            )
        if not self.features:
            reserved = labels | set(map(table.resolve_name, keys))
            selected |= {
                name
                for name in table.columns
                if name not in reserved and not name.startswith(_INDEX_PREFIXES)
            }
        selected -= set(map(table.resolve_name, self.exclude))
        return {
            name: "category"
            if name in categorical
            else "number"
            if name in cyclic
            else table.infer_kind(name)
            for name in sorted(selected, key=lambda name: (name.casefold(), name))
        }


def select_context_features(
    table: Table, features: list[Feature], layout: Layout, order: np.ndarray, clips: np.ndarray
) -> list[Feature]:
    """Return the numeric and low-cardinality ``features`` that vary within the training ``clips``.

    The result is empty for few clips, whose means would identify them, and for wide tables, to limit cost.
    """
    widths = [1 if "mean" in feature else len(feature.get("values", [])) for feature in features]
    widths = [width if width <= _MAX_CONTEXT_CATEGORIES else 0 for width in widths]
    if len(clips) < _MIN_CONTEXT_CLIPS or sum(widths) > _MAX_CONTEXT_COLUMNS:
        return []
    rows = layout.select_windows(clips[:: -(-len(clips) // _MAX_SAMPLED_CLIPS)], None)
    first_rows = layout.bounds[layout.clip[rows]]
    selected = []
    for feature, width in zip(features, widths, strict=True):
        column = table[feature["name"]]
        if width and column.gather(order[rows]).ne_missing(column.gather(order[first_rows])).any():
            selected.append(feature)
    return selected
