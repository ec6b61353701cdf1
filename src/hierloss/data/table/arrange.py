"""Assignment of a table's rows to clips and frame positions."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import polars as pl

from hierloss.data.layout import Layout, compute_bounds
from hierloss.data.options import INTERNAL, Count, NameList, Text
from hierloss.data.table import cells
from hierloss.data.table.columns import FILE, Table
from hierloss.data.table.monthly_schedule import MonthlySchedule
from hierloss.data.table.regularity import drop_duplicate_times, infer_row_count, infer_time_step
from hierloss.data.table.timestamps import DAY, TimestampColumns, compute_timestamps
from hierloss.errors import InputError

_SEGMENT_COLUMN = "piece"
_MICROSECONDS = {"ms": 1e3, "s": 1e6, "min": 6e7, "h": 3.6e9, "d": 8.64e10, "w": 6.048e11}
_MAX_HOLES = 1000
_MAX_HOLES_PER_ROW = 10

type _StartGrid = dict[str, float | None]
"""Clips start at ``phase + k * period`` ticks. If ``phase`` is None, each starts at its first row."""


Duplicates = Literal["error", "first", "mean", "keep"]


@dataclass(frozen=True)
class ClipOptions:
    """The options that define a clip.

    Attributes:
        clip: The columns that identify a clip.
        period: Make a clip of each such period (``1d``) of the dates in the last ``clip`` column.
        clip_length: Divide clips into segments of this many frames, which stay in one split.
            Without ``clip``, each file is divided, and its segments are split independently.
        time: The column that orders a clip's rows.
        frequency: The step of ``time`` from frame to frame. With it, missing rows become holes.
        duplicates: How to handle rows with equal times.
        aligned: Whether each clip starts at the start of its period, so that windows are whole hours or days.
    """

    clip: NameList = field(default_factory=list)
    period: Text | None = None
    clip_length: Count | None = None
    time: Text | None = None
    frequency: float | str | None = None
    duplicates: Duplicates = "error"
    aligned: bool = field(default=False, metadata=INTERNAL)

    def __post_init__(self) -> None:
        if self.clip_length is None and not self.clip:
            raise InputError("Set data.clip to the column that identifies clips, or set data.clip_length.")
        if self.frequency is not None and self.time is None:
            raise InputError("data.frequency needs data.time, the column that it is the step of.")
        if self.period is not None and not (
            self.clip and re.fullmatch(r"[1-9]\d*(min|h|d|w|mo|y)", str(self.period))
        ):
            raise InputError(
                f"data.period must be like 6h, 1d, 1w or 1mo, with a data.clip, got {self.period!r}."
            )

    @property
    def time_column(self) -> str | None:
        """The ``time`` column, or by default the clip column that ``period`` applies to."""
        return self.time or (self.clip[-1] if self.period else None)

    @property
    def month_count(self) -> int | None:
        """The length of ``period`` in months, if its unit is months or years."""
        match = re.fullmatch(r"(\d+)(mo|y)", str(self.period))
        return int(match[1]) * (12 if match[2] == "y" else 1) if match else None

    def get_key_column(self, table: Table, name: str) -> pl.Series:
        """Return the clip key ``name``. A ``period`` truncates the last key to the period's start."""
        if self.period is None or name != self.clip[-1]:
            return table[name]
        starts = table.parse_dates(name).dt.truncate(self.period.replace("min", "m"))
        return starts if self.period.endswith(("h", "min")) else starts.dt.date()

    def align_to_periods(self, table: Table) -> ClipOptions:
        """Return options under which a span can be a duration. Infer ``frequency`` if it is not set."""
        time = self.time_column
        if time is None or table.infer_kind(time) != "date":
            raise InputError("A span that is a duration needs data.time, a column of dates or times.")
        frequency = self.frequency
        if frequency is None:
            if (step := _infer_column_step(table, time)) is None:
                raise InputError("A span that is a duration needs data.frequency, the step between frames.")
            frequency = f"{step / 1e6:f}".rstrip("0").rstrip(".") + "s"
        return replace(self, time=time, frequency=frequency, aligned=True)

    def count_frames(self, duration: str, option: str) -> int:
        """Convert a ``duration`` such as ``1d`` to a frame count. ``option`` is the level's config path."""
        step = parse_duration(self.frequency)
        span = parse_duration(duration)
        if not self.aligned or step is None or span is None or step.unit == "mo":
            raise InputError(f"{option}.span must be a number of frames for these clips, got {duration!r}.")
        frame_count = span.microseconds / step.microseconds
        if abs(frame_count - round(frame_count)) > 1e-6 or frame_count < 1:
            raise InputError(
                f"{option}.span={duration} must be a multiple of the frequency, {self.frequency}."
            )
        if DAY % span.microseconds and self.month_count:
            raise InputError(f"{option}.span={duration} would cross the ends of data.period={self.period}.")
        return round(frame_count)

    def compute_ticks(self, table: Table, name: str) -> np.ndarray:
        """Return the time column ``name`` as float64, in units of ``frequency`` if that is set."""
        frequency = self.frequency
        step = parse_duration(frequency)
        counts_serial_days = (
            isinstance(frequency, int | float) and table.resolve_name(name) in table.numeric_dates
        )
        if counts_serial_days or table.infer_kind(name) == "number":
            if not (frequency is None or (isinstance(frequency, int | float) and frequency > 0)):
                raise InputError(
                    f"Column {name!r} holds numbers and not dates, so data.frequency must be a positive "
                    f"number, such as 1, got {frequency!r}."
                )
            ticks = table.get_numbers(name, key=True) / (frequency or 1)
        elif step is None and frequency is not None:
            raise InputError(
                f"Column {name!r} holds dates, so data.frequency must be like 30s, 15min, 1h, 1d, 1w or 1mo, "
                f"got {frequency!r}."
            )
        elif step is not None and step.unit == "mo":
            dates = table.parse_dates(name).dt
            ticks = (dates.year() * 12 + dates.month()).cast(pl.Float64).to_numpy() / step.count
        else:  # UTC has no repeated hour at the end of daylight saving time.
            ticks = table.parse_dates(name, utc=True).dt.epoch("us").cast(pl.Float64).to_numpy()
            ticks = ticks if step is None else ticks / step.microseconds
        table.check_rows(name, np.isnan(ticks), "is empty", "Every row needs its time.")
        return ticks


