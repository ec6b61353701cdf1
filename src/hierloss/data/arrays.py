"""``data=arrays``: a directory with one ``.npz`` file for each clip. Frames are loaded on demand."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.lib import format as npy
from numpy.lib.npyio import NpzFile
from torch import Tensor

from hierloss.data.data_frames import Tables
from hierloss.data.data_options import DataOptions, PredictionOptions
from hierloss.data.directory_source import DirectorySource
from hierloss.data.encoders import ScalingOptions, Standardizer
from hierloss.data.labels import AggregateLabelConfig, Label
from hierloss.data.layout import Layout, compute_bounds
from hierloss.data.options import (
    Names,
    Text,
    check_option_names,
    extract_options,
    format_items,
    format_suggestion,
    get_natural_sort_key,
    to_name_list,
)
from hierloss.data.plan import RunContext
from hierloss.data.source_data import SourceData
from hierloss.data.table.delimited import Format
from hierloss.data.tasks import UNLABELLED_CLASS
from hierloss.errors import InputError

_MEMORY_ROOT = Path("<arrays>")


@dataclass(frozen=True)
class ArrayOptions:
    """``frames`` is the key of the model's input, ``[T, ...]``. A bool ``mask [T]`` may mark valid frames."""

    frames: Text = "frames"


class ArrayData(SourceData):
    """Clips from ``.npz`` files.

    Args:
        path: The directory, or one file.
        target: The key of the frame labels, ``[T]`` or ``[T, K]``. NaN or no key is unlabelled. Unless
            ``missing`` is set, so is the integer -100 among labels that are otherwise classes or counts.
        run_context: The settings of the run.
        options: The fields of `DataOptions`, `ArrayOptions`, `ScalingOptions` and `Format`.
    """

    config_group = "arrays"

    def __init__(
        self,
        path: str | os.PathLike[str],
        target: Names = None,
        *,
        run_context: RunContext | None = None,
        **options: Any,
    ) -> None:
        check_option_names(options, DataOptions, ArrayOptions, ScalingOptions, Format)
        data_options = extract_options(DataOptions, options | {"target": target})
        key = extract_options(ArrayOptions, options).frames
        level_keys = [name for level in data_options.coarse.values() for name in to_name_list(level.column)]
        if key in data_options.target + level_keys:
            raise InputError(f"A level's labels cannot be the model's input as well, got {key!r}.")
        source = ArraySource(
            path,
            key,
            extract_options(Format, options),
            data_options.target_path,
            scaling=extract_options(ScalingOptions, options),
            is_regression=data_options.task == "regression",
        )
        super().__init__(source, data_options, run_context)

    @classmethod
    def open_new_source(cls, state: Mapping[str, Any], path: Any, **options: Any) -> ArraySource:
        check_option_names(options, PredictionOptions, Format)
        source = ArraySource(
            path,
            state["source"]["key"],
            extract_options(Format, {"missing": state["source"]["missing"]} | options),
            extract_options(PredictionOptions, options).target_path,
            is_regression=state["task"]["kind"] == "regression",
        )
        if list(source.shape) != state["source"]["shape"]:
            raise InputError(
                f"The run was trained on frames of shape {state['source']['shape']}, "
                f"got {list(source.shape)} in {source.files[0]}."
            )
        return source

    @staticmethod
    def create_input_scaling(state: Mapping[str, Any]) -> Callable[[Tensor], Tensor]:
        encoder = Standardizer()
        encoder.load_state_dict(state["source"])
        return encoder.scale_tensor


@dataclass(frozen=True)
class _FileMetadata:
    """The array names and frame shape of a file, which are read without loading its frames."""

    keys: list[str]
    shape: tuple[int, ...]
    valid_indices: np.ndarray


