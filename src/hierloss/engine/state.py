"""`TrainingState`, which saves and restores everything that training changes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from hierloss.core import torch_internals
from hierloss.core.level import Level, named_parameters
from hierloss.engine.gradient.parameters import ParameterSet
from hierloss.engine.random_state import get_random_states, set_random_states
from hierloss.engine.state_snapshot import StateSnapshot
from hierloss.engine.update import shards
from hierloss.engine.update.accumulator import GradientAccumulator, GradientDict
from hierloss.engine.update.combine import Combiner
from hierloss.engine.update.distributed import get_rank
from hierloss.engine.update.optimizers import OptimizerSet
from hierloss.errors import InputError

FORMAT_VERSION = 1  # Increment this when a release cannot resume the states of the previous release.

# For each of these keys, the property that must be equal in a loaded state and the current one.
_COMPATIBILITY_CHECKS: dict[str, Callable[[Any], object]] = {
    "levels": list,
    "classes": list,
    "scalers": len,
    "batches_done": type,
}


class TrainingState:
    """The state of a run.

    Attributes:
        optimizer_set: The optimizers. `Engine.setup` sets this attribute.
        accumulator: The gradients of the batches since the last step, if `accumulate` is above 1.
        batches_done: The number of completed batches.
        is_replaying: Whether steps are being repeated to stay within the memory budget.
        hooks_modify_weights: Whether the optimizers' step hooks are known to change the weights.
    """

    def __init__(
        self, model: nn.Module, levels: Sequence[Level], teacher: nn.Module | None, combiner: Combiner | None
    ) -> None:
        self.model = model
        self.levels = levels
        self.teacher = teacher
        self.combiner = combiner
        self.optimizer_set: OptimizerSet
        self.accumulator = GradientAccumulator(len(levels))
        self.batches_done = 0
        self.is_replaying = False
        self.hooks_modify_weights = False

    def collect_parameters(self, model_modules: list[nn.Module]) -> ParameterSet:
        """Return the current parameters of `model_modules`, the levels and the optimizers."""
        level_modules = [module for level in self.levels for module in torch_internals.get_modules(level)]
        return ParameterSet(model_modules + level_modules, self.optimizer_set.optimizers)

    def create_checkpoint(
        self, parameters: ParameterSet, timescale_count: int | None = None, extra_roots: Sequence[object] = ()
    ) -> Checkpoint:
        """Return a checkpoint for the steps of the first `timescale_count` timescales (default: all).

        The checkpoint also covers the state of `extra_roots`.
        """
        combine = self.combiner and self.combiner.function
        roots = [self.model, *self.levels, parameters.hooks.suspended_hooks, combine, *extra_roots]
        optimizers = self.optimizer_set.by_timescale[:timescale_count]
        return Checkpoint(roots, parameters, optimizers, self.optimizer_set.scaler)

    def get_progress(self, parameters_by_name: Mapping[str, Tensor]) -> dict[str, Any]:
        """Return the state that no torch object saves: counters, accumulated gradients and random states."""

        def key_by_name(gradient: GradientDict) -> dict[str, Tensor]:
            return {
                name: shards.gather_full_tensor(gradient[parameter]).cpu()
                for name, parameter in parameters_by_name.items()
                if parameter in gradient
            }

        accumulator = self.accumulator
        return {
            "format": FORMAT_VERSION,
            "batches_done": self.batches_done,
            "pending": accumulator.batch_count,
            "held": key_by_name(accumulator.legacy_sum),
            "held_batches": accumulator.legacy_batch_count,
            "held_by_level": [
                *zip(accumulator.total_weights, map(key_by_name, accumulator.means), strict=True)
            ],
            "combine": self.combiner and self.combiner.state_dict(),
            "random": {get_rank(): get_random_states(self._get_devices())},
        }

    def load_progress(self, progress: Mapping[str, Any], parameters_by_name: Mapping[str, Tensor]) -> None:
        """Restore the result of `get_progress`."""

        def key_by_parameter(gradient: Mapping[str, Tensor]) -> GradientDict:
            pairs = [(parameters_by_name[name], grad) for name, grad in gradient.items()]
            return {p: shards.shard_like(p, grad.to(p.device, p.dtype, copy=True)) for p, grad in pairs}

        progress = _migrate_progress(progress)
        accumulator = GradientAccumulator(len(self.levels))
        accumulator.batch_count = progress["pending"]
        accumulator.legacy_sum = key_by_parameter(progress["held"])
        accumulator.legacy_batch_count = progress["held_batches"]
        for level_index, (weight, mean) in enumerate(progress["held_by_level"]):
            accumulator.total_weights[level_index] = weight
            accumulator.means[level_index] = key_by_parameter(mean)
        if self.combiner and progress["combine"]:
            self.combiner.load_state_dict(progress["combine"], self._get_devices()[0])
        self.accumulator = accumulator
        self.batches_done = progress["batches_done"]
        if get_rank() in progress["random"]:
            set_random_states(progress["random"][get_rank()], self._get_devices())

    def state_dict(self) -> dict[str, Any]:
        """Return `get_progress`, and the states of the torch objects, which Lightning saves itself."""
        components = self._get_components()
        return {
            **self.get_progress(dict(named_parameters(self.model, self.levels))),
            "classes": [
                type(item).__name__ for item in (*components["optimizers"], *components["schedulers"])
            ],
            "model": self.model.state_dict(),
            "teacher": None if self.teacher is None else self.teacher.state_dict(),
            "levels": {level.name: level.state_dict() for level in self.levels},
            **{key: [item.state_dict() for item in items] for key, items in components.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state`. If it is incompatible, raise `InputError` and change nothing."""
        if not isinstance(state, Mapping) or state.get("format") != FORMAT_VERSION or "classes" not in state:
            actual = f"the keys {list(state)}" if isinstance(state, Mapping) else f"a {type(state).__name__}"
            raise InputError(
                f"state must come from Loop.state_dict(), in format {FORMAT_VERSION}; got {actual}."
            )
        backup = deepcopy(self.state_dict())
        try:
            for key, get_property in _COMPATIBILITY_CHECKS.items():
                if get_property(backup[key]) != get_property(state[key]):
                    raise ValueError(
                        f"its {key} must be {get_property(backup[key])}; got {get_property(state[key])}."
                    )
            self._load_components(state)
        except (RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
            self._load_components(backup)
            raise InputError(f"state is incompatible with this loop: {error}") from error

    def _load_components(self, state: Mapping[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        if (state.get("teacher") is None) != (self.teacher is None):
            raise ValueError("ema must be set in both or in neither.")
        if self.teacher is not None:
            self.teacher.load_state_dict(state["teacher"])
        for level in self.levels:
            level.load_state_dict(state["levels"][level.name])
        for key, items in self._get_components().items():
            for item, item_state in zip(items, state[key], strict=True):
                # Copy the state, because an optimizer would update the given tensors in place.
                item.load_state_dict(deepcopy(item_state))
        self.load_progress(state, dict(named_parameters(self.model, self.levels)))

    def _get_components(self) -> dict[str, list[Any]]:
        optimizer_set = self.optimizer_set
        return {
            "optimizers": optimizer_set.optimizers,
            "schedulers": optimizer_set.schedulers,
            "scalers": [optimizer_set.scaler] if optimizer_set.scaler else [],
        }

    def _get_devices(self) -> list[torch.device]:
        return [parameter.device for _, parameter in named_parameters(self.model, self.levels)]


def _migrate_progress(progress: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade `progress` from version 0.1, which had one gradient sum and one accelerator generator."""
    saved_states = progress["random"]
    states_by_rank = {}
    for rank, states in (
        saved_states.items() if isinstance(saved_states, Mapping) else enumerate(saved_states)
    ):
        states_by_rank[rank] = dict(states)
        if (generator_state := states_by_rank[rank].pop("accelerator", None)) is not None:
            states_by_rank[rank]["cuda/0" if generator_state.numel() == 16 else "mps/0"] = generator_state
    defaults: dict[str, Any] = {"held_batches": progress["pending"], "held_by_level": [], "combine": None}
    return {**defaults, **progress, "random": states_by_rank}


class Checkpoint:
    """An in-memory copy of the state that steps change."""

    def __init__(
        self,
        roots: list[object],
        parameters: ParameterSet,
        optimizers: Sequence[Optimizer],
        scaler: GradScaler | None,
    ) -> None:
        self._roots = [*roots, *optimizers]
        self._parameters = parameters
        self._optimizers = optimizers
        self._devices = [parameter.device for parameter in parameters.trained]
        self._snapshot = StateSnapshot(self._roots, self._devices)
        self._scaler = scaler
        self._scaler_state = scaler.state_dict() if scaler else {}
        self.weights = parameters.copy_values()

    def restore_state(self) -> None:
        self._snapshot.restore_state()
        self._parameters.load_values(self.weights)
        if self._scaler:
            self._scaler.load_state_dict(self._scaler_state)

    def snapshot_side_effects(self) -> StateSnapshot:
        """Snapshot the current values of this checkpoint's roots, except those that a replay reproduces."""
        return StateSnapshot(
            self._roots, self._devices, exclude=[optimizer.state for optimizer in self._optimizers]
        )
