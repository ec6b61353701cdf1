"""A baseline of tree ensembles, fitted on a run's training labels."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor, HistGradientBoostingRegressor

from hierloss.data.clip_datasets import ClipDataset, EnsembleClipDataset
from hierloss.data.source_data import SourceData
from hierloss.results.inference import Predictions
from hierloss.results.reconciliation import find_totals, reconcile_with_totals, score_reconciliation

_MAX_SAMPLE_ROWS = 5000
_MAX_SAMPLE_ELEMENTS = 2**20
_MAX_LABEL_WEIGHT = 10  # The weight of a frame label relative to a frame that is derived from a total.
_MAX_FEATURE_COUNT = 4096  # Trees are not a useful baseline for larger frames, such as images.


def score_trees(
    data: SourceData, clips: ClipDataset | EnsembleClipDataset, predictions: Predictions
) -> dict[str, float]:
    """Return the trees' MAE or accuracy on the finest level of the held-out `clips`.

    The key is `LEVEL/trees_mae` or `LEVEL/trees_accuracy`. The result includes `score_reconciliation`.
    """
    baseline = _TreeBaseline(data)
    tree_values = baseline.predict_held_out(clips)
    scores = {}
    if tree_values is not None:
        errors = np.abs(tree_values - baseline.label.values)
        if len(errors := errors[~np.isnan(errors)]):
            metric, values = ("accuracy", errors == 0) if baseline.is_classifier else ("mae", errors)
            scores[f"{next(iter(data.used_labels))}/trees_{metric}"] = float(values.mean())
    return scores | score_reconciliation(predictions, data.used_labels, tree_values)


class _TreeBaseline:
    """Fits one estimator per column of the finest level of `data`."""

    def __init__(self, data: SourceData) -> None:
        self.data = data
        self.layout = data.source.layout
        self.label = next(iter(data.used_labels.values()))
        self.totals = find_totals(data.task, data.used_labels) if self.label.span is None else None
        self.feature_count = data.train_dataset[0]["frames"][0].numel()
        self.is_classifier = next(iter(data.task.targets.values())).form in ("class", "flag")

    def predict_held_out(self, clips: ClipDataset | EnsembleClipDataset) -> np.ndarray | None:
        """Return predictions shaped like the labels. Under cross-fitting, trees are fitted once per fold."""
        if self.feature_count > _MAX_FEATURE_COUNT or self.layout.stride > 1:
            return None
        folds = [(self.data.parts["train"], clips.clips)]
        if isinstance(clips, EnsembleClipDataset):
            fold_masks = clips.members == np.arange(self.data.members)[:, None]
            folds = [(clips.clips[~mask], clips.clips[mask]) for mask in fold_masks]
        labelled_clips = self.layout.get_window_clips(self.label.span)[self.label.labelled_mask]
        predictions = np.full_like(self.label.values, np.nan)
        for train_clips, test_clips in folds:
            if (estimators := self._fit_estimators(train_clips)) is None:
                return None
            for windows, features in self._iterate_features(np.intersect1d(test_clips, labelled_clips)):
                predictions[windows] = _predict_columns(estimators, features)
        return predictions

    def _iterate_features(self, clips: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the row or window indices of `clips` with their features, in blocks of bounded size.

        A window's features are the sum or mean, the maximum and the minimum of its rows' features.
        """
        if not len(clips):
            return
        block_indices = (
            np.cumsum(self.layout.lengths[clips]) * self.feature_count // (4 * _MAX_SAMPLE_ELEMENTS)
        )
        for block in np.split(clips, np.flatnonzero(np.diff(block_indices)) + 1):
            rows = self.layout.select_windows(block, None)
            features = np.concatenate([*map(self.data.train_dataset.read_input, block)]).reshape(
                len(rows), -1
            )
            if self.label.span is None:
                yield rows, features
                continue
            windows = self.layout.get_window_indices(self.label.span)[rows]
            starts = np.flatnonzero(np.diff(windows, prepend=-1))
            sums = np.add.reduceat(features, starts)
            if self.label.aggregate != "sum":
                sums = sums / np.diff(starts, append=len(rows))[:, None]
            extremes = [ufunc.reduceat(features, starts) for ufunc in (np.maximum, np.minimum)]
            yield windows[starts], np.hstack([sums, *extremes])

    def _sample_labelled_windows(self, clips: np.ndarray) -> np.ndarray:
        sample_size = min(_MAX_SAMPLE_ROWS, max(_MAX_SAMPLE_ELEMENTS // self.feature_count, 1000))
        windows = self.layout.select_windows(clips, self.label.span)
        generator = np.random.default_rng(self.data.seed)
        return np.sort(generator.permutation(windows[self.label.labelled_mask[windows]])[:sample_size])

    def _fit_estimators(self, clips: np.ndarray) -> list[BaseEstimator] | None:
        """Fit extra trees on a sample of the labels of `clips`. Return None if a column has no label."""
        windows = self._sample_labelled_windows(clips)
        targets = self.label.values[windows]
        if np.isnan(targets).all(0).any():
            return None
        blocks = self._iterate_features(np.unique(self.layout.get_window_clips(self.label.span)[windows]))
        features = np.concatenate([values[np.isin(indices, windows)] for indices, values in blocks])
        if self.is_classifier:
            tree_count = 100 if len(windows) < 1000 else 30
            classifier = partial(ExtraTreesClassifier, tree_count, random_state=0)
            return _fit_columns(classifier, features, targets.round())
        forests = _fit_columns(partial(ExtraTreesRegressor, 30, random_state=0), features, targets)
        return self._refit_with_totals(forests, clips, features, targets)

    def _refit_with_totals(
        self, forests: list[BaseEstimator], clips: np.ndarray, features: np.ndarray, targets: np.ndarray
    ) -> list[BaseEstimator]:
        """Fit boosted trees on `targets`, and on the predictions of `forests` reconciled with the totals."""
        if self.totals is None:
            return forests
        clips = np.intersect1d(
            clips, self.layout.get_window_clips(self.totals.span)[self.totals.labelled_mask]
        )
        clips = np.random.default_rng(self.data.seed).permutation(clips)
        blocks = list(
            self._iterate_features(clips[np.cumsum(self.layout.lengths[clips]) <= _MAX_SAMPLE_ROWS])
        )
        if not blocks:
            return forests
        rows, row_features = map(np.concatenate, zip(*blocks, strict=True))
        pseudo_labels = np.full_like(self.label.values, np.nan)
        pseudo_labels[rows] = _predict_columns(forests, row_features)
        pseudo_labels = reconcile_with_totals(pseudo_labels, self.totals, self.data.task, self.layout)
        # Repeating rows is much faster than passing sample weights.
        repeats = int(np.clip(_MAX_SAMPLE_ROWS // len(targets), 1, _MAX_LABEL_WEIGHT))
        regressor = partial(
            HistGradientBoostingRegressor, max_bins=63, max_features=0.5, early_stopping=False, random_state=0
        )
        return _fit_columns(
            regressor,
            np.concatenate([features] * repeats + [row_features]),
            np.concatenate([targets] * repeats + [pseudo_labels[rows]]),
        )


def _fit_columns(create_estimator: partial, features: np.ndarray, targets: np.ndarray) -> list[BaseEstimator]:
    return [
        create_estimator().fit(features[is_labelled], column[is_labelled])
        for column, is_labelled in zip(targets.T, ~np.isnan(targets.T), strict=True)
    ]


def _predict_columns(estimators: list[BaseEstimator], features: np.ndarray) -> np.ndarray:
    return np.column_stack([estimator.predict(features) for estimator in estimators])
