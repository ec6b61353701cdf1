"""The error that a changing label level adds on dates outside the training range.

Held-out days lie between training days, where the model's trend interpolates the level. Outside the training
range it cannot. The drift is measured on the residuals of predictions whose trend is fixed at its
extrapolated value: their means over consecutive time bins give the level's change at each lag (a variogram).
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from hierloss.data.clip_datasets import ClipDataset
from hierloss.data.layout import Layout, Span
from hierloss.results.inference import Predictions, predict_clips

if TYPE_CHECKING:
    from hierloss.data.source import LabelledSource
    from hierloss.data.source_data import SourceData
    from hierloss.lightning import HierLossModule

MICROSECONDS_PER_DAY = 86_400 * 10**6
_LABELS_PER_BIN = 16
_MIN_BINS = 8
_MAX_BINS = 256
_SEGMENT_COUNT = 16
_RECENT_SEGMENT_COUNT = 4
_MIN_ACCELERATION = 1.3
_SLOPE_MARGIN = 1.5
#: Below this range of training dates, a yearly cycle cannot be distinguished from drift.
_MIN_SEASONAL_DAYS = 730
_TIME_KEY_PATTERN = re.compile(
    r"(day|week|month|quarter|year|date|time|period)([\W_]?(index|idx|id|no|num|number))?", re.IGNORECASE
)


@dataclass(frozen=True)
class Drift:
    """The drift of one label column on one side of the training range.

    Attributes:
        bin_days: The width of a time bin.
        mean_squares: The mean squared change of the level at lags of 1, 2, ... bins, up to half of all bins.
        bias: The root mean square residual of the bins from the end of the training range outwards.
        recent_slope: The absolute change of the level per day in the last bins, if it is faster than usual.
    """

    bin_days: float
    mean_squares: list[float]
    bias: float
    recent_slope: float = 0.0

    def compute_radius(self, horizons: np.ndarray, coverage: float) -> np.ndarray:
        """Return the `coverage` quantile of the absolute drift at `horizons`, in days outside the range."""
        max_lag = len(self.mean_squares)
        lags = horizons / self.bin_days + 1
        variance = np.interp(lags, np.arange(1, max_lag + 1), self.mean_squares)
        variance *= np.maximum(lags / max_lag, 1) ** 2  # Longer lags are bounded by a linear trend.
        # The variance at a long lag has few independent samples, so use Student's t (first-order expansion).
        degrees_of_freedom = 2 * max_lag / np.minimum(lags, max_lag) - 1
        quantile = NormalDist().inv_cdf((1 + coverage) / 2)
        quantiles = quantile + (quantile**3 + quantile) / (4 * degrees_of_freedom)
        radii = np.sqrt(quantiles**2 * variance + (quantile * self.bias) ** 2)
        return radii + _SLOPE_MARGIN * quantile * self.recent_slope * horizons


def fit_drift(days: np.ndarray, residuals: np.ndarray, last_training_day: float) -> Drift | None:
    """Fit the drift after `last_training_day`. Negate both time arguments for the drift before the range.

    Returns None if the non-NaN `residuals` are too few or all on one day.
    """
    known = np.flatnonzero(~np.isnan(days + residuals))
    if len(known) < _MIN_BINS or not np.ptp(days[known]):
        return None
    bin_count = int(np.clip(len(known) // _LABELS_PER_BIN, _MIN_BINS, _MAX_BINS))
    bins = np.array_split(known[np.argsort(days[known], kind="stable")], bin_count)
    levels = np.array([residuals[indices].mean() for indices in bins])
    mean_squares = [np.square(levels[lag:] - levels[:-lag]).mean() for lag in range(1, bin_count // 2 + 1)]
    is_outer = np.array([days[indices[-1]] for indices in bins]) >= min(last_training_day, days[known].max())
    segment_days = float(np.ptp(days[known])) / _SEGMENT_COUNT
    return Drift(
        bin_days=float(np.ptp(days[known]) / bin_count),
        mean_squares=np.maximum.accumulate(mean_squares).tolist(),
        bias=float(np.sqrt(np.square(levels[is_outer]).mean())),
        recent_slope=_estimate_recent_change(residuals[np.concatenate(bins)]) / segment_days,
    )


def _estimate_recent_change(residuals: np.ndarray) -> float:
    """Return the median change between the last segments of `residuals`, if it is steady and unusual.

    The variogram averages over the whole range, so it underestimates a trend that is recent or accelerates.
    """
    if len(residuals) < _SEGMENT_COUNT:
        return 0.0
    changes = np.diff([segment.mean() for segment in np.array_split(residuals, _SEGMENT_COUNT)])
    recent_changes = changes[1 - _RECENT_SEGMENT_COUNT :]
    change = abs(float(np.median(recent_changes)))
    is_steady = (recent_changes > 0).all() or (recent_changes < 0).all()
    return change if is_steady and change > _MIN_ACCELERATION * np.sqrt(np.square(changes).mean()) else 0.0


def find_time_key(source: LabelledSource) -> str | None:
    """Return the only numeric clip key with a name such as `day` or `week_number`, if rows have no dates."""
    names = [
        key.name
        for key in source.layout.keys
        if _TIME_KEY_PATTERN.fullmatch(key.name) and key.cast(pl.Float64, strict=False).is_not_null().all()
    ]
    return names[0] if len(names) == 1 and source.get_timestamps() is None else None


def get_row_days(source: LabelledSource) -> np.ndarray | None:
    """Return each row's time in days since 1970, or else its value of `find_time_key`, or else None."""
    if (timestamps := source.get_timestamps()) is not None:
        return timestamps / MICROSECONDS_PER_DAY
    if (name := find_time_key(source)) is None:
        return None
    return source.layout.keys[name].cast(pl.Float64).to_numpy()[source.layout.clip]


