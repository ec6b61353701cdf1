"""`StepExecutor`, which runs the steps of a plan. It alone decides when the weights change."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from hierloss.engine.gradient.activation_store import ActivationStore, VjpAccumulator, create_replay_error
from hierloss.engine.gradient.backend import Backend, BatchContext, FusedBackend, StepGradient
from hierloss.engine.gradient.computer import GradientComputer
from hierloss.engine.gradient.objective import LevelSet
from hierloss.engine.gradient.parameters import Gradient, HookSuspension
from hierloss.engine.plan.planner import Step
from hierloss.engine.state import Checkpoint, TrainingState
from hierloss.engine.update.updater import Updater


class StepExecutor:
    """Runs the steps of one batch, and adds their losses to the report of `updater`.

    A step computes its gradient, sums it over ranks, and applies it. With a `fused_backend`, one kernel may
    do all of that for a step or for a group of steps.

    Args:
        context: The batch and its plan.
        backend: Runs model calls and backward passes.
        fused_backend: Runs complete direct steps, or None.
        updater: Applies gradients.
        state: The training state, which a rewind saves and restores.
        budget_bytes: The memory budget for each window.
    """

    def __init__(
        self,
        context: BatchContext,
        backend: Backend,
        fused_backend: FusedBackend | None,
        updater: Updater,
        state: TrainingState,
        budget_bytes: float,
    ) -> None:
        self._context = context
        self._backend = backend
        self._fused_backend = fused_backend
        self._updater = updater
        self._communicator = updater.communicator
        self._state = state
        self._budget_bytes = budget_bytes
        # By step index, the state at the start of each window that may be rewound.
        self._checkpoints: dict[int, Checkpoint] = {}
        # By timescale, whether the store of its current window has overflowed on any rank.
        self._rewind_requests = [False] * len(context.objective.rate_factors)

    def run_steps(self) -> None:
        """Run all steps of the plan."""
        steps = self._context.plan.steps
        fused_backend = self._fused_backend
        computer = GradientComputer(
            self._context, self._backend, fused_backend, self._budget_bytes, len(steps)
        )
        index = 0
        while index < len(steps):
            step = steps[index]
            if (
                fused_backend
                and (group := fused_backend.get_step_group(step))
                and self._can_apply_group(step, computer)
            ):
                computer.record_step_group(group, fused_backend.apply_step_group(step))
                index += len(group)
            else:
                self._run_step(step, computer)
                index += 1

    def _run_step(self, step: Step, computer: GradientComputer) -> None:
        if self._fused_backend and step.is_direct and self._fused_backend.fuses_update(step):
            self._apply_fused_step(step, computer, self._fused_backend)
        elif self._communicator.world_size == 1:
            self._updater.apply_gradients(step.window, self._compute_gradients(step, computer))
        else:
            self._updater.apply_gradients(step.window, self._compute_global_gradients(step, computer))

    def _compute_gradients(self, step: Step, computer: GradientComputer) -> Mapping[LevelSet, Gradient]:
        """Return this rank's gradients for `step`, and report its losses."""
        if step.starting_step_indices:
            self._open_stores(step, computer)
        if step.is_direct:
            losses, gradients = computer.compute_direct_gradient(step)
        else:
            computer.run_calls(step.scheduled_calls)
            losses, gradients = self._differentiate_store(computer.stores.pop(step.window.step_index))
        if not self._state.is_replaying:
            self._updater.report.add_losses(step.terms, losses)
        return gradients

    def _compute_global_gradients(self, step: Step, computer: GradientComputer) -> dict[LevelSet, Gradient]:
        """Return the gradients for `step` summed over ranks. An error on any rank raises on all."""
        communicator = self._communicator
        local_gradients: Mapping[LevelSet, Gradient] = {}
        if not communicator.has_deferred_error:
            with communicator.defer_errors():
                local_gradients = self._compute_gradients(step, computer)
        for store in computer.stores.values():
            self._rewind_requests[store.step.window.timescale] |= store.has_overflowed
        parameters = self._context.parameters.trained
        gradients = {}
        for level_set in self._context.objective.get_level_sets(step.window):
            gradient = local_gradients.get(level_set) or [None] * len(parameters)
            gradients[level_set], self._rewind_requests = communicator.reduce_gradient(
                parameters, gradient, self._rewind_requests
            )
        return gradients

    def _apply_fused_step(self, step: Step, computer: GradientComputer, fused_backend: FusedBackend) -> None:
        if step.starting_step_indices:
            self._open_stores(step, computer)
        scheduled = step.scheduled_calls[-1]
        state = computer.prepare_fused_call(step)
        with computer.isolate_buffers(scheduled.call):
            computer.record_result(scheduled, fused_backend.apply_step(step, state), state)

    def _can_apply_group(self, step: Step, computer: GradientComputer) -> bool:
        """Return whether the calls of the group that starts at `step` can skip the memory budget's checks."""
        self._open_stores(step, computer)
        return all([store.keeps_all_calls for store in computer.stores.values()])

    def _open_stores(self, step: Step, computer: GradientComputer) -> None:
        """Open the stores that start at `step`, with a checkpoint for each that may overflow on any rank."""
        for store in computer.open_stores(step):
            if store.is_rewindable and (self._communicator.world_size > 1 or not store.keeps_all_calls):
                window = store.step.window
                checkpoint = self._state.create_checkpoint(self._context.parameters, window.timescale)
                self._checkpoints[window.step_index] = checkpoint

    def _differentiate_store(self, store: ActivationStore) -> StepGradient:
        """Return the losses and gradients of the step of `store`, all of whose calls have run."""
        window = store.step.window
        checkpoint = self._checkpoints.pop(window.step_index, None)
        must_rewind = store.has_overflowed or self._rewind_requests[window.timescale]
        self._rewind_requests[window.timescale] = False
        losses, loss_gradients = store.differentiate_losses()
        if checkpoint and must_rewind:
            store.discard_calls()
            return StepGradient(
                losses, self._rewind_window(store, loss_gradients, checkpoint).get_gradients()
            )
        return StepGradient(losses, store.backpropagate_calls(loss_gradients) if loss_gradients else {})

    def _rewind_window(
        self, store: ActivationStore, loss_gradients: Mapping[LevelSet, Gradient], checkpoint: Checkpoint
    ) -> VjpAccumulator:
        """Replay the window of `store` from `checkpoint`, and backpropagate each call on its own weights."""
        state = self._state
        parameters = self._context.parameters
        expected_weights = parameters.copy_values()
        step_hooks = HookSuspension(state.optimizer_set.get_step_hook_dicts())

        def replay_steps() -> VjpAccumulator:
            accumulator = store.create_accumulator(loss_gradients, copy=True)
            self._replay_inner_steps(store.step, accumulator)
            return accumulator

        was_replaying = state.is_replaying
        state.is_replaying = True
        try:
            with checkpoint.snapshot_side_effects():
                # A hook that only observes must not see a step twice. One that modifies the weights must.
                if step_hooks.has_hooks and not state.hooks_modify_weights:
                    checkpoint.restore_state()
                    with step_hooks:
                        accumulator = replay_steps()
                    if all(map(torch.equal, expected_weights, parameters.trained)):
                        return accumulator
                    state.hooks_modify_weights = True
                checkpoint.restore_state()
                accumulator = replay_steps()
        finally:
            state.is_replaying = was_replaying
        self._verify_replayed_weights(checkpoint.weights, expected_weights)
        return accumulator

    def _replay_inner_steps(self, step: Step, accumulator: VjpAccumulator) -> None:
        """Run the steps inside the window of `step`, and pass the calls of `step` to `accumulator`."""
        window = step.window
        computer = GradientComputer(
            self._context,
            self._backend,
            self._fused_backend,
            self._budget_bytes,
            stop_index=window.step_index,
            on_result=accumulator.add_replayed_result,
        )
        with self._fused_backend.discard_losses() if self._fused_backend else nullcontext():
            for inner_step in self._context.plan.steps[window.first_step_index : window.step_index]:
                self._run_step(inner_step, computer)
        computer.run_calls(step.scheduled_calls)

    @torch.no_grad()
    def _verify_replayed_weights(self, initial: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
        """Raise unless the weights equal `expected`. CPU arithmetic is deterministic, so they should."""
        parameters = self._context.parameters
        pairs = zip(parameters.trained, expected, strict=True)
        if all(not actual.is_cpu or torch.equal(actual, weight) for actual, weight in pairs):
            return

        def compute_distance(weights: Sequence[Tensor]) -> Tensor | int:
            return sum((first - second).norm() for first, second in zip(weights, expected, strict=True))

        tolerance = min(1000 * torch.finfo(expected[0].dtype).eps, 1e-3)
        if compute_distance(parameters.trained) > tolerance * compute_distance(initial):
            parameters.load_values(expected)
            raise create_replay_error("The steps led to other weights when they were")