@dataclass(frozen=True)
class Duration:
    """A parsed duration such as ``15min``."""

    count: float
    unit: str

    @property
    def microseconds(self) -> float:
        """The length in microseconds, or infinity for months, which have no fixed length."""
        return self.count * _MICROSECONDS.get(self.unit, np.inf)


def parse_duration(value: object) -> Duration | None:
    """Parse a positive duration. Return None for any other ``value``, such as a number."""
    match = re.fullmatch(r"(\d*\.?\d+)?\s*(ms|s|min|h|d|w|mo)", str(value), re.IGNORECASE)
    return Duration(float(match[1] or 1), match[2].lower()) if match and float(match[1] or 1) else None


@dataclass(frozen=True)
class ArrangedRows:
    """The result of `arrange_rows`. The last three attributes are stored, and reused for new files.

    Attributes:
        layout: The clips and frame positions.
        order: The table row of each layout row.
        origins: The tick of each clip's first frame, if there is a frequency.
        start_grid: The times at which clips start.
        row_count: The number of rows in a complete clip, if it is constant.
        schedule: The expected rows, if clips are months, quarters or years.
    """

    layout: Layout
    order: np.ndarray
    origins: np.ndarray | None
    start_grid: _StartGrid | None
    row_count: float | None
    schedule: MonthlySchedule | None