class ArraySource(DirectorySource):
    """The source for clips that are named arrays.

    Args:
        data: A directory or a file. In memory, a clip's frames, a mapping of its arrays, or a list of either.
        key: The name of the frames.
        table_format: The parsing options of label tables.
        target_path: A table of frame labels, with the columns ``file`` and ``frame``.
        scaling: The options of the encoder.
        is_regression: Whether the label -100 is an ordinary value.
    """

    def __init__(
        self,
        data: Any,
        key: str,
        table_format: Format,
        target_path: Tables | None,
        *,
        scaling: ScalingOptions | None = None,
        is_regression: bool = False,
    ) -> None:
        is_path = isinstance(data, str | int | os.PathLike)
        self._memory_clips = {} if is_path else _convert_memory_clips(data, key)
        files = _find_files(data) if is_path else list(self._memory_clips)
        super().__init__(files[0].parent, files, table_format, target_path)
        self.key = key
        self.scaling = scaling
        self.is_regression = is_regression
        self.metadata = [self._read_metadata(file) for file in self.files]
        self.shape = self.metadata[0].shape[1:]
        for file, metadata in zip(self.files, self.metadata, strict=True):
            if metadata.shape[1:] != self.shape:
                raise InputError(
                    f"Every clip's frames must have one shape, got {list(metadata.shape[1:])} in {file} "
                    f"and {list(self.shape)} in {self.files[0]}."
                )
        positions = [metadata.valid_indices for metadata in self.metadata]
        keys = pl.DataFrame({"file": self.keys})
        self.layout = Layout(
            keys,
            compute_bounds(list(map(len, positions))),
            np.concatenate(positions),
            np.arange(len(positions)),
        )

    def has_frame_label(self, columns: list[str]) -> bool:
        return self.target_path is not None or self.has_aggregate_label(columns)

    def has_aggregate_label(self, columns: list[str]) -> bool:
        return all(any(key in metadata.keys for metadata in self.metadata) for key in columns)

    def resolve_span(self, level: AggregateLabelConfig, option: str) -> AggregateLabelConfig:
        if level.has_duration_span:
            raise InputError(f"{option}.span must be a number of frames for arrays, got {level.span!r}.")
        return level

    def read_frame_label(self, columns: list[str]) -> Label:
        if self.target_path is not None:
            return self.read_frame_label_table(columns, self.layout.clip, self.layout.position)
        return self._read_label(columns, None)

    def read_aggregate_label(self, level: AggregateLabelConfig, option: str) -> Label:
        if level.path is not None:
            label = self.read_file_label_table(level, option)[0]
        else:
            label = self._read_label(to_name_list(level.column), level.span)
        label.values[self.layout.get_window_sizes(level.span) == 0] = np.nan
        return replace(label, span=level.span, aggregate=level.aggregate)

    def get_index(self) -> pl.DataFrame:
        return self.layout.build_index()

    def read_frames(self, clip_index: int) -> np.ndarray:
        file = self.files[clip_index]
        valid_indices = self.metadata[clip_index].valid_indices
        with self._open_arrays(file) as arrays:
            frames = arrays[self.key]
        rows = frames if len(valid_indices) == len(frames) else frames[valid_indices]
        if rows.dtype.kind == "f" and np.isinf(rows).any():
            raise InputError(f"{file}: {self.key!r} holds an infinite value. Write NaN for a missing one.")
        return rows

    def create_encoder(self) -> Standardizer:
        return Standardizer(self.scaling)

    def state_dict(self) -> dict[str, Any]:
        return {"key": self.key, "shape": list(self.shape), "missing": self.table_format.missing}

    def _find_unlabelled(self, labels: np.ndarray) -> np.ndarray:
        is_text = labels.dtype.kind == "U"
        codes = self.table_format.missing
        if codes is not None or is_text or self.is_regression:
            return np.isin(labels, [code for code in codes or [] if isinstance(code, str) == is_text])
        is_sentinel = labels == UNLABELLED_CLASS
        other_values = labels[~is_sentinel & ~np.isnan(labels)]
        return is_sentinel & ((other_values >= -1) & (other_values % 1 == 0)).all()

    def _read_label(self, keys: list[str], span: int | str | None) -> Label:
        if len(keys) > 1:
            raise InputError(
                f"A level's labels are one array, [..., K] for K values, got {format_items(keys)}."
            )
        if not self.has_aggregate_label(keys):
            raise InputError(
                f"No clip has an array {keys[0]!r}. {format_suggestion(keys[0], self.metadata[0].keys)}"
            )
        key = keys[0]
        bounds = self.layout.get_window_bounds(span)
        labels_by_clip = {
            clip: self._read_file_labels(clip, key, span)[: bounds[clip + 1] - bounds[clip]]
            for clip, metadata in enumerate(self.metadata)
            if key in metadata.keys
        }
        files_by_layout = {
            (rows.shape[1], rows.dtype.kind == "U"): self.files[clip] for clip, rows in labels_by_clip.items()
        }
        if len(files_by_layout) > 1:
            first, second, *_ = files_by_layout.values()
            raise InputError(
                f"{key!r} must have one width and type throughout, but {first} and {second} differ."
            )
        labels = np.concatenate(list(labels_by_clip.values()))
        classes = None
        labels = np.where(self._find_unlabelled(labels), "" if labels.dtype.kind == "U" else np.nan, labels)
        if labels.dtype.kind == "U":
            classes = [name for name in np.unique(labels).tolist() if name]
            labels = np.where(labels == "", np.nan, np.searchsorted(classes, labels))
        values = np.full((bounds[-1], labels.shape[1]), np.nan)
        values[np.isin(self.layout.get_window_clips(span), list(labels_by_clip))] = labels
        columns = [key] if labels.shape[1] == 1 else [f"{key}_{index}" for index in range(labels.shape[1])]
        return Label(columns, values, classes)

    def _read_file_labels(self, clip: int, key: str, span: int | str | None) -> np.ndarray:
        """Return the labels of ``clip`` as ``[valid frames, windows or 1, K]``, in float64 or as text."""
        file = self.files[clip]
        metadata = self.metadata[clip]
        with self._open_arrays(file) as arrays:
            array = arrays[key]
            array = np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array
        rows = array[None] if isinstance(span, str) else array
        count = 1 if isinstance(span, str) else -(-metadata.shape[0] // (span or 1))
        if rows.ndim not in (1, 2) or len(rows) != count or not rows.size or rows.dtype.kind not in "biufU":
            rule = "[] or [K]" if span == "clip" else f"[{count}] or [{count}, K]"
            raise InputError(
                f"{file}: {key!r} must hold numbers or text of shape {rule}, got {array.dtype} "
                f"{list(array.shape)}. Frame labels go in data.target, and other labels in data.coarse."
            )
        rows = rows.reshape(count, -1)[slice(None) if span else metadata.valid_indices]
        if rows.dtype.kind == "U":
            text = np.strings.strip(rows)
            return np.where(text == "nan", "", text)  # NumPy converts NaN in a string array to "nan".
        if np.isinf(rows).any():
            raise InputError(f"{file}: {key!r} holds an infinite value. Write NaN for a missing label.")
        return rows.astype(float)

    @contextmanager
    def _open_arrays(self, file: Path) -> Iterator[Mapping[str, np.ndarray]]:
        if file in self._memory_clips:
            yield self._memory_clips[file]
            return
        try:
            with file.open("rb") as stream, NpzFile(stream, allow_pickle=False) as arrays:
                yield arrays
        except InputError:
            raise
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{file} cannot be read as an .npz file of plain arrays: {error}") from None

    def _read_metadata(self, file: Path) -> _FileMetadata:
        key = self.key
        with self._open_arrays(file) as arrays:
            names = list(arrays)
            if key not in names:
                raise InputError(
                    f"{file} has no array {key!r} (data.frames). {format_suggestion(key, names)}"
                )
            shape, dtype = _read_shape_and_dtype(arrays, key)
            if not shape or 0 in shape or dtype.kind not in "biuf":
                raise InputError(
                    f"{file}: {key!r} must hold numbers of shape [T, ...], got {dtype} {list(shape)}."
                )
            mask = arrays["mask"] if "mask" in names else np.ones(shape[0], bool)
        if mask.shape != shape[:1] or not np.isin(mask, [0, 1]).all() or not mask.any():
            raise InputError(
                f"{file}: 'mask' must be {shape[0]} booleans, not all false, "
                f"got {mask.dtype} {list(mask.shape)}."
            )
        return _FileMetadata(names, shape, np.flatnonzero(mask))


def _find_files(path: object) -> list[Path]:
    directory = Path(str(path)).expanduser()
    paths = directory.iterdir() if directory.is_dir() else filter(Path.is_file, [directory])
    files = [file for file in paths if file.suffix.lower() == ".npz" and not file.name.startswith(".")]
    if not files:
        raise InputError(f"data.path must be a directory with .npz files, got {path}.")
    return sorted(files, key=lambda file: get_natural_sort_key(file.name))


def _convert_memory_clips(data: Any, key: str) -> dict[Path, dict[str, np.ndarray]]:
    """Return the arrays of each clip in ``data``, under a virtual path that ends in the clip's index."""
    clips = data if isinstance(data, list | tuple) else [data]
    if not clips:
        raise InputError("data must contain at least one clip, got an empty list.")
    return {
        _MEMORY_ROOT / str(index): {
            str(name): array.numpy(force=True) if isinstance(array, Tensor) else np.asarray(array)
            for name, array in (clip if isinstance(clip, Mapping) else {key: clip}).items()
        }
        for index, clip in enumerate(clips)
    }


def _read_shape_and_dtype(arrays: Mapping[str, np.ndarray], key: str) -> tuple[tuple[int, ...], np.dtype]:
    """Describe the array ``key``. Of a file, only the header is read."""
    if not isinstance(arrays, NpzFile):
        return arrays[key].shape, arrays[key].dtype
    with arrays.zip.open(f"{key}.npy") as stream:
        is_version_1 = npy.read_magic(stream)[0] == 1
        shape, _, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(stream)
    return shape, dtype
