"""Inference on recordings in chunks, so that the activation memory does not grow with their length."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hierloss.core.clips import Clips
from hierloss.data.clip_datasets import ClipDataset
from hierloss.data.media.recordings import Recordings

_MAX_BATCH_ELEMENTS = 2**19

type _RunModel = Callable[[list[dict[str, Any]]], Any]


class _Chunk(NamedTuple):
    """Consecutive frames of item `item_index`. The rows outside `output_rows` are only context."""

    item_index: int
    frames: np.ndarray
    output_rows: slice


def infer_in_chunks(
    run_model: _RunModel, source: Recordings, clips: ClipDataset, batch_size: int, *, temporal: bool
) -> Iterator[tuple[np.ndarray, Clips]]:
    """Yield each index of `clips` with a batch of that clip's concatenated frame values and its targets.

    A `temporal` model gets a quarter of a chunk as context on each side.
    """
    margin = source.clip_row_count // 4 if temporal else 0
    outputs = _run_chunks(run_model, _iterate_chunks(source, clips.clips, margin), batch_size)
    for index, clip_outputs in itertools.groupby(outputs, lambda output: output[0]):
        row_count = int(clips.lengths[index])
        frames = _concatenate_values((values for _, values in clip_outputs), row_count)
        targets = {}
        for name, (values, span, bounds) in clips.targets.items():
            rows = torch.from_numpy(values[slice(*bounds[clips.clips[index] :][:2])])
            targets[name] = rows if span == "clip" else rows[None]
        yield np.array([index]), Clips(frames, targets, torch.ones(1, row_count, dtype=torch.bool))


def _iterate_chunks(source: Recordings, clip_indices: np.ndarray, margin: int) -> Iterator[_Chunk]:
    for item_index, clip in enumerate(clip_indices):
        row_count = int(source.layout.lengths[clip])
        chunk_count = max(round(row_count / source.clip_row_count), 1)
        bounds = (index * row_count // chunk_count for index in range(chunk_count + 1))
        for start, stop in itertools.pairwise(bounds):
            first_row = max(start - margin, 0)
            frames = source.read_rows(clip, first_row, min(stop + margin, row_count))
            yield _Chunk(item_index, frames, slice(start - first_row, stop - first_row))


def _run_chunks(
    run_model: _RunModel, chunks: Iterator[_Chunk], batch_size: int
) -> Iterator[tuple[int, dict[str, Tensor]]]:
    """Yield each chunk's item index, and the values of its output rows by level name."""
    for first_chunk in chunks:
        chunk_count = max(min(batch_size, _MAX_BATCH_ELEMENTS // first_chunk.frames.size), 1)
        batch = [first_chunk, *itertools.islice(chunks, chunk_count - 1)]
        outputs = run_model([{"frames": torch.from_numpy(chunk.frames)} for chunk in batch]).frames
        for index, chunk in enumerate(batch):
            yield (
                chunk.item_index,
                {name: values[index, chunk.output_rows] for name, values in outputs.items()},
            )


def _concatenate_values(chunk_values: Iterable[dict[str, Tensor]], row_count: int) -> dict[str, Tensor]:
    """Copy into preallocated `[1, row_count, ...]` tensors. Keeping each chunk would fragment the heap."""
    buffers: dict[str, Tensor] = {}
    start = 0
    for values_by_level in chunk_values:
        for name, values in values_by_level.items():
            if name not in buffers:
                buffers[name] = values.new_empty(1, row_count, *values.shape[1:])
            buffers[name][0, start : start + len(values)] = values
        start += len(values)
    return buffers
