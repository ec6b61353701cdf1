"""Labels from a column that repeats on a window's rows, or from another table joined by key or time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from hierloss.data.data_frames import Tables
from hierloss.data.labels import AggregateLabelConfig, Label
from hierloss.data.options import format_items, normalize_unicode, to_name_list
from hierloss.data.source import LabelledSource
from hierloss.data.table.arrange import ArrangedRows, ClipOptions
from hierloss.data.table.columns import FILE, Table
from hierloss.errors import InputError

FRAME = "frame"


class JoinedSource(LabelledSource):
    """A source whose rows are those of ``table``. Labels are its columns, or are joined from other tables.

    Args:
        table: The rows.
        clip_options: The key and time columns of ``table``.
        arranged: The assignment of the rows to clips.
        target_path: The table of frame labels, if it is separate.
        expected: Column names that identify the header row of that table.
    """

    def __init__(
        self,
        table: Table,
        clip_options: ClipOptions,
        arranged: ArrangedRows,
        target_path: Tables | None,
        expected: Iterable[str] = (),
    ) -> None:
        self.table = table
        self.table_format = table.file_format
        self.clip_options = clip_options
        self.arranged = arranged
        self.layout = arranged.layout
        self.target_table = table
        if target_path:
            self.target_table = Table(
                target_path,
                table.file_format,
                expected=[*expected, FRAME],
                text=clip_options.clip or [FILE],
                option="data.target_path",
            )

    def has_frame_label(self, columns: list[str]) -> bool:
        return all(map(self.target_table.has_column, columns))

    def has_aggregate_label(self, columns: list[str]) -> bool:
        return all(map(self.table.has_column, columns))

    def read_frame_label(self, columns: list[str]) -> Label:
        if self.target_table is not self.table:
            return _join_frame_label(self.table, self.clip_options, self.arranged, self.target_table, columns)
        label = self.table.read_label(columns)
        return replace(label, values=label.values[self.arranged.order])

    def read_aggregate_label(self, level: AggregateLabelConfig, option: str) -> Label:
        return _read_aggregate_label(self.table, self.clip_options, self.arranged, level, option)

    def resolve_span(self, level: AggregateLabelConfig, option: str) -> AggregateLabelConfig:
        if not level.has_duration_span:
            return level
        return replace(level, span=self.clip_options.count_frames(str(level.span), option))


def get_join_keys(level: AggregateLabelConfig, options: ClipOptions) -> dict[str, str]:
    """Return the join columns of ``level`` as ``{name in the main table: name in the label table}``."""
    if isinstance(level.key, Mapping):
        return {str(main_name): str(label_name) for main_name, label_name in level.key.items()}
    return {name: name for name in to_name_list(level.key) or options.clip or [FILE]}


def _read_aggregate_label(
    table: Table, options: ClipOptions, arranged: ArrangedRows, level: AggregateLabelConfig, option: str
) -> Label:
    """Return one label for each window of ``level``. ``option`` is the level's config path."""
    clip_length = options.clip_length
    if clip_length and (clip_length % level.span if isinstance(level.span, int) else options.clip):
        raise InputError(
            f"data.clip_length={clip_length} would cut through the labels of {option}, whose span is "
            f"{level.span}. Give the level a span that divides it, or unset data.clip_length."
        )
    layout = arranged.layout
    if level.path is None:
        label_table = table
        rows = arranged.order
        windows = layout.get_window_indices(level.span)
    else:
        expected = to_name_list(level.column) + to_name_list(level.time)
        label_table = Table(
            level.path,
            table.file_format,
            expected=expected,
            text=get_join_keys(level, options).values(),
            option=f"{option}.path",
        )
        rows, windows = _join_windows(table, label_table, options, arranged, level, option)

    label = label_table.read_label(to_name_list(level.column))
    values = np.full((layout.get_window_bounds(level.span)[-1], len(label.columns)), np.nan)
    for index, column in enumerate(label.columns):
        row_values = label.values[rows, index]
        has_value = ~np.isnan(row_values)
        values[windows[has_value], index] = row_values[has_value]
        is_inconsistent = np.zeros(len(label_table), bool)
        is_inconsistent[rows[has_value & (values[windows, index] != row_values)]] = True
        unit = "clip" if level.span == "clip" else f"window of {level.span} frames"
        advice = f"A label of {option} is the same on all the rows that give it."
        label_table.check_rows(
            column, is_inconsistent, f"differs from a later row of the same {unit}", advice
        )
    values[layout.get_window_sizes(level.span) == 0] = np.nan
    return replace(label, values=values, span=level.span, aggregate=level.aggregate)


