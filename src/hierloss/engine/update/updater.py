"""`Updater`, which combines, checks and clips a gradient, and steps the optimizer."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import SGD, Optimizer

from hierloss.engine.gradient.losses import disable_autocast
from hierloss.engine.gradient.objective import LevelSet, Objective
from hierloss.engine.gradient.parameters import Gradient, ParameterSet
from hierloss.engine.plan.schedule import Window
from hierloss.engine.update import finite, shards
from hierloss.engine.update.accumulator import GradientAccumulator
from hierloss.engine.update.combine import Combiner, sum_gradients
from hierloss.engine.update.distributed import Communicator, get_rank
from hierloss.engine.update.optimizers import (
    OptimizerSet,
    get_step_function,
    initialize_momentum,
    supports_found_inf,
)
from hierloss.engine.update.report import LossReport

_MIN_LOSS_SCALE = 2.0**-20  # A gradient that overflows at this scale is not finite.


@dataclass(eq=False)
class Updater:
    """Applies the gradients of one batch, which are already summed over ranks.

    With an `accumulator`, it adds them to that accumulator and does not step.
    """

    optimizer_set: OptimizerSet
    parameters: ParameterSet
    objective: Objective
    communicator: Communicator
    report: LossReport
    max_grad_norm: float | None
    combiner: Combiner | None
    accumulator: GradientAccumulator | None

    def apply_gradients(self, window: Window, gradients: Mapping[LevelSet, Gradient]) -> None:
        """Apply or accumulate the `gradients` of the step for `window`."""
        for level_set, gradient in gradients.items():
            if all(map(is_, gradient, repeat(None))):
                raise self.objective.create_no_gradient_error(level_set)
        if self.accumulator:
            self._accumulate_gradients(window, gradients, self.accumulator)
        elif len(gradients) > 1:
            self.step_optimizer(window, self.combine_gradients(window, [*gradients.values()]))
        elif gradients:
            self.step_optimizer(window, *gradients.values())

    def combine_gradients(self, window: Window, gradients: Sequence[Gradient]) -> Gradient:
        """Return one gradient from those of several levels. A combiner may be random, so rank 0 runs it."""
        if not self.combiner or len(gradients) < 2:
            return sum_gradients(gradients)
        trained = self.parameters.trained
        factor: Any = self.objective.rate_factors[window.timescale]  # Gives the gradients of `weight * loss`.
        if scaler := self.optimizer_set.scaler:
            factor = factor / scaler.scale(finite.get_unit_tensor(trained[0].device))
        combined: Gradient = [None] * len(trained)
        if self.communicator.world_size == 1 or get_rank() == 0:
            with self._full_precision, self.communicator.defer_errors():
                combined = self.combiner(trained, gradients, factor)
        if self.communicator.world_size > 1:
            combined, _ = self.communicator.reduce_gradient(trained, combined)
        return combined

    def step_optimizer(self, window: Window, gradient: Gradient) -> None:
        """Step the optimizer of the timescale of `window` on the complete `gradient`."""
        parameters = self.parameters
        scaler = self.optimizer_set.scaler
        index = 0 if self.optimizer_set.is_shared else window.timescale
        optimizer = self.optimizer_set.optimizers[index]
        if parameters.hooks.has_hooks:
            parameters.set_gradients_with_hooks(gradient)
        else:
            parameters.set_gradients(gradient)
        if grads := [grad for p in parameters.by_optimizer[index] if (grad := p.grad) is not None]:
            with self._full_precision:
                found_inf = None
                if scaler:
                    self._unscale_gradients(scaler, optimizer, grads[0].device)
                else:
                    found_inf = self._check_finite(window, grads)
                if self.max_grad_norm is not None:
                    finite.clip_gradients_(grads, self.max_grad_norm)
                if isinstance(optimizer, SGD):
                    initialize_momentum(optimizer)
                rate_factor = self.objective.rate_factors[window.timescale]
                if rate_factor == 1 and found_inf is None:
                    self._step_functions[index]()
                else:
                    _step_with_overrides(optimizer, self._step_functions[index], rate_factor, found_inf)
            if scaler:
                self._update_scale(scaler, window, grads[0].device)
        torch.clear_autocast_cache()  # The cache holds casts of the previous weights.
        parameters.clear_gradients()

    def _accumulate_gradients(
        self, window: Window, gradients: Mapping[LevelSet, Gradient], accumulator: GradientAccumulator
    ) -> None:
        # A scaler or a hook may still handle a non-finite gradient at the step.
        if not (self.optimizer_set.scaler or self.parameters.hooks.has_hooks):
            grads = [grad for gradient in gradients.values() for grad in gradient if grad is not None]
            if grads:
                self.report.add_non_finite_flag(window, self._detector.compute_flag(grads), synchronize=True)
        self.parameters.clear_gradients()
        rate_factor = self.objective.rate_factors[0]
        for level in window.label_counts:
            pairs = zip(self.parameters.trained, gradients.get((level,), ()), strict=False)
            weighted = {p: grad.mul_(rate_factor) for p, grad in pairs if grad is not None}
            accumulator.add_gradient(level, self.objective.total_weights[level], weighted)

    def _check_finite(self, window: Window, grads: list[Tensor]) -> Tensor | None:
        """Interrupt the batch if `grads` are not finite, or return a `found_inf` flag for the optimizer."""
        flag = self._detector.compute_flag(grads)
        synchronize = self._detector.is_on_host or not self._supports_found_inf[window.timescale]
        self.report.add_non_finite_flag(window, flag, synchronize)
        return None if synchronize else flag

    def _unscale_gradients(self, scaler: GradScaler, optimizer: Optimizer, device: torch.device) -> None:
        if self.communicator.world_size > 1 or self.objective.separates_levels:
            scaler.scale(finite.get_unit_tensor(device))  # Initializes a scaler that has not scaled a loss.
        scaler.unscale_(optimizer)

    def _update_scale(self, scaler: GradScaler, window: Window, device: torch.device) -> None:
        """Update the loss scale, and flag an underflow. A scaler alone would skip steps indefinitely."""
        scaler.update()
        flag = (scaler.scale(finite.get_unit_tensor(device)) < _MIN_LOSS_SCALE).float()
        self.report.add_non_finite_flag(window, flag, finite.is_host_device(device))

    # These are computed on first use, because a batch of fused steps needs none of them.

    @cached_property
    def _detector(self) -> finite.NonFiniteDetector:
        return finite.NonFiniteDetector(self.parameters.trained)

    @cached_property
    def _full_precision(self) -> AbstractContextManager[object]:
        return disable_autocast(self.parameters.trained[0].device)

    @cached_property
    def _supports_found_inf(self) -> list[bool]:
        trained = self.parameters.trained
        is_sharded = any(map(shards.is_shard, trained))
        return [
            not is_sharded and supports_found_inf(optimizer, trained[0].device)
            for optimizer in self.optimizer_set.by_timescale
        ]

    @cached_property
    def _step_functions(self) -> list[Callable[[], Any]]:
        scaler = self.optimizer_set.scaler
        return [
            partial(scaler.step, optimizer) if scaler else get_step_function(optimizer)
            for optimizer in self.optimizer_set.optimizers
        ]


def _step_with_overrides(
    optimizer: Any, step: Callable[[], Any], rate_factor: float, found_inf: Tensor | None
) -> None:
    """Call `step` at `rate_factor` times the learning rate. A non-zero `found_inf` skips the step."""
    scaled_groups = optimizer.param_groups if rate_factor != 1 else []
    learning_rates = [group["lr"] for group in scaled_groups]
    for group in scaled_groups:
        group["lr"] = group["lr"] * rate_factor
    if found_inf is not None:
        optimizer.found_inf = found_inf
    try:
        step()
    finally:
        vars(optimizer).pop("found_inf", None)
        for group, learning_rate in zip(scaled_groups, learning_rates, strict=True):
            group["lr"] = learning_rate
