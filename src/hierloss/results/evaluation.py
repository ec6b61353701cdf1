"""Score a trained module on labelled clips, without fitting anything."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from hierloss.core.level import Level
from hierloss.data.clip_datasets import ClipDataset
from hierloss.data.labels import Label
from hierloss.data.source import LabelledSource
from hierloss.data.tasks import Target, Task
from hierloss.errors import InputError
from hierloss.lightning.evaluation import ScoreAccumulator
from hierloss.results.constant_baseline import ConstantBaseline, Constants
from hierloss.results.events import Detector, get_event_recordings, score_events
from hierloss.results.inference import BatchOutputs, Predictions, infer_batches
from hierloss.results.reconciliation import score_reconciliation

if TYPE_CHECKING:
    from hierloss.lightning import HierLossModule

logger = logging.getLogger(__name__)

_FRAME_FORMS = {"regression": "value", "proportion": "value", "count": "count", "multiclass": "class"}
_MIN_PROBABILITY = 1e-15


def score_batches(
    module: HierLossModule,
    batches: Iterable[BatchOutputs],
    constants: Constants,
    extra_levels: Sequence[Level] = (),
) -> dict[str, float]:
    """Return the losses, metrics, label counts and scores of `constants`, with keys such as `frame/mae`."""
    levels: list[Any] = [*module.levels, *extra_levels]
    accumulator = ScoreAccumulator(levels, module.device, all_ranks=False)
    baseline = ConstantBaseline(levels, constants, module.device)
    for batch in batches:
        results = batch.evaluate_levels()
        accumulator.update(results)
        baseline.update(results)
    if not baseline.label_counts:
        names = [level.name for level in levels if level.target == "batch"]
        raise InputError(
            f"No label was found: no clip has a labelled entry in targets for a level of {names}."
        )
    return {key: float(value) for key, value in accumulator.compute().items()} | baseline.compute()


def score_source(
    module: HierLossModule,
    task: Task,
    source: LabelledSource,
    dataset: ClipDataset,
    labels: Mapping[str, Label],
    *,
    constants: Constants,
    detector: Detector,
    batch_size: int,
) -> dict[str, float]:
    """Return `score_batches` for the labelled clips of `source`, with the event and reconciliation scores.

    `dataset` provides the inputs. If `task` has no frame level, frame `labels` are scored by an extra level.
    """
    label_task = task
    extra_levels = []
    if "frame" in labels and "frame" not in task.targets:
        target = Target(labels["frame"].columns, _FRAME_FORMS.get(task.kind, "flag"), None, None, 1.0)
        label_task = replace(task, targets=task.targets | {"frame": target})
        arguments: dict[str, Any] = label_task.build_levels()["frame"] | {
            "readout": partial(_read_frame_values, task)
        }
        extra_levels.append(Level("frame", weight=0, **arguments))

    layout = source.layout
    labelled_clips = [layout.get_window_clips(label.span)[label.labelled_mask] for label in labels.values()]
    targets = {name: (label_task.encode(name, label.values), label.span) for name, label in labels.items()}
    clips = ClipDataset(layout, dataset.read_input, np.unique(np.concatenate(labelled_clips)), targets)
    predictions = Predictions(task, layout)

    def store_batch(batch: BatchOutputs) -> BatchOutputs:
        predictions.add_batch(batch, clips.clips)
        return batch

    batches = infer_batches(module, clips, batch_size, source=source, extra_levels=extra_levels)
    scores = score_batches(module, map(store_batch, batches), constants, extra_levels)
    if (recordings := get_event_recordings(task, source)) is not None:
        scores |= score_events(detector, task, recordings, predictions.frames, clips.clips)
    return scores | score_reconciliation(predictions, labels)


def drop_undefined_scores(scores: Mapping[str, float]) -> dict[str, float]:
    """Return `scores` without the metrics that are NaN, such as the AUROC of one class. Losses are kept."""
    undefined_keys = [key for key, value in scores.items() if math.isnan(value) and not key.endswith("/loss")]
    if undefined_keys:
        logger.warning("Undefined on these clips, and omitted: %s.", ", ".join(undefined_keys))
    return {key: value for key, value in scores.items() if key not in undefined_keys}


def _read_frame_values(task: Task, values_by_level: Mapping[str, Tensor]) -> Tensor:
    """Convert the finest level's frame values to the input of a frame loss: logits or scaled numbers."""
    name = next(iter(task.targets))
    values = task.decode(name, values_by_level[name].double())
    if task.kind == "multiclass":
        values = values.clamp_min(_MIN_PROBABILITY).log()
    elif task.classes:
        values = values.logit(_MIN_PROBABILITY)
    else:
        values = (values - values.new_tensor(task.centre)) / values.new_tensor(task.scale)
    return values.to(values_by_level[name].dtype)
