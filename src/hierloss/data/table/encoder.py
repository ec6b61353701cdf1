"""The encoder for tables, which selects the input columns and converts them to features."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from hierloss.data.encoders import Encoder
from hierloss.data.labels import Label
from hierloss.data.options import format_items, to_name_list
from hierloss.data.source import Source
from hierloss.data.table.context import append_context
from hierloss.data.table.context_leaks import find_context_leaks
from hierloss.data.table.feature_selection import select_context_features
from hierloss.data.table.features import (
    TREND_MARGIN_DAYS,
    EncodedColumns,
    Feature,
    FeatureFitter,
    check_feature_codes,
    get_feature_ranges,
    map_in_threads,
)
from hierloss.data.table.leaks import find_leaking_columns
from hierloss.errors import InputError

if TYPE_CHECKING:
    from hierloss.data.table.source import TableSource

logger = logging.getLogger(__name__)

_MIN_CONTEXT_LABELS = 50


class FeatureEncoder(Encoder):
    """Encodes the rows of ``source``. Numeric columns are encoded once, and the others for each clip."""

    def __init__(self, source: TableSource) -> None:
        self.source = source

    def fit(self, source: Source, clip_indices: np.ndarray, labels: dict[str, Label]) -> None:
        features = self._fit_features(clip_indices, labels)
        check_feature_codes(self.source.table, features)
        # Without frame labels, clip means could explain the totals, and frame values would not be learned.
        has_frame_labels = "frame" in labels and labels["frame"].labelled_mask.sum() >= _MIN_CONTEXT_LABELS
        if self.source.feature_options.context and has_frame_labels:
            self._enable_context(features, clip_indices, labels["frame"])
        self.load_state_dict({"features": features})

    def transform(self, frames: np.ndarray) -> np.ndarray:
        """Encode the table's rows with the row numbers ``frames``."""
        return append_context(
            self._columns.gather_rows(frames), self._context_columns, self.source.is_ordered
        )

    def state_dict(self) -> dict[str, Any]:
        return {"features": self.features}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.features: list[Feature] = state["features"]
        self._columns = EncodedColumns(self.source.table, self.features, slice(None))
        ranges = get_feature_ranges(self.features)
        self._context_columns = [
            index for feature in self.features if feature.get("context") for index in ranges[feature["name"]]
        ]

    def get_model_hints(self) -> dict[str, Any]:
        for feature in self.features:
            if "days" in feature:
                first_day, last_day = feature["days"]
                column = get_feature_ranges(self.features)[feature["name"]][-1]
                return {
                    "trend": {"column": column, "days": last_day - first_day, "margin": TREND_MARGIN_DAYS}
                }
        return {}

    def _fit_features(self, clip_indices: np.ndarray, labels: dict[str, Label]) -> list[Feature]:
        options = self.source.feature_options
        training_mask = np.zeros(len(self.source.table), bool)
        training_mask[self.source.arranged.order] = np.isin(self.source.layout.clip, clip_indices)
        fitter = FeatureFitter(
            self.source.table,
            training_mask,
            options.max_categories,
            options.limit_inputs,
            fold_case=self.source.revision > 1,
        )
        kinds, has_calendar = self._select_columns()
        if not options.features:
            kinds = self._drop_leaking_columns(kinds, labels, has_calendar)
        periods = {self.source.table.resolve_name(name): period for name, period in options.cyclic.items()}
        fitted = [fitter.fit_calendar(self.source.timestamp_columns) if has_calendar else None]
        fitted += map_in_threads(fitter.fit_column, kinds, kinds.values(), map(periods.get, kinds))
        features = [feature for feature in fitted if feature is not None]
        if not features:
            raise InputError(
                f"{self.source.table.title} has no feature: no column but the keys and labels varies "
                "over the training clips. Name the model's inputs in data.features."
            )
        return features

    def _enable_context(self, features: list[Feature], clip_indices: np.ndarray, label: Label) -> None:
        """Set ``context`` in the eligible ``features`` whose values in other rows do not leak ``label``."""
        order = self.source.arranged.order
        candidates = select_context_features(
            self.source.table, features, self.source.layout, order, clip_indices
        )
        leaking_names = set()
        if candidates and self.source.revision > 1:
            leaking_names = find_context_leaks(
                self.source.table, features, candidates, label, self.source.layout, order, clip_indices
            )
        if leaking_names:
            logger.info(
                "No context features for %s, whose values in other rows may leak a row's label, as those "
                "of a lagged target do.",
                format_items(sorted(leaking_names)),
            )
        for feature in candidates:
            if feature["name"] not in leaking_names:
                feature["context"] = True

    def _select_columns(self) -> tuple[dict[str, str], bool]:
        """Return the kind of each individually encoded column, and whether calendar features are added."""
        table = self.source.table
        options = self.source.feature_options
        clip_keys = self.source.clip_options.clip
        period_keys = clip_keys[-1:] if self.source.clip_options.period else []  # These vary within a clip.
        constant_keys = [
            name for name in clip_keys if name not in period_keys and name != self.source.clip_options.time
        ]
        kinds = options.select_columns(table, constant_keys)
        date_columns = [
            name
            for component, name in self.source.timestamp_columns.items()
            if component not in ("hour", "minute")
        ]
        declared = set(map(table.resolve_name, [*options.categorical, *options.cyclic]))
        if not (options.calendar and date_columns) or date_columns[0] in declared:
            return kinds, False
        if options.features and date_columns[0] not in kinds:
            return kinds, False
        if not options.features and set(date_columns) & set(map(table.resolve_name, clip_keys)):
            # If the key includes a date, its other columns, such as a site, recur across clips.
            excluded = {*self.source.timestamp_columns.values(), *map(table.resolve_name, options.exclude)}
            for name in sorted(set(map(table.resolve_name, constant_keys)) - excluded):
                if table[name].n_unique() <= options.max_categories:
                    kinds[name] = "category"
        return {
            name: kind for name, kind in kinds.items() if name in declared or name not in date_columns
        }, True

    def _drop_leaking_columns(
        self, kinds: dict[str, str], labels: dict[str, Label], has_calendar: bool
    ) -> dict[str, str]:
        exempt = set(
            map(
                self.source.table.resolve_name,
                [*self.source.feature_options.cyclic, *to_name_list(self.source.clip_options.time)],
            )
        )
        exempt |= {feature["name"] for feature in (self.source.state or {}).get("features", [])}
        candidates = {name: kind for name, kind in kinds.items() if name not in exempt and kind != "date"}
        reasons = find_leaking_columns(
            self.source.table, candidates, labels, self.source.arranged.order, self.source.layout
        )
        if not has_calendar and len(reasons) == len(kinds):  # They are the only inputs, so they are intended.
            return kinds
        for name, reason in sorted(reasons.items() - self.source.reported_leaks):
            logger.warning(
                "%r is not a feature, because %s. To use it, list it in data.features.", name, reason
            )
        self.source.reported_leaks |= reasons.items()
        return {name: kind for name, kind in kinds.items() if name not in reasons}
