"""Expected row counts for clips that are months, quarters or years, whose lengths follow the calendar."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from hierloss.data.layout import compute_bounds
from hierloss.data.table.regularity import infer_time_step
from hierloss.data.table.timestamps import DAY

_MONTH_COUNTS = (1, 2, 3, 4, 6, 12)
_DAYS_PER_MONTH = 30.44
_MAX_HOLIDAY_FRACTION = 0.08


@dataclass(frozen=True)
class MonthlySchedule:
    """The calendar period of each clip, and the rule for its number of rows. At most one rule is set.

    Methods take ``timestamps`` in microseconds, sorted by clip, and the ``bounds`` of the clips in them.

    Attributes:
        month_count: The number of months in a period.
        phase: The first month of any period, counted from January 1970, modulo ``month_count``.
        rows_per_weekday: The rule for hourly, daily, business-day and weekly rows. Index 0 is Thursday.
        step: The rule for other equally spaced rows, in microseconds.
        row_count: The rule for a constant number of rows, such as three months per quarter.
        holidays: The `_get_day_keys` values of the days on which ``rows_per_weekday`` expects no rows.
    """

    month_count: int
    phase: int
    rows_per_weekday: list[int] | None = None
    step: float | None = None
    row_count: int | None = None
    holidays: list[int] | None = None

    @staticmethod
    def infer_periods(timestamps: np.ndarray, bounds: np.ndarray) -> MonthlySchedule | None:
        """Return a schedule without a rule if the clips are periods of whole months, and otherwise None."""
        first_times, last_times = _get_time_ranges(timestamps, bounds)
        first_months = _convert_to_months(first_times)
        last_months = _convert_to_months(last_times)
        if (first_times == last_times).all():  # Only the clips have dates.
            month_count = int(np.gcd.reduce(first_months - first_months.min()))
            is_monthly = (_convert_to_days(first_months) * DAY == first_times).all()
        else:
            month_count = int((last_months - first_months).max()) + 1
            is_monthly = np.median(last_times - first_times) > month_count * _DAYS_PER_MONTH * DAY / 2
        if not is_monthly or month_count not in _MONTH_COUNTS:
            return None
        phase = int(np.bincount(first_months % month_count).argmax())
        if ((first_months - phase) // month_count != (last_months - phase) // month_count).any():
            return None
        return MonthlySchedule(month_count, phase)

    def fit_rule(
        self, timestamps: np.ndarray, bounds: np.ndarray, corrections: np.ndarray
    ) -> MonthlySchedule:
        """Return a copy with the rule that explains the row counts plus ``corrections``, if any does."""
        row_counts = np.diff(bounds) + corrections
        clip_indices = np.repeat(np.arange(len(row_counts)), np.diff(bounds))
        sorted_times = timestamps[np.lexsort((timestamps, clip_indices))]
        gaps = np.diff(sorted_times)[np.diff(clip_indices) == 0]
        if gaps.any():
            rows_per_weekday = _count_rows_per_weekday(timestamps, bounds, clip_indices)
        else:
            start_days, end_days = self._get_periods(timestamps, bounds)
            rows_per_weekday = [round(float(np.median(row_counts / (end_days - start_days))))] * 7
        holidays = _find_holidays(timestamps, *self._get_periods(timestamps, bounds), rows_per_weekday)
        candidates = [replace(self, rows_per_weekday=rows_per_weekday, holidays=holidays)]
        if (step := infer_time_step(gaps)) is not None:
            candidates.append(replace(self, step=step))
        values, counts = np.unique(row_counts, return_counts=True)
        candidates.append(replace(self, row_count=int(values[counts == counts.max()][-1])))
        # Rules that follow the calendar have priority, because most periods also have equal row counts.
        scores = np.array([(rule.count_rows(timestamps, bounds) == row_counts).mean() for rule in candidates])
        if (scores > 0.5).any():
            return candidates[int((scores > 0.5).argmax())]
        return self if step is None else candidates[int(scores[:-1].argmax())]

    def count_rows(self, timestamps: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """Return the number of rows that each clip has if it is complete, or zeros if there is no rule."""
        start_days, end_days = self._get_periods(timestamps, bounds)
        if self.rows_per_weekday is not None:
            days = np.arange(start_days.min(), end_days.max())
            is_holiday = np.isin(_get_day_keys(days), self.holidays or []).any(1)
            day_bounds = compute_bounds(np.where(is_holiday, 0, np.take(self.rows_per_weekday, days % 7)))
            return day_bounds[end_days - days[0]] - day_bounds[start_days - days[0]]
        if self.step is not None:
            first_times = _get_time_ranges(timestamps, bounds)[0]
            return (first_times - start_days * DAY) // self.step - (first_times - end_days * DAY) // self.step
        return np.full(len(start_days), self.row_count or 0)

    def _get_periods(self, timestamps: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first day of each clip's period and of the next period, in days since 1970."""
        months = _convert_to_months(timestamps[bounds[:-1]])
        start_months = months - (months - self.phase) % self.month_count
        return _convert_to_days(start_months), _convert_to_days(start_months + self.month_count)


