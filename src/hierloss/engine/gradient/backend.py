"""The protocols that a backend implements. There is an eager backend and a compiled one."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.amp import GradScaler

from hierloss.core.rows import Rows
from hierloss.engine.gradient.model_runner import ModelRunner
from hierloss.engine.gradient.objective import LevelSet, Objective
from hierloss.engine.gradient.parameters import Gradient, ParameterSet
from hierloss.engine.plan.grouping import ForwardCall
from hierloss.engine.plan.planner import Step, StepPlan
from hierloss.engine.plan.schedule import Window
from hierloss.engine.state_snapshot import ValueSnapshot

type Cotangents = Sequence[Tensor | None]  # The loss's gradient for each output, then for each state tensor.


@dataclass(slots=True, eq=False)
class BatchContext:
    """The inputs from which a backend computes the gradients of one batch."""

    plan: StepPlan
    runner: ModelRunner
    objective: Objective
    parameters: ParameterSet
    scaler: GradScaler | None


@dataclass(slots=True, eq=False)
class ForwardResult:
    """The result of a call, with the data that its backend needs for the backward pass.

    Attributes:
        outputs: The model's outputs, with one row for each row of `call`.
        weights: The result of `Backend.copy_weights` that the call ran on, or None for the live weights.
        input_state: The leaves of a temporal model's input state, whose gradients go to the previous call.
        output_state: The output state of a temporal model.
        replay_inputs: Other inputs of the call, for a backend that recomputes it in the backward pass.
        saved_state: Module state captured after the call, which the backward pass reads and later calls may
            mutate.
    """

    call: ForwardCall
    outputs: Rows
    weights: Any = None
    input_state: Any = None
    output_state: Any = None
    replay_inputs: Any = None
    saved_state: ValueSnapshot | None = None


class StepGradient(NamedTuple):
    """The losses and gradients of one step on this rank."""

    losses: Sequence[Tensor]  # The unweighted loss of each term.
    gradients: Mapping[LevelSet, Gradient]


class Backend(Protocol):
    """Runs model calls and backward passes for one batch."""

    def copy_weights(self) -> Any:
        """Return a copy of the weights. A call on it can be backpropagated after the weights change."""

    def unpack_weights(self, weights: Any) -> Sequence[Tensor]:
        """Return the value of each trained parameter in the copy `weights`."""

    def forward(self, call: ForwardCall, state: Any, weights: Any) -> ForwardResult:
        """Run `call` from `state`, on the copy `weights`, or on the live weights if it is None."""

    def detach_outputs(self, result: ForwardResult) -> tuple[Rows, Sequence[int]]:
        """Return copies of the outputs of `result`, and the indices of those that depend on a parameter."""

    def estimate_bytes(self, call: ForwardCall, uses_copy: bool) -> float | None:
        """Return the memory needed to retain the result of `call`, excluding weights, or None if unknown."""

    def measure_bytes(self, result: ForwardResult) -> float:
        """Return the memory needed to retain `result`, or infinity if later calls would invalidate it."""

    def retain_result(self, result: ForwardResult) -> None:
        """Prepare the latest `result` for an `accumulate_vjp` that follows other calls."""

    def compute_direct_gradient(self, step: Step, result: ForwardResult) -> StepGradient:
        """Return the losses of the direct `step` on the latest `result`, and their gradients."""

    def differentiate_losses(self, step: Step, outputs: Rows) -> StepGradient:
        """Return the losses of `step` on the leaves `outputs`. Each gradient ends with their cotangents."""

    def accumulate_vjp(
        self,
        results: list[ForwardResult],
        cotangents: Sequence[Cotangents],
        gradient: Gradient,
        retain_graph: bool,
    ) -> Gradient:
        """Add the vector-Jacobian product of each of `results` to `gradient`, and clear `results`."""


class LossRecorder(Protocol):
    """Receives the losses and gradient checks of fused steps."""

    def add_loss_sums(self, loss_sums: Sequence[float], is_float64: bool) -> None: ...

    def add_non_finite_flag(self, window: Window, flag: Tensor, synchronize: bool) -> None: ...


class FusedBackend(Protocol):
    """Runs all of a direct step in one kernel. `state` is the input state of the step's call."""

    def fuses_gradient(self, step: Step) -> bool:
        """Return whether `compute_fused_gradient` supports the direct `step`."""

    def compute_fused_gradient(self, step: Step, state: Any) -> tuple[ForwardResult, StepGradient]:
        """Run the call of `step`, and compute its losses and gradient. The weights do not change."""

    def fuses_update(self, step: Step) -> bool:
        """Return whether `apply_step` supports the direct `step`."""

    def apply_step(self, step: Step, state: Any) -> ForwardResult:
        """Run the call of `step`, compute its gradient, and update the weights."""

    def get_step_group(self, step: Step) -> Sequence[Step]:
        """Return the consecutive steps from `step` on that one kernel can apply, or an empty sequence."""

    def apply_step_group(self, step: Step) -> list[ForwardResult]:
        """Apply the steps of `get_step_group(step)`. Return their results if a later step reads them."""

    def record_losses(self, recorder: LossRecorder) -> AbstractContextManager[None]:
        """Return a context for the batch. On exit, it passes the losses of applied steps to `recorder`."""

    def discard_losses(self) -> AbstractContextManager[None]:
        """Return a context for replayed steps, whose losses have already been recorded."""
