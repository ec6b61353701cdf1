"""``data=video``: a directory of video files, image stacks or image directories."""

from __future__ import annotations

import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import polars as pl

from hierloss.data.data_frames import Tables
from hierloss.data.data_options import PredictionOptions
from hierloss.data.encoders import StatelessEncoder
from hierloss.data.labels import AggregateLabelConfig, Label
from hierloss.data.media.data import MediaData, MediaOptions
from hierloss.data.media.decoders import VIDEO_SUFFIXES, VideoFile
from hierloss.data.media.frame_reader import FrameReader, Size
from hierloss.data.media.images import IMAGE_SUFFIXES, ImageFiles, ImageHeader
from hierloss.data.media.recordings import (
    READER_VERSION,
    Recordings,
    find_recordings,
    get_reader_version,
)
from hierloss.data.media.timeline import FrameSelection, Timeline
from hierloss.data.options import (
    Count,
    PositiveNumber,
    check_option_names,
    extract_options,
    format_items,
    is_list,
    parse_options,
    select_options,
)
from hierloss.data.plan import RunContext
from hierloss.data.table.columns import Table
from hierloss.data.table.delimited import Format
from hierloss.data.table.joins import FRAME
from hierloss.errors import InputError

logger = logging.getLogger(__name__)

_DEFAULT_SIDE = 224
_MAX_SIDE = 4096
_MAX_VALUES_PER_CLIP = 2**27
_VERSION_1_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"),
    *(".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm"),
}
_NUMBERING_ADVICE = (
    "Set data.frame_numbers=filename to use the numbers in the file names, or data.frame_numbers=index to "
    "count the images from 0."
)


def _parse_size(option: str, value: object) -> list[int]:
    sides: list[Any] = list(value) if is_list(value) else [value]
    if len(sides) > 2 or not all(type(side) is int and 0 < side <= _MAX_SIDE for side in sides):
        raise InputError(
            f"{option} must be the longer side or [height,width], from 1 to {_MAX_SIDE}, got {value!r}."
        )
    return sides


def _parse_value_range(option: str, value: object) -> list[float]:
    match value:
        case [int() | float() as low, int() | float() as high] if -math.inf < low < high < math.inf:
            return [float(low), float(high)]
    raise InputError(f"{option} must be [low,high] with low < high, got {value!r}.")


@dataclass(frozen=True)
class ImageOptions:
    """The options for images, which prediction may change.

    Attributes:
        frame_numbers: How the images in a directory are numbered: ``index`` (from 0) or ``filename``.
            Default: by index, with an error where the file names suggest otherwise.
        value_range: The `[low, high]` that is mapped to 0 and 1 in frames of more than 8 bits.
            Default: the minimum and maximum of all such frames.
    """

    frame_numbers: Literal["index", "filename"] | None = None
    value_range: Annotated[list[float], _parse_value_range] | None = None


@dataclass(frozen=True)
class VideoOptions(ImageOptions):
    """The options that convert recordings to frames.

    Attributes:
        fps: The frames per second to keep of a faster video, and the rate of frames without timestamps.
        size: `[height, width]`, or the longer side. Default: the most common size, reduced to fit in 224.
        clip_length: Longer recordings are cut into clips of about this many frames.
    """

    fps: PositiveNumber | None = None
    size: Annotated[list[int], _parse_size] | None = None
    clip_length: Count = 16


