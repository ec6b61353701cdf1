"""`BatchValidator`, which converts `Clips` to the inputs of the planning and gradient stages."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hierloss.core import rows, torch_internals
from hierloss.core.clips import Clips
from hierloss.core.level import Level
from hierloss.engine import fsdp
from hierloss.engine.check import probe
from hierloss.engine.check.model import check_look_ahead
from hierloss.engine.config import EngineConfig
from hierloss.engine.gradient.model_runner import ModelRunner, find_active_batch_norms
from hierloss.engine.gradient.parameters import ParameterSet
from hierloss.engine.gradient.temporal_runner import TemporalRunner
from hierloss.engine.plan.labels import LevelLabels, flatten_batch, read_labels
from hierloss.engine.plan.loss_inspection import LossInspector
from hierloss.engine.plan.schedule import Timescale
from hierloss.engine.state import TrainingState
from hierloss.errors import InputError


class ValidatedBatch(NamedTuple):
    """A batch that can be trained on.

    Attributes:
        runner: Calls the model on the batch's frames.
        parameters: The current parameters.
        labels: The labels of each level, or None.
        level_weights: The weight of each level.
        graph_signature: The properties that a call's graph depends on, other than its row count.
        batch_signature: `graph_signature`, and the shape, dtype and presence of each level's labels.
    """

    runner: ModelRunner
    parameters: ParameterSet
    labels: list[LevelLabels | None]
    level_weights: list[float]
    graph_signature: Hashable
    batch_signature: Hashable


def get_device(model_modules: Sequence[nn.Module], levels: Sequence[Level]) -> torch.device:
    """Return the device of the first parameter of the model or, if it has none, of `levels`."""
    parameters = torch_internals.get_direct_parameters(model_modules)
    parameters = parameters or [parameter for level in levels for parameter in level.parameters()]
    return parameters[0].device if parameters else torch.device("cpu")


class BatchValidator:
    """Validates batches, and caches the results of probes so that each runs once."""

    def __init__(self, config: EngineConfig, finest_timescale: Timescale) -> None:
        self._config = config
        self._finest_timescale = finest_timescale
        self._inspectors = [LossInspector(level) for level in config.levels]
        self._sample_predictions: dict[bool, dict[str, Tensor]] = {}  # By `model.training`.
        self._probed_signatures: set[Hashable] = set()
        self._padding_dependence: dict[object, bool] = {}  # By the types and modes of the modules.

    def __getstate__(self) -> dict[str, object]:
        inspectors = [LossInspector(level) for level in self._config.levels]
        return vars(self) | {
            "_inspectors": inspectors,
            "_probed_signatures": set(),
            "_padding_dependence": {},
        }

    def create_runner(self, clips: Clips, model: nn.Module) -> ModelRunner:
        """Return a runner that calls `model`, which is the model or its teacher, on `clips`."""
        config = self._config
        modules = torch_internals.get_modules(model)
        is_sharded = bool(fsdp.find_sharded_modules(modules))
        if is_sharded and config.temporal:
            raise fsdp.create_unsupported_error("a temporal model")
        batch = flatten_batch(clips, get_device(modules, config.levels), config.stride)
        if not config.temporal:
            return (fsdp.ShardedRunner if is_sharded else ModelRunner)(
                model, modules, batch, config.chunk_rows
            )

        runner = TemporalRunner(model, modules, batch, config.chunk_rows)
        if not batch.input_mask[:, : batch.input_length].all():
            key = (*[(type(module), module.training) for module in modules],)
            if key not in self._padding_dependence:
                takes_mask = runner.signature.mask_name is not None
                self._padding_dependence[key] = not takes_mask or probe.depends_on_padding(
                    runner, config.levels
                )
            runner.depends_on_padding = self._padding_dependence[key]
        return runner

    def read_labels(self, clips: Clips, runner: ModelRunner) -> list[LevelLabels | None]:
        """Return the labels of each level in `clips`, or None for a level without labels."""

        def sample_prediction(level: Level) -> Tensor | None:
            if not runner.batch.length and not runner.is_sharded:
                return None
            is_training = runner.model.training
            if is_training not in self._sample_predictions:
                self._sample_predictions[is_training] = probe.sample_predictions(runner, self._config.levels)
            return self._sample_predictions[is_training].get(level.name)

        if runner.is_sharded:  # All ranks must call the model, whether or not they need the sample.
            sample_prediction(self._config.levels[0])
        return read_labels(clips, runner.batch, self._inspectors, sample_prediction)

    def validate_batch(
        self,
        clips: Clips,
        runner: ModelRunner,
        state: TrainingState,
        is_single_step: bool,
        is_first_batch: bool,
    ) -> ValidatedBatch:
        """Validate `clips` and the model for training.

        Args:
            runner: The result of `create_runner` for `clips`.
            state: The training state.
            is_single_step: Whether one step takes exactly the rows of `clips`.
            is_first_batch: Whether no batch has been trained on yet.
        """
        batch = runner.batch
        levels = self._config.levels
        level_weights = [level.get_weight(state.batches_done) for level in levels]
        _check_readouts(levels)
        window = self._get_truncation_length(runner)
        frames = rows.get_tensors(batch.frames)
        type_signature = (*[(tensor.ndim, tensor.dtype) for tensor in frames], *map(type, runner.modules))
        probe_signature = (window, len(batch.mask) > 1, type_signature)
        needs_probe = (
            is_first_batch
            if runner.is_sharded
            else batch.length and probe_signature not in self._probed_signatures
        )
        if needs_probe:
            probe.check_independence(runner, levels, window)
            self._probed_signatures.add(probe_signature)

        labels = self.read_labels(clips, runner)
        parameters = state.collect_parameters(runner.modules)
        if not is_single_step:
            for inspector in self._inspectors:
                inspector.check_weights_known()
        graph_signature = (
            type_signature,
            torch.is_autocast_enabled(batch.device.type),
            *[tensor.shape[1:] for tensor in frames],
            *[module.training for module in runner.modules],
            *map(id, parameters.trained),
        )
        label_signatures = [
            level_labels
            and (
                level_labels.targets.shape[1:],
                level_labels.targets.dtype,
                np.count_nonzero(level_labels.mask) > 0,
            )
            for level_labels in labels
        ]
        batch_signature = (graph_signature, *map(bool, level_weights), *label_signatures)
        return ValidatedBatch(runner, parameters, labels, level_weights, graph_signature, batch_signature)

    def _get_truncation_length(self, runner: ModelRunner) -> int | None:
        """Return the length of a temporal model's windows, or None if one window covers the clips.

        Raise if the model is known not to support such windows.
        """
        if not runner.is_temporal:
            return None
        groups = self._finest_timescale.get_step_groups(runner.batch.length)
        if groups.group_count <= 1:
            return None
        check_look_ahead(runner.model, groups.max_size)
        if runner.depends_on_padding and runner.signature.has_state:
            # Report a likelier cause first.
            probe.check_independence(runner, self._config.levels, groups.max_size)
            raise InputError(
                f"Padding changes the outputs of {type(runner.model).__name__}, so ragged clips cannot be "
                "cut into windows. Exclude masked frames from its statistics, as in x[mask] = norm(x[mask]), "
                "or use policy='joint', which passes the clips of each length in a separate call."
            )
        return groups.max_size


def _check_readouts(levels: Sequence[Level]) -> None:
    for level in levels:
        if isinstance(level.readout, nn.Module) and find_active_batch_norms(level.readout.modules()):
            raise InputError(
                f"Level {level.name!r}: readout must work frame by frame, but it has a BatchNorm in training "
                "mode, which would get only the labelled rows. Move that head into the model, return a dict, "
                "and pass its key as the readout."
            )