def arrange_rows(
    table: Table,
    options: ClipOptions,
    timestamp_columns: TimestampColumns,
    state: dict[str, Any] | None = None,
) -> ArrangedRows:
    """Sort the rows of ``table`` into clips. With a stored ``state``, reuse its inferred parameters."""
    clip_indices, is_chronological, ticks = _index_clips(table, options)
    order = _sort_rows(clip_indices, ticks)
    bounds = compute_bounds(np.bincount(clip_indices))
    timestamps = compute_timestamps(table, timestamp_columns) if timestamp_columns else None
    if state is not None:
        schedule = MonthlySchedule(**state["schedule"]) if state.get("schedule") else None
    else:
        schedule = None if timestamps is None else _infer_periods(table, options, timestamps[order], bounds)

    start_grid = None if state is None else state["clock"]
    origins = None
    if ticks is not None and options.frequency is not None:
        first_rows = order[bounds[:-1]]
        if options.aligned:
            origins = _compute_period_origins(table, options, ticks, first_rows, clip_indices)
        else:
            if schedule is not None:  # Months do not start at equal intervals.
                start_grid = {"period": None, "phase": None}
            start_grid = start_grid or _infer_start_grid(
                ticks[first_rows], ticks[order[bounds[1:] - 1]], options
            )
            origins = _compute_origins(ticks[first_rows], start_grid)
        ticks = np.rint(np.minimum(ticks - origins[clip_indices], 2.0**53))

    times = ticks
    time_column = options.time
    if ticks is None:
        times, time_column = _find_implicit_times(table, options, timestamp_columns, timestamps, clip_indices)
    if times is not None and time_column is not None and (options.duplicates != "keep" or options.time):
        order = drop_duplicate_times(table, order, clip_indices, times, time_column, options.duplicates)
    clip_indices = clip_indices[order]
    positions = None if origins is None or ticks is None else ticks[order].astype(int)
    layout, origins = _build_layout(table, options, order, clip_indices, positions, origins)
    layout = replace(layout, in_time_order=is_chronological)
    _check_hole_count(table, options, layout, order)
    if options.clip_length is not None:
        return ArrangedRows(layout, order, origins, start_grid, None, schedule)

    corrections = _count_daylight_saving_frames(table, options, layout, order)
    lengths = layout.lengths + corrections
    row_count = None
    if schedule is not None and timestamps is not None:
        if state is None:
            schedule = schedule.fit_rule(timestamps[order], layout.bounds, corrections)
        expected_lengths = schedule.count_rows(timestamps[order], layout.bounds)
    else:
        units = _get_clip_durations(options, layout.keys)
        if state is not None:
            row_count = state["usual_rows"]
        else:
            gaps = None if times is None else _compute_gaps(times[order], clip_indices)
            has_date_key = bool(set(timestamp_columns.values()) & set(map(table.resolve_name, options.clip)))
            row_count = infer_row_count(lengths, units, gaps, has_date_key or options.period is not None)
        expected_lengths = (row_count or 0) * units
    layout = replace(layout, is_truncated=lengths < expected_lengths - 0.5)
    return ArrangedRows(layout, order, origins, start_grid, row_count, schedule)


