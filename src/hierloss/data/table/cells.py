"""Parsing of numbers, dates and class ID lists from the text of table cells."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import polars as pl

MISSING_TOKENS = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "?"]
"""Tokens that denote a missing value in any column. Possible class names, such as ``None``, are excluded."""

SERIAL_DATE_RANGE = (20_000, 73_051)
"""The spreadsheet serial numbers that are accepted as dates: the years 1954 to 2099."""

_MISSING_NUMBER_TOKENS = [*{token.lower() for token in MISSING_TOKENS}, "none", "<na>", "-", "."]
_NUMBER_PATTERN = r"^[$€£(]?[+\-\x{2212}]?[$€£]?[.,]?\d[\d.,'\x{a0}\x{202f}]*([eE][+-]?\d+)?\s?[$€£%)]?$"
_THOUSANDS_MARK = {".": ",", ",": "."}
_ID_LIST_PATTERN = r"^\[?(0|[1-9]\d{0,8})(\s*[,;|]\s*(0|[1-9]\d{0,8}))*\]?$"
_PADDED_ID_LIST_PATTERN = r"^\[?\d{2,9}(\s*[,;|]\s*\d{2,9})*\]?$"
_MAX_DISJOINT_IDS = 20

_DAY_FIRST_FORMATS = ["%d/%m/%Y", "%d-%m-%Y", "%d/%m/%y"]
_MONTH_FIRST_FORMATS = ["%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y"]
_UNAMBIGUOUS_FORMATS = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%d.%m.%y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%B %d, %Y",
]
_TIME_FORMATS = [
    "%H:%M:%S%.f",
    "%H:%M",
    "%H:%M:%S%.f%#z",
    "%H:%M%#z",
    "%I:%M:%S %p",
    "%I:%M %p",
    "%H.%M.%S",
]
_TIME_SUFFIXES = ["", *(separator + time_format for time_format in _TIME_FORMATS for separator in " T")]
_UTC_OFFSET_PATTERN = r"(:\d\d(\.\d+)?)(Z|[+-]\d\d(:?\d\d)?)\s*$"
_DATE_PATTERN = r"^(\d{1,4}[-/. ]\w{1,9}[-/. ]\d{1,4}|\d{4}-\d\d$|[A-Za-z]{3,9} \d\d?, \d{4}|\d\d?:\d\d)"
_UNIX_EPOCH_SERIAL = 25_569
_SECONDS_PER_DAY = 86_400
_COMPACT_TIMESTAMP_DIGITS = (8, 10, 12, 14)  # From YYYYMMDD to YYYYMMDDHHMMSS.
_UNIX_SECONDS_RANGE = (946_684_800, 2_208_988_800)  # The years 2000 to 2039.


def strip_number_cells(cells: pl.Series) -> pl.Series:
    """Strip whitespace from ``cells``, and replace the tokens for a missing number with null."""
    cells = cells.str.strip_chars()
    return cells.set(cells.str.to_lowercase().is_in(_MISSING_NUMBER_TOKENS).fill_null(False), None)


def mask_missing_tokens(cells: pl.Series, missing: Sequence[float | str] | None) -> pl.Series:
    """Replace the strings in ``missing`` with null, ignoring letter case."""
    tokens = [code.strip().lower() for code in missing or () if isinstance(code, str)]
    if not tokens:
        return cells
    return cells.set(cells.str.strip_chars().str.to_lowercase().is_in(tokens).fill_null(False), None)


def mask_missing_values(cells: pl.Series, missing: Sequence[float | str] | None) -> pl.Series:
    """Replace the strings and numbers in ``missing`` with null. Numbers are compared by value."""
    if not missing or cells.dtype == pl.Boolean or cells.dtype.is_temporal():
        return cells
    if cells.dtype.is_numeric():
        numbers = cells if cells.dtype == pl.Float32 else cells.cast(pl.Float64)
    else:
        cells = mask_missing_tokens(cells.cast(pl.String), missing)
        numbers = cells.str.strip_chars().str.replace(r",(\d\d?)$", ".${1}").cast(pl.Float64, strict=False)
    codes = pl.Series([str(code) for code in missing]).cast(pl.Float64, strict=False).cast(numbers.dtype)
    return cells.clone().scatter(numbers.is_in(codes.implode()).arg_true(), None)


def is_mostly_numeric(cells: pl.Series) -> bool:
    """Return whether at least half of a sample of the non-missing ``cells`` are formatted as numbers."""
    cells = strip_number_cells(_sample_cells(cells)).drop_nulls()
    is_number = cells.str.contains(_NUMBER_PATTERN) & ~cells.str.contains(r"^\d\d?\.\d\d?\.\d+$")
    return 2 * (is_number | cells.cast(pl.Float64, strict=False).is_not_null()).sum() >= len(cells)


def is_mostly_dates(cells: pl.Series) -> bool:
    """Return whether more than half of a sample of ``cells`` are formatted as dates or times."""
    cells = _sample_cells(cells).str.strip_chars()
    return 2 * cells.str.contains(_DATE_PATTERN).sum() > len(cells)


def is_id_list_column(cells: pl.Series) -> bool:
    """Return whether ``cells`` can be lists of integer class IDs, such as ``1``, ``1,2`` and ``2,3``.

    Decimal-comma numbers have the same syntax. They are ruled out only by a cell with a sign, a leading zero
    or a repeated ID, or if the IDs before and after the commas are not drawn from one small vocabulary.
    """
    cells = strip_number_cells(cells).drop_nulls()
    is_zero_padded = cells.str.contains(r"^\[?0\d").any()  # Unlike 1,05, the cell 01,05 can be a list.
    pattern = _PADDED_ID_LIST_PATTERN if is_zero_padded else _ID_LIST_PATTERN
    if not (cells.str.contains("[,;|]").any() and cells.str.contains(pattern).all()):
        return False
    id_lists = cells.str.extract_all(r"\d+")
    if (id_lists.list.n_unique() < id_lists.list.len()).any():
        return False
    leading_ids = set(id_lists.list.first().unique())
    trailing_ids = set(id_lists.list.last().filter(id_lists.list.len() > 1).unique())
    id_count = len(leading_ids | trailing_ids)
    is_small_vocabulary = id_count <= min(_MAX_DISJOINT_IDS, int(id_lists.list.len().sum()) // 2)
    is_fraction = cells.str.contains(r"^(0,\d*5|0|1)$").all()
    return bool(leading_ids & trailing_ids) or (is_small_vocabulary and not is_fraction)


def infer_decimal_mark(cells: pl.Series) -> str | None:
    """Return the decimal mark that ``cells`` determine, or None. ``1,23`` determines one, ``1,234`` none."""
    cells = cells.str.strip_chars()
    counts = {}
    for mark, thousands_mark in _THOUSANDS_MARK.items():
        as_decimal = rf"^[+-]?(\d*|\d{{1,3}}([{thousands_mark}]\d{{3}})+)[{mark}]\d+([eE][+-]?\d+)?$"
        as_thousands = rf"^[+-]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+$"
        counts[mark] = (cells.str.contains(as_decimal) & ~cells.str.contains(as_thousands)).sum()
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def find_ambiguous_numbers(cells: pl.Series, marks: str) -> pl.Series:
    """Return a mask of the cells in which one of ``marks`` can be a decimal mark or a thousands separator."""
    return cells.str.contains(rf"^[+-]?[1-9]\d{{0,2}}[{marks}]\d{{3}}$").fill_null(False)


def normalize_numbers(cells: pl.Series, decimal_mark: str) -> pl.Series:
    """Rewrite localized numbers such as ``1.234,5`` as ``1234.5``. Other cells are unchanged."""
    cell = pl.first().str.replace("\N{MINUS SIGN}", "-", literal=True)
    separators = rf"[{_THOUSANDS_MARK[decimal_mark]}' \x{{a0}}\x{{202f}}]"
    grouped = rf"^[+-]?[1-9]\d{{0,2}}({separators}\d{{3}})+([{decimal_mark}]\d*)?$"
    cell = pl.when(cell.str.contains(grouped)).then(cell.str.replace_all(separators, "")).otherwise(cell)
    if decimal_mark == ",":
        cell = cell.str.replace(r"^([+-]?\d*),(\d*([eE][+-]?\d+)?)$", "${1}.${2}")
    return cells.to_frame().select(cell).to_series()


def has_utc_offsets(cells: pl.Series) -> bool:
    return bool(_sample_cells(cells).str.contains(_UTC_OFFSET_PATTERN).any())


def strip_utc_offsets(cells: pl.Series) -> pl.Series:
    return cells.str.replace(_UTC_OFFSET_PATTERN, "${1}") if has_utc_offsets(cells) else cells


def parse_numeric_dates(cells: pl.Series) -> pl.Series | None:
    """Parse spreadsheet serial numbers, ``YYYYMMDD[HH[MM[SS]]]`` integers or Unix times, or return None."""
    if cells.dtype == pl.String:
        cells = strip_number_cells(cells).str.replace(",", ".", literal=True)
    elif not cells.dtype.is_numeric():
        return None
    numbers = cells.cast(pl.Float64, strict=False).fill_nan(None)
    values = numbers.drop_nulls().to_numpy()
    if not len(values) or numbers.null_count() > cells.null_count():
        return None
    if SERIAL_DATE_RANGE[0] <= values.min() and values.max() < SERIAL_DATE_RANGE[1]:
        resolution = _infer_serial_resolution(values)
        ticks = ((numbers - _UNIX_EPOCH_SERIAL) * (_SECONDS_PER_DAY / resolution)).round().cast(pl.Int64)
        return (ticks * (resolution * 1_000_000)).cast(pl.Datetime("us"))
    for digit_count in _COMPACT_TIMESTAMP_DIGITS:
        years = values / 10 ** (digit_count - 4)
        if years.min() >= 1900 and years.max() < 2100 and not (values % 1).any():
            digits = numbers.cast(pl.Int64).cast(pl.String).str.pad_end(14, "0")
            if (dates := _strptime(digits, "%Y%m%d%H%M%S")).null_count() == numbers.null_count():
                return dates
    for ticks_per_second in (1, 1e3, 1e6, 1e9):
        seconds = values / ticks_per_second
        if _UNIX_SECONDS_RANGE[0] <= seconds.min() and seconds.max() < _UNIX_SECONDS_RANGE[1]:
            return (numbers * (1e6 / ticks_per_second)).round().cast(pl.Int64).cast(pl.Datetime("us"))
    return None


def _infer_serial_resolution(serials: np.ndarray) -> int:
    """Return the coarsest time step in seconds that explains ``serials`` within their printed precision."""
    digits = next((count for count in range(5) if np.allclose(serials.round(count), serials, 0, 1e-9)), 5)
    tolerance = 0.501 * 10.0**-digits * _SECONDS_PER_DAY
    seconds = serials % 1 * _SECONDS_PER_DAY
    for step in (3600, 900, 60):
        if np.abs(seconds - np.rint(seconds / step) * step).max() <= tolerance:
            return step
    return 1


def parse_date_candidates(cells: pl.Series, day_first: bool | None) -> list[pl.Series]:
    """Parse ``cells`` as dates. Return one series, or two if the day and month order is ambiguous.

    Invalid cells become null, times with an offset become UTC, and a time of day gets the date 1970-01-01.
    """
    cells = cells.str.strip_chars()
    sample = _sample_cells(cells, 20)
    if sample.str.contains(r"^\d\d?:\d\d").all():
        return [_parse_dates("1970-01-01 " + cells, "%Y-%m-%d")]
    if sample.str.contains(r"^\d{4}-\d\d$").all():
        return [_parse_dates(cells + "-01", "%Y-%m-%d")]
    date_formats = list(_UNAMBIGUOUS_FORMATS)
    if day_first is not False:
        date_formats += _DAY_FIRST_FORMATS
    if day_first is not True:
        date_formats += _MONTH_FIRST_FORMATS
    candidates: list[pl.Series] = []
    for date_format in date_formats:
        # Trying every time suffix is slow, so formats whose separator does not occur are skipped.
        if not sample.str.contains(date_format[2], literal=True).any():
            continue
        if _parse_dates(sample, date_format).null_count() < len(sample):
            candidates.append(_parse_dates(cells, date_format))
            if date_format in _UNAMBIGUOUS_FORMATS and candidates[-1].null_count() == cells.null_count():
                return candidates[-1:]
    if sample.str.contains(r"^\d\d?\.\d\d\.\d\d$").all():  # 18.00.00 is a time if it is not a valid date.
        times = _parse_dates("1970-01-01 " + cells, "%Y-%m-%d")
        if not candidates or times.null_count() == cells.null_count():
            candidates.append(times)
    if not candidates:
        return [_parse_dates(cells, _UNAMBIGUOUS_FORMATS[0])]
    best = min(candidates, key=pl.Series.null_count)
    alternatives = [
        dates for dates in candidates if dates.null_count() == best.null_count() and not dates.equals(best)
    ]
    return [best, *alternatives[:1]]


def _parse_dates(cells: pl.Series, date_format: str) -> pl.Series:
    """Parse ``date_format`` followed by any time suffix. Spreadsheets omit the suffix at midnight."""
    dates = pl.Series(cells.name, dtype=pl.Datetime("us")).extend_constant(None, len(cells))
    while len(unparsed := _sample_cells(cells.filter(dates.is_null()), 20)):
        formats = (date_format + suffix for suffix in _TIME_SUFFIXES)
        matching = (pattern for pattern in formats if _strptime(unparsed, pattern).is_not_null().any())
        if (pattern := next(matching, None)) is None:
            break
        dates = dates.zip_with(dates.is_not_null(), _strptime(cells, pattern))
    return dates


def _strptime(cells: pl.Series, pattern: str) -> pl.Series:
    dates = cells.str.to_datetime(pattern, time_unit="us", strict=False).dt.replace_time_zone(None)
    return dates.set((dates.dt.year() < 1000).fill_null(False), None)  # %Y also matches two-digit years.


def _sample_cells(cells: pl.Series, sample_size: int = 1000) -> pl.Series:
    cells = cells.drop_nulls()
    return cells.gather_every(max(1, len(cells) // sample_size))
