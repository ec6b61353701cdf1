"""Conversion of the values that name tables: paths, and pandas or polars data frames."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import polars as pl

from hierloss.data.options import is_list
from hierloss.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

UNNAMED_PREFIX = "unnamed_"
"""The prefix of the name that a column without a header receives."""

# The results of `pandas.api.types.infer_dtype` that have a polars type. Other values become text, as in CSV.
_NATIVE_VALUE_TYPES = {"string", "integer", "floating", "mixed-integer-float", "boolean", "date", "empty"}


def parse_tables(option: str, value: object) -> list[str | pl.DataFrame]:
    """Convert None, a path, a data frame or a list of them to a list of paths and polars data frames."""
    if value is None:
        return []
    return [_parse_table(option, table) for table in (value if is_list(value) else [value])]


Tables = Annotated[list[str | pl.DataFrame], parse_tables]
"""An option that names one or more tables."""


def _parse_table(option: str, value: object) -> str | pl.DataFrame:
    if isinstance(value, pl.DataFrame):
        return value
    if isinstance(value, str | int | float | os.PathLike):
        return str(value)
    if (pandas := sys.modules.get("pandas")) is not None and isinstance(value, pandas.DataFrame):
        return _convert_pandas_frame(option, value)
    raise InputError(
        f"{option} must be a path, or a polars or pandas data frame, got {type(value).__name__}."
    )


def _convert_pandas_frame(option: str, frame: pd.DataFrame) -> pl.DataFrame:
    """Convert ``frame`` without pyarrow. Its index becomes columns, unless it only numbers the rows."""
    columns: dict[str, Any] = {}
    for level, name in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        is_row_number = name is None and values.dtype.kind in "iu"
        if not is_row_number and name not in frame.columns:
            columns[f"{UNNAMED_PREFIX}{level + 1}" if name is None else str(name)] = values.to_series()
    for name, column in frame.items():
        if str(name) in columns:
            raise InputError(f"The data frame in {option} has several columns named {name!r}. Rename them.")
        columns[str(name)] = column
    return pl.DataFrame({name: _convert_pandas_column(column) for name, column in columns.items()})


def _convert_pandas_column(column: pd.Series) -> pl.Series:
    """Convert ``column``, with null for each missing value. A categorical gives its values."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biufmM":
        array = column.to_numpy()
        if array.dtype.kind in "mM":
            array = array.astype(f"{array.dtype.kind}8[us]")
        return pl.Series(array, nan_to_null=True)
    values = column.astype(object).where(column.notna(), None)
    if sys.modules["pandas"].api.types.infer_dtype(values) in _NATIVE_VALUE_TYPES:
        return pl.Series(values.tolist(), strict=False)
    return pl.Series([None if value is None else str(value) for value in values], dtype=pl.String)