def _build_layout(
    table: Table,
    options: ClipOptions,
    order: np.ndarray,
    clip_indices: np.ndarray,
    positions: np.ndarray | None,
    origins: np.ndarray | None,
) -> tuple[Layout, np.ndarray | None]:
    """Return the layout of the sorted rows and its clips' origins, after segmentation by ``clip_length``."""
    bounds = compute_bounds(np.bincount(clip_indices))
    if positions is None:
        positions = np.arange(len(order)) - bounds[clip_indices]
    key_columns = [options.get_key_column(table, name) for name in options.clip or [FILE]]
    if options.clip_length is None:
        keys = pl.DataFrame([column.gather(order[bounds[:-1]]) for column in key_columns])
        return Layout(keys, bounds, positions, np.arange(len(keys))), origins
    segments, positions = np.divmod(positions, options.clip_length)
    starts = np.flatnonzero(np.r_[True, (np.diff(clip_indices) != 0) | (np.diff(segments) != 0)])
    recordings = clip_indices[starts]
    keys = pl.DataFrame([column.gather(order[starts]) for column in key_columns])
    keys = keys.with_columns(
        pl.Series(_SEGMENT_COLUMN + ("_" if _SEGMENT_COLUMN in keys.columns else ""), segments[starts])
    )
    layout = Layout(
        keys, np.r_[starts, len(order)], positions, recordings if options.clip else np.arange(len(starts))
    )
    is_truncated = (layout.lengths < options.clip_length) & np.r_[np.diff(recordings) == 0, False]
    if origins is not None:
        origins = origins[recordings] + segments[starts] * options.clip_length
    return replace(layout, is_truncated=is_truncated), origins


def _infer_periods(
    table: Table, options: ClipOptions, timestamps: np.ndarray, bounds: np.ndarray
) -> MonthlySchedule | None:
    if options.period is None:
        return MonthlySchedule.infer_periods(timestamps, bounds)
    if options.month_count is None:
        return None
    start = options.get_key_column(table, options.clip[-1])[0]
    return MonthlySchedule(
        options.month_count, ((start.year - 1970) * 12 + start.month - 1) % options.month_count
    )


def _compute_gaps(times: np.ndarray, clip_indices: np.ndarray) -> np.ndarray:
    return np.diff(times[np.lexsort((times, clip_indices))])[np.diff(clip_indices) == 0]


def _infer_column_step(table: Table, name: str) -> float | None:
    return infer_time_step(np.diff(np.unique(compute_timestamps(table, {"date": name}))))


def _find_implicit_times(
    table: Table,
    options: ClipOptions,
    timestamp_columns: TimestampColumns,
    timestamps: np.ndarray | None,
    clip_indices: np.ndarray,
) -> tuple[np.ndarray | None, str | None]:
    """Return the rows' times and their column if, without ``data.time``, they distinguish a clip's rows."""
    if options.period is not None and set(timestamp_columns) <= {"date"}:
        name = options.clip[-1]
        times = options.compute_ticks(table, name)
    elif timestamps is not None:
        name = list(timestamp_columns.values())[-1]
        times = timestamps
    else:
        return None, None
    unique_count = pl.DataFrame({"clip": clip_indices, "time": times}).n_unique()
    if unique_count > clip_indices.max() + 1 and (
        options.period is not None or 2 * unique_count >= len(times)
    ):
        return times, name
    return None, None


def _get_utc_offsets(table: Table, name: str) -> np.ndarray:
    """Return each row's UTC offset in microseconds."""
    return (table.parse_dates(name) - table.parse_dates(name, utc=True)).dt.total_microseconds().to_numpy()


def _compute_period_origins(
    table: Table, options: ClipOptions, ticks: np.ndarray, first_rows: np.ndarray, clip_indices: np.ndarray
) -> np.ndarray:
    """Return the tick of the first frame in each clip's period, or in its first day if there is no period."""
    step = parse_duration(options.frequency)
    assert options.time is not None and step is not None
    offsets = _get_utc_offsets(table, options.time)
    advice = "A span that is a duration needs one offset from UTC throughout a clip."
    table.check_rows(
        options.time, offsets != offsets[first_rows][clip_indices], "changes the UTC offset", advice
    )
    dates = table.parse_dates(options.time).gather(first_rows)
    delays = (dates - dates.dt.truncate((options.period or "1d").replace("min", "m"))).dt.total_microseconds()
    return ticks[first_rows] - np.floor(delays.to_numpy() / step.microseconds + 1e-6)


