"""Support for a model sharded with `fully_shard` (FSDP2), whose calls and backward passes are collectives.

Each rank makes exactly one call per step, on the live weights, and its loss depends on the same parameters.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from hierloss.core import rows
from hierloss.core.rows import Rows
from hierloss.engine.config import EngineConfig
from hierloss.engine.gradient.backend import ForwardResult, StepGradient
from hierloss.engine.gradient.eager import EagerBackend
from hierloss.engine.gradient.losses import apply_readout
from hierloss.engine.gradient.model_runner import ForwardKernel, ModelRunner
from hierloss.engine.gradient.objective import LevelSet
from hierloss.engine.plan.grouping import ForwardCall, Grouping, RowSet
from hierloss.engine.plan.planner import Step
from hierloss.engine.plan.policy import Recompute
from hierloss.engine.plan.schedule import Window
from hierloss.engine.state import TrainingState
from hierloss.errors import InputError


def find_sharded_modules(modules: Iterable[nn.Module]) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # Importing it takes a second.
    return [module for module in modules if isinstance(module, fsdp.FSDPModule)] if fsdp else []


def check_support(runner: ModelRunner, config: EngineConfig, state: TrainingState) -> None:
    """Raise if the sharded model of `runner` is trained with a feature that FSDP2 does not support."""
    features = {
        "a policy other than 'recompute' and 'joint'": not isinstance(config.get_policy(), Recompute),
        "BatchNorm in training mode": bool(runner.batch_norms),
        "memory_budget": config.memory_budget is not None,
        "a GradScaler (use bfloat16)": state.optimizer_set.scaler is not None,
        "combine": config.combine is not None,
        "ema": config.ema is not None,
    }
    for feature, is_used in features.items():
        if is_used:
            raise create_unsupported_error(feature)


def create_unsupported_error(feature: str) -> InputError:
    return InputError(
        f"A model sharded with FSDP2 cannot be trained with {feature}: all ranks must make exactly one "
        "call per step, on the live weights."
    )


class SingleCallGrouping(Grouping):
    """Gives each step one call. On a rank without labels, that call has no rows."""

    def fresh(self, window: Window) -> list[ForwardCall]:
        return [
            _create_single_call(
                self._required_rows[window.timescale], window.start, window.stop, window.step_index
            )
        ]


class ShardedRunner(ModelRunner):
    """Calls a sharded model. A call without rows runs on one placeholder row, to join the collectives."""

    is_sharded = True
    grouping_type = SingleCallGrouping

    def run_call(self, call: ForwardCall, state: Any = None) -> tuple[Rows, Any]:
        if len(call.rows):
            return super().run_call(call)
        first_row = np.flatnonzero(self.batch.mask)[:1].tolist()
        placeholder = rows.map_tensors(
            lambda tensor: tensor[first_row] if first_row else tensor.new_zeros(1, *tensor.shape[1:]),
            self.batch.frames,
        )
        return self._run_rows(placeholder, 1), None

    def run_clips(self, frames: Rows) -> Rows:
        try:
            return super().run_clips(frames)
        finally:
            _reshard_modules(self.modules)

    def run_batch(self, kernel: ForwardKernel | None = None) -> tuple[list[ForwardCall], list[Rows]]:
        batch = self.batch
        call = _create_single_call(RowSet(batch.mask, batch.length, batch.device), 0, batch.length, 0)
        outputs, _ = self.run_call(call)
        _reshard_modules(self.modules)
        return ([call], [outputs]) if len(call.rows) else ([], [])


class ShardedEagerBackend(EagerBackend):
    """The eager backend for a sharded model."""

    def compute_direct_gradient(self, step: Step, result: ForwardResult) -> StepGradient:
        gradient = super().compute_direct_gradient(step, result)
        if not step.window.updates_weights:
            _reshard_modules(self._runner.modules)
        return gradient

    def _sum_losses(
        self, step: Step, level_set: LevelSet, term_losses: Sequence[Tensor], outputs: Rows
    ) -> Tensor | None:
        """Add a zero term for each level without local labels, so that the ranks' graphs match."""
        total = super()._sum_losses(step, level_set, term_losses, outputs)
        for level_index in sorted({*level_set} - {term.level_index for term in step.terms}):
            zero = apply_readout(self._objective.levels[level_index], outputs)[:0].sum()
            total = zero if total is None else total + zero
        return total

    def _reaches_trainable_parameter(self, loss: Tensor, outputs: Rows) -> bool:
        return True  # The graph's leaves are gathered copies of the parameters.


def _reshard_modules(modules: Iterable[nn.Module]) -> None:
    """Free the weights gathered by a call without a backward pass, before they become stale."""
    for module in find_sharded_modules(modules):
        module.reshard()


def _create_single_call(row_set: RowSet, start: int, stop: int, step_index: int) -> ForwardCall:
    calls = row_set.create_calls(start, stop, step_index, None)
    return calls[0] if calls else ForwardCall(row_set.rows[:0], row_set.index[:0], start, stop, step_index)
