"""`GradientComputer`, which runs the calls of each step and differentiates its losses through them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from hierloss.engine.gradient.activation_store import ActivationStore
from hierloss.engine.gradient.backend import Backend, BatchContext, ForwardResult, FusedBackend, StepGradient
from hierloss.engine.gradient.model_runner import map_state
from hierloss.engine.plan.grouping import ForwardCall
from hierloss.engine.plan.planner import ScheduledCall, Step
from hierloss.engine.state_snapshot import BufferSnapshot

_NULL_CONTEXT = nullcontext()


class GradientComputer:
    """Computes the gradients of consecutive steps, which must be requested in order.

    A direct step is one backward pass. Any other step records its calls in an `ActivationStore`,
    differentiates its losses with respect to their concatenated outputs, and then backpropagates each call.

    Args:
        backend: Runs the calls.
        fused_backend: If not None, runs the direct steps that it supports.
        budget_bytes: The memory budget of each store.
        stop_index: Stores are opened only for the steps before this index.
        on_result: If not None, it receives the result of each call that step `stop_index` reads.

    Attributes:
        stores: The open stores, by step index.
    """

    def __init__(
        self,
        context: BatchContext,
        backend: Backend,
        fused_backend: FusedBackend | None,
        budget_bytes: float,
        stop_index: int,
        on_result: Callable[[ForwardResult], None] | None = None,
    ) -> None:
        self._context = context
        self._backend = backend
        self._fused_backend = fused_backend
        self._budget_bytes = budget_bytes
        self._stop_index = stop_index
        self._on_result = on_result
        self.stores: dict[int, ActivationStore] = {}
        self._output_states: dict[ForwardCall, tuple[Any, int]] = {}  # With the number of remaining users.
        self._weight_copy: Any = None  # A copy of the current weights, once a call has needed one.
        self._call_count = 0

    def open_stores(self, step: Step) -> list[ActivationStore]:
        """Open and return the stores of the steps whose windows start with `step`, unless they are open."""
        new_stores = []
        for index in step.starting_step_indices:
            if index < self._stop_index and index not in self.stores:
                store = ActivationStore(
                    self._context.plan.steps[index], self._context, self._backend, self._budget_bytes
                )
                self.stores[index] = store
                new_stores.append(store)
        return new_stores

    def compute_direct_gradient(self, step: Step) -> StepGradient:
        """Run the scheduled calls of the direct `step`, and backpropagate its losses through the last one."""
        scheduled = step.scheduled_calls[-1]
        self._run_leading_calls(step)
        with self.isolate_buffers(scheduled.call):
            if self._fused_backend and self._fused_backend.fuses_gradient(step):
                state, _ = self._prepare_call(scheduled)
                result, gradient = self._fused_backend.compute_fused_gradient(step, state)
                self.record_result(scheduled, result, state)
                return gradient
            return self._backend.compute_direct_gradient(step, self._run_call(scheduled))

    def run_calls(self, scheduled_calls: Sequence[ScheduledCall]) -> None:
        """Run `scheduled_calls` on the current weights, and record each result for the steps that read it."""
        self._weight_copy = None
        for scheduled in scheduled_calls:
            with self.isolate_buffers(scheduled.call):
                self._run_call(scheduled)

    def isolate_buffers(self, call: ForwardCall) -> AbstractContextManager[object]:
        """Return a context that restores the model's buffers on exit if `call` is a repeat."""
        return BufferSnapshot(self._context.runner.modules) if call.is_repeat else _NULL_CONTEXT

    def prepare_fused_call(self, step: Step) -> Any:
        """Run all scheduled calls of the direct `step` but its own, and return the state for that one."""
        self._run_leading_calls(step)
        return self._prepare_call(step.scheduled_calls[-1])[0]

    def record_result(self, scheduled: ScheduledCall, result: ForwardResult, state: Any) -> None:
        """Record the `result` of the prepared call `scheduled`, which started from `state`."""
        call, consumer_indices, successor_count = scheduled
        if successor_count:
            self._output_states[call] = map_state(_copy_state_tensor, result.output_state), successor_count
        if self.stores:
            for index in consumer_indices:
                if store := self.stores.get(index):
                    store.record_result(result, state)
        if self._on_result and self._stop_index in consumer_indices:
            # Activation checkpointing may update the buffers in the backward pass.
            with BufferSnapshot(self._context.runner.modules):
                self._on_result(result)

    def record_step_group(self, steps: Sequence[Step], results: Sequence[ForwardResult]) -> None:
        """Record the `results` of the fused `steps`. Every open store must have `keeps_all_calls`."""
        self._call_count += len(steps)
        for index in steps[0].scheduled_calls[0].consumer_indices[1:]:
            self.stores[index].keep_results(results)

    def _run_leading_calls(self, step: Step) -> None:
        self._weight_copy = None
        if len(step.scheduled_calls) > 1:
            self.run_calls(step.scheduled_calls[:-1])

    def _run_call(self, scheduled: ScheduledCall) -> ForwardResult:
        state, needs_weight_copy = self._prepare_call(scheduled)
        if needs_weight_copy and self._weight_copy is None:
            self._weight_copy = self._backend.copy_weights()
        result = self._backend.forward(
            scheduled.call, state, self._weight_copy if needs_weight_copy else None
        )
        self.record_result(scheduled, result, state)
        return result

    def _prepare_call(self, scheduled: ScheduledCall) -> tuple[Any, bool]:
        """Return the input state of a call, and whether its backward pass follows a weight update."""
        call = scheduled.call
        self._call_count += 1
        state = self._pop_output_state(call.previous_call) if call.previous_call else None
        needs_weight_copy = False
        if self.stores:
            for index in scheduled.consumer_indices:
                if store := self.stores.get(index):
                    needs_weight_copy |= store.prepare_call(call, self._call_count)
        return state, needs_weight_copy

    def _pop_output_state(self, call: ForwardCall) -> Any:
        state, user_count = self._output_states.pop(call)
        if user_count > 1:
            self._output_states[call] = state, user_count - 1
        return state


def _copy_state_tensor(tensor: Tensor) -> Tensor:
    """Copy `tensor`, because it may be a view that keeps all outputs of its call alive."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)
