"""Base class of the audio and video sources: finding recordings, cutting them into clips, labelling them."""

from __future__ import annotations

import copy
import logging
import os
from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from hierloss.data.class_names import merge_class_names
from hierloss.data.data_frames import Tables
from hierloss.data.directory_source import DirectorySource
from hierloss.data.encoders import Encoder
from hierloss.data.labels import AggregateLabelConfig, Label
from hierloss.data.layout import Layout, compute_bounds
from hierloss.data.media.cache import DiskCache
from hierloss.data.media.events import Events
from hierloss.data.media.tags import FileLabels
from hierloss.data.options import format_items, get_natural_sort_key
from hierloss.data.plan import RunContext
from hierloss.data.table.delimited import Format
from hierloss.errors import InputError

logger = logging.getLogger(__name__)

EVENT_TARGET = "event_label"
"""The value of `target` when frame labels come from an event table."""

READER_VERSION = 2
"""Stored with a run. A resumed run of version 1 keeps that version's files, clips, split and scaling."""

_MAX_ROWS = 50_000_000
_SECONDS_PER_UNIT = {"s": 1, "min": 60, "h": 3600, "d": 86400, "w": 604800}
# Tables, documents and cover art, which commonly lie beside recordings.
_SIDECAR_SUFFIXES = {
    *(".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".json", ".jsonl", ".yaml", ".yml", ".xml"),
    *(".md", ".pdf", ".log", ".ini", ".db", ".srt", ".vtt", ".jpg", ".jpeg", ".png"),
}


def import_optional(module: str, package: str) -> Any:
    """Import the optional dependency `module`, which `package` provides."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"This data source needs {package}, which failed to import ({error}): pip install {package}"
        ) from None


def find_recordings(path: object, suffixes: Collection[str], description: str) -> tuple[Path, list[Path]]:
    """Return the root directory of `path` and its files with one of `suffixes`, in natural order.

    `path` is a directory, which is searched recursively, or a single file. Other files that may be recordings
    are reported in a warning.
    """
    absolute_path = Path(os.path.abspath(Path(str(path)).expanduser()))
    if absolute_path.is_dir():
        root = absolute_path
        all_files = list(_iterate_files(root, {root.resolve()}))
    else:
        root = absolute_path.parent
        all_files = [absolute_path] if absolute_path.is_file() else []
    all_files.sort(key=lambda file: get_natural_sort_key(str(file)))
    files = [file for file in all_files if file.suffix.lower() in suffixes]
    if not files:
        raise InputError(f"data.path must hold {description} ({', '.join(sorted(suffixes))}), got {path}.")
    expected_suffixes = _SIDECAR_SUFFIXES.union(suffixes)
    skipped_files = [file for file in all_files if file.suffix.lower() not in expected_suffixes]
    if skipped_files:
        logger.warning(
            "Skipped %d file(s) in %s with an unsupported suffix (%s): %s.",
            len(skipped_files),
            root,
            format_items(sorted({file.suffix.lower() for file in skipped_files})),
            format_items((file.relative_to(root).as_posix() for file in skipped_files), 5),
        )
    return root, files


def _iterate_files(directory: Path, ancestors: set[Path]) -> Iterator[Path]:
    """Yield the files below `directory` that are not hidden. `ancestors` prevents symbolic link cycles."""
    for entry in directory.iterdir():
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in ancestors:
            yield from _iterate_files(entry, ancestors | {entry.resolve()})


def get_reader_version(run_context: RunContext | None) -> int:
    if run_context is None or not run_context.resumed:
        return READER_VERSION
    return run_context.resumed["source"]["reader_version"]


class Recordings(DirectorySource):
    """An abstract source of recordings.

    A subclass implements `read_range`, and its constructor sets `encoder` and calls `set_row_counts`. A row
    is one output of the model. Each recording is one clip until `cut_into_clips` is called.

    Attributes:
        caches_encoded_frames: Whether the disk cache stores the encoder's output, and not its input.
        encoder: The encoder, which `settings` determine.
        settings: The constructor arguments that determine the model's input. Prediction reuses them.
        clip_row_count: The number of rows in a training clip, and in one model call during prediction.
        max_row_count: The maximum number of rows in a recording that cannot be cut.
        file_layout: The layout with one clip per file.
        clip_file_indices: For each clip, the index of its file.
        clip_start_rows: For each clip, the index of its first row within that file.
        mean_row_rates: For each file, the mean number of rows per second, or NaN.
        durations: For each file, the time at which it ends, or NaN.
        tags: The class names, if the labels are tags or events.
        has_tag_lists: Whether file labels are tag lists although `tags` is None, as beside a frame table.
    """

    caches_encoded_frames = False
    encoder: Encoder
    settings: dict[str, Any]
    clip_row_count: int
    max_row_count: int

    def __init__(
        self, root: Path, files: list[Path], table_format: Format, target_path: Tables | None
    ) -> None:
        super().__init__(root, files, table_format, target_path)
        self.reader_version = READER_VERSION
        self.events: Events | None = None
        self.tags: list[str] | None = None
        self.has_tag_lists = False
        self._cache = DiskCache()

    @abstractmethod
    def read_range(self, file: int, start: int, stop: int) -> Any:
        """Decode the rows from `start` to `stop` of `file`, in the form that `encoder` takes."""

    def decode(self, file: int, start: int, stop: int) -> np.ndarray:
        """Return the model's input for the rows from `start` to `stop` of `file`."""
        return self.encoder.transform(self.read_range(file, start, stop))

    def set_row_counts(
        self, row_counts: np.ndarray, rates: np.ndarray, durations: np.ndarray, stride: int = 1
    ) -> None:
        """Set each file's number of rows, mean rows per second and duration."""
        if row_counts.sum() > _MAX_ROWS:
            raise InputError(
                f"The recordings have {row_counts.sum():,} frames, and the limit is {_MAX_ROWS:,}. "
                f"The longest is {self.files[row_counts.argmax()]}."
            )
        self.mean_row_rates = rates
        self.durations = durations
        self.stride = stride
        self._set_clips(np.arange(len(row_counts)), np.zeros(len(row_counts), int), row_counts)
        self.file_layout = self.layout

    def cut_into_clips(self, has_file_label: np.ndarray) -> None:
        """Cut each file without `has_file_label` into equal clips of about `clip_row_count` rows."""
        row_counts = self.file_layout.lengths
        is_too_long = has_file_label & (row_counts > self.max_row_count)
        if is_too_long.any():
            file = is_too_long.argmax()
            raise InputError(
                f"{self.files[file]} has one label for all of its {row_counts[file]:,} frames, so it cannot "
                f"be cut into clips, and the limit is {self.max_row_count:,}. "
                "Cut the file, and label its parts."
            )
        clip_counts = np.where(
            has_file_label, 1, np.maximum(np.rint(row_counts / self.clip_row_count), 1)
        ).astype(int)
        files = np.repeat(np.arange(len(row_counts)), clip_counts)
        indices_in_file = np.arange(len(files)) - compute_bounds(clip_counts)[files]
        starts = indices_in_file * row_counts[files] // clip_counts[files]
        stops = (indices_in_file + 1) * row_counts[files] // clip_counts[files]
        self._set_clips(files, starts, stops - starts)

    def get_uncut(self) -> Self:
        """Return a shallow copy with one clip per file. Rows keep their order."""
        uncut = copy.copy(self)
        uncut.layout = self.file_layout
        uncut.clip_file_indices = np.arange(len(self.files))
        uncut.clip_start_rows = np.zeros(len(self.files), int)
        uncut._cache = DiskCache()
        return uncut

    def get_row_edges(self, file: int) -> np.ndarray:
        """Return `[row_count + 1]` times in seconds. Row `i` of `file` lasts from edge `i` to `i + 1`."""
        return np.append(
            np.arange(self.file_layout.lengths[file]) / self.mean_row_rates[file], self.durations[file]
        )

    def get_event_rows(self, file: int, intervals: np.ndarray) -> np.ndarray:
        """Convert `[N, 2]` onsets and offsets in seconds to the start and stop rows that they label.

        An event labels the rows whose midpoint it covers, and at least the row at its own midpoint.
        """
        positions = intervals * self.mean_row_rates[file]
        middle = np.minimum(
            intervals.mean(1) * self.mean_row_rates[file], self.file_layout.lengths[file] - 1
        ).astype(int)
        starts, stops = np.rint(positions).astype(int).T
        return np.stack([np.minimum(starts, middle), np.maximum(stops, middle + 1)], 1)

    def get_frame_numbers(self) -> np.ndarray:
        """Return each row's value in the `frame` column of label tables and predictions."""
        return self.file_layout.position

    def read_events(self, path: object) -> None:
        self._require_times("data.events")
        self.events = Events.read(self, path, self.durations)

    def read_file_labels(self, level: AggregateLabelConfig, option: str) -> FileLabels:
        label, is_listed = self.read_file_label_table(level, option, keep_bare_names=self.reader_version > 1)
        return FileLabels(label, is_listed, level.aggregate)

    def resolve_tags(self, tables: list[FileLabels], classes: list[str]) -> None:
        """Set `tags` to `classes`, or if that is empty, to all classes of the events and of `tables`."""
        event_classes = self.events.get_class_names() if self.events else []
        names_by_table = [
            event_classes,
            *(table.get_class_names(classes + event_classes) for table in tables),
        ]
        if not any(names_by_table):
            raise InputError("The labels must name at least one class, but no file has an event or a tag.")
        self.tags = merge_class_names(names_by_table, classes)
        if self.events is not None:
            self.events = self.events.rename_classes(self.tags)

    def has_frame_label(self, columns: list[str]) -> bool:
        return self.target_path is not None

    def resolve_span(self, level: AggregateLabelConfig, option: str) -> AggregateLabelConfig:
        if not level.has_duration_span:
            return level
        setting = f"{option}.span={level.span}"
        self._require_times(setting)
        unit = str(level.span).lstrip("0123456789")
        row_counts = np.rint(
            self.mean_row_rates * int(str(level.span).removesuffix(unit)) * _SECONDS_PER_UNIT[unit]
        )
        for file, rate in enumerate(self.mean_row_rates):
            times = self.get_row_edges(file)[:-1]
            if np.abs((times - times[0]) * rate - np.arange(len(times))).max() > 1:
                raise InputError(
                    f"{setting} needs a constant frame rate, but that of {self.files[file]} varies. "
                    f"Set data.fps to at most {1 / np.diff(times).max():.4g}, or give the span in frames."
                )
        if row_counts.min() < 1 or row_counts.min() != row_counts.max():
            raise InputError(
                f"{setting} needs one frame rate for all files, and at least one frame; got rates from "
                f"{self.mean_row_rates.min():.4g} to {self.mean_row_rates.max():.4g}. Set data.fps."
            )
        return replace(level, span=int(row_counts[0]))

    def read_frame_label(self, columns: list[str]) -> Label:
        if self.events is not None:
            return self._rasterize_events(self.events)
        if self.target_path is None:
            raise InputError("data.target needs data.target_path: a table with the columns file and frame.")
        return self._read_frame_table(columns)

    def read_aggregate_label(self, level: AggregateLabelConfig, option: str) -> Label:
        if level.path is None:
            raise InputError(f"{option} needs a path: a table with a row for each file.")
        table = self.read_file_labels(level, option)
        label = table.label
        if option.startswith("data.coarse"):
            if self.tags is not None:
                label = Label(self.tags, self._encode_tags(table, self.tags))
            elif self.has_tag_lists:
                label = table.parse_tag_lists([]) or label
        return replace(
            label, values=label.values[self.clip_file_indices], span=level.span, aggregate=level.aggregate
        )

    def state_dict(self) -> dict[str, Any]:
        return self.settings | {
            "recordings": [len(self.files), len(self.layout.position)],
            "reader_version": self.reader_version,
        }

    def get_recordings(self) -> Self:
        return self

    def create_encoder(self) -> Encoder:
        return self.encoder

    def read_frames(self, clip_index: int) -> Any:
        start = int(self.clip_start_rows[clip_index])
        stop = start + int(self.layout.lengths[clip_index])
        return self.read_range(int(self.clip_file_indices[clip_index]), start, stop)

    def read_input(self, encoder: Encoder, clip_index: int) -> np.ndarray:
        cached = self._read_cached(int(clip_index))
        return cached if self.caches_encoded_frames else encoder.transform(cached)

    def read_rows(self, clip: int, start: int, stop: int) -> np.ndarray:
        """Return the model's input for the rows from `start` to `stop` of `clip`."""
        if stop - start == self.layout.lengths[clip] and self.layout is not self.file_layout:
            return self.read_input(self.encoder, clip)
        offset = self.clip_start_rows[clip]
        return self.decode(self.clip_file_indices[clip], offset + start, offset + stop)

    def decode_all_clips(self) -> None:
        """Fill the cache, so that a damaged file is reported before training."""
        for clip in range(len(self.layout)):
            self._read_cached(clip)

    def get_index(self) -> pl.DataFrame:
        keys = self.file_layout.keys[self.file_layout.clip]
        if not np.isnan(self.mean_row_rates).any():
            times = np.concatenate([self.get_row_edges(file)[:-1] for file in range(len(self.files))])
            keys = keys.with_columns(time=times.round(4))
        return keys.with_columns(frame=self.get_frame_numbers())

    def _require_times(self, setting: str) -> None:
        is_untimed = np.isnan(self.mean_row_rates)
        if is_untimed.any():
            raise InputError(
                f"{setting} is in seconds, and {self.files[is_untimed.argmax()]} has no timestamps, "
                "so its frames need data.fps."
            )

    def _read_frame_table(self, columns: list[str]) -> Label:
        return self.read_frame_label_table(columns, self.file_layout.clip, self.file_layout.position)

    def _rasterize_events(self, events: Events) -> Label:
        """Return a 0 or 1 for each row and tag, and NaN for the files that `events` does not list."""
        assert self.tags is not None
        values = np.zeros((len(self.file_layout.position), len(self.tags)), np.float16)
        values[np.repeat(~events.is_annotated, self.file_layout.lengths)] = np.nan
        tag_indices = {tag: index for index, tag in enumerate(self.tags)}
        for (file,), file_events in events.table.group_by("file"):
            file_values = values[self.file_layout.get_row_slice(file)]
            row_ranges = self.get_event_rows(file, file_events.select("onset", "offset").to_numpy())
            for (start, stop), tag in zip(row_ranges, file_events["event_label"], strict=True):
                file_values[start:stop, tag_indices[tag]] = 1
        return Label(self.tags, values)

    def _encode_tags(self, table: FileLabels, tags: list[str]) -> np.ndarray:
        """Return multi-hot file labels. An uncut file that only the event table lists gets its classes."""
        values = table.encode_multi_hot(tags)
        if self.events is not None and table.aggregate not in ("sum", "mean"):
            is_derived = (
                self.events.is_annotated & ~table.is_listed & (np.bincount(self.clip_file_indices) == 1)
            )
            values[is_derived] = 0
            tag_indices = {tag: index for index, tag in enumerate(tags)}
            for file, tag in self.events.table.select("file", "event_label").iter_rows():
                if is_derived[file]:
                    values[file, tag_indices[tag]] = 1
        return values

    def _read_cached(self, clip_index: int) -> np.ndarray:
        read = partial(super().read_input, self.encoder) if self.caches_encoded_frames else self.read_frames
        return self._cache.get_or_compute(clip_index, partial(read, clip_index))

    def _set_clips(self, files: np.ndarray, starts: np.ndarray, row_counts: np.ndarray) -> None:
        self.clip_file_indices = files
        self.clip_start_rows = starts
        bounds = compute_bounds(row_counts)
        keys = pl.DataFrame({"file": pl.Series(self.keys).gather(files)})
        if starts.any():
            keys = keys.with_columns(first_frame=starts)
        positions = (np.arange(bounds[-1]) - np.repeat(bounds[:-1], row_counts)).astype(np.int32)
        self.layout = Layout(keys, bounds, positions, files, stride=self.stride)
