"""Prediction intervals: split conformal prediction, widened by the drift outside the training dates."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hierloss.data.tasks import Task
from hierloss.errors import InputError
from hierloss.results.drift import (
    Drift,
    find_time_key,
    fit_drift,
    get_row_days,
    get_training_range,
    get_window_days,
    predict_with_extrapolated_trend,
)
from hierloss.results.inference import Predictions
from hierloss.results.reconciliation import find_totals, reconcile_with_totals

if TYPE_CHECKING:
    from hierloss.data.source_data import SourceData
    from hierloss.lightning import HierLossModule

SPLIT = "frame, split"
"""The calibration key of the frame predictions after reconciliation with known totals."""

_MAX_STORED_ERRORS = 2000
_DIRECTIONS = {"before": -1, "after": 1}


def compute_sorted_errors(task: Task, predicted: np.ndarray, true: np.ndarray) -> list[list[float]]:
    """Return each column's sorted absolute errors, subsampled evenly if there are very many."""
    errors = np.abs(_stabilize_variance(task, predicted) - _stabilize_variance(task, true)).T
    sorted_errors = [np.sort(column[~np.isnan(column)]) for column in errors]
    return [column[:: -max(1, len(column) // _MAX_STORED_ERRORS)][::-1].tolist() for column in sorted_errors]


def calibrate_run(module: HierLossModule, data: SourceData, held_out_outputs: Predictions) -> dict[str, Any]:
    """Return the arguments of `Intervals` other than `task` and `coverage`, as JSON values."""
    task = data.task
    predictions = _get_predictions_by_key(data, held_out_outputs)
    labels = {key: data.used_labels["frame" if key == SPLIT else key] for key in predictions}
    errors = {
        key: compute_sorted_errors(task, values, labels[key].values) for key, values in predictions.items()
    }
    row_days = get_row_days(data.source)
    if row_days is None or np.isnan(row_days).all():
        return {"errors": errors, "training_days": None, "drift": {}}
    training_days = get_training_range(data, row_days)
    drift: dict[str, dict[str, Any]] = {key: {} for key in predictions}
    for (side, direction), boundary in zip(_DIRECTIONS.items(), training_days, strict=True):
        outputs = predict_with_extrapolated_trend(module, data, row_days, direction)
        for key, values in _get_predictions_by_key(data, outputs).items():
            days = get_window_days(row_days, data.source.layout, labels[key].span)
            residuals = _stabilize_variance(task, labels[key].values) - _stabilize_variance(task, values)
            fits = [fit_drift(direction * days, column, direction * boundary) for column in residuals.T]
            if all(fits):
                drift[key][side] = [asdict(fit) for fit in fits if fit]
    time_key = find_time_key(data.source)
    return {"errors": errors, "training_days": training_days, "drift": drift, "time_key": time_key}


@dataclass(frozen=True)
class Intervals:
    """Intervals that contain the label with probability `coverage`.

    Attributes:
        errors: The result of `compute_sorted_errors`, by level name or `SPLIT`.
        training_days: The first and last training time in days since 1970, or None if rows have no dates.
        drift: The fields of each column's `Drift`, by level and side. None in a format 2 calibration.
        time_key: The numeric clip key that measures time in place of days, if rows have no dates.
    """

    task: Task
    errors: dict[str, list[list[float]]]
    coverage: Any
    training_days: tuple[float, float] | None = None
    drift: dict[str, dict[str, Any]] | None = None
    time_key: str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.coverage, float) and 0 < self.coverage < 1):
            raise InputError(f"interval must be between 0 and 1, such as 0.9, got {self.coverage!r}.")
        if self.task.classes:
            raise InputError("interval applies to numbers. For classes, see the probabilities in p_ columns.")
        finest_level = next(iter(self.task.targets))
        if self._get_conformal_radii(finest_level) is None:
            label_count = min(map(len, self.errors.get(finest_level, [[]])))
            raise InputError(
                f"interval={self.coverage} needs {math.ceil(self.coverage / (1 - self.coverage) - 1e-9)} "
                f"held-out labels of level {finest_level!r}, and the run has {label_count}. Lower interval, "
                "or train with a larger data.split.val."
            )

    def compute_bounds(
        self, level: str, values: np.ndarray, names: list[str], days: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Return `lower_NAME` and `upper_NAME` for each of `names`, or nothing if `level` has too few labels.

        `days` has the time of each row of `values`, in days since 1970.
        """
        if (radii := self._get_conformal_radii(level)) is None:
            return {}
        if days is not None and self.training_days is not None:
            if (drift_radii := self._compute_drift_radii(level, days, self.training_days)) is None:
                return {}
            radii = np.hypot(radii, drift_radii)
        centers = _stabilize_variance(self.task, values)
        bounds = {"lower": centers - radii, "upper": centers + radii}
        if self.task.exponential:
            bounds = {side: np.square(bound.clip(0)) for side, bound in bounds.items()}
        if self.task.kind == "proportion":
            is_sum = level in self.task.targets and self.task.targets[level].aggregate == "sum"
            bounds = {side: bound.clip(0, None if is_sum else 1) for side, bound in bounds.items()}
        return {
            f"{side}_{name}": bounds[side][:, index] for index, name in enumerate(names) for side in bounds
        }

    def _get_conformal_radii(self, level: str) -> np.ndarray | None:
        columns = self.errors.get(level, [[]])
        ranks = [math.ceil((len(column) + 1) * self.coverage - 1e-9) for column in columns]
        if any(rank > len(column) for rank, column in zip(ranks, columns, strict=True)):
            return None
        return np.array([column[rank - 1] for rank, column in zip(ranks, columns, strict=True)])

    def _compute_drift_radii(
        self, level: str, days: np.ndarray, training_days: tuple[float, float]
    ) -> np.ndarray | None:
        """Return `[rows, columns]` radii, which are zero within `training_days`."""
        radii = np.zeros((len(days), self.task.width))
        max_horizon = training_days[1] - training_days[0]
        for (side, direction), boundary in zip(_DIRECTIONS.items(), training_days, strict=True):
            horizons = direction * (days - boundary)
            if not (is_outside := horizons > 0).any():
                continue
            horizon = horizons[is_outside].max()
            first, last = (
                f"{day:g}" if self.time_key else np.datetime64(math.floor(day), "D") for day in training_days
            )
            unit = f"step(s) of {self.time_key!r}" if self.time_key else "day(s)"
            problem = (
                f"interval={self.coverage} is not calibrated for rows {math.ceil(horizon)} {unit} {side} the "
                f"training dates, {first} to {last}"
            )
            if self.drift is None:
                raise InputError(f"{problem}. Run hierloss-train resume=RUN_DIR once to calibrate it.")
            if horizon > max_horizon:
                raise InputError(
                    f"{problem}: the limit is the length of that range, {math.floor(max_horizon)} {unit}. "
                    "Omit those rows or interval, or train on labels closer to them."
                )
            if (fits := self.drift[level].get(side)) is None:
                if level in self.task.targets and level != next(iter(self.task.targets)):
                    return None
                raise InputError(f"{problem}: level {level!r} has too few labels to measure its drift.")
            for column, fit in enumerate(fits):
                radii[is_outside, column] = Drift(**fit).compute_radius(horizons[is_outside], self.coverage)
        return radii


def _get_predictions_by_key(data: SourceData, outputs: Predictions) -> dict[str, np.ndarray]:
    predictions = {name: outputs.get_level(name) for name in data.used_labels}
    if "frame" in data.used_labels and (totals := find_totals(data.task, data.used_labels)) is not None:
        predictions[SPLIT] = reconcile_with_totals(outputs.frames, totals, data.task, data.source.layout)
    return predictions


def _stabilize_variance(task: Task, values: np.ndarray) -> np.ndarray:
    """Return the square root of non-negative amounts, whose errors grow with their size, else `values`."""
    return np.sqrt(values.clip(0)) if task.exponential else values
