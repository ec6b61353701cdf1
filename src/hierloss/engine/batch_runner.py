"""`BatchRunner`, which plans a batch, builds its executor, and rolls the batch back after an error."""

import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hierloss.core import torch_internals
from hierloss.core.groups import FloatArray
from hierloss.engine.backend_interface import BackendCompiler
from hierloss.engine.check.batch import ValidatedBatch
from hierloss.engine.config import EngineConfig
from hierloss.engine.executor import StepExecutor
from hierloss.engine.fsdp import ShardedEagerBackend
from hierloss.engine.gradient.backend import Backend, BatchContext, FusedBackend
from hierloss.engine.gradient.eager import EagerBackend, EagerCache
from hierloss.engine.gradient.memory import get_default_budget
from hierloss.engine.gradient.objective import Objective
from hierloss.engine.gradient.parameters import ParameterSet
from hierloss.engine.plan.planner import Planner
from hierloss.engine.plan.policy import Recompute
from hierloss.engine.plan.schedule import Window
from hierloss.engine.state import TrainingState
from hierloss.engine.state_snapshot import BufferSnapshot
from hierloss.engine.update.accumulator import GradientAccumulator
from hierloss.engine.update.combine import sum_gradients
from hierloss.engine.update.distributed import Communicator
from hierloss.engine.update.report import LossReport, NonFiniteGradientInterrupt
from hierloss.engine.update.updater import Updater
from hierloss.errors import NonFiniteError

_NULL_CONTEXT = nullcontext()


class GlobalBatchInfo(NamedTuple):
    """The properties of a batch on which all ranks have agreed."""

    label_counts: FloatArray | None  # The result of `count_labels` summed over ranks. None for one process.
    is_new_signature: bool  # Whether any rank has not yet trained on a batch with its signature.


class BatchResult(NamedTuple):
    losses: dict[str, Tensor]  # The mean loss of each labelled level, over all ranks.
    poll_result: bool  # Whether `poll` returned True on any rank.