def get_window_days(row_days: np.ndarray, layout: Layout, span: Span | None) -> np.ndarray:
    """Return the mean of `row_days` over each window of `span`, or NaN for an empty window."""
    if span is None:
        return row_days
    sizes = layout.get_window_sizes(span)
    return np.bincount(layout.get_window_indices(span), row_days, len(sizes)) / np.where(
        sizes > 0, sizes, np.nan
    )


def get_training_range(data: SourceData, row_days: np.ndarray) -> tuple[float, float]:
    """Return the first and the last of `row_days` that a training label covers."""
    layout = data.source.layout
    is_labelled = np.zeros(len(row_days), bool)
    for label in data.used_labels.values():
        is_labelled |= (
            label.labelled_mask
            if label.span is None
            else label.labelled_mask[layout.get_window_indices(label.span)]
        )
    days = row_days[is_labelled & np.isin(layout.clip, data.parts["train"])]
    return float(np.nanmin(days)), float(np.nanmax(days))


def predict_with_extrapolated_trend(
    module: HierLossModule, data: SourceData, row_days: np.ndarray, direction: int
) -> Predictions:
    """Predict all clips with the trend of a date after (`direction` 1) or before (-1) the training range."""
    layout = data.source.layout
    read_frames: Callable[[int], np.ndarray] = data.train_dataset.read_input
    fixed_values: dict[int, float] = {}
    if (trend := data.hints.get("trend")) is not None:
        fixed_values[trend["column"]] = 2.0 * direction
        calendar = next(feature for feature in data.source_state["features"] if "days" in feature)
        period, harmonic_count = calendar["cycles"][-1]
        if period > 360 * MICROSECONDS_PER_DAY and trend["days"] < _MIN_SEASONAL_DAYS:
            # The calendar's columns end with the yearly sines and cosines, the weekend flag and the trend.
            end = trend["column"] - calendar["weekend"]
            rows = np.flatnonzero(np.isin(layout.clip, data.parts["train"]))
            clip = layout.clip[rows[np.nanargmax(direction * row_days[rows])]]
            outermost_frame = read_frames(clip)[
                np.nanargmax(direction * row_days[layout.get_row_slice(clip)])
            ]
            fixed_values |= {
                column: outermost_frame[column] for column in range(end - 2 * harmonic_count, end)
            }

    def read_extrapolated_frames(clip: int) -> np.ndarray:
        frames = read_frames(clip).copy()
        frames[:, list(fixed_values)] = list(fixed_values.values())
        return frames

    clips = ClipDataset(layout, read_extrapolated_frames, np.arange(len(layout)))
    return predict_clips(module, data.task, data.source, clips)
