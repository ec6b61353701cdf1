"""Sound event detection: decoding frame scores into events, and scoring those against reference events."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np
import polars as pl
import scipy  # Its submodules load on first use.

from hierloss.data.clip_datasets import ClipDataset
from hierloss.data.media.recordings import Recordings
from hierloss.data.options import check_choice
from hierloss.data.source import LabelledSource
from hierloss.data.tasks import Task
from hierloss.results.inference import Predictions, predict_clips
from hierloss.system.spreadsheet import unescape_formula

if TYPE_CHECKING:
    from hierloss.data.source_data import SourceData
    from hierloss.lightning import HierLossModule

type Average = Literal["micro", "macro"]

_SCHEMA = {"filename": pl.String, "onset": pl.Float64, "offset": pl.Float64, "event_label": pl.String}
_KEY_COLUMNS = ["filename", "event_label"]
_TIME_DECIMALS = 3
_THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
_SMOOTHING_SECONDS = (0.0, 0.25, 0.45, 0.9, 1.8)


def event_f1(
    reference: pl.DataFrame,
    estimated: pl.DataFrame,
    *,
    collar: float = 0.2,
    offset_fraction: float = 0.2,
    average: Average = "micro",
) -> float:
    """Return the event-based F1 score, or NaN if it is undefined. Each event matches at most one other.

    Args:
        reference: The true events, with the columns `filename`, `onset`, `offset` and `event_label`.
        estimated: The predicted events, with the same columns.
        collar: The tolerance for onsets and offsets, in seconds.
        offset_fraction: The tolerance for offsets as a fraction of the reference event's duration, where
            that is larger than `collar`.
        average: "micro" pools all classes. "macro" averages over the classes that have a reference event.
    """
    reference = _normalize_events(reference).with_row_index()
    estimated = _normalize_events(estimated).with_row_index()
    # Only events in adjacent onset buckets are paired, which keeps the join linear in the event count.
    bucket = (pl.col("onset") // (collar + 1e-3)).cast(pl.Int64).alias("bucket")
    candidates = pl.concat([estimated.with_columns(bucket + shift) for shift in (-1, 0, 1)])
    offset_tolerance = pl.max_horizontal(collar, offset_fraction * (pl.col("offset") - pl.col("onset")))
    pairs = (
        reference.with_columns(bucket)
        .join(candidates, on=[*_KEY_COLUMNS, "bucket"])
        .filter(
            (pl.col("onset") - pl.col("onset_right")).abs() <= collar,
            (pl.col("offset") - pl.col("offset_right")).abs() <= offset_tolerance,
        )
    )
    indices = [pairs[name].to_numpy().astype(np.int32) for name in ("index", "index_right")]
    graph = scipy.sparse.csr_array((np.ones(len(pairs)), indices), shape=(len(reference), len(estimated)))
    is_matched = scipy.sparse.csgraph.maximum_bipartite_matching(graph, "column") >= 0
    return _compute_f1(reference, estimated, reference.filter(is_matched), average)


def segment_f1(
    reference: pl.DataFrame, estimated: pl.DataFrame, *, seconds: float = 1.0, average: Average = "micro"
) -> float:
    """Return the F1 score of class activity in segments of `seconds`. See `event_f1` for other arguments."""
    first_segment = (pl.col("onset") / seconds).floor().cast(pl.Int64)
    stop_segment = (pl.col("offset") / seconds).ceil().cast(pl.Int64)
    reference, estimated = (
        _normalize_events(events)
        .filter(first_segment < stop_segment)
        .select(*_KEY_COLUMNS, segment=pl.int_ranges(first_segment, stop_segment))
        .explode("segment")
        .unique()
        for events in (reference, estimated)
    )
    return _compute_f1(reference, estimated, reference.join(estimated, reference.columns), average)


@dataclass(frozen=True)
class Detector:
    """Decodes frame scores into events with a median filter and hysteresis thresholding.

    Attributes:
        threshold: An event is a run of scores above `threshold / 3` whose maximum exceeds `threshold`. The
            lower bound keeps an event's start and end, which score low after training on weak labels.
        smoothing: The width of the median filter in seconds.
    """

    threshold: float = 0.3
    smoothing: float = 0.25

    def detect_events(
        self, scores: np.ndarray, classes: list[str], source: Recordings, files: np.ndarray
    ) -> pl.DataFrame:
        """Return the events in the recordings with indices `files`. `scores` is `[all rows, classes]`."""
        rows = []
        for file in files:
            width = 2 * int(self.smoothing * source.mean_row_rates[file] / 2) + 1
            smoothed = scipy.ndimage.median_filter(
                scores[source.file_layout.get_row_slice(file)], (width, 1), mode="nearest"
            )
            is_active = smoothed.transpose() > self.threshold / 3
            class_indices, transitions = np.nonzero(np.diff(is_active, prepend=False, append=False))
            edges = _get_rounded_edges(source, file)
            runs = zip(transitions[::2], transitions[1::2], class_indices[::2], strict=True)
            for start, stop, class_index in sorted(runs):
                if edges[start] < edges[stop] and smoothed[start:stop, class_index].max() > self.threshold:
                    rows.append((source.filenames[file], edges[start], edges[stop], classes[class_index]))
        return pl.DataFrame(rows, _SCHEMA, orient="row")


def evaluate_events(
    module: HierLossModule, data: SourceData, clip_predictions: Sequence[Predictions] = ()
) -> tuple[Detector, dict[str, float]]:
    """Tune a detector on the validation split, and return it with the `{split}/events/` metrics.

    Whole recordings are decoded, as in `Run.predict`. `clip_predictions` are reused for the recordings that
    consist of one clip, and the others are predicted.
    """
    source = data.source.get_recordings()
    assert source is not None
    val_clips = data.parts["val"]
    strong_val_clips = _select_strong_clips(source, val_clips)
    scored_clips = np.concatenate([_select_strong_clips(source, data.parts["test"]), val_clips])
    scores = _predict_recordings(module, data.task, source, scored_clips, clip_predictions)
    detect_events = partial(_detect_in_clips, data.task, source, scores)
    if len(reference := _select_by_onset(get_reference_events(source), source, strong_val_clips)):
        detector = _select_detector(
            lambda candidate: event_f1(reference, detect_events(strong_val_clips, candidate)),
            _SMOOTHING_SECONDS,
            len(reference),
        )
    else:  # Weak labels do not constrain durations, so only the narrow filters are candidates.
        weak_clips, tags = _get_weak_labels(data, source, val_clips)
        detector = _select_detector(
            lambda candidate: _compute_tag_f1(tags, detect_events(weak_clips, candidate)),
            _SMOOTHING_SECONDS[:2],
            len(tags),
        )
    return detector, {
        f"{split}/{key}": value
        for split in ("test", "val")
        for key, value in score_events(detector, data.task, source, scores, data.parts[split]).items()
    }


def score_events(
    detector: Detector, task: Task, source: Recordings, scores: np.ndarray, clips: np.ndarray
) -> dict[str, float]:
    """Return the `events/` metrics of the frame `scores`, on those of `clips` that have strong labels.

    If a recording has several clips, each event belongs to the clip that contains its onset.
    """
    if not len(clips := _select_strong_clips(source, clips)):
        return {}
    reference = _select_by_onset(get_reference_events(source), source, clips)
    if reference.is_empty():
        return {"events/reference_count": 0}
    estimated = _detect_in_clips(task, source, scores, clips, detector)
    return {
        "events/f1": event_f1(reference, estimated),
        "events/macro_f1": event_f1(reference, estimated, average="macro"),
        "events/segment_f1": segment_f1(reference, estimated),
        "events/segment_macro_f1": segment_f1(reference, estimated, average="macro"),
        "events/reference_count": len(reference),
    }


def get_event_recordings(task: Task, source: LabelledSource) -> Recordings | None:
    """Return the recordings of `source` if each frame has a known time and a binary label per class."""
    recordings = source.get_recordings()
    if recordings is None or task.kind not in ("binary", "multilabel"):
        return None
    return None if np.isnan(recordings.mean_row_rates).any() else recordings


def get_event_classes(task: Task) -> list[str]:
    return next(iter(task.targets.values())).columns


def get_reference_events(source: Recordings) -> pl.DataFrame:
    """Return the strong labels of all recordings, in the form of `Detector.detect_events`."""
    if source.events is None:
        return pl.DataFrame(schema=_SCHEMA)
    table = source.events.table
    return table.with_columns(filename=pl.Series(source.filenames).gather(table["file"])).select(*_SCHEMA)


def add_files_without_events(events: pl.DataFrame, filenames: list[str]) -> pl.DataFrame:
    """Return `events` with a row that has only the `filename` for each file without events."""
    return pl.DataFrame({"filename": filenames}).join(events, "filename", "left", maintain_order="left_right")


def _normalize_events(events: pl.DataFrame) -> pl.DataFrame:
    """Drop the rows without an event, and undo the formula escape of `events.tsv`."""
    events = events.select(pl.col(name).cast(dtype) for name, dtype in _SCHEMA.items()).drop_nulls("onset")
    for name in _KEY_COLUMNS:
        values = events[name].filter(events[name].str.starts_with("'")).unique()
        # All apostrophes are removed, because only one of two compared tables may have been escaped.
        if unescaped := {text: text.lstrip("'") for text in values if unescape_formula(text) != text}:
            events = events.with_columns(pl.col(name).replace(unescaped))
    return events


def _compute_f1(
    reference: pl.DataFrame, estimated: pl.DataFrame, matches: pl.DataFrame, average: Average
) -> float:
    """Return the F1 score from tables with one row per reference, estimate and true positive."""
    check_choice("average", average, ["micro", "macro"])
    if average == "micro":
        row_count = len(reference) + len(estimated)
        return 2 * len(matches) / row_count if row_count else math.nan
    reference_counts, estimated_counts, match_counts = (
        dict(table["event_label"].value_counts().rows()) for table in (reference, estimated, matches)
    )
    class_scores = [
        2 * match_counts.get(name, 0) / (count + estimated_counts.get(name, 0))
        for name, count in reference_counts.items()
    ]
    return math.fsum(class_scores) / len(class_scores) if class_scores else math.nan


def _compute_tag_f1(tags: pl.DataFrame, events: pl.DataFrame) -> float:
    estimated = events.select(_KEY_COLUMNS).unique()
    return _compute_f1(tags, estimated, tags.join(estimated, _KEY_COLUMNS), "micro")


def _predict_recordings(
    module: HierLossModule,
    task: Task,
    source: Recordings,
    clips: np.ndarray,
    clip_predictions: Sequence[Predictions],
) -> np.ndarray:
    """Return `[row_count, class_count]` scores for the whole recordings that contain `clips`."""
    files = np.unique(source.clip_file_indices[clips])
    is_reused = np.bincount(source.clip_file_indices) == 1
    if clip_predictions:
        files = files[~is_reused[files]]
    uncut = source.get_uncut()
    scores = predict_clips(module, task, uncut, ClipDataset(uncut.layout, uncut.read_frames, files)).frames
    for predictions in clip_predictions:
        rows = is_reused[uncut.layout.clip] & np.isnan(scores[:, 0])
        scores[rows] = predictions.frames[rows]
    return scores


def _detect_in_clips(
    task: Task, source: Recordings, scores: np.ndarray, clips: np.ndarray, detector: Detector
) -> pl.DataFrame:
    files = np.unique(source.clip_file_indices[clips])
    return _select_by_onset(
        detector.detect_events(scores, get_event_classes(task), source, files), source, clips
    )


def _select_detector(
    compute_score: Callable[[Detector], float], smoothing_seconds: Sequence[float], reference_count: int
) -> Detector:
    """Return the best detector if it beats the default by more than a standard error, or else the default."""
    default = Detector()
    if not reference_count:
        return default
    candidates = itertools.starmap(Detector, itertools.product(_THRESHOLDS, smoothing_seconds))
    scores = {candidate: compute_score(candidate) for candidate in candidates}
    best = max(scores, key=scores.__getitem__)
    standard_error = math.sqrt(scores[default] * (1 - scores[default]) / reference_count)
    return best if scores[best] - scores[default] > standard_error + 1 / reference_count else default


def _select_strong_clips(source: Recordings, clips: np.ndarray) -> np.ndarray:
    """Return those of `clips` whose recordings the event table lists."""
    if source.events is None:
        return clips[:0]
    return clips[source.events.is_annotated[source.clip_file_indices[clips]]]


def _get_weak_labels(
    data: SourceData, source: Recordings, clips: np.ndarray
) -> tuple[np.ndarray, pl.DataFrame]:
    """Return those of `clips` that have weak labels, and a table of `filename` and `event_label`."""
    classes = get_event_classes(data.task)
    tags = np.full((len(clips), len(classes)), np.nan)
    for label in data.used_labels.values():
        if label.span == "clip" and label.aggregate not in ("sum", "mean"):
            tags = label.values[clips]
            break
    is_labelled = ~np.isnan(tags).any(1)
    clips = clips[is_labelled]
    rows = [
        (source.filenames[source.clip_file_indices[clips[row]]], classes[class_index])
        for row, class_index in np.argwhere(tags[is_labelled] > 0.5)
    ]
    return clips, pl.DataFrame(rows, dict.fromkeys(_KEY_COLUMNS, pl.String), orient="row").unique()


def _get_rounded_edges(source: Recordings, file: int) -> np.ndarray:
    return source.get_row_edges(file).round(_TIME_DECIMALS)


def _select_by_onset(events: pl.DataFrame, source: Recordings, clips: np.ndarray) -> pl.DataFrame:
    """Return the `events` whose onset is in one of `clips`. No event is cut."""
    files = np.unique(source.clip_file_indices[clips])
    is_selected = events["filename"].is_in([source.filenames[file] for file in files]).to_numpy().copy()
    is_other_clip = np.ones(len(source.clip_file_indices), bool)
    is_other_clip[clips] = False
    for file in np.intersect1d(files, source.clip_file_indices[is_other_clip]):
        file_clips = np.flatnonzero(source.clip_file_indices == file)
        boundaries = _get_rounded_edges(source, file)[source.clip_start_rows[file_clips[1:]]]
        is_in_file = (events["filename"] == source.filenames[file]).to_numpy()
        onset_clips = file_clips[np.searchsorted(boundaries, events["onset"].filter(is_in_file), "right")]
        is_selected[is_in_file] = ~is_other_clip[onset_clips]
    return events.filter(is_selected)
