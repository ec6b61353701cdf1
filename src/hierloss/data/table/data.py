"""``data=table``: clips from tables with a row for each frame."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from hierloss.data.data_frames import Tables, parse_tables
from hierloss.data.data_options import DataOptions, PredictionOptions
from hierloss.data.labels import Label
from hierloss.data.layout import Layout
from hierloss.data.options import (
    NameList,
    Names,
    Text,
    check_option_names,
    extract_options,
    format_items,
    to_name_list,
)
from hierloss.data.plan import RunContext
from hierloss.data.source_data import SourceData
from hierloss.data.table.arrange import ClipOptions, Duplicates
from hierloss.data.table.delimited import Format
from hierloss.data.table.feature_selection import FeatureOptions
from hierloss.data.table.features import check_categories, check_feature_codes
from hierloss.data.table.joins import get_join_keys
from hierloss.data.table.source import TableSource

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TableOptions:
    """The options for opening tables.

    Attributes:
        dir: The base directory of relative paths.
        numeric_dates: The columns of dates stored as numbers. None detects them.
    """

    dir: Text | None = None
    numeric_dates: NameList | None = None


@dataclass(frozen=True)
class _TablePredictionOptions(PredictionOptions):
    """``duplicates`` replaces the run's setting. See `check_categories` for ``new_categories``."""

    duplicates: Duplicates | None = None
    new_categories: Literal["error", "ignore"] = "error"


class TableData(SourceData):
    """Clips from tables with a row for each frame.

    Args:
        path: A CSV, TSV, Excel or Parquet file, a directory of them, a glob pattern, a pandas or polars data
            frame, or a list of these.
        clip: The column or columns that identify a clip. ``file`` is each row's file name.
        target: The column or columns of frame labels. An empty cell is an unlabelled frame.
        run_context: The settings of the run.
        options: The fields of `DataOptions`, `TableOptions`, `ClipOptions`, `FeatureOptions` and `Format`.
    """

    config_group = "table"

    def __init__(
        self,
        path: Any,
        clip: Names = None,
        target: Names = None,
        *,
        run_context: RunContext | None = None,
        **options: Any,
    ) -> None:
        options |= {"clip": clip, "target": target}
        check_option_names(options, DataOptions, TableOptions, ClipOptions, FeatureOptions, Format)
        table_options = extract_options(TableOptions, options)
        data_options = _resolve_label_paths(extract_options(DataOptions, options), table_options.dir)
        clip_options = extract_options(ClipOptions, options)
        levels = data_options.coarse.values()
        level_columns = [name for level in levels for name in to_name_list(level.column)]
        feature_options = replace(
            extract_options(FeatureOptions, options),
            labels=[*data_options.target, *data_options.group, *level_columns],
        )
        join_keys = [name for level in levels if level.path for name in get_join_keys(level, clip_options)]
        source = TableSource(
            _resolve_paths(parse_tables("data.path", path), table_options.dir) or [],
            extract_options(Format, options),
            clip_options,
            feature_options,
            text_columns=join_keys + feature_options.categorical,
            target_path=data_options.target_path,
            numeric_dates=table_options.numeric_dates,
            has_duration_spans=any(level.has_duration_span for level in levels),
            state=run_context.resumed["source"] if run_context and run_context.resumed else None,
        )
        super().__init__(source, data_options, run_context)

    @classmethod
    def open_new_source(cls, state: Mapping[str, Any], path: Any, **options: Any) -> TableSource:
        check_option_names(options, _TablePredictionOptions, Format)
        prediction_options = extract_options(_TablePredictionOptions, options)
        source_state = state["source"]
        features = source_state["features"]
        clip_options = ClipOptions(**source_state["arrangement"])
        source = TableSource(
            parse_tables("data.path", path),
            # Parsing options that the run did not set explicitly are detected again for the new files.
            extract_options(Format, source_state["format"] | options),
            replace(clip_options, duplicates=prediction_options.duplicates or clip_options.duplicates),
            FeatureOptions(features=[feature["name"] for feature in features]),
            text_columns=[feature["name"] for feature in features if feature["kind"] == "category"],
            target_path=prediction_options.target_path,
            state=source_state,
        )
        check_categories(source.table, features, strict=prediction_options.new_categories == "error")
        check_feature_codes(source.table, features, is_prediction=True)
        return source

    def _prepare_run(self, context: RunContext) -> None:
        super()._prepare_run(context)
        logger.info(
            "Features: %s.", format_items(feature["name"] for feature in self.source_state["features"])
        )
        if self.source.layout.lengths.max() == 1:
            logger.warning(
                "Every clip has one row, so the split is by row. "
                "If data.clip holds timestamps, data.period=1d makes a clip of each day."
            )
        if not self.options.coarse and _is_constant_per_clip(self.labels["frame"], self.source.layout):
            logger.warning(
                "data.target never changes within a clip. If it is a clip label, such as a total or a "
                "bag's class, set it as data.coarse.clip.column instead."
            )


def _is_constant_per_clip(label: Label, layout: Layout) -> bool:
    """Return whether some clip has several frames, and the frame ``label`` never varies within a clip."""
    is_same_clip = np.diff(layout.clip) == 0
    return bool(is_same_clip.any() and (np.diff(label.values, axis=0)[is_same_clip] == 0).all())


def _resolve_paths(tables: Tables | None, directory: str | None) -> Tables | None:
    if tables is None or directory is None:
        return tables
    return [os.path.join(directory, table) if isinstance(table, str) else table for table in tables]


def _resolve_label_paths(options: DataOptions, directory: str | None) -> DataOptions:
    levels = {
        name: replace(level, path=_resolve_paths(level.path, directory))
        for name, level in options.coarse.items()
    }
    return replace(
        options,
        coarse=levels,
        target_path=_resolve_paths(options.target_path, directory),
        group_path=_resolve_paths(options.group_path, directory),
    )
