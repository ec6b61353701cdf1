"""Write tables to files, with text escaped so that a spreadsheet does not evaluate it."""

from __future__ import annotations

import csv
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hierloss.system.files import write_atomically
from hierloss.system.spreadsheet import escape_formula

if TYPE_CHECKING:
    import polars as pl


def write_table(path: Path, table: pl.DataFrame) -> None:
    """Write `table` as Parquet, TSV or CSV, by the suffix of `path`. TSV and CSV have formulas escaped."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if path.suffix == ".parquet":
            table.write_parquet(file)
        else:
            escape_table(table).write_csv(file, separator="\t" if path.suffix == ".tsv" else ",")


def escape_table(table: pl.DataFrame) -> pl.DataFrame:
    """Return `table` with the formulas in its text cells and column names escaped."""
    import polars as pl  # A deferred import keeps --help fast.

    for column in table.select(pl.col(pl.String, pl.Categorical, pl.Enum).cast(pl.String)):
        values = column.unique().drop_nulls()
        escaped_values = pl.Series([*map(escape_formula, values)], dtype=pl.String)
        table = table.with_columns(column.replace(values, escaped_values))
    return table.rename(escape_formula)


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write `rows` as CSV, with a column for each key that any row has, and with formulas escaped."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(escape_formula, columns))
        writer.writerows([_format_csv_value(row.get(key, "")) for key in columns] for row in rows)


def _format_csv_value(value: object) -> object:
    if isinstance(value, float) and math.isnan(value):
        return ""
    return escape_formula(value) if isinstance(value, str) else value