def _join_frame_label(
    table: Table, options: ClipOptions, arranged: ArrangedRows, label_table: Table, columns: list[str]
) -> Label:
    """Return ``columns`` of ``label_table`` as frame labels, joined by key and time or frame number."""
    order = arranged.order
    time_column = options.time_column
    if time_column is None or (label_table.has_column(FRAME) and not label_table.has_column(time_column)):
        position_column = FRAME
    else:
        position_column = time_column
    if not label_table.has_column(position_column):
        raise InputError(
            f"{label_table.title} has no column {position_column!r}, which identifies each label's frame. "
            "The table in data.target_path is joined by data.time, or else by 'frame', counted from 0."
        )
    if position_column != time_column:
        frame_positions = compute_frame_numbers(table, options, arranged)
        label_positions = label_table.get_numbers(FRAME, key=True)
    else:
        _propagate_date_kind(table, position_column, label_table, position_column)
        frame_positions = options.compute_ticks(table, position_column)[order]
        label_positions = options.compute_ticks(label_table, position_column)
        if options.frequency is not None:  # Round to the nearest frame.
            label_positions = np.rint(label_positions - frame_positions[0])
            frame_positions = np.rint(frame_positions - frame_positions[0])
    keys = [
        name for name in options.clip or [FILE] if name != position_column and label_table.has_column(name)
    ]
    key_codes = [_encode_keys(table, name, label_table, name, options, by_period=True) for name in keys]
    schema = [f"key{index}" for index in range(len(keys) + 1)]
    frames = pl.DataFrame(
        [*(codes[order] for codes, _ in key_codes), frame_positions.astype(float)], schema, orient="col"
    )
    labels = pl.DataFrame([*(codes for _, codes in key_codes), label_positions], schema, orient="col")
    matches = labels.with_row_index("row").join(frames.with_row_index("frame"), on=schema)
    return scatter_labels(label_table, position_column, columns, matches, len(order))


def compute_frame_numbers(table: Table, options: ClipOptions, arranged: ArrangedRows) -> np.ndarray:
    """Return the zero-based index of each layout row within its recording."""
    layout = arranged.layout
    recordings = layout.group[layout.clip] if options.clip else table.get_file_indices()[arranged.order]
    frame = pl.DataFrame({"recording": recordings})
    return frame.select(pl.int_range(pl.len()).over("recording")).to_series().to_numpy()


def scatter_labels(
    table: Table, position_column: str, columns: list[str], matches: pl.DataFrame, frame_count: int
) -> Label:
    """Scatter the labels in ``columns`` to frames, by the ``row`` and ``frame`` pairs in ``matches``."""
    label = table.read_label(columns)
    matches = matches.filter(label.labelled_mask[matches["row"].to_numpy()])
    unmatched = label.labelled_mask & ~_build_row_mask(table, matches)
    advice = f"Correct or remove such rows ({unmatched.sum():,} in all)."
    table.check_rows(position_column, unmatched, "matches no frame", advice)
    ambiguous = _build_row_mask(table, matches.filter(pl.col("row").is_duplicated()))
    advice = "Give this table the columns of data.clip as well."
    table.check_rows(position_column, ambiguous, "matches several frames", advice)
    duplicated = _build_row_mask(table, matches.filter(pl.col("frame").is_duplicated()))
    table.check_rows(
        position_column, duplicated, "labels the same frame as another row", "A frame has one label."
    )
    values = np.full((frame_count, len(label.columns)), np.nan)
    values[matches["frame"].to_numpy()] = label.values[matches["row"].to_numpy()]
    return replace(label, values=values)


