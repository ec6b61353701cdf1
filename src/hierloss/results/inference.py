"""The inference loop, which runs the model once per batch and derives all results from that call."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from hierloss.core.clips import Clips
from hierloss.core.collation import collate
from hierloss.core.level import Level
from hierloss.core.rows import map_tensors
from hierloss.data.base import ClipSet
from hierloss.data.clip_datasets import ClipDataset
from hierloss.data.layout import Layout
from hierloss.data.loader import ClipLoader
from hierloss.data.source import LabelledSource
from hierloss.data.tasks import Task
from hierloss.engine import Engine, EngineConfig
from hierloss.results.chunked_inference import infer_in_chunks

if TYPE_CHECKING:
    from hierloss.engine import EvaluationResult
    from hierloss.lightning import HierLossModule

DEFAULT_BATCH_SIZE = 64


@dataclass(frozen=True)
class BatchOutputs:
    """The result of the model on one batch.

    Attributes:
        indices: The data set index of each clip.
        clips: The batch, whose `frames` are replaced by each level's `[B, T, ...]` values before pooling.
        head: An engine without a model, which pools and scores those values.
    """

    indices: np.ndarray
    clips: Clips
    head: Engine

    @property
    def mask(self) -> np.ndarray:
        """`[B, T]`, true for the outputs that are not padding."""
        assert self.clips.mask is not None
        return self.clips.mask.numpy(force=True)

    def get_frame_values(self, level_name: str) -> Tensor:
        assert isinstance(self.clips.frames, Mapping)
        return self.clips.frames[level_name]

    def pool_levels(self) -> dict[str, Tensor]:
        """Return each level's predictions, in the shape of its targets."""
        return self.head.predict(self.clips)

    def evaluate_levels(self) -> dict[str, EvaluationResult]:
        """Return the predictions, targets and loss of each level's labelled rows."""
        return self.head.evaluate(self.clips)


@dataclass
class Predictions:
    """Predictions for a source's clips, in data units. They are NaN for the clips that were not added.

    Attributes:
        task: The task that decodes the model's outputs.
        layout: The source's layout.
        frames: `[row_count, task.width]`.
        pooled: `[window_count, task.width]` for each coarse level.
    """

    task: Task
    layout: Layout

    def __post_init__(self) -> None:
        self.frames = np.full((len(self.layout.position), self.task.width), np.nan)
        self.pooled = {
            name: np.full((self.layout.get_window_bounds(target.span)[-1], self.task.width), np.nan)
            for name, target in self.task.targets.items()
            if target.span is not None
        }
        self._window_counts = {
            name: np.diff(self.layout.get_window_bounds(self.task.targets[name].span)) for name in self.pooled
        }

    def get_level(self, name: str) -> np.ndarray:
        return self.pooled.get(name, self.frames)

    def add_batch(self, batch: BatchOutputs, clip_indices: np.ndarray) -> None:
        """Store `batch`. `clip_indices` has the layout's index for each clip of the batch's data set."""
        clips = clip_indices[batch.indices]
        finest_name = next(iter(self.task.targets))
        values = batch.get_frame_values(finest_name).cpu()[torch.from_numpy(batch.mask)]
        self.frames[self.layout.select_windows(clips, None)] = self._decode_values(finest_name, values)
        if not self.pooled:
            return
        values_by_level = batch.pool_levels()
        for name, predictions in self.pooled.items():
            span = self.task.targets[name].span
            values = values_by_level[name].cpu()
            if span != "clip":
                is_window = np.arange(values.shape[1]) < self._window_counts[name][clips, None]
                values = values[torch.from_numpy(is_window)]
            predictions[self.layout.select_windows(clips, span)] = self._decode_values(name, values)

    def _decode_values(self, level_name: str, values: Tensor) -> np.ndarray:
        return self.task.decode(level_name, values.double()).numpy()