class BatchRunner:
    """Runs validated batches, and keeps the backends' caches between them."""

    def __init__(
        self, config: EngineConfig, state: TrainingState, planner: Planner, communicator: Communicator
    ) -> None:
        self._config = config
        self._state = state
        self._planner = planner
        self._communicator = communicator
        self._eager_cache = EagerCache()

    def __getstate__(self) -> dict[str, Any]:
        attributes = vars(self) | {"_eager_cache": EagerCache()}
        attributes.pop("_compiler", None)  # Kernels cannot be pickled.
        return attributes

    def get_compiler(self) -> BackendCompiler | None:
        """Return the compiler, or None if `compile` is False or the compiler cannot be loaded."""
        return self._compiler if self._config.compile else None

    def run_batch(
        self,
        batch: ValidatedBatch,
        info: GlobalBatchInfo,
        accumulator: GradientAccumulator | None,
        poll: Callable[[], bool] | None = None,
    ) -> BatchResult:
        """Plan `batch` and run its steps. With an `accumulator`, add the gradients to it and do not step."""
        state = self._state
        runner = batch.runner
        parameters = batch.parameters
        plan = self._planner.get_plan(
            runner.batch,
            batch.labels,
            batch.level_weights,
            info.label_counts,
            runner.grouping_type,
            runner.max_rows_per_call,
        )
        objective = self._create_objective(
            batch.level_weights, separates_levels=bool(accumulator or state.combiner)
        )
        objective.set_labels(batch.labels, plan.label_counts, info.label_counts)
        context = BatchContext(plan, runner, objective, parameters, state.optimizer_set.scaler)
        updater = self._create_updater(
            parameters, objective, runner.batch.device, self._communicator, accumulator
        )
        if self._eager_cache.graph_signature != batch.graph_signature:
            self._eager_cache = EagerCache(batch.graph_signature)

        # A wrong shape or a loss without a gradient may raise only after earlier steps have run.
        checkpoint = state.create_checkpoint(parameters) if info.is_new_signature else None
        running_statistics = BufferSnapshot(runner.modules) if runner.batch_norms else None
        parameters.clear_gradients()
        torch.clear_autocast_cache()
        try:
            # On a GPU, passing a small backward pass to another thread takes longer than running it.
            with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False), parameters.hooks:
                self._run_steps(context, updater, info.is_new_signature)
            totals = updater.report.get_totals()
            poll_result = bool(poll and poll())
            if self._communicator.world_size > 1:
                roots: list[nn.Module] = [state.model, *state.levels]
                frame_count = int(runner.batch.mask.sum())
                *totals, poll_count = self._communicator.reduce_losses_and_buffers(
                    [*totals, poll_result], roots, frame_count
                )
                poll_result = poll_count > 0
            return BatchResult(updater.report.get_mean_losses(totals), poll_result)
        except Exception as error:
            # A non-finite gradient is never applied, but a NaN frame would remain in the running statistics.
            if snapshot := running_statistics if isinstance(error, NonFiniteError) else checkpoint:
                snapshot.restore_state()
            raise
        finally:
            parameters.clear_gradients()

    def apply_accumulated_gradients(self, communicator: Communicator) -> None:
        """Step on the gradients in the state's accumulator, and reset the accumulator."""
        state = self._state
        level_weights = [level.get_weight(state.batches_done - 1) for level in state.levels]
        objective = self._create_objective(level_weights, separates_levels=True)
        parameters = state.collect_parameters(torch_internals.get_modules(state.model))
        gradients, legacy_gradient = state.accumulator.get_gradients(
            parameters.trained, 1 / objective.rate_factors[0]
        )
        state.accumulator = GradientAccumulator(len(state.levels))
        updater = self._create_updater(
            parameters, objective, parameters.trained[0].device, communicator, None
        )
        window = Window(
            timescale=0,
            start=0,
            stop=0,
            label_counts=dict.fromkeys(range(len(state.levels)), 0),
            updates_weights=True,
            step_index=0,
            first_step_index=0,
            current_weights_index=0,
        )
        parameters.clear_gradients()
        with parameters.hooks, suppress(NonFiniteGradientInterrupt):
            summands = [updater.combine_gradients(window, gradients)] if gradients else []
            updater.step_optimizer(window, sum_gradients([*summands, legacy_gradient]))
        parameters.clear_gradients()
        updater.report.get_mean_losses(updater.report.get_totals())  # Raises if the gradient was not finite.

    def _run_steps(self, context: BatchContext, updater: Updater, is_new_signature: bool) -> None:
        runner = context.runner
        has_single_row_norms = bool(runner.batch_norms) and (
            context.plan.has_single_row_call or runner.is_temporal
        )
        eager_type = ShardedEagerBackend if runner.is_sharded else EagerBackend
        eager = eager_type(context, self._eager_cache, is_new_signature, has_single_row_norms)
        backend, fused_backend = self._select_backends(context, eager)
        executor = StepExecutor(
            context, backend, fused_backend, updater, self._state, self._get_window_budget(context)
        )

        retains_graphs = context.objective.separates_levels or not isinstance(self._planner.policy, Recompute)
        restore_setting = (
            torch_internals.disable_donated_buffers() if backend is eager and retains_graphs else None
        )
        try:
            with (
                runner.allow_single_rows() if has_single_row_norms else _NULL_CONTEXT,
                fused_backend.record_losses(updater.report) if fused_backend else _NULL_CONTEXT,
            ):
                executor.run_steps()
        except NonFiniteGradientInterrupt:
            pass  # The report has recorded the step, and raises `NonFiniteError` after the last message.
        finally:
            if restore_setting:
                restore_setting()

    def _select_backends(self, context: BatchContext, eager: Backend) -> tuple[Backend, FusedBackend | None]:
        if not (compiler := self.get_compiler()):
            return eager, None
        processes_gradients = (
            self._communicator.world_size > 1
            or self._config.accumulate > 1
            or context.scaler is not None
            or context.parameters.hooks.has_hooks
        )
        fusable_optimizers = [] if processes_gradients else self._state.optimizer_set.optimizers
        return compiler.select_backends(context, eager, fusable_optimizers, self._config.max_grad_norm)

    def _get_window_budget(self, context: BatchContext) -> float:
        """Return the bytes for one window. Each timescale but the finest may have one window open."""
        budget = self._config.memory_budget
        if budget is None:
            budget = get_default_budget(context.runner.batch.device, self._communicator.world_size)
        return min(budget, sys.maxsize) / max(1, len(self._planner.timescales) - 1)

    def _create_objective(self, level_weights: Sequence[float], separates_levels: bool) -> Objective:
        is_shared = self._state.optimizer_set.is_shared
        return Objective(
            self._state.levels, self._planner.timescales, level_weights, is_shared, separates_levels
        )

    def _create_updater(
        self,
        parameters: ParameterSet,
        objective: Objective,
        device: torch.device,
        communicator: Communicator,
        accumulator: GradientAccumulator | None,
    ) -> Updater:
        state = self._state
        report = LossReport(objective, device)
        max_norm = self._config.max_grad_norm
        return Updater(
            state.optimizer_set,
            parameters,
            objective,
            communicator,
            report,
            max_norm,
            state.combiner,
            accumulator,
        )

    @cached_property
    def _compiler(self) -> BackendCompiler | None:
        """The import takes seconds, and fails if torch has moved a private module that it needs."""
        try:
            from hierloss.compiled import Compiler

            return Compiler()
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            logging.getLogger("hierloss").warning("compile=True, but training runs eagerly: %s.", reason)
            return None
