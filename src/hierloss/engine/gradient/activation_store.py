"""`ActivationStore`, which records the calls of a step until its loss is known.

A call's graph is kept while the memory budget allows. Later calls are dropped, and replayed for the backward
pass. A dropped call on earlier weights would need a copy of those weights. To avoid one copy per call, the
store overflows, and the executor rewinds the window: it repeats its steps to recreate those weights.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hierloss.core import rows
from hierloss.engine.gradient.backend import Backend, BatchContext, Cotangents, ForwardResult, StepGradient
from hierloss.engine.gradient.model_runner import get_state_tensors
from hierloss.engine.gradient.objective import LevelSet
from hierloss.engine.gradient.output_buffer import OutputBuffer
from hierloss.engine.gradient.parameters import Gradient
from hierloss.engine.plan.grouping import ForwardCall
from hierloss.engine.plan.planner import Step
from hierloss.engine.state_snapshot import BufferSnapshot, StateSnapshot
from hierloss.errors import InputError

_MIN_KEPT_FRACTION = 0.25  # Keeping fewer of a step's calls fills the budget and saves little time.


@dataclass(slots=True)
class _DroppedCall:
    """The inputs needed to replay a call."""

    call: ForwardCall
    weights: Sequence[Tensor] | None
    state: Any
    snapshot: StateSnapshot | None  # None if the call continues from the previous dropped call.


class VjpAccumulator:
    """Accumulates a step's gradients over its calls, and compares replayed outputs with the recorded ones.

    Args:
        backend: Runs the backward passes.
        outputs: The recorded outputs of the step's calls.
        loss_gradients: The gradients from `Backend.differentiate_losses`.
        parameter_count: The number of trained parameters.
        copy: Whether to leave the tensors of `loss_gradients` unchanged.
    """

    def __init__(
        self,
        backend: Backend,
        outputs: OutputBuffer,
        loss_gradients: Mapping[LevelSet, Gradient],
        parameter_count: int,
        copy: bool,
    ) -> None:
        self._backend = backend
        self._outputs = outputs
        self._gradients: dict[LevelSet, Gradient] = {}
        self._output_cotangents: dict[LevelSet, dict[ForwardCall, Cotangents]] = {}
        self._state_cotangents: dict[LevelSet, Cotangents] = dict.fromkeys(loss_gradients, ())
        for level_set, gradient in loss_gradients.items():
            self._output_cotangents[level_set] = outputs.split_by_call(gradient[parameter_count:])
            self._gradients[level_set] = [
                grad.clone() if copy and grad is not None else grad for grad in gradient[:parameter_count]
            ]
        self._squared_error: Any = 0.0
        self._squared_tolerance: Any = 0.0

    def add_results(self, results: list[ForwardResult], retain_graph: bool) -> None:
        """Backpropagate `results`, and clear the list. Add chained calls one at a time, last call first."""
        state_leaves = get_state_tensors(results[0].input_state) if results else []
        for position, (level_set, gradient) in enumerate(self._gradients.items(), start=1):
            cotangents = [
                (*self._output_cotangents[level_set][result.call], *self._state_cotangents[level_set])
                for result in results
            ]
            for leaf in state_leaves:
                leaf.grad = None
            is_last = position == len(self._gradients)
            self._gradients[level_set] = self._backend.accumulate_vjp(
                results if is_last else [*results], cotangents, gradient, retain_graph or not is_last
            )
            self._state_cotangents[level_set] = [leaf.grad for leaf in state_leaves]

    def add_replayed_result(self, result: ForwardResult, retain_graph: bool = True) -> None:
        """Compare the outputs of `result` with the recorded ones, and backpropagate it."""
        recorded_outputs = self._outputs.get_call_outputs(result.call)
        with torch.no_grad():
            for actual, expected in zip(rows.get_tensors(result.outputs), recorded_outputs, strict=True):
                if expected.is_floating_point():  # GPU kernels may sum in a nondeterministic order.
                    tolerance = min(100 * torch.finfo(expected.dtype).eps, 0.01) if expected.is_cpu else 0.01
                    self._squared_error += (actual - expected).nan_to_num(0, 0, 0).float().square().sum()
                    self._squared_tolerance += (
                        (tolerance * expected.nan_to_num(0, 0, 0).float()).square().sum()
                    )
        self.add_results([result], retain_graph)

    def get_gradients(self) -> dict[LevelSet, Gradient]:
        """Return the accumulated gradients. Raise if a replayed call did not reproduce its outputs."""
        if self._squared_error > self._squared_tolerance:
            raise create_replay_error("The model gave other outputs when a call was")
        return self._gradients


class ActivationStore:
    """Stores the outputs of all calls of `step`, and for each call its graph or the inputs to replay it.

    Attributes:
        keeps_all_calls: All calls are known to fit in `budget_bytes`.
        is_rewindable: The step backpropagates through earlier weights, so its window may have to be rewound.
        has_overflowed: A call on earlier weights did not fit, so the window must be rewound.
    """

    def __init__(self, step: Step, context: BatchContext, backend: Backend, budget_bytes: float) -> None:
        self.step = step
        self._context = context
        self._backend = backend
        self._budget_bytes = budget_bytes
        self._remaining_bytes = budget_bytes
        self._current_weights_index = step.window.current_weights_index
        self._is_chained = any([call.previous_call for call in step.calls])
        self._outputs = OutputBuffer(step.calls)
        self._entries: list[Any] = []  # A `ForwardResult` or a `_DroppedCall` for each call.
        self._last_weights: Any = None
        self._last_snapshot: StateSnapshot | None = None
        self._continuation: tuple[int, int] | None = None  # Identifies the call after the last dropped one.
        # These describe the call between `prepare_call` and `record_result`.
        self._call_number = 0
        self._call_snapshot: StateSnapshot | None = None
        self._continues_dropped_call = False

        self.keeps_all_calls = step.window.updates_weights and self._all_calls_fit()
        self.is_rewindable = step.uses_old_weights and step.window.updates_weights
        self.has_overflowed = False

    def prepare_call(self, call: ForwardCall, call_number: int) -> bool:
        """Prepare for `call`, which is number `call_number`. Return whether it needs a weight copy."""
        uses_old_weights = call.step_index < self._current_weights_index
        if self.keeps_all_calls:
            return uses_old_weights
        if self.has_overflowed or not self.step.window.updates_weights:
            return False
        self._call_number = call_number
        self._call_snapshot = None
        is_continuation = (call_number, call.step_index) == self._continuation
        self._continues_dropped_call = is_continuation and not (self._is_chained or call.is_repeat)
        size = self._backend.estimate_bytes(call, uses_old_weights)
        weight_bytes = self._context.parameters.total_bytes if uses_old_weights else 0
        may_drop = size is None or not self._fits_budget(call, size + weight_bytes)
        if may_drop and not (self._continues_dropped_call or (uses_old_weights and self.is_rewindable)):
            self._call_snapshot = self._last_snapshot = self._snapshot_model(
                self._last_snapshot, keep_graphs=False
            )
        return uses_old_weights

    def record_result(self, result: ForwardResult, state: Any) -> None:
        """Keep or drop the `result` of the prepared call, which started from `state`."""
        if self.keeps_all_calls:
            self.keep_results([result])
            return
        self._outputs.add_outputs(*self._backend.detach_outputs(result))
        if self.step.window.updates_weights and not self.has_overflowed:
            self._keep_or_drop(result, state)
        self._outputs.copy_pending_outputs()

    def keep_results(self, results: Sequence[ForwardResult]) -> None:
        """Keep `results` without checking the budget. This requires `keeps_all_calls`."""
        for result in results:
            self._outputs.add_outputs(*self._backend.detach_outputs(result))
            self._backend.retain_result(result)
        self._entries += results

    def differentiate_losses(self) -> StepGradient:
        """Return the step's losses, and their gradients up to the recorded outputs."""
        self._last_weights = None
        if (outputs := self._outputs.get_leaves()) is not None:
            return self._backend.differentiate_losses(self.step, outputs)
        level_sets = self._context.objective.get_level_sets(self.step.window)
        parameter_count = len(self._context.parameters.trained)
        return StepGradient((), {level_set: [None] * parameter_count for level_set in level_sets})

    def create_accumulator(self, loss_gradients: Mapping[LevelSet, Gradient], copy: bool) -> VjpAccumulator:
        parameter_count = len(self._context.parameters.trained)
        return VjpAccumulator(self._backend, self._outputs, loss_gradients, parameter_count, copy)

    def discard_calls(self) -> None:
        """Free the kept graphs. The outputs remain."""
        self._entries = []
        self._last_weights = None

    def backpropagate_calls(self, loss_gradients: Mapping[LevelSet, Gradient]) -> dict[LevelSet, Gradient]:
        """Complete the gradients from `differentiate_losses` by backpropagating each call."""
        accumulator = self.create_accumulator(loss_gradients, copy=False)
        if any([type(entry) is _DroppedCall for entry in self._entries]):
            self._replay_calls(accumulator)
        elif self._is_chained:
            while self._entries:
                accumulator.add_results([self._entries.pop()], self.step.shares_calls)
        else:
            accumulator.add_results(self._entries, self.step.shares_calls)
        return accumulator.get_gradients()

    def _keep_or_drop(self, result: ForwardResult, state: Any) -> None:
        call = result.call
        uses_old_weights = call.step_index < self._current_weights_index
        size = self._backend.measure_bytes(result)
        if uses_old_weights and result.weights is not self._last_weights:
            self._last_weights = result.weights
            self._remaining_bytes -= self._context.parameters.total_bytes
        fits_budget = self._fits_budget(call, size)
        if uses_old_weights and self.is_rewindable and not fits_budget:
            self.has_overflowed = True
            self.discard_calls()
        elif self._continues_dropped_call or (self._call_snapshot and not fits_budget):
            weights = self._backend.unpack_weights(result.weights) if uses_old_weights else None
            self._entries.append(_DroppedCall(call, weights, state, self._call_snapshot))
            self._continuation = None if uses_old_weights else (self._call_number + 1, call.step_index)
        else:
            self._backend.retain_result(result)
            self._entries.append(result)
            self._remaining_bytes -= size

    def _replay_calls(self, accumulator: VjpAccumulator) -> None:
        """Backpropagate one call at a time and free it. Chained calls go from last to first."""
        parameters = self._context.parameters
        current_snapshot = self._snapshot_model()
        dropped_calls = [entry for entry in self._entries if isinstance(entry, _DroppedCall)]
        snapshots = [entry.snapshot for entry in dropped_calls if entry.snapshot]
        changed_ids = {
            value_id for snapshot in snapshots for value_id in snapshot.get_changed_container_ids()
        }
        current_weights = parameters.copy_values() if any(entry.weights for entry in dropped_calls) else None
        stack = self._entries if self._is_chained else self._entries[::-1]
        self._entries = []
        try:
            while stack:
                entry = stack.pop()
                is_dropped = isinstance(entry, _DroppedCall)
                if snapshot := entry.snapshot if is_dropped else current_snapshot:
                    snapshot.restore_state(changed_ids)
                if current_weights:  # In place, so that other references to a parameter read them too.
                    parameters.load_values((is_dropped and entry.weights) or current_weights)
                if is_dropped:
                    result = self._backend.forward(entry.call, entry.state, None)
                    # Activation checkpointing may update the buffers in the backward pass.
                    with BufferSnapshot(self._context.runner.modules):
                        accumulator.add_replayed_result(result, retain_graph=False)
                    del result
                else:
                    accumulator.add_results([entry], self.step.shares_calls)
        finally:
            current_snapshot.restore_state(changed_ids)
            if current_weights:
                parameters.load_values(current_weights)

    def _snapshot_model(
        self, previous: StateSnapshot | None = None, keep_graphs: bool = True
    ) -> StateSnapshot:
        devices = [parameter.device for parameter in self._context.parameters.trained]
        return StateSnapshot(
            [self._context.runner.model], devices, previous=previous, keep_graphs=keep_graphs
        )

    def _all_calls_fit(self) -> bool:
        remaining_bytes = self._budget_bytes
        weight_bytes = self._context.parameters.total_bytes
        for call in self.step.calls:
            size = self._backend.estimate_bytes(call, call.step_index < self._current_weights_index)
            if size is None or (remaining_bytes := remaining_bytes - size - weight_bytes) < 0:
                return False
        return True

    def _fits_budget(self, call: ForwardCall, size: float) -> bool:
        step_bytes = size * self._outputs.row_count / max(len(call.rows), 1)
        return size <= self._remaining_bytes and _MIN_KEPT_FRACTION * step_bytes <= self._budget_bytes


def create_replay_error(subject: str) -> InputError:
    """Return the error for a replay that was not reproducible. `subject` starts the message."""
    return InputError(
        f"{subject} replayed to stay within memory_budget, so the gradient would be wrong. Keep mutable "
        "state in buffers or attributes of the modules, draw from the global random generators and use "
        "deterministic kernels, or increase memory_budget."
    )
