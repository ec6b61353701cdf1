"""Fitting and encoding of input columns: standardization, one-hot encoding and Fourier features."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from hierloss.data.ambiguity_checks import check_missing_codes
from hierloss.data.class_names import fold_name
from hierloss.data.options import format_items, normalize_unicode
from hierloss.data.table.columns import Table
from hierloss.data.table.timestamps import DAY, TimestampColumns, compute_timestamps
from hierloss.errors import InputError

logger = logging.getLogger(__name__)

type Feature = dict[str, Any]
"""The fitted state of one column, as stored in checkpoints: ``name``, ``kind`` and the kind's parameters."""

TREND_MARGIN_DAYS = 16  # The trend is extrapolated this far beyond the training dates.
_MAX_HARMONICS = 4
_CYCLES = {"day": (DAY, _MAX_HARMONICS), "week": (7 * DAY, 3), "year": (365.2425 * DAY, 2)}
_SOFT_LIMIT = 3  # In standard deviations.
_RANGE_MARGIN = 0.25  # Numbers are clipped to the training range, extended by this fraction on both sides.
_MIN_TREND_DAYS = 28
_MAX_CODE_LENGTH = 2  # Letter case can distinguish short codes, such as the chords C and c.


def map_in_threads[T](function: Callable[..., T], *arguments: Iterable[Any]) -> list[T]:
    """Run ``map`` on as many threads as polars uses. NumPy and polars release the GIL."""
    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        return list(pool.map(function, *arguments))


