"""Base class of the audio and video data sets: their tags, groups and training defaults."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

import numpy as np

from hierloss.data.class_names import split_tags
from hierloss.data.data_frames import Tables
from hierloss.data.data_options import DataOptions
from hierloss.data.labels import Label
from hierloss.data.layout import Layout
from hierloss.data.media.plan import plan_media_training
from hierloss.data.media.recordings import EVENT_TARGET, Recordings, get_reader_version
from hierloss.data.media.tags import FileLabels, is_tagging_task
from hierloss.data.plan import DatasetStatistics, Plan, RunContext
from hierloss.data.source_data import SourceData
from hierloss.data.splits import Split
from hierloss.errors import InputError

logger = logging.getLogger(__name__)

_SMALL_RECORDING_COUNT = 10  # With fewer labelled recordings, a split may otherwise get none of them.


@dataclass(frozen=True)
class MediaOptions(DataOptions):
    """`events` is a table of `filename`, `onset`, `offset` and `event_label`, with times in seconds."""

    events: Tables | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.events is not None and self.target:
            raise InputError("data.events and data.target both give frame labels. Set only one.")


class MediaData(SourceData):
    """Clips cut from the recordings of `source`. A file that no table lists is unlabelled."""

    source: Recordings

    def __init__(self, source: Recordings, options: MediaOptions, run_context: RunContext | None) -> None:
        source.reader_version = get_reader_version(run_context)
        tables = [
            source.read_file_labels(level, f"data.coarse.{name}")
            for name, level in options.coarse.items()
            if level.path
        ]
        resumed_task = run_context.resumed["task"] if run_context and run_context.resumed else None
        if resumed_task is not None and resumed_task["kind"] not in ("binary", "multilabel"):
            options = replace(options, task=resumed_task["kind"])
        if options.events is not None:
            source.read_events(options.events)
        if options.target:
            source.has_tag_lists = source.reader_version > 1 and _has_empty_tag_lists(tables, options.task)
        elif options.events is not None or is_tagging_task(
            tables, options.task, check_empty_cells=source.reader_version > 1
        ):
            classes = (
                next(iter(resumed_task["targets"].values()))["columns"] if resumed_task else options.classes
            )
            source.resolve_tags(tables, list(classes))
            options = _convert_to_tagging(options, len(source.tags or []))
        has_file_label = np.zeros(len(source.files), bool)
        for table in tables:
            has_file_label |= table.is_listed
        source.cut_into_clips(has_file_label)
        super().__init__(source, options, run_context)
        source.decode_all_clips()

    def get_batch_size_and_step_count(self, row_count: float, label_count: int) -> tuple[int, float]:
        """Return the labelled clips per batch and the number of optimizer steps.

        Args:
            row_count: The mean number of rows that a clip's labels cover.
            label_count: The number of training labels.
        """
        raise NotImplementedError

    def _select_groups(self) -> tuple[Layout, Split]:
        if self.options.group:
            return super()._select_groups()
        groups, split = self._group_by_recording(self.options.split)
        return replace(self.source.layout, group=groups), split

    def _group_by_recording(self, split: Split) -> tuple[np.ndarray, Split]:
        """Return each clip's group and the split to apply, so that no split interleaves one recording."""
        layout = self.source.layout
        clip_indices = np.arange(len(layout))
        if self.source.reader_version == 1:
            return clip_indices if len(self.source.files) < _SMALL_RECORDING_COUNT else layout.group, split

        is_labelled = np.zeros(len(layout), bool)
        for label in self.labels.values():
            is_labelled[layout.get_window_clips(label.span)[label.labelled_mask]] = True
        labelled_files = np.unique(layout.group[is_labelled])
        if split.method == "kfold":
            required_count = max(split.folds, 2 + (split.val != 0))
        else:
            required_count = 1 + (split.val != 0) + (split.test != 0)
        lists_keys = not all(isinstance(part, int | float | None) for part in (split.val, split.test))
        if len(labelled_files) >= _SMALL_RECORDING_COUNT or (
            lists_keys and len(labelled_files) >= required_count
        ):
            return layout.group, split
        if len(labelled_files) >= required_count or len(labelled_files) == is_labelled.sum():
            return _group_with_previous(layout.group, labelled_files), split

        if split.method in ("kfold", "periodic"):
            raise InputError(
                f"data.split.method={split.method} needs at least {required_count} labelled recordings, got "
                f"{len(labelled_files)}. Set data.split.method=time to hold out the last clips instead."
            )
        logger.info(
            "%d labelled recording(s) cannot fill %d splits, so the clips are split by time: the last ones "
            "test, and those before them validate.",
            len(labelled_files),
            required_count,
        )
        groups = (
            clip_indices if lists_keys else _group_with_previous(clip_indices, np.flatnonzero(is_labelled))
        )
        return groups, replace(split, method="time")

    def _plan_training(self, statistics: DatasetStatistics, train_labels: dict[str, Label]) -> Plan:
        labelled_clips = {
            name: np.unique(self.source.layout.get_window_clips(label.span)[label.labelled_mask])
            for name, label in train_labels.items()
        }
        return plan_media_training(
            statistics,
            self.context,
            labelled_clips,
            self.get_batch_size_and_step_count,
            has_tags=bool(self.source.tags),
            has_classes=bool(self.classes),
        )

    def _compute_strata(self) -> np.ndarray:
        """Put groups with frame labels in separate strata, so that each split gets some of them."""
        strata = super()._compute_strata()
        if "frame" in self.labels:
            layout = self._grouped_layout
            strata[np.unique(layout.group[layout.clip[self.labels["frame"].labelled_mask]])] += (
                strata.max() + 2
            )
        return strata


def _convert_to_tagging(options: MediaOptions, tag_count: int) -> MediaOptions:
    """Return the options for labels that the source encodes with one column per tag."""
    levels = {
        name: replace(level, aggregate=level.aggregate or "linear_softmax")
        for name, level in options.coarse.items()
    }
    return replace(
        options,
        target=[] if options.events is None else [EVENT_TARGET],
        events=None,
        coarse=levels,
        task="multilabel" if tag_count > 1 else "binary",
        classes=[],
    )


def _has_empty_tag_lists(tables: list[FileLabels], task: str) -> bool:
    """Return whether `tables` have an empty cell, and other cells that list several tags."""
    cells = [cell for table in tables if table.is_text_column for cell in table.label.classes or []]
    return (
        any(table.is_empty.any() for table in tables)
        and any(len(split_tags(cell)) > 1 for cell in cells)
        and is_tagging_task(tables, task, check_empty_cells=False)
    )


def _group_with_previous(units: np.ndarray, labelled_units: np.ndarray) -> np.ndarray:
    """Number the sorted `labelled_units` from 0, and give any other unit the number of the previous one."""
    return np.maximum(np.searchsorted(labelled_units, units, "right") - 1, 0)
