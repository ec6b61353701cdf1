"""Reader for delimited text files, with detection of the separator, header row and decimal mark."""

from __future__ import annotations

import codecs
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import chardet
import numpy as np
import polars as pl

from hierloss.data.data_frames import UNNAMED_PREFIX
from hierloss.data.options import Text, is_list
from hierloss.data.table import cells
from hierloss.errors import InputError

MAX_TITLE_ROWS = 50
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "latin-1"]
_SAMPLE_BYTES = 2**20
_SAMPLE_ROWS = 200

type _Record = tuple[int, list[str]]  # A line number and the fields of the row that ends on that line.


def _parse_missing_codes(option: str, value: object) -> list[float | str]:
    codes: list[Any] = list(value) if is_list(value) else [value]
    if not all(isinstance(code, int | float | str) and not isinstance(code, bool) for code in codes):
        raise InputError(f"{option} must list numbers or strings, as in [-200], got {value!r}.")
    return codes


def _parse_header(option: str, value: object) -> bool:
    if not isinstance(value, bool):  # In pandas, header=0 means that there is a header.
        raise InputError(f"{option} must be true or false, got {value!r}.")
    return value


def _parse_separator(option: str, value: object) -> str:
    if not (isinstance(value, str) and len(value.encode()) == 1):
        raise InputError(f"{option} must be one ASCII character, got {value!r}.")
    return value


@dataclass(frozen=True)
class Format:
    """Parsing options for tables. An option that is None is detected for each file.

    Attributes:
        header: Whether a row names the columns. Otherwise they are named by number, from 1.
        separator: The field separator.
        decimal: The decimal mark.
        encoding: The text encoding.
        day_first: Whether 01/02/2024 is the first of February.
        missing: The numbers and strings that denote a missing value, in addition to tokens such as NA.
            With None, a likely sentinel such as -999 raises `InputError`.
    """

    header: Annotated[bool, _parse_header] = True
    separator: Annotated[str, _parse_separator] | None = None
    decimal: Literal["point", "comma"] | None = None
    encoding: Text | None = None
    day_first: bool | None = None
    missing: Annotated[list[float | str], _parse_missing_codes] | None = None


@dataclass(frozen=True)
class SchemaHints:
    """The caller's knowledge of a table's contents. Column names are case-folded.

    Attributes:
        expected_columns: Names that distinguish the header from title rows.
        text_columns: Columns that are never parsed as numbers, so that the keys 007 and 7 stay distinct.
        is_key: Returns whether a row that contains only this value is data, and not a title or footnote.
    """

    expected_columns: set[str]
    text_columns: set[str]
    is_key: Callable[[str], bool] | None = None

    def count_expected_columns(self, row: Sequence[str]) -> int:
        names = {cell.strip().casefold() for cell in row if not cell.strip().isdigit()}
        return len(names & self.expected_columns)

    def matches_key(self, cell: str) -> bool:
        return self.is_key is not None and self.is_key(cell.strip())


@dataclass
class Sheet:
    """The parsed contents of one file.

    Attributes:
        frame: The data rows.
        row_numbers: The one-based position of each row in the file.
        number_errors: By column name, the error message to raise if the column is accessed as numbers.
        id_lists: By column name, the original text of numeric columns that can also be lists of class IDs.
    """

    frame: pl.DataFrame
    row_numbers: np.ndarray
    number_errors: dict[str, str] = field(default_factory=dict)
    id_lists: dict[str, pl.Series] = field(default_factory=dict)