@dataclass(frozen=True)
class FeatureFitter:
    """Fits features on the rows where ``training_mask`` is true. An uninformative column gives None.

    With ``fold_case``, spellings of a category that differ only in letter case share one encoding.
    """

    table: Table
    training_mask: np.ndarray
    max_categories: int
    limit_inputs: bool
    fold_case: bool

    def fit_column(self, name: str, kind: str, period: float | None) -> Feature | None:
        if kind == "category":
            return self._fit_categories(name)
        feature: Feature = {"name": name, "kind": kind}
        values = _get_values(self.table, feature)[self.training_mask]
        is_missing = np.isnan(values)
        feature["gaps"] = bool(is_missing.any())
        values = values[~is_missing] if feature["gaps"] else values
        if not len(values) or not ((extent := np.ptp(values)) or feature["gaps"]):
            return None
        if kind == "date":
            return feature | {"cycles": cycles} if (cycles := _select_cycles(values)) else None
        if period is not None:
            return feature | {"cycles": [[float(period), max(1, min(_MAX_HARMONICS, int(period // 2)))]]}
        if self.limit_inputs:
            margin = _RANGE_MARGIN * extent
            feature["range"] = [float(values.min() - margin), float(values.max() + margin)]
        mean = values.mean()
        values -= mean
        scale = float(np.square(values, out=values).mean() ** 0.5) or 1.0
        return feature | {"mean": float(mean), "scale": scale}

    def fit_calendar(self, components: TimestampColumns) -> Feature | None:
        """Fit the timestamp's cycles, a weekend indicator and, for 28 days or more, a trend."""
        values = compute_timestamps(self.table, components)[self.training_mask]
        if not (cycles := _select_cycles(values)):
            return None
        feature = {
            "name": next(iter(components.values())),
            "kind": "calendar",
            "parts": components,
            "gaps": False,
        }
        feature |= {"cycles": cycles, "weekend": bool(np.ptp(values) >= 6 * DAY)}
        if np.ptp(values) >= _MIN_TREND_DAYS * DAY:
            first_day = values.min() // DAY - TREND_MARGIN_DAYS
            last_day = values.max() // DAY + 1 + TREND_MARGIN_DAYS
            feature["days"] = [int(first_day), int(last_day)]
        return feature

    def _fit_categories(self, name: str) -> Feature | None:
        categories, codes = self.table.get_categories(name)
        missing_count, *counts = np.bincount(codes[self.training_mask] + 1)
        # The most frequent spelling represents its category.
        spellings = {
            _get_category_key(categories[index], self.fold_case): categories[index]
            for index in np.argsort(counts, kind="stable")
            if counts[index]
        }
        if len(spellings) > self.max_categories:
            raise InputError(
                f"{self.table.title}: column {name!r} has {len(spellings):,} different values, too many for "
                f"categories (data.max_categories={self.max_categories}). "
                "If it is an ID, add it to data.exclude."
            )
        if not 1 < len(spellings) + bool(missing_count) < np.count_nonzero(self.training_mask):
            return None  # The column is constant, or unique in every row.
        feature: Feature = {"name": name, "kind": "category", "values": sorted(spellings.values())}
        return feature | {"fold_case": True} if self.fold_case else feature


class EncodedColumns:
    """The encoded numeric features of the selected ``rows``, and the index of each one-hot entry."""

    def __init__(self, table: Table, features: list[Feature], rows: np.ndarray | slice) -> None:
        row_count = len(table) if isinstance(rows, slice) else len(rows)
        categorical = [feature for feature in features if feature["kind"] == "category"]
        numeric = [feature for feature in features if feature["kind"] != "category"]
        self.width = sum(map(_get_width, features))
        self.numbers = np.empty((sum(map(_get_width, numeric)), row_count), np.float32)
        blocks = np.split(self.numbers, np.cumsum([_get_width(feature) for feature in numeric]))
        map_in_threads(
            lambda feature, block: _encode_values(_get_values(table, feature)[rows], feature, block),
            numeric,
            blocks,
        )
        ranges = get_feature_ranges(features)
        self.one_hot_indices = np.empty((len(categorical), row_count), np.int32)
        for index, feature in enumerate(categorical):
            output_indices = np.array([*ranges[feature["name"]], -1])
            self.one_hot_indices[index] = output_indices[get_category_indices(table, feature)[rows]]

    def gather_rows(self, rows: np.ndarray) -> np.ndarray:
        frames = np.zeros((len(rows), self.width + 1), np.float32)  # The last column absorbs the index -1.
        frames[:, : len(self.numbers)] = self.numbers[:, rows].T
        frames[np.arange(len(rows)), self.one_hot_indices[:, rows]] = 1
        return frames[:, :-1]


def encode_rows(table: Table, features: list[Feature], rows: np.ndarray) -> np.ndarray:
    """Return the encoded ``features`` of the table's ``rows``, without context features."""
    return EncodedColumns(table, features, rows).gather_rows(np.arange(len(rows)))


def get_category_indices(table: Table, feature: Feature) -> np.ndarray:
    """Return each row's index into ``feature["values"]``, or -1 for a missing or unknown category."""
    categories, codes = table.get_categories(feature["name"])
    return np.array([*_match_categories(categories, feature), -1], np.int32)[codes]


def get_feature_ranges(features: list[Feature]) -> dict[str, range]:
    """Return each feature's column indices in an encoded frame. The calendar's last column is the trend."""
    ranges = {}
    start = 0
    for feature in sorted(features, key=lambda feature: feature["kind"] == "category"):
        ranges[feature["name"]] = range(start, start + _get_width(feature))
        start += _get_width(feature)
    return ranges


def _get_training_range(feature: Feature) -> tuple[float, float]:
    """Return the minimum and maximum training value of a ``feature`` fitted with ``limit_inputs``."""
    lower, upper = feature["range"]
    margin = (upper - lower) * _RANGE_MARGIN / (1 + 2 * _RANGE_MARGIN)
    return lower + margin, upper - margin


def check_categories(table: Table, features: list[Feature], *, strict: bool) -> None:
    """Log categories that were not seen in training. If ``strict``, raise for a column with only those."""
    for feature in features:
        if feature["kind"] != "category":
            continue
        categories = table.get_categories(feature["name"])[0]
        indices = _match_categories(categories, feature)
        if unknown := [category for category, index in zip(categories, indices, strict=True) if index < 0]:
            message = (
                f"{table.title}: column {feature['name']!r} holds {format_items(unknown, 5)}, "
                f"but the run was trained on {format_items(feature['values'], 5)}."
            )
            if strict and len(unknown) == len(categories):
                raise InputError(
                    f"{message} Spell them as in training, or set data.new_categories=ignore to predict "
                    "without that column."
                )
            logger.warning("%s New categories count as missing.", message)


def check_feature_codes(table: Table, features: list[Feature], *, is_prediction: bool = False) -> None:
    """Raise `InputError` for an outlier such as -999 in a numeric feature, unless data.missing is set."""
    if table.file_format.missing is not None:
        return
    for feature in features:
        if "mean" in feature:
            values = table.get_numbers(feature["name"])
            if is_prediction and "range" in feature:  # A short file is compared with the training range.
                values = np.r_[values, np.linspace(*_get_training_range(feature), 22)[1:-1]]
            check_missing_codes(f"{table.title}: column {feature['name']!r}", values, min_count=3)


def _get_category_key(category: str, fold_case: bool) -> str:
    return (
        fold_name(category) if fold_case and len(category) > _MAX_CODE_LENGTH else normalize_unicode(category)
    )


def _match_categories(categories: list[str], feature: Feature) -> list[int]:
    fold_case = feature.get("fold_case", False)
    indices = {_get_category_key(value, fold_case): index for index, value in enumerate(feature["values"])}
    return [indices.get(_get_category_key(category, fold_case), -1) for category in categories]


def _select_cycles(timestamps: np.ndarray) -> list[list[float]]:
    """Return the period and harmonic count of each cycle that ``timestamps`` vary within and nearly cover."""
    extent = np.ptp(timestamps)
    is_covered = {"day": np.ptp(timestamps % DAY) > 0, "week": extent >= 6 * DAY, "year": extent >= 330 * DAY}
    return [list(_CYCLES[cycle]) for cycle in _CYCLES if is_covered[cycle]]


def _get_values(table: Table, feature: Feature) -> np.ndarray:
    if feature["kind"] == "number":
        return table.get_numbers(feature["name"])
    return compute_timestamps(table, feature.get("parts", {"date": feature["name"]}))


def _get_width(feature: Feature) -> int:
    if feature["kind"] == "category":
        return len(feature["values"])
    fourier_width = sum(2 * harmonic_count for _, harmonic_count in feature.get("cycles", []))
    return (fourier_width or 1) + feature["gaps"] + feature.get("weekend", 0) + ("days" in feature)


def _encode_values(values: np.ndarray, feature: Feature, block: np.ndarray) -> None:
    """Write ``values`` to ``block [width, rows]``. NaN becomes 0, with an indicator if training had NaN."""
    if "cycles" in feature:
        for row, signal in zip(block, _iterate_periodic_signals(values, feature), strict=False):
            row[:] = signal
    else:
        clipped = values.clip(*feature["range"]) if "range" in feature else values
        np.subtract(clipped, feature["mean"], out=block[0])
        block[0] /= feature["scale"]
        if "range" in feature:
            block[0] /= np.sqrt(1 + np.square(block[0] / _SOFT_LIMIT))
    is_missing = np.isnan(values)
    block[:, np.flatnonzero(is_missing)] = 0
    if feature["gaps"]:
        block[-1] = is_missing


def _iterate_periodic_signals(values: np.ndarray, feature: Feature) -> Iterator[np.ndarray]:
    for period, harmonic_count in feature["cycles"]:
        angle = (values % period * (2 * np.pi / period)).astype(np.float32)
        for harmonic in range(1, harmonic_count + 1):
            yield np.sin(harmonic * angle)
            yield np.cos(harmonic * angle)
    if feature.get("weekend"):
        yield 2 * (((values // DAY + 3) % 7 >= 5) - 2 / 7)  # 1970-01-01 was a Thursday.
    if "days" in feature:
        yield np.interp(values / DAY, feature["days"], [-2, 2])
