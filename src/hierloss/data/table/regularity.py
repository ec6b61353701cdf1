"""Detection of rows with duplicate times, and of clips with fewer rows than expected."""

from __future__ import annotations

import numpy as np
import polars as pl

from hierloss.data.table.columns import Table
from hierloss.errors import InputError


def drop_duplicate_times(
    table: Table, order: np.ndarray, clip_indices: np.ndarray, times: np.ndarray, time_column: str, rule: str
) -> np.ndarray:
    """Return the rows of ``order`` that are the first in their clip with their time.

    If ``rule`` is ``mean``, the numeric columns of ``table`` are replaced by their means over duplicates.
    """
    if ((np.diff(times[order]) > 0) | (np.diff(clip_indices[order]) != 0)).all():
        return order
    keys = pl.DataFrame({"clip": clip_indices, "time": times}).with_row_index("row")
    first_rows = keys.select(pl.col("row").min().over("clip", "time")).to_series()
    is_first = first_rows.to_numpy() == np.arange(len(first_rows))
    if rule not in ("first", "mean") and not is_first.all():
        row = int(np.argmin(is_first))
        raise InputError(
            f"Duplicate times in one clip: {table[time_column][row]} at {table.format_location(row)} is the "
            f"same frame as {table.format_location(first_rows[row])}. Set data.duplicates=first or "
            "data.duplicates=mean, or add the column that distinguishes these rows to data.clip. Without "
            "data.time, data.duplicates=keep makes each row a frame."
        )
    if rule == "mean":
        columns = [
            name for name in table.columns if table.frame[name].dtype.is_numeric() and name != time_column
        ]
        values = pl.DataFrame({name: table.get_numbers(name) for name in columns}).fill_nan(None)
        table.update_columns(values.select(pl.all().mean().over(first_rows)))
    return order[is_first[order]]


def infer_time_step(gaps: np.ndarray) -> float | None:
    """Return the smallest positive value of ``gaps`` if it is the majority, or None for irregular times."""
    steps, counts = np.unique(gaps[gaps > 0].round(6), return_counts=True)
    return float(steps[0]) if len(steps) and 2 * counts[0] > counts.sum() else None


def infer_row_count(
    lengths: np.ndarray, units: np.ndarray, gaps: np.ndarray | None, is_dated: bool
) -> float | None:
    """Return the number of rows per unit in a complete clip, or None if clips have no expected length.

    Args:
        lengths: Each clip's number of frames.
        units: Each clip's duration, in any unit.
        gaps: The time differences between consecutive rows of a clip, if rows have times.
        is_dated: Whether the clip key is a date.
    """
    row_count = float(np.quantile(lengths / units, 0.95, method="lower" if len(lengths) > 20 else "higher"))
    is_regular = gaps is not None and infer_time_step(gaps) is not None
    is_majority = (np.abs(lengths - row_count * units) < 0.5).mean() > 0.5
    if (is_dated and is_regular) or (is_majority and (is_dated or gaps is not None)):
        return row_count
    return None
