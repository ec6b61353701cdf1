"""The interface between the engine and `hierloss.compiled`, which imports no stage of the engine directly.

The engine calls a `BackendCompiler`, and the `Backend` and `FusedBackend` that it returns. The other exports
are the read-only inputs of those calls, and the eager functions that kernels trace.
"""

from collections.abc import Sequence
from typing import Protocol

from torch.optim import Optimizer

from hierloss.engine.gradient.backend import (
    Backend,
    BatchContext,
    ForwardResult,
    FusedBackend,
    LossRecorder,
    StepGradient,
)
from hierloss.engine.gradient.losses import compute_term_losses, disable_autocast
from hierloss.engine.gradient.model_runner import ForwardKernel, ModelRunner, check_outputs, get_state_tensors
from hierloss.engine.gradient.objective import LevelSet, sum_weighted_losses
from hierloss.engine.gradient.parameters import Gradient, ParameterSubstitution
from hierloss.engine.gradient.signature import ModelSignature
from hierloss.engine.gradient.temporal_runner import call_temporal_model, flatten_time_major
from hierloss.engine.plan.grouping import ForwardCall
from hierloss.engine.plan.planner import Step, StepPlan
from hierloss.engine.plan.schedule import Window
from hierloss.engine.plan.terms import Term
from hierloss.engine.update.finite import are_all_finite, clip_gradients_
from hierloss.engine.update.optimizers import get_unhooked_step

__all__ = [  # noqa: RUF022
    # Protocols
    "Backend",
    "BackendCompiler",
    "ForwardKernel",
    "FusedBackend",
    "LossRecorder",
    # Inputs and results
    "BatchContext",
    "ForwardCall",
    "ForwardResult",
    "Gradient",
    "LevelSet",
    "ModelRunner",
    "ModelSignature",
    "Step",
    "StepGradient",
    "StepPlan",
    "Term",
    "Window",
    # Calling the model
    "ParameterSubstitution",
    "call_temporal_model",
    "check_outputs",
    "flatten_time_major",
    "get_state_tensors",
    # Losses and updates
    "are_all_finite",
    "clip_gradients_",
    "compute_term_losses",
    "disable_autocast",
    "get_unhooked_step",
    "sum_weighted_losses",
]


class BackendCompiler(Protocol):
    """Provides compiled backends for the batches that it supports."""

    def select_backends(
        self,
        context: BatchContext,
        eager: Backend,
        fusable_optimizers: Sequence[Optimizer],
        max_grad_norm: float | None,
    ) -> tuple[Backend, FusedBackend | None]:
        """Return the backends for the batch of `context`, or `(eager, None)` to run it eagerly.

        `fusable_optimizers` has the shared optimizer, or one per timescale. It is empty if the
        engine must process each gradient before the step.
        """

    def get_teacher_kernel(self, runner: ModelRunner) -> ForwardKernel | None:
        """Return the compiled forward function of the teacher in `runner`, or None to run it eagerly."""
