"""Temporal disaggregation of a source's labelled totals, and the error of the resulting frames."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from hierloss.data.labels import Label
from hierloss.data.layout import Layout
from hierloss.data.tasks import Task
from hierloss.results.inference import Predictions
from hierloss.results.totals import split_rows


def convert_to_sums(label: Label, layout: Layout) -> np.ndarray:
    """Return the values of `label`, multiplied by the window sizes if they are means."""
    assert label.span is not None
    return label.values * (layout.get_window_sizes(label.span)[:, None] if label.aggregate == "mean" else 1)


def find_totals(task: Task, labels: Mapping[str, Label]) -> Label | None:
    """Return the label with the shortest span among those that are sums or means of numbers."""
    totals = [label for label in labels.values() if label.aggregate in ("sum", "mean") and not task.classes]
    return min(totals, key=lambda label: np.inf if label.span == "clip" else label.span or 1, default=None)


def reconcile_with_totals(frames: np.ndarray, totals: Label, task: Task, layout: Layout) -> np.ndarray:
    """Adjust the predictions `frames` to `totals`. A row is NaN if its prediction or its total is NaN."""
    assert totals.span is not None
    window_indices = layout.get_window_indices(totals.span)
    sums = convert_to_sums(totals, layout)
    is_signed = task.signed or (totals.known_values < 0).any()
    reconciled = split_rows(
        torch.from_numpy(np.nan_to_num(frames)),
        torch.from_numpy(sums),
        torch.from_numpy(window_indices),
        method="additive" if is_signed else "proportional",
        maximum=1 if task.kind == "proportion" else None,
    )
    return np.where(np.isnan(frames + sums[window_indices]), np.nan, reconciled.numpy())


def score_reconciliation(
    predictions: Predictions, labels: Mapping[str, Label], tree_frames: np.ndarray | None = None
) -> dict[str, float]:
    """Return the frames' MAE after reconciliation, if `labels` has frame labels and totals.

    The keys are `frame/split_mae` for `predictions`, `frame/trees_split_mae` for `tree_frames`, and
    `frame/even_mae` for a uniform distribution of each total.
    """
    totals = find_totals(predictions.task, labels)
    if totals is None or "frame" not in labels:
        return {}
    methods = {"split": predictions.frames, "trees_split": tree_frames, "even": predictions.frames * 0 + 1}
    scores = {}
    for method, frames in methods.items():
        if frames is not None:
            reconciled = reconcile_with_totals(frames, totals, predictions.task, predictions.layout)
            errors = np.abs(reconciled - labels["frame"].values)
            if not np.isnan(errors).all():
                scores[f"frame/{method}_mae"] = float(np.nanmean(errors))
    return scores
