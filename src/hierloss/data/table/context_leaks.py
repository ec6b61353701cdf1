"""Detection of columns whose values in other rows leak a row's label.

A lag, rolling statistic, difference or cumulative sum of the target is a valid feature of its own row, but
its context features would contain that row's label. For every such column, the value or the increment at some
row offset predicts the part of the label that the row's own features do not explain. This module tests that
partial correlation at every offset within a clip's length. It uses ranks, so scale is irrelevant.
A difference of a smooth target says little about one label, so its sums are also compared with label changes.
A column that mixes a lag with another feature is tested again after subtracting that feature.
Few labels limit the power of both tests, so a column whose name denotes such a feature is excluded untested.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from hierloss.data.labels import Label
from hierloss.data.layout import Layout
from hierloss.data.table.columns import Table
from hierloss.data.table.features import Feature, encode_rows, get_category_indices

_SAMPLE_SIZE = 1000
_MAX_OFFSET = 512  # A more distant row has a weight below 0.2% in every context feature.
_MAX_TARGETS = 16
_MAX_COVARIATES = 30
_ROWS_PER_COVARIATE = 10
_POSITION_HARMONICS = 6
_MAX_INTERACTIONS = 8
_MIN_CORRELATION = 0.35  # A weaker predictor reduces the error by less than 7%.
_COPY_CORRELATION = 0.99
_MIN_MIXTURE_CORRELATION = 0.6
_Z_SCORE_MARGIN = 0.5
_MAX_DIFFERENCE_OFFSET = 32
_MIN_DIFFERENCE_CORRELATION = 0.6
_DERIVED_WORD = re.compile("lag(ged)?|lead|prev(ious)?|roll(ing)?|diff|cum(sum|ulative)?|ewma?")


def find_context_leaks(
    table: Table,
    features: list[Feature],
    candidates: list[Feature],
    label: Label,
    layout: Layout,
    order: np.ndarray,
    clips: np.ndarray,
) -> set[str]:
    """Return the names of the ``candidates`` that must not get context features.

    Args:
        table: The table.
        features: All fitted features, which serve as covariates.
        candidates: The features to test.
        label: The frame labels of the training clips.
        layout: The layout of the rows.
        order: The table row of each layout row.
        clips: The training clips. No other clip is read.
    """
    max_offset = min(int(np.diff(layout.bounds)[clips].max()) - 1, _MAX_OFFSET)
    is_training_row = np.isin(layout.clip, clips)
    leaking_names = {feature["name"] for feature in candidates if _has_derived_name(feature["name"], label)}
    for target in _iterate_targets(label):
        rows = _sample_labelled_rows(target)
        covariates = _expand_covariates(encode_rows(table, features, order[rows]), layout, rows)
        target_ranks = _rank(target[rows])
        basis = _select_basis(covariates, target_ranks)
        # Windows cross clip boundaries, as lags do. That gives long offsets as many samples as short ones.
        windows = rows[:, None] + np.arange(-max_offset, max_offset + 1)
        window_rows, inverse = np.unique(windows, return_inverse=True)
        is_valid = (window_rows >= 0) & (window_rows < len(order))
        window_rows = window_rows.clip(0, len(order) - 1)
        is_valid &= is_training_row[window_rows]
        for feature in candidates:
            if feature["name"] not in leaking_names and any(
                _leaks_target(np.where(is_valid, values, np.nan), inverse, target_ranks, basis)
                for values in _iterate_signals(table, feature, order[window_rows])
            ):
                leaking_names.add(feature["name"])
        numeric_names = [
            feature["name"]
            for feature in features
            if feature["kind"] == "number" and feature["name"] not in leaking_names
        ]
        candidate_names = {feature["name"] for feature in candidates}
        for name, other_name, slope in _find_correlated_pairs(table, numeric_names, order[rows]):
            if name in candidate_names:
                ranks, other_ranks = (
                    _rank(np.where(is_valid, table.get_numbers(column)[order[window_rows]], np.nan))
                    for column in (name, other_name)
                )
                if _leaks_target(ranks - slope * other_ranks, inverse, target_ranks, basis):
                    leaking_names.add(name)
        pairs = _pair_labelled_rows(target, rows, is_training_row)
        for feature in candidates:
            if feature["kind"] == "number" and feature["name"] not in leaking_names:
                values = np.where(is_training_row, table.get_numbers(feature["name"])[order], np.nan)
                if _sums_to_target_changes(values, target, pairs, min(max_offset, _MAX_DIFFERENCE_OFFSET)):
                    leaking_names.add(feature["name"])
    return leaking_names


def _find_correlated_pairs(
    table: Table, names: list[str], rows: np.ndarray
) -> Iterator[tuple[str, str, float]]:
    """Yield each of ``names``, its most correlated column in ``rows`` and their rank correlation, if high."""
    if len(names) < 2:
        return
    ranks = np.nan_to_num([_rank(table.get_numbers(name)[rows]) for name in names])
    ranks /= np.linalg.norm(ranks, axis=1, keepdims=True).clip(1e-6)
    correlations = ranks @ ranks.T
    np.fill_diagonal(correlations, 0)
    for name, row in zip(names, correlations, strict=True):
        index = np.abs(row).argmax()
        if abs(row[index]) > _MIN_MIXTURE_CORRELATION:
            yield name, names[index], float(row[index])


def _has_derived_name(name: str, label: Label) -> bool:
    """Return whether ``name`` has a word such as ``lag``, or extends a label column's name (``load_24h``)."""
    words = _split_words(name)
    return any(map(_DERIVED_WORD.fullmatch, words)) or any(
        set() < _split_words(column) < words for column in label.columns if len(column) > 1
    )


