"""A trained run, with prediction and evaluation on new data."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl
import torch
from torch import nn

from hierloss.data.evaluation_labels import LabelOptions, read_evaluation_labels
from hierloss.data.options import check_count
from hierloss.data.source import LabelledSource
from hierloss.data.stored import StoredData
from hierloss.data.tasks import Task
from hierloss.errors import InputError
from hierloss.lightning import HierLossModule
from hierloss.results.constant_baseline import load_constants
from hierloss.results.dataset_predictions import predict_dataset
from hierloss.results.evaluation import drop_undefined_scores, score_batches, score_source
from hierloss.results.events import Detector
from hierloss.results.frame_model import FrameModel
from hierloss.results.inference import DEFAULT_BATCH_SIZE, infer_batches, predict_clips
from hierloss.results.intervals import Intervals
from hierloss.results.predictions import TableBuilder
from hierloss.training.config import Config, is_double_precision
from hierloss.training.factories import get_data_class
from hierloss.training.migration import migrate_calibration
from hierloss.training.run_directory import RunFile, read_metrics
from hierloss.training.user_data import resolve_user_clips


@dataclass(frozen=True)
class Run:
    """A trained run.

    Attributes:
        module: The model and its levels, on the CPU and in eval mode. Call it on a `hierloss.Clips`.
        config: The resolved config.
        data_state: The state that the data fitted on the training clips, such as scaling and categories.
        checkpoint: The file that the weights were loaded from.
        takes_scaled_input: For a run on arrays, whether `module` takes scaled frames, and not raw ones.
    """

    module: HierLossModule
    config: Config
    data_state: dict[str, Any]
    checkpoint: Path
    takes_scaled_input: bool = False

    @property
    def directory(self) -> Path:
        """The run directory."""
        return self.checkpoint.parents[1]

    @property
    def metrics(self) -> dict[str, float]:
        """The contents of the run's `metrics.json`."""
        return read_metrics(self.directory)

    def predict(
        self,
        data: Any = None,
        *,
        totals: Any = None,
        interval: float | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        device: str | torch.device | None = None,
        **options: Any,
    ) -> dict[str, pl.DataFrame]:
        """Return the tables that `hierloss-predict` writes, by level name.

        Args:
            data: A path. For a run on tables, also a polars or pandas data frame. For a run on arrays, also
                a clip's frames, a dict of its arrays, or a list of either. For a user-defined data set,
                a data set of clips, or None to construct the run's again with `options` as new arguments.
            totals: Known totals to split: a path, a data frame, or a dict of the command's `totals` options.
            interval: The coverage probability of the `lower_` and `upper_` columns, such as 0.9.
            batch_size: The number of clips per batch.
            device: The device that runs the model. The default is the current device of `module`.
            options: The command's `data` options, such as `day_first`.
        """
        check_count("batch_size", batch_size)
        if (stored := self._stored_data) is None:
            if totals is not None or interval is not None:
                raise InputError("totals and interval need a run on tables, arrays, audio or video.")
            clips = resolve_user_clips(self.config, self.data_state, data, options)
            with self._use_device(device):
                return predict_dataset(self.module, clips, batch_size)
        intervals = None if interval is None else self._load_intervals(stored.task, interval)
        source = _open_source(stored, data, options)
        dataset = stored.create_dataset(source, scaled=self.takes_scaled_input)
        with self._use_device(device):
            predictions = predict_clips(self.module, stored.task, source, dataset, batch_size)
        if not isinstance(totals, Mapping | None):
            totals = {"path": totals}
        return TableBuilder(stored, source, predictions, intervals).build_tables(
            totals, self._load_detector()
        )

    def evaluate(
        self,
        data: Any = None,
        *,
        batch_size: int = DEFAULT_BATCH_SIZE,
        device: str | torch.device | None = None,
        **options: Any,
    ) -> dict[str, float]:
        """Return the scores on every labelled row of `data`, with the `test/` keys of `metrics`.

        The scaling, the classes, the event detector and the constant baseline are the run's. Nothing is
        fitted, and no label file of the training run is read.

        Args:
            data: The inputs, as for `predict`, with any labels that training read from its main files.
            batch_size: The number of clips per batch.
            device: The device that runs the model. The default is the current device of `module`.
            options: The `data` options of `predict`, and those that locate labels: `target`, `target_path`,
                `events` and `coarse`, as in `coarse={"clip": {"path": days}}`.

        Raises:
            InputError: There is no label, or a label has a class that the run does not have.
        """
        check_count("batch_size", batch_size)
        constants_path = self.directory / RunFile.CONSTANTS
        constants = load_constants(constants_path) if constants_path.is_file() else {}
        if (stored := self._stored_data) is None:
            clips = resolve_user_clips(self.config, self.data_state, data, options, is_evaluation=True)
            with self._use_device(device):
                scores = score_batches(self.module, infer_batches(self.module, clips, batch_size), constants)
        else:
            label_options = LabelOptions(
                options.pop("target", None),
                options.get("target_path"),
                options.pop("events", None),
                options.pop("coarse", None),
            )
            source = _open_source(stored, data, options)
            labels = read_evaluation_labels(
                source, stored, self.config["data"].get("coarse") or {}, label_options
            )
            with self._use_device(device):
                scores = score_source(
                    self.module,
                    stored.task,
                    source,
                    stored.create_dataset(source, scaled=self.takes_scaled_input),
                    labels,
                    constants=constants,
                    detector=self._load_detector(),
                    batch_size=batch_size,
                )
        return drop_undefined_scores({f"test/{key}": value for key, value in scores.items()})

    def frame_model(self) -> nn.Module:
        """Return a plain module from raw frames to their values in data units, for `torch.export`."""
        engine = self.module.engine
        model = engine.teacher if engine.config.use_teacher and engine.teacher is not None else engine.model
        if (stored := self._stored_data) is None:
            return FrameModel(model, None, None, engine.config.temporal).eval()
        return FrameModel(
            model, stored.task, stored.create_feature_extractor(), engine.config.temporal
        ).eval()

    @cached_property
    def _stored_data(self) -> StoredData | None:
        return StoredData.from_run(get_data_class(self.config), self.data_state)

    @contextmanager
    def _use_device(self, device: str | torch.device | None) -> Iterator[None]:
        """Temporarily move `module` to `device`, and cast it to float64 if it was trained in float64."""
        original_device = self.module.device
        is_double = is_double_precision(self.config)
        needs_cast = is_double and self.module.dtype == torch.float32
        try:
            try:
                self.module.to(original_device if device is None else device)
            except (RuntimeError, AssertionError, TypeError) as error:
                raise InputError(f"device={device} cannot be used: {error}") from error
            if needs_cast:
                self.module.double()
            yield
        finally:
            if needs_cast:
                self.module.float()
            self.module.to(original_device)

    def _load_detector(self) -> Detector:
        path = self.directory / RunFile.DETECTOR
        return Detector(**json.loads(path.read_text(encoding="utf-8"))) if path.is_file() else Detector()

    def _load_intervals(self, task: Task, coverage: float) -> Intervals:
        path = self.directory / RunFile.CALIBRATION
        if task.classes:
            return Intervals(task, {}, coverage)
        if not path.is_file():
            raise InputError(
                f"interval needs {path}, which a run with validation or test clips writes as it ends. "
                f"If this run has such clips, finish it with hierloss-train resume={path.parent}."
            )
        calibration = migrate_calibration(json.loads(path.read_text(encoding="utf-8")), self.data_state)
        if (checkpoint := calibration.pop("checkpoint")) != self.checkpoint.stem:
            raise InputError(f"interval is calibrated only for checkpoint={checkpoint}.")
        return Intervals(task, coverage=coverage, **calibration)


def _open_source(stored: StoredData, data: Any, options: Mapping[str, Any]) -> LabelledSource:
    if data is None:
        raise InputError("data.path must name the new files.")
    return stored.open_source(data, **options)
