"""`Engine`, on which `Loop` and `HierLossModule` are built."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hierloss.core import torch_internals
from hierloss.core.clips import Clips
from hierloss.engine import fsdp
from hierloss.engine.batch_runner import BatchResult, BatchRunner, GlobalBatchInfo
from hierloss.engine.check.batch import BatchValidator, ValidatedBatch, get_device
from hierloss.engine.check.model import check_model, warn_about_unshared_steps
from hierloss.engine.config import EngineConfig
from hierloss.engine.gradient.model_runner import ModelRunner
from hierloss.engine.inference import EvaluationResult, Inference, evaluation_mode
from hierloss.engine.plan.labels import check_target_sources
from hierloss.engine.plan.planner import Planner
from hierloss.engine.plan.policy import Joint
from hierloss.engine.plan.schedule import count_labels
from hierloss.engine.state import TrainingState
from hierloss.engine.teacher import augment_batch, create_teacher, move_teacher, update_ema
from hierloss.engine.update.accumulator import GradientAccumulator
from hierloss.engine.update.combine import Combiner
from hierloss.engine.update.distributed import Communicator
from hierloss.engine.update.optimizers import OptimizerSet, check_optimizer


class Engine:
    """Trains a model on batches of clips.

    The constructor validates the model against `config`. Call `setup` to build the optimizers, once the model
    is on its training device.
    """

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.model = config.model
        self.levels = nn.ModuleList(config.levels)
        self._planner = Planner(config.levels, config.get_policy())
        timescales = self._planner.timescales
        check_model(config, timescales)
        warn_about_unshared_steps(config, timescales)
        if isinstance(config.optimizer, Optimizer):
            check_optimizer(config.optimizer, config.model, config.levels)
        self.teacher: nn.Module | None = None
        if config.ema is not None:
            if fsdp.find_sharded_modules(config.model.modules()):
                raise fsdp.create_unsupported_error("ema")
            self.teacher = create_teacher(config.model)
        combiner = None if config.combine is None else Combiner(config.combine)
        self.state = TrainingState(config.model, config.levels, self.teacher, combiner)
        self._validator = BatchValidator(config, timescales[0])
        self._trained_signatures: set[Hashable] = set()

    def setup(self, scaler: GradScaler | None = None) -> None:
        """Build the optimizers and schedulers. The next step starts by broadcasting the weights of rank 0."""
        config = self.config
        device = self._get_device()
        if any(tensor.device != device for tensor in (*self.levels.parameters(), *self.levels.buffers())):
            self.levels.to(device)
        if any(parameter.dtype == torch.float64 for parameter in self.model.parameters()):
            for level in config.levels:
                if level.learns_weight:
                    level.log_variance.data = level.log_variance.data.double()
        timescale_count = len(self._planner.timescales)
        self.state.optimizer_set = OptimizerSet(
            self.model, config.levels, timescale_count, config.optimizer, config.scheduler, scaler
        )
        self.state.accumulator = GradientAccumulator(len(config.levels))
        self._communicator = Communicator(flag_count=timescale_count)
        self._batch_runner = BatchRunner(config, self.state, self._planner, self._communicator)

    def step(self, batch: Clips) -> dict[str, Tensor]:
        """Train on `batch`. Return the mean loss over all ranks of each level that has labels."""
        return self.train_batch(batch).losses

    def train_batch(self, batch: Clips, poll: Callable[[], bool] | None = None) -> BatchResult:
        """Train on `batch` like `step`.

        `poll` is called after the last step, and its result is combined over ranks in the message that sums
        the losses. This avoids a separate collective in the caller.
        """
        config = self.config
        state = self.state
        validated, info = self._validate_batch(batch)
        result = self._batch_runner.run_batch(
            validated, info, state.accumulator if config.accumulate > 1 else None, poll
        )

        self._trained_signatures.add(validated.batch_signature)
        state.batches_done += 1
        if config.accumulate > 1:
            state.accumulator.batch_count += 1
            if state.accumulator.batch_count >= config.accumulate:
                self.flush()
        if self.teacher is not None and config.ema is not None:
            update_ema(self.teacher, self.model, config.ema)
        state.optimizer_set.step_batch_schedulers()
        return result

    def flush(self) -> None:
        """Step on the batches that have been accumulated since the last step, if there are any."""
        if self.state.accumulator.batch_count:
            # The gradients are already summed over ranks, so only a combiner needs to communicate.
            communicator = self._start_communication() if self.state.combiner else Communicator(flag_count=0)
            self._batch_runner.apply_accumulated_gradients(communicator)

    def predict(self, batch: Clips, *, frames: bool = False) -> dict[str, Tensor]:
        """Return the predictions of each level, in the shape of its targets and with zeros at padding.

        `batch` needs no targets. With `frames=True`, return each level's values `[B, T, ...]` before pooling.
        """
        model = self._get_inference_model()
        with evaluation_mode([model, self.levels]):
            return Inference(self._validator.create_runner(batch, model), self.config.levels).predict_levels(
                frames
            )

    def evaluate(self, batch: Clips) -> dict[str, EvaluationResult]:
        """Return the predictions, targets and loss of each level's labelled rows on this rank."""
        model = self._get_inference_model()
        with evaluation_mode([model, self.levels]):
            runner = self._validator.create_runner(batch, model)
            labels = self._validator.read_labels(batch, runner)
            return Inference(runner, self.config.levels).evaluate_levels(labels)

    def compare_gradients(self, batch: Clips) -> dict[str, float]:
        """Return `<level>/gradient_norm` for each level, and `<level>/cosine/<other level>` for each pair.

        A level's gradient is that of `weight * loss` on all of `batch`, at the current weights. All ranks
        must call this method together. It does not change the training state.
        """
        levels = self.config.levels
        config = replace(self.config, max_grad_norm=None, compile=False)
        batch_runner = BatchRunner(config, self.state, Planner(levels, Joint()), self._start_communication())
        accumulator = GradientAccumulator(len(levels))
        parameters = self.state.collect_parameters(torch_internals.get_modules(self.model))
        checkpoint = self.state.create_checkpoint(parameters, timescale_count=0, extra_roots=[config.augment])
        try:
            batch_runner.run_batch(*self._validate_batch(batch), accumulator)
        finally:
            checkpoint.restore_state()
        scaler = self.state.optimizer_set.scaler
        factor = 1 / scaler.get_scale() if scaler else 1.0
        return accumulator.compare_levels(
            [level.name for level in levels], [*self.model.parameters()], factor
        )

    def step_schedulers(self, metric: float | Tensor) -> None:
        """Step the schedulers that need a validation `metric`, such as `ReduceLROnPlateau`."""
        for scheduler in self.state.optimizer_set.plateau_schedulers:
            scheduler.step(float(metric))

    def weights(self) -> dict[str, float]:
        """Return the weight of each level for the next batch. A learned weight is `exp(-s)`."""
        return {
            level.name: math.exp(-level.log_variance.item())
            if level.learns_weight
            else level.get_weight(self.batches_done)
            for level in self.config.levels
        }

    @property
    def optimizers(self) -> list[Optimizer]:
        """The shared optimizer, or the optimizer of each timescale, shortest span first."""
        return self.state.optimizer_set.optimizers

    @property
    def schedulers(self) -> list[LRScheduler]:
        return self.state.optimizer_set.schedulers

    @property
    def batches_done(self) -> int:
        """The number of completed batches, which is the argument of the levels' weight functions."""
        return self.state.batches_done

    @batches_done.setter
    def batches_done(self, count: int) -> None:
        self.state.batches_done = count

    def _validate_batch(self, clips: Clips) -> tuple[ValidatedBatch, GlobalBatchInfo]:
        """Validate `clips`, and sum its label counts over ranks. An error raises on all ranks."""
        communicator = self._start_communication()
        is_first_batch = not self._trained_signatures
        if communicator.world_size == 1:
            is_single_step = isinstance(self._planner.policy, Joint) and self.config.accumulate == 1
            batch = self._validator.validate_batch(
                *self._prepare_batch(clips), self.state, is_single_step, is_first_batch
            )
            return batch, GlobalBatchInfo(None, batch.batch_signature not in self._trained_signatures)

        with communicator.defer_errors():
            clips, runner = self._prepare_batch(clips)
        if is_first_batch:
            communicator.check_errors_before_probe()
        if not communicator.has_deferred_error:
            with communicator.defer_errors():
                batch = self._validator.validate_batch(clips, runner, self.state, False, is_first_batch)
        if communicator.has_deferred_error:  # This message carries the error flag, so it raises.
            communicator.reduce_label_counts(0, partial(count_labels, [None] * len(self.levels)), False)
        is_new_signature = batch.batch_signature not in self._trained_signatures
        count = partial(count_labels, batch.labels)
        return batch, GlobalBatchInfo(
            *communicator.reduce_label_counts(runner.batch.length, count, is_new_signature)
        )

    def _prepare_batch(self, clips: Clips) -> tuple[Clips, ModelRunner]:
        """Add the teacher's targets to `clips` and augment them. Return the result and its runner."""
        config = self.config
        runner = self._validator.create_runner(clips, self.model)
        if runner.is_sharded:
            fsdp.check_support(runner, config, self.state)
        check_target_sources(clips, config.levels)
        if self.teacher is None and config.augment is None:
            return clips, runner
        if clips.device != runner.batch.device:
            clips = clips.to(runner.batch.device)
        clips = augment_batch(clips, self._predict_teacher_targets(clips), config.augment)
        return clips, runner if config.augment is None else self._validator.create_runner(clips, self.model)

    def _predict_teacher_targets(self, clips: Clips) -> dict[str, Tensor]:
        if self.teacher is None:
            return {}
        move_teacher(self.teacher, self.model)
        levels = [level for level in self.config.levels if level.target == "teacher"]
        if not levels:
            return {}
        with evaluation_mode([self.teacher, *(module for level in levels for module in level.children())]):
            runner = self._validator.create_runner(clips, self.teacher)
            if not runner.batch.length:
                return {}
            compiler = self._batch_runner.get_compiler()
            kernel = compiler.get_teacher_kernel(runner) if compiler else None
            return Inference(runner, levels, kernel).predict_levels(before_pooling=False)

    def _start_communication(self) -> Communicator:
        communicator = self._communicator
        communicator.start_batch()
        if communicator.world_size > 1:
            roots = (
                [self.model, self.levels] if self.teacher is None else [self.model, self.levels, self.teacher]
            )
            communicator.synchronize_modules(self._get_device(), roots, self.optimizers)
        return communicator

    def _get_inference_model(self) -> nn.Module:
        if not self.config.use_teacher or self.teacher is None:
            return self.model
        move_teacher(self.teacher, self.model)
        return self.teacher

    def _get_device(self) -> torch.device:
        return get_device(torch_internals.get_modules(self.model), self.config.levels)