def _split_words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).casefold()))


def _pair_labelled_rows(target: np.ndarray, rows: np.ndarray, is_training_row: np.ndarray) -> np.ndarray:
    """Pair ``rows`` with the next labelled row, unless a held-out row is between them. Return ``[2, n]``."""
    labelled_rows = np.flatnonzero(~np.isnan(target))
    rows = rows[rows < labelled_rows[-1]]
    pairs = np.stack([rows, labelled_rows[np.searchsorted(labelled_rows, rows, "right")]])
    held_out_counts = np.cumsum(~is_training_row)[pairs]
    return pairs[:, held_out_counts[0] == held_out_counts[1]]


def _sums_to_target_changes(
    values: np.ndarray, target: np.ndarray, pairs: np.ndarray, max_offset: int
) -> bool:
    """Return whether sums of ``values`` between ``pairs``, at some offset, follow target changes."""
    windows = pairs[..., None] + np.arange(-max_offset, max_offset + 1)
    starts, stops = np.nancumsum(values - np.nanmean(values))[windows.clip(0, len(values) - 1)]
    sums = _rank((stops - starts).ravel()).reshape(starts.shape)
    changes = _rank(target[pairs[1]] - target[pairs[0]])
    # A feature that predicts its own row's label also changes with it, which is no leak.
    own_changes = np.nan_to_num(_rank(values[pairs[1]] - values[pairs[0]]))
    changes = changes - own_changes * (own_changes @ changes) / max(own_changes @ own_changes, 1e-6)
    correlations = np.abs(changes @ sums) / np.sqrt((np.square(sums).sum(0) * (changes @ changes)).clip(1e-6))
    threshold = _compute_significance_threshold(len(correlations), np.array(len(changes) - 3))
    return bool((correlations > max(float(threshold), _MIN_DIFFERENCE_CORRELATION)).any())


def _compute_significance_threshold(test_count: int, degrees_of_freedom: np.ndarray) -> np.ndarray:
    """Return the correlation that the largest of ``test_count`` null correlations rarely exceeds."""
    # The largest of n independent standard normal variables is close to sqrt(2 ln n).
    z_score = np.sqrt(2 * np.log(test_count)) + _Z_SCORE_MARGIN
    return np.tanh(z_score / np.sqrt(degrees_of_freedom.clip(1)))


def _iterate_targets(label: Label) -> Iterator[np.ndarray]:
    """Yield the numeric label columns, or indicators of the most frequent classes. Skip constant ones."""
    columns = label.values.T
    for index in np.argsort([-np.count_nonzero(np.nan_to_num(column)) for column in columns])[:_MAX_TARGETS]:
        column = columns[index]
        values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
        if len(values) > 2 and label.classes is not None:
            for value in values[np.argsort(-counts, kind="stable")][:_MAX_TARGETS]:
                yield np.where(np.isnan(column), np.nan, column == value)
        elif len(values) > 1:
            yield column