class VideoData(MediaData):
    """Clips from video files, image stacks and image directories, as RGB frames `[3, H, W]` from 0 to 1.

    Args:
        path: A directory that contains the recordings, or one recording.
        run_context: The settings of the run.
        options: The fields of `MediaOptions`, `VideoOptions` and, for label tables, `Format`.
    """

    config_group = "video"

    def __init__(
        self, path: str | os.PathLike[str], *, run_context: RunContext | None = None, **options: Any
    ) -> None:
        check_option_names(options, MediaOptions, VideoOptions, Format)
        media_options = extract_options(MediaOptions, options)
        reader_version = get_reader_version(run_context)
        source = VideoSource(
            path,
            extract_options(Format, options),
            media_options.target_path,
            keep_depth=reader_version > 1,
            reader_version=reader_version,
            **select_options(VideoOptions, options),
        )
        super().__init__(source, media_options, run_context)
        for name, level in self.options.coarse.items():
            if self.labels[name].aggregate == "sum" and not level.from_frames:
                source.require_all_frames(f"data.coarse.{name}")

    @classmethod
    def open_new_source(cls, state: Mapping[str, Any], path: Any, **options: Any) -> VideoSource:
        check_option_names(options, PredictionOptions, ImageOptions, Format)
        overrides = {
            name: value for name, value in select_options(ImageOptions, options).items() if value is not None
        }
        settings = select_options(VideoOptions, state["source"]) | overrides
        source = VideoSource(
            path,
            extract_options(Format, options),
            extract_options(PredictionOptions, options).target_path,
            keep_depth=state["source"]["keep_depth"] or "value_range" in overrides,
            **settings,
        )
        if settings["value_range"] is None and source.value_range is not None:
            low, high = source.value_range
            raise InputError(
                f"The run was trained on 8-bit frames, but {path} has frames of more bits, with values "
                f"from {low:g} to {high:g}. Set data.value_range=[BLACK,WHITE]."
            )
        return source

    def get_batch_size_and_step_count(self, row_count: float, label_count: int) -> tuple[int, float]:
        return min(max(round(16 / row_count), 2), 12), 45 * math.sqrt(label_count)


class PixelEncoder(StatelessEncoder):
    """Converts images `[T, H, W, 3]`, as bytes or from 0 to 1, to float32 `[T, 3, H, W]` from 0 to 1."""

    def transform(self, frames: np.ndarray) -> np.ndarray:
        scale = 1 / 255 if frames.dtype == np.uint8 else 1
        return np.multiply(frames.transpose(0, 3, 1, 2), scale, dtype=np.float32, order="C")


