"""Detection of the columns that form each row's timestamp, such as a date column and an hour column."""

from __future__ import annotations

import re

import numpy as np
import polars as pl

from hierloss.data.table.cells import parse_date_candidates
from hierloss.data.table.columns import Table
from hierloss.errors import InputError

type TimestampColumns = dict[str, str]
"""Column names by component: ``date``, or ``year``, ``month`` and ``day``; then optionally ``clock`` (a time
of day), or ``hour`` and ``minute``."""

DAY = 86_400e6  # Timestamps are in microseconds.
_COMPONENT_PATTERNS = {
    "year": "year|yr|yyyy",
    "month": "month|mon|mnth|mo",
    "day": "day|dd|day.?of.?month",
    "hour": "hour|hr|hh|hour.?of.?day",
    "minute": "minute|min",
}
_DATE_NAME = re.compile(
    r"(?!.*to.?date)(.*[\W_])?(date|date.?time|time.?stamp|datum|fecha)|(dte)?day|week|month|quarter"
)
_ID_NAME = re.compile(r"(.*[\W_])?(id|no|number|code|bag|file)")
_PLAUSIBLE_YEARS = (1990, 2040)
_MAX_AMBIGUOUS_NUMBER = 1e8  # A larger number is a date only in a column that is named as one.


def find_numeric_dates(
    table: Table, candidates: list[str], keys: list[str], date_keys: list[str]
) -> set[str]:
    """Return the columns that contain dates stored as numbers.

    Args:
        table: The table.
        candidates: The columns to examine.
        keys: The clip and time columns.
        date_keys: Those of ``keys`` that other options require to be dates.

    Raises:
        InputError: If the table's only possible date column has a name that does not identify it as one.
    """
    date_columns = set()
    ambiguous_columns = []
    for name in candidates:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip()).casefold()
        has_date_name = name in date_keys or _DATE_NAME.fullmatch(words)
        may_be_time = (name in keys or words == "time") and not _ID_NAME.fullmatch(words)
        if not ((has_date_name or may_be_time) and table.is_numeric_date(name)):
            continue
        if has_date_name:
            date_columns.add(name)
        elif _is_ambiguous_date(table, name):
            ambiguous_columns.append(name)
    if ambiguous_columns and not date_columns and not any(_has_date_kind(table, name) for name in candidates):
        name = ambiguous_columns[0]
        raise InputError(
            f"{table.title}: column {name!r} may contain dates stored as numbers, as "
            f"{table[name].drop_nulls()[0]} would be {table.parse_dates(name).drop_nulls()[0]}. If so, set "
            f"data.numeric_dates=[{name}]. Otherwise, set data.numeric_dates=[]."
        )
    return date_columns


def find_timestamp_columns(
    table: Table, clip: list[str], time: str | None, exclude: list[str], *, strict: bool
) -> TimestampColumns:
    """Return the columns that form the rows' timestamps, preferring ``time`` and ``clip``. May be empty.

    If ``strict``, an ambiguous or invalid date in a key column raises `InputError`.
    """
    excluded = set(map(table.resolve_name, exclude))
    keys = [table.resolve_name(name) for name in ([time] if time else []) + clip]
    columns = [name for name in dict.fromkeys(keys + table.columns) if name not in excluded]
    temporal_columns = [name for name in columns if _has_complete_dates(table, name, strict and name in keys)]
    date_columns = [name for name in temporal_columns if (_get_microseconds(table, name) // DAY).any()]
    integer_components = {
        component: name
        for name in columns
        for component, pattern in _COMPONENT_PATTERNS.items()
        if re.fullmatch(pattern, name.strip(), re.IGNORECASE) and _is_integer_column(table, name)
    }
    components: dict[str, str] = {
        key: integer_components[key] for key in ("year", "month", "day") if key in integer_components
    }
    if date_columns and date_columns[0] in keys:
        key_days = _get_microseconds(table, date_columns[0]) // DAY
        finer_columns = (
            name
            for name in date_columns
            if np.array_equal(_get_microseconds(table, name) // DAY, key_days)
            and np.ptp(_get_microseconds(table, name) % DAY)
        )
        components = {"date": next(finer_columns, date_columns[0])}
    elif not (
        {"year", "month"} <= components.keys() and np.isfinite(compute_timestamps(table, components)).all()
    ):
        if len(date_columns) != 1:
            return {}
        components = {"date": date_columns[0]}
    if (compute_timestamps(table, components) % DAY > 0).any():
        return components
    if clock_columns := [name for name in temporal_columns if name not in date_columns]:
        return components | {"clock": clock_columns[0]}
    if "hour" in integer_components:
        hours = table.get_numbers(integer_components["hour"], key=True)
        if hours.min() >= 0 and hours.max() <= 24:
            components |= {
                key: integer_components[key] for key in ("hour", "minute") if key in integer_components
            }
    return components


def compute_timestamps(table: Table, components: TimestampColumns) -> np.ndarray:
    """Return each row's local time in microseconds since 1970, or NaN where it is missing or invalid."""
    if "date" in components:
        timestamps = _get_microseconds(table, components["date"])
    else:
        fields = [
            pl.Series(table.get_numbers(components[component], key=True)).cast(pl.Int64, strict=False)
            if component in components
            else 1
            for component in ("year", "month", "day")
        ]
        dates = pl.select(pl.format("{}-{}-{}", *map(pl.lit, fields))).to_series()
        dates = dates.str.to_date("%Y-%m-%d", strict=False)
        timestamps = np.where(
            dates.dt.year().fill_null(0) >= 1000, dates.dt.epoch("d").to_numpy() * DAY, np.nan
        )
    if "clock" in components:
        timestamps = timestamps + _get_microseconds(table, components["clock"])
    for component, duration in {"hour": DAY / 24, "minute": DAY / 1440}.items():
        if component in components:
            timestamps = timestamps + table.get_numbers(components[component], key=True) * duration
    return timestamps


def _get_microseconds(table: Table, name: str) -> np.ndarray:
    return table.parse_dates(name).dt.epoch("us").cast(float).to_numpy()


def _is_ambiguous_date(table: Table, name: str) -> bool:
    """Return whether the numbers in column ``name`` are serial dates or ``YYYYMMDD`` of plausible years."""
    if (table[name].cast(pl.Float64, strict=False) > _MAX_AMBIGUOUS_NUMBER).any():
        return False
    return table.parse_dates(name).dt.year().is_between(*_PLAUSIBLE_YEARS).all()


def _has_date_kind(table: Table, name: str) -> bool:
    return table.is_scalar(name) and table.infer_kind(name) == "date"


def _has_complete_dates(table: Table, name: str, is_required: bool) -> bool:
    """Return whether every cell is a date. If ``is_required``, raise for an ambiguous or invalid one."""
    if not _has_date_kind(table, name):
        return False
    try:
        return not table.parse_dates(name).null_count()
    except InputError:
        # A key that only resembles dates is an ID. A feature column raises when it is fitted.
        dates = parse_date_candidates(table[name].cast(pl.String), table.file_format.day_first)[0]
        if is_required and 2 * dates.null_count() < len(dates):
            raise
        return False


def _is_integer_column(table: Table, name: str) -> bool:
    column = table.frame[name]
    if name in table.numeric_dates or not (column.dtype.is_numeric() or column.dtype == pl.String):
        return False
    if column.dtype == pl.String:
        column = column.str.strip_chars()
    numbers = column.cast(pl.Float64, strict=False)
    return not numbers.null_count() and bool((numbers % 1 == 0).all())
