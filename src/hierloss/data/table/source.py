"""The source for tables, which opens them and arranges their rows into clips."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import numpy as np
import polars as pl

from hierloss.data.data_frames import Tables
from hierloss.data.labels import Label
from hierloss.data.options import format_items, to_name_list
from hierloss.data.table.arrange import ClipOptions, arrange_rows, parse_duration
from hierloss.data.table.columns import FILE, Table
from hierloss.data.table.delimited import Format
from hierloss.data.table.encoder import FeatureEncoder
from hierloss.data.table.feature_selection import FeatureOptions
from hierloss.data.table.joins import JoinedSource, compute_frame_numbers
from hierloss.data.table.timestamps import compute_timestamps, find_numeric_dates, find_timestamp_columns
from hierloss.errors import InputError

_REVISION = 2
"""The revision of the fitting rules, which a resumed run keeps. State without the key has revision 1,
which has no context leak test, case folding of categories, numeric dates or monthly schedule."""


class TableSource(JoinedSource):
    """The source for tables. A frame is a row.

    Args:
        path: The table's files or data frames.
        file_format: The parsing options.
        clip_options: The definition of a clip.
        feature_options: The selection of input columns.
        text_columns: The columns that are keys or categories, even if they contain digits.
        target_path: The table of frame labels, if it is separate.
        has_duration_spans: Whether any level's span is a duration.
        numeric_dates: The columns of dates stored as numbers, or None to detect them.
        state: The stored source state of the run that this source resumes or predicts for.
    """

    lazy = False

    def __init__(
        self,
        path: Tables,
        file_format: Format,
        clip_options: ClipOptions,
        feature_options: FeatureOptions,
        *,
        text_columns: Iterable[str],
        target_path: Tables | None = None,
        has_duration_spans: bool = False,
        numeric_dates: list[str] | None = None,
        state: dict[str, Any] | None = None,
    ) -> None:
        self.clip_options = clip_options
        self.feature_options = feature_options
        self.state = state
        self.revision = _REVISION if state is None else state.get("revision", 1)
        keys = clip_options.clip or [FILE]
        expected = [*feature_options.labels, *feature_options.features, *to_name_list(clip_options.time)]
        self.table = Table(path, file_format, expected=expected, text=[*keys, *text_columns])
        self.table.numeric_dates = self._select_numeric_dates(numeric_dates, has_duration_spans)
        if has_duration_spans:
            self.clip_options = clip_options.align_to_periods(self.table)
        if state is not None:
            self.timestamp_columns = state["parts"]
        else:
            self.timestamp_columns = find_timestamp_columns(
                self.table,
                clip_options.clip,
                self.clip_options.time,
                feature_options.exclude,
                strict=feature_options.calendar,
            )
        arranged = arrange_rows(self.table, self.clip_options, self.timestamp_columns, state)
        super().__init__(self.table, self.clip_options, arranged, target_path, expected)
        self.is_ordered = bool(
            self.clip_options.time_column or clip_options.clip_length or self.timestamp_columns
        )
        self.reported_leaks: set[tuple[str, str]] = set()  # Shared by the encoders of all folds.

    def get_index(self) -> pl.DataFrame:
        options = self.clip_options
        names = [*(options.clip or [FILE]), *to_name_list(options.time)]
        columns = dict.fromkeys(map(self.table.resolve_name, names))
        index = pl.DataFrame([self.table[name] for name in columns])[self.arranged.order]
        if options.time is None:
            frame_numbers = compute_frame_numbers(self.table, options, self.arranged)
            return index.with_columns(pl.Series("frame_" if "frame" in columns else "frame", frame_numbers))
        times = index[self.table.resolve_name(options.time)]
        is_integral = times.dtype.is_float() and (times % 1 == 0).all()
        return index.with_columns(times.cast(pl.Int64)) if is_integral else index

    def read_frames(self, clip_index: int) -> np.ndarray:
        """Return the clip's row numbers in `table`, because `FeatureEncoder` parses entire columns."""
        return self.arranged.order[self.layout.get_row_slice(clip_index)]

    def create_encoder(self) -> FeatureEncoder:
        return FeatureEncoder(self)

    def state_dict(self) -> dict[str, Any]:
        state = {
            "format": asdict(self.table_format),
            "arrangement": asdict(self.clip_options),
            "clock": self.arranged.start_grid,
            "usual_rows": self.arranged.row_count,
            "parts": self.timestamp_columns,
        }
        if self.revision > 1:
            state["revision"] = self.revision
            state["numeric_dates"] = sorted(self.table.numeric_dates)
            state["schedule"] = asdict(self.arranged.schedule) if self.arranged.schedule else None
        return state

    def contains_bags(self, labels: dict[str, Label]) -> bool:
        label, *other_labels = labels.values()
        pools_classes = label.aggregate == "max" or (
            label.aggregate == "mean" and len(label.classes or []) > 2
        )
        is_categorical = label.classes is not None or np.isin(label.known_values, [0, 1]).all()
        return bool(
            not other_labels
            and not self.is_ordered
            and label.span == "clip"
            and pools_classes
            and is_categorical
        )

    def get_input_order(self) -> np.ndarray:
        return np.argsort(self.arranged.order)

    def get_timestamps(self) -> np.ndarray | None:
        if not self.timestamp_columns:
            return None
        return compute_timestamps(self.table, self.timestamp_columns)[self.arranged.order]

    def _select_numeric_dates(self, requested: list[str] | None, has_duration_spans: bool) -> set[str]:
        table = self.table
        options = self.clip_options
        if self.state is not None:
            # New files may store dates as numbers although the training files did not.
            columns = [*self.state.get("numeric_dates", []), *to_name_list(self.state["parts"].get("date"))]
            return {
                table.resolve_name(name)
                for name in columns
                if table.has_column(name) and table.is_numeric_date(name)
            }
        if requested is not None:
            for name in requested:
                if not table.is_numeric_date(name):
                    raise InputError(
                        "data.numeric_dates must list columns of spreadsheet serial numbers from 1954 to "
                        f"2099, YYYYMMDD integers or Unix times, got {name!r} with "
                        f"{format_items(table[name].head(3))}."
                    )
            return set(map(table.resolve_name, requested))
        date_keys = options.clip[-1:] if options.period else []
        if options.time is not None and (has_duration_spans or parse_duration(options.frequency)):
            date_keys.append(options.time)
        features = self.feature_options
        declared = [*features.labels, *features.exclude, *features.categorical, *features.cyclic]
        excluded = {table.resolve_name(name) for name in declared if table.has_column(name)}
        return find_numeric_dates(
            table,
            [name for name in table.columns if name not in excluded],
            [table.resolve_name(name) for name in [*options.clip, *to_name_list(options.time)]],
            [table.resolve_name(name) for name in date_keys],
        )
