"""Typed access to the columns of a table. Errors name the file and the row."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import polars as pl

from hierloss.data.data_frames import parse_tables
from hierloss.data.labels import Label, NumericReading
from hierloss.data.layout import compute_bounds
from hierloss.data.options import format_items, format_suggestion, normalize_unicode
from hierloss.data.table import cells, files
from hierloss.data.table.delimited import Format, SchemaHints, Sheet
from hierloss.errors import InputError

FILE = "file"
"""The name of a virtual column that contains each row's file name, unless the files have such a column."""


class Table:
    """The concatenated rows of one or more files or data frames.

    Args:
        path: A file, a directory, a ``.zip`` archive, a glob pattern, a data frame, or a list of these.
        file_format: The parsing options.
        expected: Column names that identify the header row.
        text: Columns that are keys or categories, even if they contain digits.
        is_key: Returns whether a row that contains only this value is data, and not a title or footnote.
        option: The config path of ``path``, for messages.

    Attributes:
        numeric_dates: The numeric columns that `infer_kind` reports as dates.
    """

    def __init__(
        self,
        path: object,
        file_format: Format,
        *,
        expected: Iterable[str] = (),
        text: Iterable[str] = (),
        is_key: Callable[[str], bool] | None = None,
        option: str = "data.path",
    ) -> None:
        self.file_format = file_format
        text_columns = {name.casefold() for name in text}
        hints = SchemaHints({name.casefold() for name in expected} | text_columns, text_columns, is_key)
        tables = parse_tables(option, path)
        titles = []
        inputs: list[tuple[str, Path | pl.DataFrame]] = []
        for number, table in enumerate(tables, 1):
            if isinstance(table, str):
                titles.append(table)
                inputs += [(str(file), file) for file in files.find_tables(table)]
            else:
                titles.append(
                    f"Data frame {number} in {option}" if len(tables) > 1 else f"The data frame in {option}"
                )
                inputs.append((titles[-1], table))
        self.title = ", ".join(titles)
        self._file_titles = [title for title, _ in inputs]
        resolved_files = [file.resolve() for _, file in inputs if isinstance(file, Path)]
        if not inputs or len(set(resolved_files)) < len(resolved_files):
            raise InputError(f"{option} must name at least one file, and each only once, got {titles!r}.")
        sheets = [
            files.read_table(table, file_format, hints)
            if isinstance(table, Path)
            else files.wrap_frame(title, table)
            for title, table in inputs
        ]
        for title, sheet in zip(self._file_titles, sheets, strict=True):
            if mismatched := set(sheet.frame.columns) ^ set(sheets[0].frame.columns):
                raise InputError(
                    f"{title} and {self._file_titles[0]} differ in the columns "
                    f"{format_items(sorted(mismatched), 5)}. "
                    f"To read only some of the files, name them in {option}."
                )
        self.frame = pl.concat([sheet.frame for sheet in sheets], how="diagonal_relaxed", rechunk=False)
        self.columns = self.frame.columns
        self.numeric_dates: set[str] = set()
        self._row_numbers = np.concatenate([sheet.row_numbers for sheet in sheets])
        self._file_bounds = compute_bounds([len(sheet.row_numbers) for sheet in sheets])
        self._number_errors = {name: error for sheet in sheets for name, error in sheet.number_errors.items()}
        self._id_lists = _concatenate_id_lists(sheets)
        self._category_cache: dict[tuple[str, bool], tuple[list[str], np.ndarray]] = {}
        self._date_cache: dict[tuple[str, bool], pl.Series] = {}
        self._index_columns()
        if FILE in text_columns and not self.has_column(FILE):
            file_names = [
                files.get_table_name(table) if isinstance(table, Path) else "data" for _, table in inputs
            ]
            if len(set(file_names)) < len(file_names):
                file_names = [
                    str(table if isinstance(table, Path) else index)
                    for index, (_, table) in enumerate(inputs)
                ]
            self.update_columns([pl.Series(FILE, file_names).gather(self.get_file_indices())])

    def __len__(self) -> int:
        return self.frame.height

    def __getitem__(self, name: str) -> pl.Series:
        column = self._series[self.resolve_name(name)]
        if not self.is_scalar(name):
            raise InputError(
                f"{self.title}: column {name!r} must hold numbers, text or dates, got {column.dtype}. "
                "Name it in data.exclude, or use data=arrays."
            )
        return column

    def update_columns(self, columns: Iterable[pl.Series]) -> None:
        """Add ``columns``, replacing existing columns of the same names."""
        self.frame = self.frame.with_columns(columns)
        self._index_columns()

    def get_file_indices(self) -> np.ndarray:
        """Return the index of each row's file."""
        return np.repeat(np.arange(len(self._file_titles)), np.diff(self._file_bounds))

    def format_location(self, row: int) -> str:
        """Return the file name and one-based row number of ``row``, for error messages."""
        title = self._file_titles[np.searchsorted(self._file_bounds, row, "right") - 1]
        return f"{title}, row {self._row_numbers[row]}"

    def has_column(self, name: str) -> bool:
        """Return whether ``name`` matches exactly one column."""
        return len(self._match_columns(name)) == 1

    def resolve_name(self, name: str) -> str:
        """Return the header's spelling of ``name``, which matches in any letter case."""
        if self.has_column(name):
            return self._match_columns(name)[0]
        hint = format_suggestion(name, self.columns)
        if self.file_format.header and cells.is_mostly_numeric(pl.Series(self.columns)):
            hint += " If the file has no header, set data.header=false and name columns by number, from 1."
        raise InputError(f"{self.title} has no column {name!r}. {hint}")

    def is_scalar(self, name: str) -> bool:
        """Return whether column ``name`` has a supported dtype: not nested, binary or object."""
        dtype = self._series[self.resolve_name(name)].dtype
        return not (dtype.is_nested() or dtype in (pl.Binary, pl.Object))

    def infer_kind(self, name: str) -> str:
        """Return the kind of column ``name``: ``number``, ``date`` or ``category``."""
        column = self[name]
        if column.name in self.numeric_dates or column.dtype in (pl.Date, pl.Datetime, pl.Time):
            return "date"
        if column.dtype in (pl.Categorical, pl.Enum, pl.Boolean):
            return "category"
        if column.dtype != pl.String or cells.is_mostly_numeric(column := self._get_values(name)):
            return "number"
        return "date" if cells.is_mostly_dates(column) else "category"

    def get_numbers(self, name: str, *, key: bool = False) -> np.ndarray:
        """Return column ``name`` as float64, with NaN for missing values. A ``key`` ignores data.missing."""
        column = self._get_values(name, key)
        if column.name in self._number_errors:
            raise InputError(self._number_errors[column.name])
        if column.dtype in (pl.String, pl.Categorical, pl.Enum):
            column = cells.strip_number_cells(column.cast(pl.String))
        elif column.dtype == pl.Duration:
            column = column.dt.total_microseconds() / 1e6
        numbers = column.cast(pl.Float64, strict=False)
        if numbers.null_count() > column.null_count():
            advice = "Correct or empty the cell. A column of categories belongs in data.categorical."
            self.check_rows(name, numbers.is_null() & column.is_not_null(), "is not a number", advice)
        values = numbers.to_numpy()
        self.check_rows(name, np.isinf(values), "is not finite", "Correct or empty the cell.")
        return values

    def get_categories(self, name: str, *, key: bool = False) -> tuple[list[str], np.ndarray]:
        """Return the sorted distinct values of column ``name``, and each row's index into them or -1.

        In a ``key``, only empty cells are missing: tokens such as NA and data.missing are ordinary values.
        """
        if (name, key) not in self._category_cache:
            self._category_cache[name, key] = _factorize(self._get_values(name, key), key)
        return self._category_cache[name, key]

    def parse_dates(self, name: str, *, utc: bool = False) -> pl.Series:
        """Return column ``name`` as naive timestamps in local time or UTC, with null for empty cells."""
        column = self[name]
        if column.dtype == pl.Datetime:
            column = column.dt.convert_time_zone("UTC") if utc else column
            return column.dt.replace_time_zone(None).dt.cast_time_unit("us")
        if column.dtype == pl.Date:
            return column.cast(pl.Datetime("us"))
        text = self._get_values(name).cast(pl.String)
        cache_key = (column.name, utc and cells.has_utc_offsets(text))
        if cache_key not in self._date_cache:
            self._date_cache[cache_key] = self._parse_date_text(
                name, text if utc else cells.strip_utc_offsets(text)
            )
        return self._date_cache[cache_key]

    def is_numeric_date(self, name: str) -> bool:
        """Return whether column ``name`` can be parsed as serial numbers or as ``YYYYMMDD`` integers."""
        return self.is_scalar(name) and cells.parse_numeric_dates(self._get_values(name)) is not None

    def read_label(self, columns: list[str]) -> Label:
        """Return ``columns`` as labels: numbers, or otherwise indices into one shared list of classes."""
        columns = [self.resolve_name(name) for name in columns]
        if len(columns) == 1 and (label := self._read_id_lists(columns[0])) is not None:
            return label
        if all(self.infer_kind(name) == "number" for name in columns):
            return Label(columns, np.stack([self.get_numbers(name) for name in columns], 1))
        factorized = [self.get_categories(name) for name in columns]
        classes = sorted({category for categories, _ in factorized for category in categories})
        indices = {name: index for index, name in enumerate(classes)}
        values = [
            np.array([*map(indices.get, categories), np.nan])[codes] for categories, codes in factorized
        ]
        return Label(columns, np.stack(values, 1), classes)

    def check_rows(self, name: str, rows: np.ndarray | pl.Series, problem: str, advice: str) -> None:
        """Raise `InputError` for column ``name`` at the first row where the mask ``rows`` is true, if any."""
        if rows.any():
            raise InputError(
                f"{self._describe_cell(self[name], int(np.argmax(np.asarray(rows))))} {problem}. {advice}"
            )

    def _describe_cell(self, column: pl.Series, row: int) -> str:
        value = "the cell" if column[row] is None else repr(str(column[row]))
        return f"{self.format_location(row)}: {value} in column {column.name!r}"

    def _read_id_lists(self, name: str) -> Label | None:
        """Return column ``name`` as text labels if it can contain lists of class IDs, and otherwise None."""
        column = cells.mask_missing_values(self._id_lists.get(name, self[name]), self.file_format.missing)
        if column.dtype != pl.String or not cells.is_id_list_column(column):
            return None
        if self.file_format.decimal == "comma" and self[name].dtype.is_numeric():
            return None
        column = cells.strip_number_cells(column)
        classes = column.drop_nulls().unique().sort()
        codes = column.cast(pl.Enum(classes)).to_physical().cast(pl.Float64).to_numpy()
        if self.infer_kind(name) != "number":
            return Label([name], codes[:, None], classes.to_list())
        example = self._describe_cell(column, column.str.contains("[,;|]").arg_true()[0])
        try:
            first_rows = np.unique(codes, return_index=True)[1][: len(classes)]
            reading = NumericReading(example, self.get_numbers(name)[first_rows].tolist())
        except InputError as error:
            reading = NumericReading(example, error=str(error))
        return Label([name], codes[:, None], classes.to_list(), numeric_reading=reading)

    def _get_values(self, name: str, key: bool = False) -> pl.Series:
        return cells.mask_missing_values(self[name], None if key else self.file_format.missing)

    def _parse_date_text(self, name: str, text: pl.Series) -> pl.Series:
        text = text.set(text.is_in(cells.MISSING_TOKENS).fill_null(False), None)
        if cells.is_mostly_numeric(text) and (dates := cells.parse_numeric_dates(text)) is not None:
            return dates
        dates, *alternatives = cells.parse_date_candidates(text, self.file_format.day_first)
        self.check_rows(
            name, dates.is_null() & text.is_not_null(), "is not a date", "Write it as 2024-01-31 13:00."
        )
        if alternatives:
            problem = "is an ambiguous date, as is the whole column"
            advice = "Set data.day_first=true or data.day_first=false."
            self.check_rows(name, dates.ne_missing(alternatives[0]), problem, advice)
        return dates

    def _index_columns(self) -> None:
        """Build constant-time lookups, because ``DataFrame.columns`` takes time linear in the width."""
        self._series = self.frame.to_dict()
        self._names_by_folded_name: dict[str, list[str]] = {}
        for name in self._series:
            self._names_by_folded_name.setdefault(normalize_unicode(name).strip().casefold(), []).append(name)

    def _match_columns(self, name: str) -> list[str]:
        if name in self._series:
            return [name]
        return self._names_by_folded_name.get(normalize_unicode(name).casefold(), [])


