"""Checks for ambiguous values. Each raises an `InputError` that names the option that resolves it."""

from __future__ import annotations

import re

import numpy as np

from hierloss.data.labels import Label
from hierloss.data.options import format_items
from hierloss.errors import InputError

# -100 is excluded: sources interpret it as an unlabelled class index, or otherwise as a number.
_SENTINEL_PATTERN = re.compile(r"-1|-9+(\.9+)?|(?!-100$)-[1-9]0+|-32768|99+(\.9+)?|32767|65535")
_MAX_CLASS_CODES = 20


def check_missing_codes(subject: str, values: np.ndarray, *, min_count: int = 1) -> None:
    """Raise if a sentinel such as -200 or 9999 is an outlier that occurs ``min_count`` times or more."""
    for extreme in (np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)):
        code = f"{extreme:.7g}"
        if _SENTINEL_PATTERN.fullmatch(code) and _is_outlier(extreme, values, min_count):
            raise InputError(
                f"{subject} holds {code} in {np.count_nonzero(values == extreme):,} cell(s), far from its "
                f"other values. If that means missing, set data.missing=[{code}]. "
                "If it is a real value, set data.missing=[]."
            )


def _is_outlier(extreme: float, values: np.ndarray, min_count: int) -> bool:
    count = np.count_nonzero(values == extreme)
    other_values, other_counts = np.unique(
        values[(values != extreme) & ~np.isnan(values)], return_counts=True
    )
    if count < min_count or len(other_values) < (10 if extreme == -1 else 2):
        return False
    distance = np.abs(other_values - extreme).min()
    if extreme < 0 <= other_values[0]:  # The only negative value may still be the tail of the distribution.
        return bool(
            distance > 5 * np.median(np.diff(other_values)) + 1 or count >= 5 * other_counts[:3].max()
        )
    return bool(distance > np.ptp(other_values) and len(other_values) + other_counts.sum() >= 20)


def check_class_codes(labels: list[Label], is_aggregated: bool) -> None:
    """Raise if the labels are a few distinct integers that are not aggregated or distributed like counts."""
    finest = labels[0].as_numbers()
    if is_aggregated or len(labels) > 1 or len(finest.columns) > 1 or (finest.known_values % 1).any():
        return
    values, counts = np.unique(finest.known_values, return_counts=True)
    if not 1 < len(values) <= _MAX_CLASS_CODES or counts.sum() < max(20, 4 * len(values)):
        return
    if len(values) <= 4 or np.median(np.diff(values)) > 1 or counts[-1] > counts.mean() / 3:
        raise InputError(
            f"The labels in {finest.columns[0]!r} are only {format_items(map(int, values))}, which may "
            "denote classes. If so, set data.task=multiclass (or binary, for two). "
            "If they are quantities, set data.task=count or data.task=regression."
        )
