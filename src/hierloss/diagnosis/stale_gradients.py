"""``stale-gradient`` findings: an update applies a gradient that should have been cleared from ``.grad``."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from hierloss.diagnosis.finding import Finding, format_names, format_site
from hierloss.diagnosis.gradient_history import LossRecord
from hierloss.diagnosis.leaf_masks import LeafMask, merge_masks
from hierloss.diagnosis.provenance import Provenance
from hierloss.diagnosis.registry import TensorRegistry
from hierloss.diagnosis.tensor_values import compute_checksum, has_nonzero
from hierloss.diagnosis.torch_calls import Operation


class _Accumulation(NamedTuple):
    """A backward call that added to a stale gradient."""

    backward: Operation
    other_backward: Operation | None = None  # Set if the loss of another network produced the stale gradient.


class StaleGradientDetector:
    """Tracks each gradient from the update that applied it until it is cleared."""

    def __init__(self, registry: TensorRegistry) -> None:
        self._registry = registry
        self._post_step_checksums: dict[LeafMask, int] = {}
        self._pending_accumulations: dict[LeafMask, _Accumulation] = {}
        self._applied_accumulations: dict[_Accumulation, LeafMask] = defaultdict(int)

    def record_clear(self, mask: LeafMask) -> None:
        """Record that the gradients of the parameters in ``mask`` were cleared or replaced."""
        for records in (self._post_step_checksums, self._pending_accumulations):
            for bit in [bit for bit in records if bit & mask]:
                del records[bit]

    def record_pass(
        self, backward: Operation, provenance: Provenance, earlier_losses: list[LossRecord]
    ) -> None:
        """Record a backward pass of a loss with ``provenance``. Call this before it modifies ``.grad``."""
        registry = self._registry
        pending_mask = merge_masks(self._pending_accumulations)
        self.record_clear(
            registry.filter_parameters(lambda tensor: not has_nonzero(tensor.grad), pending_mask)
        )
        reachable_mask = provenance.reachable_mask & registry.parameter_mask
        for bit, parameter in registry.iter_parameters(
            merge_masks(self._post_step_checksums) & reachable_mask
        ):
            checksum = self._post_step_checksums.pop(bit)
            gradient = parameter.grad
            # A gradient that user code rescaled after the update is intentional momentum.
            if gradient is not None and has_nonzero(gradient) and compute_checksum(gradient) == checksum:
                self._pending_accumulations[bit] = _Accumulation(backward)
        for loss in earlier_losses:  # For example, a generator loss also accumulates in the discriminator.
            is_from_earlier_call = loss.call_number < len(registry.call_sequence_numbers)
            is_adversarial = is_from_earlier_call or loss.applied_mask & provenance.dependency_mask
            is_all_pending = not reachable_mask & ~loss.pending_mask
            if loss.applied_mask and is_adversarial and loss.operation != backward and is_all_pending:
                for bit, _ in registry.iter_parameters(reachable_mask):
                    self._pending_accumulations[bit] = _Accumulation(backward, loss.operation)

    def record_optimizer_step(self, optimizer_mask: LeafMask) -> None:
        """Record the gradients that remain after the step of an optimizer with ``optimizer_mask``."""
        checksums = {
            bit: compute_checksum(parameter.grad)
            for bit, parameter in self._registry.iter_parameters(optimizer_mask)
            if parameter.grad is not None and has_nonzero(parameter.grad)
        }
        for bit in checksums.keys() & self._pending_accumulations.keys():
            self._applied_accumulations[self._pending_accumulations[bit]] |= bit
        self.record_clear(optimizer_mask)
        self._post_step_checksums.update(checksums)

    def iter_findings(self) -> Iterator[Finding]:
        accumulations = self._applied_accumulations.items()
        uncleared_masks = {backward: mask for (backward, other), mask in accumulations if other is None}
        if uncleared_masks:
            site = next(iter(uncleared_masks)).site
            names = format_names(self._registry.get_names(merge_masks(uncleared_masks.values())))
            yield Finding(
                "stale-gradient",
                f"The gradient of {names} is not cleared after an update, and the backward call"
                f"{format_site(site)} adds to it. Each update then applies the earlier gradients again, so "
                "training overshoots and does not converge.",
                "call optimizer.zero_grad() between each step() and the next backward, for every optimizer.",
                site,
            )
        for (backward, other_backward), mask in accumulations:
            if other_backward is not None:
                yield Finding(
                    "stale-gradient",
                    f"The backward call{format_site(other_backward.site)} trains other parameters, but also "
                    f"accumulates a gradient in {format_names(self._registry.get_names(mask))}. It "
                    f"is not cleared before the backward call{format_site(backward.site)}, so the update "
                    "applies the gradients of both losses.",
                    "call zero_grad() on these parameters' optimizer directly before that backward call.",
                    backward.site,
                )