def read_delimited(path: Path, content: bytes, file_format: Format, hints: SchemaHints) -> Sheet:
    """Parse ``content``, the bytes of ``path``. Numeric columns become Float64, and all others String."""
    content = _transcode_to_utf8(path, content, file_format.encoding)
    head = content[:_SAMPLE_BYTES].decode(errors="ignore")
    separator = file_format.separator or max(
        "\t;|,", key=lambda option: _score_separator(head, option, hints)
    )
    records = list(itertools.islice(_iterate_records(head, separator), _SAMPLE_ROWS))
    if len(content) > _SAMPLE_BYTES and len(records) > 2:
        records.pop()  # The last sampled record may be truncated.
    if not records:
        raise InputError(f"{path} is empty.")
    columns, skipped_lines = _find_header(path, records, file_format.header, hints)

    body = [(row + [""] * len(columns))[: len(columns)] for line, row in records if line > skipped_lines]
    if not body:
        raise InputError(f"{path} has a header but no rows.")
    sample = dict(zip(columns, zip(*body, strict=True), strict=True))
    untyped_columns = [name for name in columns if name.casefold() not in hints.text_columns]
    # A possible list of class IDs is no evidence of a decimal comma, and its text must be preserved.
    evidence_columns = [
        name for name in untyped_columns if not _is_id_list(pl.Series(name, sample[name]), hints)
    ]
    evidence = pl.Series([cell for name in evidence_columns for cell in sample[name]], dtype=pl.String)
    decimal_mark = {"point": ".", "comma": ",", None: cells.infer_decimal_mark(evidence)}[file_format.decimal]
    # A point is a decimal point by default, except where semicolons suggest a decimal comma.
    ambiguous_marks = ".," if separator == ";" else ","
    excluded_marks = {".": ",", ",": ".", None: ambiguous_marks}[decimal_mark]
    float_columns = {
        name
        for name in evidence_columns
        if _is_plain_float(sample[name], decimal_mark or ".", excluded_marks)
    }

    def parse_csv(numeric_columns: set[str]) -> pl.DataFrame:
        return pl.read_csv(
            content,
            has_header=False,
            separator=separator,
            skip_lines=skipped_lines,
            schema={name: pl.Float64 if name in numeric_columns else pl.String for name in columns},
            decimal_comma=decimal_mark == "," and separator != ",",
            missing_columns="insert",
        )

    try:
        try:
            frame = parse_csv(set() if decimal_mark == separator else float_columns)
        except pl.exceptions.ComputeError:  # A cell after the sample is not a plain number.
            frame = parse_csv(set())
    except pl.exceptions.PolarsError as error:
        raise _build_parse_error(path, content, separator, skipped_lines, len(columns), error) from None
    sheet = _drop_blank_rows(frame, skipped_lines)
    _drop_footnotes(sheet, path, hints)
    string_columns = [
        cells.mask_missing_tokens(column, file_format.missing)
        for column in sheet.frame
        if column.dtype == pl.String and column.name.casefold() not in hints.text_columns
    ]
    sheet.id_lists = {column.name: column for column in string_columns if _is_id_list(column, hints)}
    _convert_numeric_columns(sheet, path, string_columns, decimal_mark, ambiguous_marks)
    return sheet


def _transcode_to_utf8(path: Path, content: bytes, encoding: str | None) -> bytes:
    """Return ``content`` as UTF-8 without a byte-order mark, and with LF or CRLF line endings."""
    source_encoding = (
        encoding
        or chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=len(content) + 1)["encoding"]
    )
    try:
        if encoding or source_encoding != "utf-8":
            content = content.decode(str(source_encoding)).encode()
    except (UnicodeError, LookupError):
        raise InputError(
            f"{path} is not Parquet, .xlsx or text in {encoding or 'UTF-8, UTF-16 or Latin-1'}. "
            "Save it as CSV, or name its encoding in data.encoding."
        ) from None
    if b"\r" in content and re.search(rb"\r(?!\n)", content):
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return content.removeprefix(codecs.BOM_UTF8)


