"""Post-training outputs of a run: baselines, interval calibration, the event detector and plots."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from hierloss.data import ClipData
from hierloss.lightning import HierLossModule
from hierloss.results.constant_baseline import ConstantBaseline, Constants, fit_constants, save_constants
from hierloss.results.evaluation import score_batches
from hierloss.results.events import evaluate_events, get_event_recordings
from hierloss.results.inference import Predictions, infer_batches, list_batches
from hierloss.results.intervals import calibrate_run
from hierloss.results.predictions import NO_FRAME_LABELS_WARNING
from hierloss.system.files import write_text_atomically
from hierloss.training.config import Config
from hierloss.training.loading import restore_run
from hierloss.training.run_directory import RunFile
from hierloss.training.run_record import read_run_checkpoint
from hierloss.training.split_check import check_validation_losses

logger = logging.getLogger(__name__)

_MAX_BASELINE_CLIPS = 4096
_MIN_VALIDATION_LABELS = 10


def write_report(
    run_directory: Path,
    config: Config,
    data: ClipData,
    checkpoint: str,
    history: Sequence[Mapping[str, float]],
    best_epoch: int,
    *,
    device: torch.device,
    is_first_fold: bool,
) -> dict[str, float]:
    """Write the output files for `checkpoint`, and return the label counts, baseline and event scores.

    The module is loaded again, unsharded, so that one rank can run it. Only the first fold is plotted.
    """
    module = restore_run(run_directory, checkpoint, config, data, keep_precision=True).module.to(device)
    constants = _fit_constant_baseline(module, config, data)
    save_constants(run_directory / RunFile.CONSTANTS, constants)
    scores: dict[str, float] = {}
    predictions: dict[str, Predictions] = {}
    for stage in ("test", "val"):
        if getattr(data, stage) is not None:
            baseline = ConstantBaseline(module.levels, constants, device)
            if (stage_predictions := _predict_stage(module, config, data, stage, baseline)) is not None:
                predictions[stage] = stage_predictions
            scores |= {f"{stage}/{key}": value for key, value in baseline.compute().items()}
    for level in module.levels:
        if 0 < (label_count := scores.get(f"val/{level.name}/label_count", 0)) < _MIN_VALIDATION_LABELS:
            logger.warning(
                "The validation scores of level %r, which select best.ckpt, are from only %d label(s).",
                level.name,
                label_count,
            )

    detector = None
    if (source_data := data.get_source_data()) is not None:
        if predictions and not source_data.task.classes:
            calibration = calibrate_run(module, source_data, predictions.get("val") or predictions["test"])
            text = json.dumps({"checkpoint": checkpoint} | calibration)
            write_text_atomically(run_directory / RunFile.CALIBRATION, text + "\n")
        if predictions and config["baselines"]:
            from hierloss.results.tree_baseline import score_trees  # scikit-learn is slow to import.

            stage = next(iter(predictions))
            tree_scores = score_trees(source_data, getattr(data, stage), predictions[stage])
            scores |= {f"{stage}/{key}": value for key, value in tree_scores.items()}
        if get_event_recordings(source_data.task, source_data.source) is not None:
            detector, event_scores = evaluate_events(module, source_data, list(predictions.values()))
            write_text_atomically(run_directory / RunFile.DETECTOR, json.dumps(asdict(detector)) + "\n")
            scores |= event_scores
        train_rows = source_data.source.layout.select_windows(source_data.parts["train"], None)
        frame_label = source_data.used_labels.get("frame")
        if is_first_fold and (frame_label is None or not frame_label.labelled_mask[train_rows].any()):
            logger.warning(NO_FRAME_LABELS_WARNING)
    if is_first_fold and config["plots"]:
        from hierloss.results.plots import plot_run  # matplotlib is slow to import.

        plot_directory = RunFile.PLOTS.get_directory(run_directory)
        plot_run(plot_directory, history, best_epoch, module, data, predictions, detector)
    return scores


def check_stored_validation(run_directory: Path, config: Config, data: ClipData) -> None:
    """Verify the split of a checkpoint that has no split fingerprint, by recomputing its validation losses.

    `splits.csv` cannot do this for the folds of an ensemble, and format 1 has no such file.
    """
    path = RunFile.CHECKPOINTS.get_directory(run_directory) / "best.ckpt"
    if (source_data := data.get_source_data()) is None or data.val is None or not path.exists():
        return
    if (run_directory / RunFile.SPLITS).exists() and not source_data.cross_fitted:
        return
    checkpoint = read_run_checkpoint(path)
    history = checkpoint["run"]["history"]
    if "split" in checkpoint["run"] or not history or history[-1]["step"] != checkpoint["global_step"]:
        return
    if not (batches := _list_scored_batches(config, data, "val")):
        return
    module = restore_run(run_directory, "best", config, data, keep_precision=True).module
    scores = score_batches(module, infer_batches(module, data.val, batches=batches), {})
    losses = {f"val/{key}": value for key, value in scores.items() if key.endswith("/loss")}
    tolerance = 0.05 if "16" in str(config["trainer"].get("precision")) else 1e-3
    check_validation_losses(losses, history[-1], path, tolerance)


def _fit_constant_baseline(module: HierLossModule, config: Config, data: ClipData) -> Constants:
    source_data = data.get_source_data()
    clips = data.train if source_data is None else source_data.train_dataset
    step = math.ceil(len(clips) / _MAX_BASELINE_CLIPS)
    outputs = infer_batches(
        module, clips, batches=list_batches(clips, config["loader"]["batch_size"])[::step]
    )
    return fit_constants(module.levels, (batch.evaluate_levels() for batch in outputs))


def _predict_stage(
    module: HierLossModule, config: Config, data: ClipData, stage: str, baseline: ConstantBaseline
) -> Predictions | None:
    """Update `baseline` with the clips that the trainer scores. For a source, return all predictions."""
    clips = getattr(data, stage)
    scored_batches = _list_scored_batches(config, data, stage)
    if (source_data := data.get_source_data()) is None:
        for batch in infer_batches(module, clips, batches=scored_batches):
            baseline.update(batch.evaluate_levels())
        return None
    is_scored = np.zeros(len(clips), bool)
    for indices in scored_batches:
        is_scored[indices] = True
    predictions = Predictions(source_data.task, source_data.source.layout)
    for batch in infer_batches(module, clips, config["loader"]["batch_size"], source=source_data.source):
        predictions.add_batch(batch, clips.clips)
        if is_scored[batch.indices].all():
            baseline.update(batch.evaluate_levels())
    return predictions


def _list_scored_batches(config: Config, data: ClipData, stage: str) -> list[np.ndarray]:
    """Return the batches of all ranks that the trainer evaluates in `stage`."""
    batches = list_batches(getattr(data, stage), config["loader"]["batch_size"])
    limit = config["trainer"].get(f"limit_{stage}_batches")
    return batches[: int(limit * len(batches)) if type(limit) is float else limit]