def _join_windows(
    table: Table,
    label_table: Table,
    options: ClipOptions,
    arranged: ArrangedRows,
    level: AggregateLabelConfig,
    option: str,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the matched rows of ``label_table``, and the index of the window that each one labels."""
    layout = arranged.layout
    join_keys = get_join_keys(level, options)
    main_key, label_key = next(iter(join_keys.items()))
    by_period = options.period is not None and level.span != "clip" and options.clip[-1] in join_keys
    time_column = level.time
    if time_column is None and options.time is not None and level.span != "clip":
        if by_period:
            time_column = join_keys[options.clip[-1]]
        elif options.time not in join_keys and label_table.has_column(options.time):
            time_column = options.time
    keys = [f"key{index}" for index in range(len(join_keys))]
    key_codes = [
        _encode_keys(table, main_name, label_table, label_name, options, by_period=by_period)
        for main_name, label_name in join_keys.items()
    ]
    row_keys = [codes[arranged.order] for codes, _ in key_codes] + [
        layout.clip,
        layout.get_window_indices(level.span),
    ]
    # Most rows repeat the previous row's keys, so runs are collapsed before the join.
    starts_run = np.r_[True, np.any([column[1:] != column[:-1] for column in row_keys], 0)]
    windows = pl.DataFrame(
        [column[starts_run] for column in row_keys], [*keys, "clip", "window"], orient="col"
    )
    labels = pl.DataFrame([codes for _, codes in key_codes], keys, orient="col").with_row_index("row")

    if time_column is None:
        matches = labels.join(windows.unique(), on=keys)
        repeated = _build_row_mask(
            label_table, matches.filter(pl.col("row") != pl.col("row").min().over(keys))
        )
        advice = f"Give each label its own key in {option}.key, or name a column of times in {option}.time."
        label_table.check_rows(label_key, repeated, "repeats an earlier row's key", advice)
    else:
        if arranged.origins is None or options.time is None:
            raise InputError(
                f"{option}.time needs data.time and data.frequency, to find each label's frames."
            )
        _propagate_date_kind(table, options.time, label_table, time_column)
        matches = labels.join(windows.drop("window").unique(), on=keys)
        clips = matches["clip"].to_numpy()
        ticks = (
            options.compute_ticks(label_table, time_column)[matches["row"].to_numpy()]
            - arranged.origins[clips]
        )
        positions = (np.ceil(ticks - 1e-6) if options.aligned else np.rint(ticks)).astype(int)
        bounds = layout.get_window_bounds(level.span)
        window = bounds[clips] + (positions // level.span if isinstance(level.span, int) else 0)
        matches = matches.with_columns(window=window).filter((positions >= 0) & (window < bounds[clips + 1]))

    if level.unmatched == "error" or matches.is_empty():
        unmatched = ~_build_row_mask(label_table, matches)
        examples = format_items(table[main_key].cast(pl.String).unique(maintain_order=True).head(3))
        problem = f"matches no clip of {table.title}" + (
            f" at that row's {time_column!r}" if time_column else ""
        )
        advice = (
            f"This applies to {unmatched.sum()} of {len(label_table)} rows; clip keys include {examples}. "
            f"Correct the keys, or set {option}.unmatched=ignore."
        )
        label_table.check_rows(label_key, unmatched, problem, advice)
    advice = f"Check {option}.span={level.span}, or add columns to {option}.key."
    ambiguous = _build_row_mask(label_table, matches.filter(pl.col("row").is_duplicated()))
    label_table.check_rows(
        label_key, ambiguous, "matches several windows, but a label belongs to one", advice
    )
    duplicated = _build_row_mask(label_table, matches.filter(pl.col("window").is_duplicated()))
    label_table.check_rows(label_key, duplicated, "labels the same window as another row", advice)
    return matches["row"].to_numpy(), matches["window"].to_numpy()


def _propagate_date_kind(table: Table, main_name: str, label_table: Table, label_name: str) -> None:
    """Interpret a numeric column of ``label_table`` as dates if it is joined to a date column."""
    if table.infer_kind(main_name) == "date" and label_table.is_numeric_date(label_name):
        label_table.numeric_dates.add(label_table.resolve_name(label_name))


def _encode_keys(
    table: Table,
    main_name: str,
    label_table: Table,
    label_name: str,
    options: ClipOptions,
    *,
    by_period: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Encode a key column of both tables as integers, equal for equal keys. Empty keys never match."""
    if options.period is not None and main_name == options.clip[-1]:
        main_dates = options.get_key_column(table, main_name).cast(pl.Datetime("us"))
        label_dates = label_table.parse_dates(label_name)
        if by_period:
            label_dates = label_dates.dt.truncate(options.period.replace("min", "m"))
    else:
        main_keys, main_codes = table.get_categories(main_name, key=True)
        label_keys, label_codes = label_table.get_categories(label_name, key=True)
        code_by_key = {normalize_unicode(key): code for code, key in enumerate(main_keys)}
        lookup = np.array(
            [*(code_by_key.get(normalize_unicode(key), -2) for key in label_keys), -2], main_codes.dtype
        )
        _propagate_date_kind(table, main_name, label_table, label_name)
        if (lookup[:-1] >= 0).all() or not table.infer_kind(main_name) == label_table.infer_kind(
            label_name
        ) == "date":
            return main_codes, lookup[label_codes]
        main_dates = table.parse_dates(main_name)  # The tables use different date formats.
        label_dates = label_table.parse_dates(label_name)
    return main_dates.dt.epoch("us").fill_null(-1).to_numpy(), label_dates.dt.epoch("us").fill_null(
        -2
    ).to_numpy()


def _build_row_mask(table: Table, matches: pl.DataFrame) -> np.ndarray:
    mask = np.zeros(len(table), bool)
    mask[matches["row"].to_numpy()] = True
    return mask
