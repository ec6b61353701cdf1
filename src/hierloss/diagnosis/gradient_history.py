"""The history of each parameter's gradient: computed by backward, cleared, or applied by an optimizer."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from torch.optim import Optimizer

from hierloss.diagnosis.leaf_masks import GradientCuts, LeafMask, merge_cuts, merge_masks
from hierloss.diagnosis.provenance import LossTerm
from hierloss.diagnosis.registry import TensorRegistry
from hierloss.diagnosis.tensor_values import compute_checksum, get_max_abs, has_nonzero, is_finite
from hierloss.diagnosis.torch_calls import Operation


@dataclass
class LossRecord:
    """One call of ``backward``, and the state of the gradients that it accumulated."""

    operation: Operation
    call_number: int  # The call of `step`, counted from 1.
    terms: frozenset[LossTerm]
    pending_mask: LeafMask  # The parameters whose gradient has been neither applied nor cleared.
    applied_mask: LeafMask = 0


class GradientHistory:
    """Observations of gradients and updates, accumulated over all calls of ``step``.

    Attributes:
        optimizer_masks: The parameters of each optimizer that was passed to ``diagnose``.
        optimized_mask: The parameters of those optimizers, and of any other optimizer that stepped.
        reachable_mask: The leaves in the graph of a loss.
        cuts: The cuts through which a loss depends on leaves.
        zero_gradient_cuts: The operations that mapped a nonzero gradient to all zeros.
        nonzero_mask: The parameters that had a nonzero gradient after a backward pass.
        applied_mask: The parameters that had a nonzero gradient in an optimizer step.
        defined_mask: The parameters whose ``.grad`` was not ``None`` in an optimizer step.
        cleared_mask: The parameters that ``zero_grad`` of an optimizer or of the entire model cleared.
        custom_optimizer_mask: The parameters of optimizers outside torch, which may compensate for rounding.
        inspected_mask: The leaves whose gradient user code requested.
        written_mask: The parameters that user code modified in place.
        projected_mask: The written parameters whose new values depend on parameters, as in a projection.
        step_counts: The number of optimizer steps of each parameter, by bit.
        learning_rates: The learning rate of each nonzero gradient that was applied, by bit.
        last_gradient_magnitudes: The largest magnitude in the last applied gradient, by bit.
        pre_step_checksums: The checksum of each written parameter before each optimizer step, by bit.
        update_masks: The parameters that each optimizer step or in-place write changed, in order.
    """

    def __init__(self, registry: TensorRegistry, optimizers: list[Optimizer]) -> None:
        self.registry = registry
        self.optimizer_masks = [self.get_optimizer_mask(optimizer) for optimizer in optimizers]
        self.optimized_mask = merge_masks(self.optimizer_masks)
        self.reachable_mask: LeafMask = 0
        self.cuts: GradientCuts = {}
        self.zero_gradient_cuts: GradientCuts = {}
        self.nonzero_mask: LeafMask = 0
        self.applied_mask: LeafMask = 0
        self.defined_mask: LeafMask = 0
        self.cleared_mask: LeafMask = 0
        self.custom_optimizer_mask: LeafMask = 0
        self.inspected_mask: LeafMask = 0
        self.written_mask: LeafMask = 0
        self.projected_mask: LeafMask = 0
        self.step_counts: Counter[LeafMask] = Counter()
        self.learning_rates: dict[LeafMask, list[float]] = defaultdict(list)
        self.last_gradient_magnitudes: dict[LeafMask, float] = {}
        self.pre_step_checksums: dict[LeafMask, list[int]] = defaultdict(list)
        self.update_masks: list[LeafMask] = []
        self.last_optimizer_step: Operation | None = None
        self.last_zero_grad: Operation | None = None
        self.last_write: Operation | None = None
        self.losses: list[LossRecord] = []
        self._initially_non_finite_mask = registry.filter_parameters(lambda tensor: not is_finite(tensor))

    def get_optimizer_mask(self, optimizer: Optimizer) -> LeafMask:
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        return self.registry.get_mask(parameters, is_parameter=True)

    def get_inactive_optimizer_mask(self, active_mask: LeafMask) -> LeafMask:
        """Return the parameters of the optimizers that have no parameter in ``active_mask``."""
        return merge_masks(mask for mask in self.optimizer_masks if not mask & active_mask)

    def discard_cleared_gradients(self) -> None:
        """Remove the parameters whose gradient is now zero or ``None`` from every ``pending_mask``."""
        pending_mask = merge_masks(loss.pending_mask for loss in self.losses)
        zero_mask = self.registry.filter_parameters(lambda tensor: not has_nonzero(tensor.grad), pending_mask)
        for loss in self.losses:
            loss.pending_mask &= ~zero_mask

    def record_pass(
        self, reachable_mask: LeafMask, cuts: GradientCuts, zero_gradient_cuts: GradientCuts
    ) -> None:
        self.reachable_mask |= reachable_mask
        self.cuts = merge_cuts(self.cuts, cuts)
        self.zero_gradient_cuts = merge_cuts(self.zero_gradient_cuts, zero_gradient_cuts)
        self.nonzero_mask |= self.registry.filter_parameters(
            lambda tensor: has_nonzero(tensor.grad), ~self.nonzero_mask
        )

    def record_optimizer_step(self, optimizer: Optimizer, operation: Operation) -> bool:
        """Record the gradients that ``optimizer`` applies, and return whether all of them are finite."""
        registry = self.registry
        optimizer_mask = self.get_optimizer_mask(optimizer)
        self.optimized_mask |= optimizer_mask
        self.last_optimizer_step = operation
        magnitudes = {
            bit: get_max_abs(tensor.grad) for bit, tensor in registry.iter_parameters(optimizer_mask)
        }
        if not all(map(math.isfinite, magnitudes.values())):
            return False
        applied_mask = merge_masks(bit for bit, magnitude in magnitudes.items() if magnitude)
        for group in optimizer.param_groups:
            learning_rate = group.get("lr")
            for bit in map(registry.get_bit, group["params"]):
                self.step_counts[bit] += 1
                if bit & applied_mask:
                    self.learning_rates[bit].append(
                        math.nan if learning_rate is None else float(learning_rate)
                    )
                    self.last_gradient_magnitudes[bit] = magnitudes[bit]
        for bit, parameter in registry.iter_parameters(
            applied_mask & self.written_mask & ~self.projected_mask
        ):
            self.pre_step_checksums[bit].append(compute_checksum(parameter))
        self.applied_mask |= applied_mask
        self.nonzero_mask |= applied_mask
        self.defined_mask |= registry.filter_parameters(
            lambda tensor: tensor.grad is not None, optimizer_mask
        )
        if not type(optimizer).step.__module__.startswith("torch."):
            self.custom_optimizer_mask |= optimizer_mask
        self.update_masks.append(applied_mask)
        for loss in self.losses:
            loss.applied_mask |= loss.pending_mask & applied_mask
            loss.pending_mask &= ~optimizer_mask
        return True

    def record_write(self, operation: Operation, written_mask: LeafMask, dependency_mask: LeafMask) -> None:
        """Record that ``operation`` wrote values that depend on ``dependency_mask`` to ``written_mask``."""
        self.written_mask |= written_mask
        self.last_write = operation
        self.update_masks.append(written_mask)
        if operation.name not in ("copy", "data"):  # Every other write has its target as an operand.
            dependency_mask &= ~written_mask
        if dependency_mask:
            self.projected_mask |= written_mask

    def get_newly_non_finite_mask(self, mask: LeafMask) -> LeafMask:
        """Return the parameters in ``mask`` that were finite initially and are non-finite now."""
        mask &= ~self._initially_non_finite_mask
        return self.registry.filter_parameters(lambda tensor: not is_finite(tensor), mask)

    def get_min_step_count(self) -> int:
        """Return the smallest number of steps among the optimizers that were passed to ``diagnose``."""
        step_counts = (
            max(self.step_counts[bit] for bit, _ in self.registry.iter_parameters(mask))
            for mask in self.optimizer_masks
            if mask
        )
        return min(step_counts, default=0)