def _sample_labelled_rows(target: np.ndarray) -> np.ndarray:
    """Sample labelled rows. If one value predominates, sample as many rows with other values."""
    rows = np.flatnonzero(~np.isnan(target))
    if len(rows) <= _SAMPLE_SIZE:
        return rows
    generator = np.random.default_rng(0)
    is_median = target[rows] == np.median(target[rows])
    if is_median.mean() < 0.5:
        return np.sort(generator.choice(rows, _SAMPLE_SIZE, replace=False))
    strata = [generator.permutation(rows[mask])[: _SAMPLE_SIZE // 2] for mask in (is_median, ~is_median)]
    return np.sort(np.concatenate(strata))


def _expand_covariates(encoded: np.ndarray, layout: Layout, rows: np.ndarray) -> np.ndarray:
    """Add ranks, harmonics of the position in the clip, and their products with two-valued columns."""
    phases = 2 * np.pi * layout.position[rows] / layout.lengths[layout.clip[rows]]
    angles = phases[:, None] * np.arange(1, _POSITION_HARMONICS + 1)
    harmonics = np.c_[np.sin(angles), np.cos(angles)]
    is_binary = ((encoded == encoded.min(0)) | (encoded == encoded.max(0))).all(0)
    ranks = [_rank(column) / len(rows) for column in encoded.T[~is_binary]]
    interactions = [harmonics * column[:, None] for column in encoded.T[is_binary][:_MAX_INTERACTIONS]]
    return np.column_stack([encoded, harmonics, *ranks, *interactions])


def _iterate_signals(table: Table, feature: Feature, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the values of a numeric ``feature`` in ``rows``, or an indicator for each of its categories."""
    if feature["kind"] != "category":
        yield table.get_numbers(feature["name"])[rows]
        return
    indices = get_category_indices(table, feature)[rows]
    for index in range(len(feature["values"])):
        yield np.where(indices < 0, np.nan, indices == index)


def _rank(values: np.ndarray) -> np.ndarray:
    """Return centered average ranks. NaN is preserved."""
    ranks = pl.Series(values).fill_nan(None).rank().cast(pl.Float64)
    return ranks.to_numpy() - (ranks.count() + 1) / 2


def _select_basis(covariates: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of a constant and of the ``covariates`` chosen by forward selection."""
    basis = [np.full(len(target), len(target) ** -0.5)]
    covariates = covariates - covariates.mean(0)
    for _ in range(min(len(target) // _ROWS_PER_COVARIATE, _MAX_COVARIATES)):
        norms = np.linalg.norm(covariates, axis=0)
        gains = np.where(norms > 1e-3, np.abs(target @ covariates) / norms.clip(1e-3), 0)
        if not gains.any():
            break
        direction = covariates[:, gains.argmax()] / norms[gains.argmax()]
        covariates = covariates - np.outer(direction, direction @ covariates)
        basis.append(direction)
    return np.stack(basis, 1)


def _leaks_target(values: np.ndarray, windows: np.ndarray, target: np.ndarray, basis: np.ndarray) -> bool:
    """Return whether ``values[windows]`` (rows by offsets) predicts ``target`` beyond ``basis``."""
    ranks = _rank(values)[windows]
    center_ranks = ranks[:, [windows.shape[1] // 2]]
    # Subtracting the center makes zero a neutral replacement for NaN, also in a smooth series.
    predictors = np.c_[ranks - center_ranks, _rank(np.diff(values))[windows[:, :-1]]]
    center = np.nan_to_num(center_ranks[:, 0])
    if (center @ target) ** 2 > _COPY_CORRELATION**2 * (center @ center) * (target @ target):
        return True
    center = center - basis @ (basis.T @ center)
    if (norm := np.linalg.norm(center)) > 1e-3:
        basis = np.c_[basis, center / norm]
    is_valid = ~np.isnan(predictors)
    predictors = np.where(is_valid, predictors, 0)
    predictors -= basis @ (basis.T @ predictors)
    residuals = target - basis @ (basis.T @ target)
    variances = np.square(predictors).sum(0) * (np.square(residuals) @ is_valid)
    correlations = np.abs(residuals @ predictors) / np.sqrt(variances.clip(1e-6))
    thresholds = _compute_significance_threshold(len(correlations), is_valid.sum(0) - basis.shape[1] - 2)
    return bool((correlations > thresholds.clip(_MIN_CORRELATION)).any())