def _find_holidays(
    timestamps: np.ndarray, start_days: np.ndarray, end_days: np.ndarray, rows_per_weekday: list[int]
) -> list[int]:
    """Return the keys of a business calendar's working days that recur, and have no rows in any year."""
    if np.count_nonzero(rows_per_weekday) not in (5, 6):
        return []
    periods = np.unique(np.c_[start_days, end_days], axis=0)
    days = np.concatenate([np.arange(start, end) for start, end in periods])
    day_keys = _get_day_keys(days[np.take(rows_per_weekday, days % 7) > 0])
    keys, counts = np.unique(day_keys, return_counts=True)
    holidays = np.setdiff1d(keys[counts > 1], _get_day_keys(np.unique(timestamps // DAY).astype(int)))
    return holidays.tolist() if np.isin(day_keys, holidays).any(1).mean() <= _MAX_HOLIDAY_FRACTION else []


def _get_day_keys(days: np.ndarray) -> np.ndarray:
    """Return ``[n, 3]`` yearly keys, as for May 27, the fourth Monday in May and the last Monday in May."""
    months = _convert_to_months(days * DAY)
    days_before = days - _convert_to_days(months)
    days_after = _convert_to_days(months + 1) - days - 1
    keys = np.c_[days_before, 100 + days_before // 7 * 7 + days % 7, 200 + days_after // 7 * 7 + days % 7]
    return 1000 * (months[:, None] % 12) + keys


def _count_rows_per_weekday(
    timestamps: np.ndarray, bounds: np.ndarray, clip_indices: np.ndarray
) -> list[int]:
    """Return each weekday's upper quartile of rows per day, over the days between a clip's first and last."""
    days = (timestamps // DAY).astype(int)
    first_days, last_days = _get_time_ranges(days, bounds)
    day_bounds = compute_bounds(last_days - first_days + 1)
    day_offsets = day_bounds[:-1] - first_days
    daily_counts = np.bincount(days + day_offsets[clip_indices])
    weekdays = (np.arange(day_bounds[-1]) - np.repeat(day_offsets, np.diff(day_bounds))) % 7
    samples = [daily_counts[weekdays == weekday] for weekday in range(7)]
    return [int(np.quantile(sample, 0.75, method="nearest")) if len(sample) else 0 for sample in samples]


def _get_time_ranges(times: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.minimum.reduceat(times, bounds[:-1]), np.maximum.reduceat(times, bounds[:-1])


def _convert_to_months(timestamps: np.ndarray) -> np.ndarray:
    return timestamps.astype(np.int64).astype("datetime64[us]").astype("datetime64[M]").astype(np.int64)


def _convert_to_days(months: np.ndarray) -> np.ndarray:
    return months.astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)
