"""A trained run's predictions for new files, as tables in data units."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
import torch

from hierloss.data.labels import AggregateLabelConfig, Label
from hierloss.data.layout import Span
from hierloss.data.options import check_choice, parse_options, to_name_list
from hierloss.data.source import LabelledSource
from hierloss.data.stored import StoredData
from hierloss.data.tasks import Target, Task
from hierloss.errors import InputError
from hierloss.results.drift import get_row_days, get_window_days
from hierloss.results.events import Detector, add_files_without_events, get_event_recordings
from hierloss.results.inference import Predictions
from hierloss.results.intervals import SPLIT, Intervals
from hierloss.results.reconciliation import convert_to_sums
from hierloss.results.totals import split_rows

logger = logging.getLogger(__name__)

NO_FRAME_LABELS_WARNING = (
    "No frame was ever labelled, so the frame predictions are not validated: the coarse labels do not "
    "determine their distribution within a window. Add a few frame labels to constrain it."
)


@dataclass(frozen=True)
class TableBuilder:
    """Converts the `predictions` for all clips of `source` to tables.

    Attributes:
        stored: The fitted state of the run's data.
        intervals: The calibration for `lower_` and `upper_` columns, if they are requested.
    """

    stored: StoredData
    source: LabelledSource
    predictions: Predictions
    intervals: Intervals | None

    @property
    def task(self) -> Task:
        return self.stored.task

    @property
    def finest_target(self) -> Target:
        return next(iter(self.task.targets.values()))

    def build_tables(self, totals: Mapping[str, Any] | None, detector: Detector) -> dict[str, pl.DataFrame]:
        """Return the table `frame`, in the input's order, a table per coarse level, and any `events`.

        Args:
            totals: The options that locate known totals, with which the frames are reconciled.
            detector: The decoder from frame scores to events.
        """
        if "frame" not in self.task.targets:
            logger.warning(NO_FRAME_LABELS_WARNING)
        frames = self.predictions.frames
        target = replace(self.finest_target, form="flag") if self.task.classes else self.finest_target
        columns = self._build_columns(target, frames)
        if self.intervals is not None:
            columns |= self.intervals.compute_bounds("frame", frames, target.columns, self._get_days())
        if totals is not None:
            columns |= self._build_split_columns(totals, columns)
        index = self.source.get_index()
        tables = {"frame": _append_columns(index, columns)[self.source.get_input_order()]}
        for name in self.predictions.pooled:
            tables[name] = self._build_level_table(name, index.to_series(-1))
        if (recordings := get_event_recordings(self.task, self.source)) is not None:
            events = detector.detect_events(
                frames, target.columns, recordings, np.arange(len(recordings.files))
            )
            tables["events"] = add_files_without_events(events, recordings.filenames)
        return tables

    def _build_level_table(self, name: str, row_times: pl.Series) -> pl.DataFrame:
        layout = self.source.layout
        target = self.task.targets[name]
        windows, first_rows = np.unique(layout.get_window_indices(target.span or 1), return_index=True)
        table = layout.keys[layout.clip[first_rows]]
        if isinstance(target.span, int):
            window_keys = {
                "window": layout.position[first_rows] // target.span,
                f"first_{row_times.name}": row_times.gather(first_rows),
            }
            table = _append_columns(table, window_keys)
        values = self.predictions.pooled[name][windows]
        columns = self._build_columns(target, values)
        if self.intervals is not None:
            days = self._get_days(target.span)
            days = None if days is None else days[windows]
            columns |= self.intervals.compute_bounds(name, values, target.columns, days)
        return _append_columns(table, columns)

    def _get_days(self, span: Span | None = None) -> np.ndarray | None:
        """Return the time of each row, or of each window of `span`, in the unit of `get_row_days`."""
        if (row_days := get_row_days(self.source)) is None:
            return None
        return get_window_days(row_days, self.source.layout, span)

    def _get_column_names(self, target: Target) -> list[str]:
        return self.task.classes if self.task.kind == "multiclass" else target.columns

    def _build_columns(self, target: Target, values: np.ndarray) -> dict[str, Any]:
        names = self._get_column_names(target)
        # The model computes in float32. Further digits are significant only if a large mean was added back.
        rounded = values if self.task.kind == "regression" else values.astype(np.float32)
        if target.form in ("value", "count", "share"):
            return {f"predicted_{name}": rounded[:, index] for index, name in enumerate(names)}
        columns: dict[str, Any] = {f"p_{name}": rounded[:, index] for index, name in enumerate(names)}
        classes = pl.Series(self.task.classes, dtype=pl.String)
        if self.task.kind == "multiclass":
            return columns | {"predicted": classes.gather(values.argmax(1))}
        for index, name in enumerate(names):
            columns[f"predicted_{name}"] = classes.gather((values[:, index] > 0.5).astype(int))
        return columns

    def _build_split_columns(
        self, options: Mapping[str, Any], frame_columns: Mapping[str, Any]
    ) -> dict[str, np.ndarray]:
        """Return the frames reconciled with the totals that `options` locate, and their intervals."""
        layout = self.source.layout
        options = dict(options)
        method = options.pop("method", None) or ("additive" if self.task.signed else "proportional")
        totals = self._read_totals(**options)
        known = self._read_known_frames()
        span = totals.span
        assert span is not None
        window_indices = layout.get_window_indices(span)

        def format_window(index: int) -> str:
            clip = layout.get_window_clips(span)[index]
            suffix = "" if span == "clip" else f", window {index - layout.get_window_bounds(span)[clip]}"
            return f"clip {layout.format_key(clip)}{suffix}"

        reconciled = split_rows(
            *map(
                torch.from_numpy, (self.predictions.frames, convert_to_sums(totals, layout), window_indices)
            ),
            known=None if known is None else torch.from_numpy(known),
            method=method,
            maximum=1 if self.task.kind == "proportion" else None,
            format_window=format_window,
        ).numpy()
        names = self._get_column_names(self.finest_target)
        columns = {f"split_{name}": reconciled[:, index] for index, name in enumerate(names)}
        if self.intervals is None:
            return columns
        if bounds := self.intervals.compute_bounds(SPLIT, reconciled, list(columns), self._get_days()):
            for (index, name), side in itertools.product(enumerate(names), ("lower", "upper")):
                key = f"{side}_split_{name}"
                has_no_total = np.isnan(totals.values[window_indices, index])
                columns[key] = np.where(has_no_total, frame_columns[f"{side}_{name}"], bounds[key])
                if known is not None:
                    columns[key] = np.where(np.isnan(known[:, index]), columns[key], reconciled[:, index])
        return columns

    def _select_totals_level(self, requested: str | None, columns: list[str]) -> str | None:
        """Return the run's level whose options the totals follow, or None if no level is a sum or a mean."""
        targets = self.task.targets
        names = [
            name
            for name, target in targets.items()
            if target.aggregate in ("sum", "mean") and target.form != "class"
        ]
        if self.task.kind == "multiclass" and not names:
            raise InputError("totals can be split only for a run whose frames add up, not for classes.")
        if requested is not None:
            check_choice("totals.level", requested, names)
            return requested
        sum_names = [name for name in names if targets[name].aggregate == "sum"]
        matching_names = [name for name in names if self.stored.coarse[name]["column"] == columns]
        if len(names) > 1 and len(matching_names) != 1 and (len(sum_names) != 1 or columns):
            raise InputError(f"Several levels have totals or means: set totals.level to one of {names}.")
        return next(iter(matching_names + sum_names + names), None)

    def _read_totals(self, *, level: str | None = None, **options: Any) -> Label:
        """Read the known totals or means. `options` override those with which the run read `level`."""
        task = self.task
        options = {key: value for key, value in options.items() if value is not None}
        columns = to_name_list(options.get("column"))
        defaults: dict[str, Any]
        if (level := self._select_totals_level(level, columns)) is None:
            defaults = {"column": self.stored.target, "span": "clip", "aggregate": "sum"}
        else:
            defaults = self.stored.coarse[level] | {"aggregate": task.targets[level].aggregate}
        if "path" not in options:
            if (columns or defaults["column"]) == self.stored.target:
                raise InputError("Set totals.path or totals.column: the frame labels' column has no totals.")
            defaults |= {"key": None, "time": None}
        config = parse_options(AggregateLabelConfig, "totals", defaults | options)
        config.validate("totals")
        check_choice("totals.aggregate", config.aggregate, ["sum", "mean"])
        config = self.source.resolve_span(config, "totals")
        totals = self.source.read_aggregate_label(config, "totals").as_numbers()
        if totals.classes is not None or len(totals.columns) != task.width:
            raise InputError(
                f"totals.column must name {task.width} column(s) of numbers, got {totals.columns}."
            )
        if task.kind == "multiclass":
            totals = totals.order_by_class(task.classes)
        layout = self.source.layout
        is_incomplete = layout.find_incomplete_windows(config.span) & totals.labelled_mask
        if config.holes == "zero" or not is_incomplete.any():
            return totals
        logger.warning(
            "%d total(s) are not split, because their windows lack rows, as in clip %s. Those frames "
            "keep their predictions. If a missing row contributes zero, set totals.holes=zero.",
            is_incomplete.sum(),
            layout.format_key(layout.get_window_clips(config.span)[is_incomplete.argmax()]),
        )
        return totals.mask_windows(is_incomplete)

    def _read_known_frames(self) -> np.ndarray | None:
        """Return the frame labels of the new files, if any, as the amounts that a total sums."""
        task = self.task
        columns = self.stored.target
        if not columns or not self.source.has_frame_label(columns):
            return None
        label = self.source.read_frame_label(columns)
        if not task.classes:
            label = label.as_numbers()
        if len(label.columns) < task.width and task.kind == "multilabel":
            label = label.as_tags(task.targets["frame"].columns)
        if task.classes and (label.classes is not None or task.classes != ["0", "1"]):
            label = label.reindex_classes(task.classes)
        elif label.classes is not None:
            raise InputError(f"The known frames in {columns} must be numbers, got {label.classes[:5]}.")
        return label.encode_one_hot(task.width) if task.kind == "multiclass" else label.values


def _append_columns(table: pl.DataFrame, columns: Mapping[str, Any]) -> pl.DataFrame:
    """Return `table` with `columns`. A name that `table` already has gets a trailing underscore."""
    return table.hstack(
        pl.DataFrame({f"{name}_" if name in table else name: values for name, values in columns.items()})
    )