def _count_daylight_saving_frames(
    table: Table, options: ClipOptions, layout: Layout, order: np.ndarray
) -> np.ndarray:
    """Return the number of frames that a change of UTC offset removes from each clip. It may be negative."""
    name = options.time_column
    if (
        name is None
        or table.infer_kind(name) != "date"
        or not np.ptp(offsets := _get_utc_offsets(table, name))
    ):
        return np.zeros(len(layout))
    step = _infer_column_step(table, name) or np.inf
    return np.rint((offsets[order[layout.bounds[1:] - 1]] - offsets[order[layout.bounds[:-1]]]) / step)


def _get_clip_durations(options: ClipOptions, keys: pl.DataFrame) -> np.ndarray:
    """Return each clip's number of days if ``period`` is in months or years, and otherwise ones."""
    if options.period is None or options.month_count is None:
        return np.ones(len(keys))
    starts = keys.to_series(-1)
    return (starts.dt.offset_by(options.period) - starts).dt.total_days().to_numpy()


def _index_clips(table: Table, options: ClipOptions) -> tuple[np.ndarray, bool, np.ndarray | None]:
    """Return each row's clip index, whether the indices are chronological, and each row's tick."""
    clip_indices, key_kind = _rank_keys(table, options)
    if options.time is None:
        return clip_indices, key_kind is not None, None
    ticks = options.compute_ticks(table, options.time)
    is_absolute = (
        table.infer_kind(options.time) != "number"
        and (table.parse_dates(options.time).dt.year() != 1970).any()
    )
    if is_absolute or key_kind != "date":
        chronological_indices = _rank_by_start_time(clip_indices, ticks, is_absolute)
        if chronological_indices is not None:
            return chronological_indices, True, ticks
    return clip_indices, key_kind is not None, ticks


def _rank_keys(table: Table, options: ClipOptions) -> tuple[np.ndarray, str | None]:
    """Return the rank of each row's clip key, and the kind of key if its order is chronological."""
    if not options.clip:
        return table.get_file_indices(), "file"
    keys = [_rank_key_column(table, options, name) for name in options.clip]
    keys.sort(key=lambda key: key[1] != "date")  # Dates are the primary sort key.
    primary_ranks, primary_kind = keys[0]
    ranks = primary_ranks.astype(np.int64)
    for column_ranks, _ in keys[1:]:
        ranks = np.unique(ranks * (column_ranks.max() + 1) + column_ranks, return_inverse=True)[1]
    return ranks, primary_kind if primary_kind == "date" or all(kind for _, kind in keys) else None


def _rank_key_column(table: Table, options: ClipOptions, name: str) -> tuple[np.ndarray, str | None]:
    """Rank a key column by its parsed values, so that neither formatting nor row order changes a split."""
    is_period = options.period is not None and name == options.clip[-1]
    if is_period:
        codes = options.get_key_column(table, name).rank("dense").cast(pl.Int64).fill_null(0).to_numpy() - 1
    else:
        categories, codes = table.get_categories(name, key=True)
    table.check_rows(name, codes < 0, "is empty", "Every row needs its clip's key.")
    if is_period:
        return codes, "date"
    text = pl.Series(categories, dtype=pl.String)
    values = text.cast(pl.Float64, strict=False)
    kind: str | None = "date" if table.resolve_name(name) in table.numeric_dates else "number"
    if values.null_count() and cells.is_mostly_dates(text):
        values, *alternatives = cells.parse_date_candidates(text, table.file_format.day_first)
        kind = "date"
        if alternatives:  # Both date formats define the same clips, so they are ranked in file order.
            values = pl.Series(np.unique(codes, return_index=True)[1])
            kind = None
    if values.null_count():
        return codes, None
    return (values.rank("ordinal").cast(pl.Int64).to_numpy() - 1)[codes], kind