class VideoSource(Recordings):
    """Opened video files, image stacks and image directories. A row is a frame that `fps` keeps.

    `options` are the fields of `VideoOptions`. Without `keep_depth`, all frames are reduced to 8 bits.
    """

    encoder = PixelEncoder()

    def __init__(
        self,
        path: object,
        table_format: Format,
        target_path: Tables | None,
        *,
        keep_depth: bool = True,
        reader_version: int = READER_VERSION,
        **options: Any,
    ) -> None:
        video = parse_options(VideoOptions, "data", options)
        fps = video.fps
        self.value_range = video.value_range
        suffixes = _VERSION_1_SUFFIXES if reader_version == 1 else VIDEO_SUFFIXES | IMAGE_SUFFIXES
        root, self.readers = _open_recordings(path, suffixes)
        super().__init__(root, [reader.path for reader in self.readers], table_format, target_path)
        self.frame_numbers = video.frame_numbers
        self.keep_depth = keep_depth
        self.size = _resolve_size(video.size, Counter(reader.size for reader in self.readers))
        self.max_row_count = _MAX_VALUES_PER_CLIP // (3 * math.prod(self.size))
        self.clip_row_count = min(video.clip_length, max(self.max_row_count * 2 // 3, 1))

        self.selections = []
        for reader in self.readers:
            if reader.timeline is None or fps is None:
                timeline = reader.timeline or self._build_image_timeline(reader, fps)
                self.selections.append(FrameSelection(timeline, np.arange(reader.count), timeline.rate))
            elif reader_version == 1:
                self.selections.append(reader.timeline.select_by_mean_rate(fps))
            else:
                self.selections.append(reader.timeline.select_frames(fps))
        self.set_row_counts(
            np.array([len(selection.indices) for selection in self.selections]),
            np.array([selection.rate for selection in self.selections]),
            np.array([selection.timeline.edges[-1] for selection in self.selections]),
        )
        if self.value_range is None and keep_depth and any(reader.has_high_depth for reader in self.readers):
            self.value_range = self._measure_value_range()
        self.settings = asdict(video) | {
            "size": list(self.size),
            "value_range": self.value_range,
            "keep_depth": keep_depth,
        }

    def read_range(self, file: int, start: int, stop: int) -> np.ndarray:
        indices = self.selections[file].indices[start:stop].tolist()
        frames = list(self.readers[file].read(indices, self.size, keep_depth=self.keep_depth))
        if self.value_range is not None and self.readers[file].has_high_depth:
            low, high = self.value_range
            frames = [
                frame / np.float32(255) if frame.dtype == np.uint8 else (frame - low) / (high - low)
                for frame in frames
            ]
        return np.stack(frames)

    def get_row_edges(self, file: int) -> np.ndarray:
        return self.selections[file].get_row_edges()

    def get_event_rows(self, file: int, intervals: np.ndarray) -> np.ndarray:
        return self.selections[file].get_event_rows(intervals)

    def get_frame_numbers(self) -> np.ndarray:
        return np.concatenate(
            [
                self._get_all_frame_numbers(reader)[selection.indices]
                for reader, selection in zip(self.readers, self.selections, strict=True)
            ]
        )

    def read_aggregate_label(self, level: AggregateLabelConfig, option: str) -> Label:
        if level.aggregate == "sum":
            self.require_all_frames(option)
        return super().read_aggregate_label(level, option)

    def require_all_frames(self, option: str) -> None:
        """Raise `InputError` if `fps` drops a frame, because the level at `option` sums over all frames."""
        for reader, selection in zip(self.readers, self.selections, strict=True):
            if len(selection.indices) < reader.count:
                raise InputError(
                    f"{option} has totals over all frames, but data.fps drops some of {reader.path}. "
                    "Leave data.fps unset, or give means with aggregate=mean."
                )

    def _read_frame_table(self, columns: list[str]) -> Label:
        """Read labels for all frames. A frame that `fps` drops gives its label to the nearest row."""
        frame_counts = [reader.count for reader in self.readers]
        files = np.repeat(np.arange(len(self.readers)), frame_counts)
        frame_numbers = np.concatenate([self._get_all_frame_numbers(reader) for reader in self.readers])
        label = self.read_frame_label_table(columns, files, frame_numbers)
        if len(files) == len(self.file_layout.position):
            return label
        values = np.full((len(self.file_layout.position), len(label.columns)), np.nan)
        for file, frame_values in enumerate(np.split(label.values, np.cumsum(frame_counts)[:-1])):
            labelled_frames = np.flatnonzero(~np.isnan(frame_values).all(1))
            rows, frames = self.selections[file].assign_nearest_rows(labelled_frames)
            values[self.file_layout.bounds[file] + rows] = frame_values[frames]
        return replace(label, values=values)

    def _get_all_frame_numbers(self, reader: FrameReader[Any]) -> np.ndarray:
        if self.frame_numbers != "filename" or not isinstance(reader, ImageFiles) or reader.is_stack:
            return np.arange(reader.count)
        if reader.filename_numbers is None or reader.filename_numbers.min() < 0:
            raise InputError(
                f"data.frame_numbers=filename needs an increasing number in the name of every image, "
                f"which {reader.path} does not have."
            )
        return reader.filename_numbers

    def _check_frame_numbers(self, table: Table, label_keys: pl.DataFrame) -> None:
        if self.frame_numbers is not None:
            return
        for (file,), file_keys in label_keys.with_row_index("row").group_by("file", maintain_order=True):
            reader = self.readers[file]
            if not isinstance(reader, ImageFiles) or reader.filename_numbers is None:
                continue
            in_names = reader.filename_numbers
            in_table = file_keys["number"].to_numpy()
            if in_table.min() < in_names[in_names >= 0].min():  # The table cannot refer to the file names.
                continue
            consistent_numbers = in_names[in_names == np.arange(reader.count)]
            is_possible = np.isin(in_table, in_names) | np.isin(in_table, np.arange(reader.count))
            ambiguous_rows = file_keys["row"].filter(is_possible & ~np.isin(in_table, consistent_numbers))
            if len(ambiguous_rows):
                index = int((in_names != np.arange(reader.count)).argmax())
                problem = (
                    f"is ambiguous: in {reader.path}, image {index} is named {reader.get_filename(index)}"
                )
                table.check_rows(
                    FRAME, np.arange(len(table)) == ambiguous_rows[0], problem, _NUMBERING_ADVICE
                )

    def _build_image_timeline(self, reader: FrameReader[Any], fps: float | None) -> Timeline:
        """Space frames without timestamps at `fps`. The times are NaN if `fps` is None."""
        if fps is None:
            return Timeline.from_rate(reader.count, math.nan)
        if (
            self.frame_numbers is None
            and isinstance(reader, ImageFiles)
            and reader.filename_numbers is not None
        ):
            steps = np.diff(reader.filename_numbers)
            if len(np.unique(steps)) > 1:
                filename = reader.get_filename(int(steps.argmax()) + 1)
                raise InputError(
                    f"The image numbers in {reader.path} have a gap before {filename}, so the times that "
                    f"data.fps={fps:g} gives are ambiguous. {_NUMBERING_ADVICE}"
                )
        numbers = self._get_all_frame_numbers(reader)
        ticks = (numbers - numbers[0]) // max(np.gcd.reduce(np.diff(numbers)), 1)
        return Timeline(np.append(ticks, ticks[-1] + 1) / fps, fps * len(ticks) / (ticks[-1] + 1))

    def _get_paths(self, file_index: int) -> list[Path]:
        """Let a table refer to an image stack by its directory too. That must have no other stack."""
        reader = self.readers[file_index]
        is_stack = isinstance(reader, ImageFiles) and reader.is_stack
        return [reader.path, reader.path.parent] if is_stack else [reader.path]

    def _measure_value_range(self) -> list[float]:
        low = math.inf
        high = -math.inf
        has_8_bit_frames = False
        for reader, selection in zip(self.readers, self.selections, strict=True):
            if not reader.has_high_depth:
                has_8_bit_frames = True
                continue
            for frame in reader.read(selection.indices.tolist(), self.size):
                if frame.dtype == np.uint8:
                    has_8_bit_frames = True
                else:
                    low = min(low, float(frame.min()))
                    high = max(high, float(frame.max()))
        if has_8_bit_frames or low >= high:
            # 8-bit frames are not stretched, so the others get the nominal range of the bits that they use.
            low = min(low, 0.0)
            high = float(2 ** math.ceil(max(high, 1)).bit_length() - 1)
        logger.info("Frames of more than 8 bits are scaled with data.value_range=[%g,%g].", low, high)
        return [low, high]


def _open_recordings(path: object, suffixes: Collection[str]) -> tuple[Path, list[FrameReader[Any]]]:
    """Return the directory that recording names are relative to, and a reader for each recording."""
    root, files = find_recordings(path, suffixes, "videos, or directories of images")
    readers: list[FrameReader[Any]] = [
        VideoFile(file) for file in files if file.suffix.lower() in VIDEO_SUFFIXES
    ]
    video_directories = {reader.path.parent for reader in readers}
    images_by_directory: dict[Path, list[ImageHeader]] = defaultdict(list)
    for file in files:
        if file.suffix.lower() in IMAGE_SUFFIXES:
            header = ImageHeader.read(file)
            if len(header.pages) > 1:
                readers.append(ImageFiles(file, [header]))
                video_directories.add(file.parent)
            else:
                images_by_directory[file.parent].append(header)
    thumbnails = []
    for directory, headers in images_by_directory.items():
        if directory in video_directories:
            thumbnails += [header.path.relative_to(root).as_posix() for header in headers]
        else:
            readers.append(ImageFiles(directory, headers))
    if thumbnails:
        logger.warning(
            "Skipped %d image(s) in %s as thumbnails, because their directory has a video or an image stack: "
            "%s. If they are frames, move them to a separate directory.",
            len(thumbnails),
            root,
            format_items(thumbnails, 5),
        )
    return root.parent if any(reader.path == root for reader in readers) else root, readers


def _resolve_size(requested_sides: list[int] | None, size_counts: Counter[Size]) -> Size:
    """Return the height and width for the option `size`, given the number of recordings of each size."""
    sides = requested_sides or []
    if len(sides) < 2:
        common_size = size_counts.most_common(1)[0][0]
        longer_side = sides[0] if sides else min(max(common_size), _DEFAULT_SIDE)
        sides = [max(round(side * longer_side / max(common_size)), 1) for side in common_size]
        logger.info("Frames are %d high and %d wide. Images of other sizes are stretched to that.", *sides)
    return sides[0], sides[1]
