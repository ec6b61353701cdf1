"""A plot of a few clips: the model's input, its frame scores, and the reference and estimated events."""

from __future__ import annotations

import math

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from hierloss.data.media.recordings import Recordings
from hierloss.data.source_data import SourceData
from hierloss.results.events import Detector, get_event_classes, get_reference_events

_MAX_CLIP_COUNT = 4
_MAX_CLASS_COUNT = 10
_THUMBNAIL_COUNT = 6


def plot_events(data: SourceData, split: str, scores: np.ndarray, detector: Detector) -> Figure:
    """Plot clips of `split`, strongly labelled ones first. `scores` is `[source rows, classes]`."""
    source = data.source.get_recordings()
    assert source is not None
    classes = get_event_classes(data.task)
    scores = np.nan_to_num(scores)  # The rows of other splits are NaN.
    has_strong_labels = (
        np.zeros(len(source.files), bool) if source.events is None else source.events.is_annotated
    )
    clips = sorted(data.parts[split], key=lambda clip: not has_strong_labels[source.clip_file_indices[clip]])
    clips = clips[:_MAX_CLIP_COUNT]
    column_count = min(len(clips), 2)
    row_count = math.ceil(len(clips) / 2)
    figure = Figure(figsize=(6.5 * column_count, 4.4 * row_count + 0.3), layout="constrained")
    grid = figure.add_gridspec(row_count, column_count)
    for index, clip in enumerate(clips):
        subgrid = grid[index].subgridspec(2, 1, height_ratios=[2, 3])
        input_axes, score_axes = subgrid.subplots(sharex=True, squeeze=False).flat
        file = source.clip_file_indices[clip]
        filename = source.filenames[file]
        length = min(source.layout.lengths[clip], 3 * source.clip_row_count)
        edges = source.get_row_edges(file)[source.clip_start_rows[clip] :][: length + 1]
        _draw_input(input_axes, source, source.read_rows(clip, 0, length), edges)
        title_suffix = "" if has_strong_labels[file] else " (no strong labels)"
        input_axes.set_title(f"{split}: {filename}"[-70:] + title_suffix)
        reference = get_reference_events(source).filter(
            pl.col("filename") == filename, pl.col("onset") < edges[-1], pl.col("offset") > edges[0]
        )
        estimated = detector.detect_events(scores, classes, source, np.array([file]))
        clip_scores = scores[source.layout.get_row_slice(clip)][:length]
        _draw_scores(score_axes, classes, clip_scores, edges, reference, estimated)
    legend_handles = [
        Patch(color="C0", alpha=0.5, label="score, from 0 to 1"),
        Patch(facecolor="none", edgecolor="black", label="reference"),
        Patch(color="C1", label="estimated"),
    ]
    figure.legend(handles=legend_handles, loc="outside upper center", ncols=3)
    return figure


def _draw_input(axes: Axes, source: Recordings, frames: np.ndarray, edges: np.ndarray) -> None:
    """Draw video thumbnails, a spectrogram or a waveform."""
    extent = (edges[0], edges[-1], 0, 1)
    axes.set_yticks([])
    if frames.ndim == 4:
        times = edges[0] + (np.arange(_THUMBNAIL_COUNT) + 0.5) * (edges[-1] - edges[0]) / _THUMBNAIL_COUNT
        thumbnails = frames[np.searchsorted(edges, times, "right") - 1].transpose(0, 2, 3, 1)
        axes.imshow(np.hstack([*thumbnails]), aspect="auto", extent=extent)
    elif source.settings.get("features") == "log_mel":
        axes.imshow(frames.T, aspect="auto", origin="lower", cmap="magma", extent=extent)
        axes.set_ylabel("mel bands")
    else:
        times = np.linspace(edges[0], edges[-1], len(frames))
        axes.fill_between(times, frames.min(1), frames.max(1), color="grey")


def _draw_scores(
    axes: Axes,
    classes: list[str],
    scores: np.ndarray,
    edges: np.ndarray,
    reference: pl.DataFrame,
    estimated: pl.DataFrame,
) -> None:
    """Draw one row per class, preferring the classes with a reference event or a high score."""
    priorities = scores.max(0) + np.isin(classes, reference["event_label"].to_list())
    class_indices = np.sort(np.argsort(-priorities)[:_MAX_CLASS_COUNT])
    for row, class_index in enumerate(class_indices):
        baseline = row + 0.3
        heights = baseline - 0.7 * scores[:, class_index]
        axes.stairs(heights, edges, baseline=baseline, fill=True, color="C0", alpha=0.5)
        name = classes[class_index]
        axes.broken_barh(
            _get_intervals(reference, name), (row - 0.45, 0.9), facecolor="none", edgecolor="black"
        )
        axes.broken_barh(_get_intervals(estimated, name), (baseline, 0.15), color="C1")
    axes.set_yticks(range(len(class_indices)), [classes[index][:20] for index in class_indices])
    axes.set(xlim=edges[[0, -1]], ylim=(len(class_indices) - 0.4, -0.6), xlabel="seconds")


def _get_intervals(events: pl.DataFrame, class_name: str) -> list[tuple[float, float]]:
    """Return the (onset, duration) of each event of `class_name`."""
    return events.filter(event_label=class_name).select("onset", pl.col("offset") - pl.col("onset")).rows()