def _rank_by_start_time(clip_indices: np.ndarray, ticks: np.ndarray, is_absolute: bool) -> np.ndarray | None:
    """Return ``clip_indices`` renumbered by start time, or None if the times restart in each clip."""
    first_ticks = np.full(clip_indices.max() + 1, np.inf)
    last_ticks = np.full(clip_indices.max() + 1, -np.inf)
    np.minimum.at(first_ticks, clip_indices, ticks)
    np.maximum.at(last_ticks, clip_indices, ticks)
    if is_absolute:
        is_continuous = np.ptp(first_ticks) > 0
    else:
        is_continuous = np.quantile(first_ticks, 0.75) > np.quantile(last_ticks, 0.25)
    return np.argsort(np.argsort(first_ticks, kind="stable"))[clip_indices] if is_continuous else None


def _sort_rows(clip_indices: np.ndarray, ticks: np.ndarray | None) -> np.ndarray:
    order = np.argsort(clip_indices, kind="stable")
    if ticks is None or ((np.diff(ticks[order]) >= 0) | (np.diff(clip_indices[order]) != 0)).all():
        return order
    return np.lexsort((ticks, clip_indices))


def _infer_start_grid(first_ticks: np.ndarray, last_ticks: np.ndarray, options: ClipOptions) -> _StartGrid:
    """Infer the times at which clips start, so that missing leading rows become holes.

    The candidates are, in order: the same time of each day, the most common interval between clips, and one
    start for all clips, as with the hours 0 to 23. The first that at most doubles the longest clip is used.
    """
    candidates: list[tuple[float | None, float]] = []
    step = parse_duration(options.frequency)
    if step is not None and step.unit in ("ms", "s", "min", "h"):
        ticks_per_day = DAY / step.microseconds
        fraction = _compute_mode(first_ticks % 1)  # For example, 0.5 for hourly readings at minute 30.
        earliest_tick = np.rint((first_ticks - fraction + 0.5) % ticks_per_day - 0.5).min()
        candidates.append((ticks_per_day, fraction + earliest_tick))
    intervals = np.diff(np.unique(first_ticks))
    if len(intervals) > 1 and (interval := round(_compute_mode(intervals))):
        candidates.append((interval, _compute_mode(first_ticks % interval)))
    candidates.append((None, first_ticks.min()))
    for period, phase in candidates:
        start_grid = {"period": period and float(period), "phase": float(phase)}
        max_length = np.rint(last_ticks - _compute_origins(first_ticks, start_grid)).max() + 1
        if max_length <= min(period or np.inf, 2 * (np.rint(last_ticks - first_ticks).max() + 1)):
            return start_grid
    return {"period": None, "phase": None}


def _compute_origins(first_ticks: np.ndarray, start_grid: _StartGrid) -> np.ndarray:
    phase = start_grid["phase"]
    period = start_grid["period"]
    if phase is None:
        return first_ticks
    if period is None:
        return np.where(first_ticks < phase - 0.5, first_ticks, phase)
    return first_ticks + 0.5 - (first_ticks + 0.5 - phase) % period


def _compute_mode(values: np.ndarray) -> float:
    unique_values, counts = np.unique(values.round(3), return_counts=True)
    return float(unique_values[counts.argmax()])


def _check_hole_count(table: Table, options: ClipOptions, layout: Layout, order: np.ndarray) -> None:
    """Raise `InputError` if an outlier time would fill a clip mostly with holes."""
    row_counts = np.diff(layout.bounds)
    is_sparse = layout.lengths - row_counts > np.maximum(_MAX_HOLES, _MAX_HOLES_PER_ROW * row_counts)
    if is_sparse.any() and options.time is not None:
        clip = int(np.argmax(is_sparse))
        positions = layout.position[layout.get_row_slice(clip)]
        outlier = int(order[layout.get_row_slice(clip)][np.abs(positions - np.median(positions)).argmax()])
        raise InputError(
            f"{table.format_location(outlier)}: the time {table[options.time][outlier]} leaves a huge gap: "
            f"the {row_counts[clip]} rows of clip {layout.format_key(clip)} span "
            f"{layout.lengths[clip]:,} frames. Correct it, or check data.frequency={options.frequency}."
        )
