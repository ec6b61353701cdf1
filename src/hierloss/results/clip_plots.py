"""Plots of predictions against labels: the frames of example clips, and totals by date."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hierloss.core.level import Level
from hierloss.data import ClipData
from hierloss.data.source_data import SourceData
from hierloss.data.tasks import UNLABELLED_CLASS, Task
from hierloss.results.inference import BatchOutputs, Predictions, get_predicted_levels, infer_batches
from hierloss.results.reconciliation import convert_to_sums, find_totals

if TYPE_CHECKING:
    from hierloss.lightning import HierLossModule

_MAX_CLIP_COUNT = 6
_MAX_COLUMN_COUNT = 4
_MAX_FRAME_COUNT = 2000
_MAX_CLASS_TICKS = 20


@dataclass(frozen=True)
class _FrameSeries:
    """The predictions and any labels of one clip, as `[T, columns]` with NaN where there is no value.

    Attributes:
        names: The name of each column, or of each class if `is_class_index`. It may be empty.
    """

    predictions: np.ndarray
    labels: np.ndarray | None
    names: list[str]
    is_class_index: bool


def create_grid(row_count: int, column_count: int, width: float = 3.6) -> tuple[Figure, np.ndarray]:
    """Return a figure and its 2D array of axes, each `width` inches wide and with integer x ticks."""
    figure = Figure(figsize=(width * column_count, 2.7 * row_count), layout="tight")
    grid = figure.subplots(row_count, column_count, squeeze=False)
    for axes in grid.flat:
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        axes.grid(alpha=0.25)
    return figure, grid


def plot_clips(module: HierLossModule, data: ClipData) -> Figure:
    """Plot the finest level's frame values for a few test clips, or else validation or training clips."""
    split = next(split for split in ("test", "val", "train") if getattr(data, split))
    clips = getattr(data, split)
    source_data = data.get_source_data()
    indices = np.arange(len(clips))
    if source_data is not None and (label := source_data.used_labels.get("frame")) is not None:
        is_labelled = np.isin(clips.clips, source_data.source.layout.clip[label.labelled_mask])
        if is_labelled.sum() >= _MAX_CLIP_COUNT:
            indices = indices[is_labelled]
    indices = np.unique(indices[np.linspace(0, len(indices) - 1, _MAX_CLIP_COUNT).round().astype(int)])
    levels = get_predicted_levels(module)
    level = next((level for level in levels if level.per_frame), levels[0])

    figure, grid = create_grid(math.ceil(len(indices) / 2), min(2, len(indices)), width=5.5)
    batches = infer_batches(module, clips, batches=list(indices[:, None]))
    for axes, batch in zip(grid.flat, batches, strict=False):
        (index,) = batch.indices
        series = _get_frame_series(batch, level, None if source_data is None else source_data.task)
        times = np.arange(len(series.predictions))
        axes.set_xlabel("frame")
        if source_data is None:
            title = f"{split} clip {index}"
        else:
            clip = clips.clips[index]
            times = _use_timestamps(axes, source_data, clip, times)
            title = f"{split} clip {source_data.source.layout.format_key(clip)}"[:70]
            title += _describe_clip_label(source_data, clip, series.predictions)
            _draw_uniform_totals(axes, source_data, clip, times)
            if source_data.task.classes and not series.is_class_index:
                axes.set_ylim(-0.05, 1.05)  # Autoscaling would exaggerate small differences in probability.
        if len(times) > _MAX_FRAME_COUNT:
            title += f" (first {_MAX_FRAME_COUNT:,} frames)"
        _draw_series(axes, times, series)
        axes.set_title(title)
    grid[0, 0].legend()
    for axes in grid.flat[len(indices) :]:
        axes.set_visible(False)
    return figure


def plot_totals(data: SourceData, split: str, predictions: Predictions) -> Figure | None:
    """Plot the labelled totals or means by date, with the `predictions` for those of `split`."""
    totals = find_totals(data.task, data.used_labels)
    if totals is None or totals.span is None or (timestamps := data.source.get_timestamps()) is None:
        return None
    name = next(name for name, label in data.used_labels.items() if label is totals)
    windows, first_rows = np.unique(data.source.layout.get_window_indices(totals.span), return_index=True)
    dates = timestamps[first_rows].astype("datetime64[us]")
    figure, ((axes,),) = create_grid(1, 1, width=11)
    axes.plot(dates, totals.values[windows, 0], "ko", fillstyle="none", markersize=3, label="known")
    axes.plot(
        dates, predictions.pooled[name][windows, 0], ".", markersize=4, label=f"predicted, {split} clips"
    )
    axes.set_title(f"{name}: {totals.columns[0]}")
    axes.legend()
    _format_date_axis(axes)
    return figure