def _iterate_records(text: str, separator: str) -> Iterator[_Record]:
    """Yield the rows of ``text`` that are not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != " ")
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                yield reader.line_num, row
    except csv.Error:  # An unclosed quote, which the full parse reports.
        return


def _score_separator(head: str, separator: str, hints: SchemaHints) -> tuple[int, int]:
    """Return the number of expected columns that ``separator`` yields, and of rows with equal width."""
    records = itertools.islice(_iterate_records(head, separator), _SAMPLE_ROWS)
    rows = [row for _, row in records if len(row) > 1]
    header_matches = max(map(hints.count_expected_columns, rows[:MAX_TITLE_ROWS]), default=0)
    return header_matches, max(Counter(map(len, rows)).values(), default=0)


def _find_header(
    path: Path, records: list[_Record], has_header: bool, hints: SchemaHints
) -> tuple[list[str], int]:
    """Return the column names, and the number of lines before the first data row."""
    widths = [len(row) for _, row in reversed(records) if len(row) > 1 or hints.is_key is None]
    width = Counter(widths or [1]).most_common(1)[0][0]
    cell_counts = [sum(bool(cell.strip()) for cell in row) for _, row in records]
    if not has_header:
        first_line = next(
            line
            for (line, row), cell_count in zip(records, cell_counts, strict=True)
            if (len(row) == width and cell_count >= min(2, cell_counts[-1])) or hints.matches_key(row[0])
        )
        return [str(index + 1) for index in range(width)], first_line - 1

    def score_header(index: int) -> tuple[int, bool]:
        is_full_row = cell_counts[index] >= max(max(cell_counts) - 1, min(2, max(cell_counts)))
        return hints.count_expected_columns(records[index][1]), is_full_row

    header_index = max(range(min(len(records), MAX_TITLE_ROWS)), key=score_header)
    line, header = records[header_index]
    names = [cell.strip() for cell in header]
    data_rows = [row for _, row in records[header_index + 1 :] if len(row) == width]
    if len(names) == width - 1 and any(row[-1].strip() for row in data_rows):
        names.insert(0, "")  # R writes row names without a header field.
    while len(names) > width and not names[-1]:
        names.pop()
    names += [""] * (width - len(names))
    names = [name or f"{UNNAMED_PREFIX}{index + 1}" for index, name in enumerate(names)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"{path}, row {line}: {count} columns are named {name!r}. Rename them, or set data.header=false "
            "if that row is data."
        )
    return names, line


def _is_id_list(column: pl.Series, hints: SchemaHints) -> bool:
    return column.name.casefold() in hints.expected_columns and cells.is_id_list_column(column)


def _is_plain_float(sample: tuple[str, ...], decimal_mark: str, excluded_marks: str) -> bool:
    """Return whether polars can parse a column that starts with ``sample`` as Float64, the fastest path."""
    try:
        for cell in filter(None, sample):
            float(cell.replace(decimal_mark, "."))
    except ValueError:
        return False
    # With decimal commas, a column of integers may later contain 1.234, which polars would parse incorrectly.
    text = "".join(sample)
    if any(mark in text for mark in excluded_marks):
        return False
    return "." not in excluded_marks or decimal_mark in text


def _build_parse_error(
    path: Path, content: bytes, separator: str, skipped_lines: int, width: int, error: Exception
) -> InputError:
    for line, row in _iterate_records(content.decode(errors="replace"), separator):
        if line > skipped_lines and len(row) != width and len(row) > 1:
            return InputError(
                f"{path}, row {line}: expected {width} fields separated by {separator!r}, got {len(row)}. "
                "Check for an unquoted separator or an unclosed quote, or set data.separator."
            )
    return InputError(
        f"{path} cannot be read as a table; check for an unclosed quote. {str(error).splitlines()[0]}"
    )


def _drop_blank_rows(frame: pl.DataFrame, skipped_lines: int) -> Sheet:
    row_numbers = np.arange(skipped_lines + 1, skipped_lines + 1 + frame.height)
    if not all(column.null_count() for column in frame if column.dtype != pl.String):
        return Sheet(frame, row_numbers)
    is_blank = pl.all_horizontal(
        pl.col(name).str.strip_chars().fill_null("") == "" if dtype == pl.String else pl.col(name).is_null()
        for name, dtype in frame.schema.items()
    )
    has_content = frame.select(~is_blank).to_series()
    return Sheet(frame.filter(has_content), row_numbers[has_content.to_numpy()])


def _drop_footnotes(sheet: Sheet, path: Path, hints: SchemaHints) -> None:
    """Remove trailing rows that contain only text from ``sheet``. Raise for a row of totals."""
    while sheet.frame.height > 1:
        text, *other_cells = sheet.frame.row(-1)
        if not isinstance(text, str) or hints.matches_key(text):
            return
        is_only_cell = not any(str(cell).strip() for cell in other_cells if cell is not None)
        is_total = text.strip(" :").casefold() in ("total", "totals", "grand total")
        is_footnote = (
            is_only_cell and len(other_cells) > 1 and not re.fullmatch(r"\S*\d[\d :]*", text.strip())
        )
        if not (is_total or is_footnote) or (sheet.frame.to_series().head(-1) == text).any():
            return
        if any(str(cell or "").strip() for cell in other_cells):
            raise InputError(
                f"{path}, row {sheet.row_numbers[-1]}: {text!r} marks a summary, not a frame. Delete it."
            )
        sheet.frame = sheet.frame.head(-1)
        sheet.row_numbers = sheet.row_numbers[:-1]


def _convert_numeric_columns(
    sheet: Sheet, path: Path, columns: list[pl.Series], decimal_mark: str | None, ambiguous_marks: str
) -> None:
    """Convert those of ``columns`` that contain localized numbers to Float64 in ``sheet.frame``."""
    numeric_columns = [
        cells.strip_number_cells(column) for column in columns if cells.is_mostly_numeric(column)
    ]
    numeric_columns.sort(
        key=lambda column: column.name in sheet.id_lists
    )  # ID lists are the weakest evidence.
    decimal_mark = decimal_mark or next(filter(None, map(cells.infer_decimal_mark, numeric_columns)), None)
    converted_columns = []
    for column in numeric_columns:
        if (
            decimal_mark is None
            and (ambiguous := cells.find_ambiguous_numbers(column, ambiguous_marks)).any()
        ):
            row = ambiguous.arg_true()[0]
            sheet.number_errors[column.name] = (
                f"{path}, row {sheet.row_numbers[row]}: {column[row]!r} in column {column.name!r} is "
                "ambiguous, as its mark may separate thousands. Set data.decimal=point or data.decimal=comma."
            )
        normalized = cells.normalize_numbers(column, decimal_mark or ".")
        numbers = normalized.cast(pl.Float64, strict=False)
        converted_columns.append(numbers if numbers.null_count() == normalized.null_count() else normalized)
    sheet.frame = sheet.frame.with_columns(converted_columns)