def _concatenate_id_lists(sheets: list[Sheet]) -> dict[str, pl.Series]:
    """Return the text of each column that can contain lists of class IDs in at least one of ``sheets``."""
    return {
        name: pl.concat(
            sheet.id_lists.get(name, sheet.frame[name].cast(pl.String).str.strip_suffix(".0"))
            for sheet in sheets
        )
        for name in {name for sheet in sheets for name in sheet.id_lists}
    }


def _factorize(column: pl.Series, is_key: bool) -> tuple[list[str], np.ndarray]:
    column = column.cast(pl.String).fill_null("")
    spellings = column.unique()
    codes = column.cast(pl.Enum(spellings)).to_physical().to_numpy()
    # 12 and 12.0 are one category: spreadsheets and nullable columns convert between the two.
    values = spellings.str.strip_chars().str.replace(r"^(-?\d+)[.,]0{0,2}$", "${1}")
    values = values.str.replace(r'^"(.*)"$', "${1}").str.replace(r"^(?i)true$", "true")
    values = values.str.replace(r"^(?i)false$", "false")
    values = values.set(values.is_in([""] if is_key else cells.MISSING_TOKENS), None)
    values = values.to_frame().select(pl.first().max().over(pl.first().str.normalize("NFC"))).to_series()
    ranks = values.rank("dense").cast(pl.Int32).fill_null(0).to_numpy() - 1
    return values.drop_nulls().unique().sort().to_list(), ranks[codes]