def _get_frame_series(batch: BatchOutputs, level: Level, task: Task | None) -> _FrameSeries:
    """Return the values of `level` for the only clip of `batch`, in data units if `task` has that level."""
    mask = torch.from_numpy(batch.mask[0])
    predictions = batch.get_frame_values(level.name)[0].cpu().double().reshape(len(mask), -1)
    labels = batch.clips.targets.get(level.name) if level.per_frame else None
    is_class_index = False
    if labels is not None:
        is_class_index = not labels.is_floating_point() and labels.ndim == 2 and predictions.shape[1] > 1
        is_labelled = (batch.clips.labelled or {}).get(level.name, mask).reshape(-1) & mask
        if is_class_index:
            is_labelled &= labels[0] != UNLABELLED_CLASS
        labels = labels[0].double().reshape(len(mask), -1).where(is_labelled[:, None], torch.nan)
    names = []
    if task is not None and level.name in task.targets:
        predictions = task.decode(level.name, predictions)
        if labels is not None and not is_class_index:
            labels = task.unscale(labels)
        names = task.classes if task.kind == "multiclass" else task.targets[level.name].columns
    if is_class_index:
        predictions = predictions.argmax(1, keepdim=True).double()
    predictions = predictions.where(mask[:, None], torch.nan)
    return _FrameSeries(
        predictions.numpy(), None if labels is None else labels.numpy(), names, is_class_index
    )


def _use_timestamps(axes: Axes, data: SourceData, clip: int, positions: np.ndarray) -> np.ndarray:
    """If the timestamps of `clip` increase, format `axes` for dates and convert `positions` to dates."""
    if (timestamps := data.source.get_timestamps()) is None:
        return positions
    rows = data.source.layout.get_row_slice(clip)
    if not (np.ptp(timestamps[rows]) and (np.diff(timestamps[rows]) >= 0).all()):
        return positions
    _format_date_axis(axes)
    return np.interp(positions, data.source.layout.position[rows], timestamps[rows]).astype("datetime64[us]")


def _describe_clip_label(data: SourceData, clip: int, frame_predictions: np.ndarray) -> str:
    """Return a title suffix with the class, total or mean of `clip`, if it has one."""
    for name, label in data.used_labels.items():
        is_class = data.task.targets[name].form in ("flag", "class") and len(label.columns) == 1
        if is_class and label.span == "clip" and label.labelled_mask[clip]:
            return f": labelled {data.classes[round(label.values[clip, 0])]}"
    totals = find_totals(data.task, data.used_labels)
    if totals is None or totals.span != "clip" or np.isnan(value := totals.values[clip, 0]):
        return ""
    if totals.aggregate == "sum":
        return f": total {value:.5g}, predicted {np.nansum(frame_predictions[:, 0]):.5g}"
    return f": mean {value:.5g}, predicted {np.nanmean(frame_predictions[:, 0]):.5g}"


def _draw_uniform_totals(axes: Axes, data: SourceData, clip: int, times: np.ndarray) -> None:
    """Draw each labelled total of `clip`, divided equally among its frames."""
    if (totals := find_totals(data.task, data.used_labels)) is None or totals.span is None:
        return
    layout = data.source.layout
    windows = layout.get_window_indices(totals.span)[layout.get_row_slice(clip)]
    means = convert_to_sums(totals, layout)[windows, 0] / layout.get_window_sizes(totals.span)[windows]
    values = layout.scatter_rows(clip, means, np.nan)[:_MAX_FRAME_COUNT]
    label = "known total, per frame" if totals.aggregate == "sum" else "known mean"
    axes.plot(times[:_MAX_FRAME_COUNT], values, "--", color="grey", drawstyle="steps-mid", label=label)


def _format_date_axis(axes: Axes) -> None:
    axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=9))
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator, show_offset=False))
    axes.set_xlabel("")


def _draw_series(axes: Axes, times: np.ndarray, series: _FrameSeries) -> None:
    times = times[:_MAX_FRAME_COUNT]
    column_count = series.predictions.shape[1]
    line_style: dict[str, Any] = {"drawstyle": "steps-mid" if series.is_class_index else "default"}
    point_style: dict[str, Any] = {"fillstyle": "none", "markersize": 5 if len(times) < 60 else 3}
    for column in range(min(column_count, _MAX_COLUMN_COUNT)):
        suffix = f" {column}" if column_count > 1 else ""
        if series.names and not series.is_class_index:
            suffix = f" {series.names[column]}"
        values = series.predictions[: len(times), column]
        axes.plot(
            times, values, ".-", color=f"C{column}", markersize=3, label=f"predicted{suffix}", **line_style
        )
        if series.labels is not None and column < series.labels.shape[1]:
            color = f"C{column}" if column_count > 1 else "black"
            values = series.labels[: len(times), column]
            axes.plot(times, values, "o", color=color, label=f"true{suffix}", **point_style)
    if series.is_class_index:
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        if 0 < len(series.names) <= _MAX_CLASS_TICKS:
            axes.set_yticks(range(len(series.names)), series.names)
            axes.set_ylim(-0.25, len(series.names) - 0.75)