def infer_batches(
    module: HierLossModule,
    clips: ClipSet,
    batch_size: int = DEFAULT_BATCH_SIZE,
    *,
    source: LabelledSource | None = None,
    batches: Sequence[np.ndarray] | None = None,
    extra_levels: Sequence[Level] = (),
) -> Iterator[BatchOutputs]:
    """Run the model of `module` on `clips`. A batch whose frames are all masked is skipped.

    Args:
        module: The trained module, on the device that it should run on.
        clips: The data set.
        batch_size: The maximum number of clips or chunks in a model call.
        source: The source of `clips`. If it has recordings, they are processed in chunks.
        batches: The indices of each batch of whole clips. The default is `list_batches(clips, batch_size)`.
        extra_levels: Further levels to score, whose readouts take the frame values by level name.
    """
    levels = [_create_head_level(level) for level in get_predicted_levels(module)]
    head = Engine(
        EngineConfig(_Identity().to(module.device), torch.optim.SGD, [*levels, *extra_levels], "joint")
    )
    run_model = partial(_run_model, module, [level.name for level in levels])
    recordings = None if source is None else source.get_recordings()
    outputs: Iterator[tuple[Any, Clips | None]]
    if recordings is not None and isinstance(clips, ClipDataset):
        outputs = infer_in_chunks(
            run_model, recordings, clips, batch_size, temporal=module.engine.config.temporal
        )
    else:
        outputs = (
            (indices, run_model([clips[index] for index in indices.tolist()]))
            for indices in (list_batches(clips, batch_size) if batches is None else batches)
        )
    for indices, values in outputs:
        if values is not None:
            yield BatchOutputs(indices, values, head)


def predict_clips(
    module: HierLossModule,
    task: Task,
    source: LabelledSource,
    clips: ClipDataset,
    batch_size: int = DEFAULT_BATCH_SIZE,
) -> Predictions:
    """Return the predictions for `clips`, which is a data set of clips of `source`."""
    predictions = Predictions(task, source.layout)
    for batch in infer_batches(module, clips, batch_size, source=source):
        predictions.add_batch(batch, clips.clips)
    return predictions


def list_batches(clips: ClipSet, batch_size: int) -> list[np.ndarray]:
    """Return the clip indices of each batch of an unshuffled `ClipLoader`, over all ranks."""
    return ClipLoader(clips, batch_size=batch_size).sampler.global_sampler.sample_batches(0)


def get_predicted_levels(module: HierLossModule) -> list[Level]:
    """Return the levels that take their targets from the batch, or all levels if none does."""
    levels: list[Any] = list(module.levels)
    return [level for level in levels if level.target == "batch"] or levels


class _Identity(nn.Identity):
    """An identity with an empty parameter, from which the engine reads the device."""

    def __init__(self) -> None:
        super().__init__()
        self.device_marker = nn.Parameter(torch.empty(0))


def _create_head_level(level: Level) -> Level:
    """Return a level that pools and scores like `level`, and reads the result of its readout by name."""
    return Level(
        level.name,
        level.loss,
        aggregate=level.aggregate,
        span=level.span,
        readout=level.name,
        metrics=level.metrics,
        align=level.align,
    )


def _run_model(
    module: HierLossModule, level_names: list[str], items: Sequence[Mapping[str, Any]]
) -> Clips | None:
    """Collate `items`, and return them with the frame values of `level_names` in place of the frames.

    Return None if all frames are masked.
    """
    batch = collate(items)
    if module.dtype == torch.float64:
        batch.frames = map_tensors(
            lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, batch.frames
        )
    assert batch.mask is not None
    stride = module.engine.config.stride
    if not (mask := batch.mask[:, ::stride]).any():
        return None
    values = module(batch, frames=True)
    item_lengths = {
        name: [(math.ceil(frame_count / stride), target_length) for frame_count, target_length in lengths]
        for name, lengths in (batch.item_lengths or {}).items()
    }
    frames = {name: values[name] for name in level_names}
    return replace(batch, frames=frames, mask=mask, item_lengths=item_lengths)
