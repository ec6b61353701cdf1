"""``StepTracer``: interception of the torch calls, backward passes and optimizer steps of a training step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from hierloss.diagnosis import no_gradient, non_finite, stale_graphs
from hierloss.diagnosis.attributes import get_referenced_variables
from hierloss.diagnosis.backward_pass import BackwardPass, annotate_new_nodes
from hierloss.diagnosis.cancellation import CancellationDetector
from hierloss.diagnosis.clamped_entries import ClampedEntryDetector
from hierloss.diagnosis.conversions import CONVERSION_METHODS
from hierloss.diagnosis.dataflow import DataflowTracker
from hierloss.diagnosis.finding import Finding, create_stale_tensor_finding
from hierloss.diagnosis.gradient_history import GradientHistory, LossRecord
from hierloss.diagnosis.leaf_masks import LeafMask, merge_cuts, merge_masks
from hierloss.diagnosis.provenance import LossTerm, Operand, Provenance
from hierloss.diagnosis.registry import TensorRegistry
from hierloss.diagnosis.stale_gradients import StaleGradientDetector
from hierloss.diagnosis.tensor_values import collect_tensors, get_storage, has_nonzero, is_finite
from hierloss.diagnosis.torch_calls import (
    Operation,
    get_call_name,
    is_in_place_call,
    iter_step_frames,
    iter_user_frames,
    locate_operation,
    normalize_arguments,
)
from hierloss.diagnosis.torch_internals import get_base_tensor, get_next_sequence_number, is_functorch_active
from hierloss.diagnosis.training_state import TrainingState

_CONSTRAINT_WRITES = {"clamp", "clip", "clamp_min", "clamp_max", "renorm"}  # These do not count as updates.
_MANUAL_UPDATE_WRITES = {"add", "sub"}
_REPLACING_WRITES = {"copy", "data", "zero", "fill"}
_DISTANCE_FUNCTIONS = {"sub", "dist", "pairwise_distance", "cosine_similarity", "kl_div"}
_BROADCAST_FUNCTIONS = {"broadcast_tensors", "meshgrid"}  # Output i depends on input i only.


class StepTracer(TorchFunctionMode):
    """Runs ``step`` and passes its events to the detectors. Explains immediately the faults that end a run.

    Attributes:
        stale_finding: The first backward pass through an outdated graph or saved tensor.
        fatal_finding: A non-finite parameter, or a non-finite loss whose gradient was applied.
        loss_finding: A non-finite loss. It is not reported if a ``GradScaler`` or a check skips the update.
        gradient_finding: A non-finite gradient, with the same exception.
        clamp_bound_finding: A non-finite gradient that a clamp discarded at the value of its bound.
        finding_by_error: The explanation of each known error that torch raised.
    """

    def __init__(self, model: nn.Module, optimizers: list[Optimizer], state: TrainingState) -> None:
        super().__init__()
        self.state = state
        self.registry = TensorRegistry(model)
        self.dataflow = DataflowTracker(self.registry)
        self.history = GradientHistory(self.registry, optimizers)
        self.stale_gradients = StaleGradientDetector(self.registry)
        self.cancellations = CancellationDetector(self.registry)
        self.clamped_entries = ClampedEntryDetector(self.registry)
        self.call_count = 0
        self.backward_count = 0
        self.stale_finding: Finding | None = None
        self.fatal_finding: Finding | None = None
        self.loss_finding: Finding | None = None
        self.gradient_finding: Finding | None = None
        self.clamp_bound_finding: Finding | None = None
        self.finding_by_error: dict[BaseException, Finding] = {}
        self._optimizer_step_depth = 0
        self._previous_gradient_finding: Finding | None = None

    def trace_step(self, step: Callable[[], object]) -> None:
        """Call ``step`` once, with this mode and the optimizer hooks installed."""
        self.registry.scan_variables(get_referenced_variables(step).items(), between_calls=True)
        self.registry.call_sequence_numbers.append(get_next_sequence_number())
        self.dataflow.conversions.start_call()
        self.call_count += 1
        self._previous_gradient_finding = self.gradient_finding
        self._optimizer_step_depth = 0
        with (
            register_optimizer_step_pre_hook(self._on_optimizer_step_start),
            register_optimizer_step_post_hook(self._on_optimizer_step_end),
            self,
        ):
            step()
        self._check_parameters_finite(self.history.written_mask | ~self.history.optimized_mask)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._optimizer_step_depth and not torch.is_grad_enabled():  # Skip the optimizer's arithmetic.
            return func(*args, **(kwargs or {}))
        args, kwargs = normalize_arguments(args, kwargs)
        if is_functorch_active() or any(map(nn.parameter.is_lazy, args[:1])):
            return func(*args, **kwargs)
        name = get_call_name(func)
        if name == "backward" or func is torch.autograd.grad:
            return self._trace_backward(func, args, kwargs)
        if name in ("grad", "grad="):
            self._record_gradient_access(name, args)
        operands = self.dataflow.get_operands(name, args, kwargs)
        if any(
            isinstance(value, nn.Parameter) and value not in self.registry.tensor_names
            for value, _ in operands
        ):
            self._scan_local_variables()
        first_sequence_number = get_next_sequence_number()
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            self._explain_forward_error(error, name, operands)
            raise
        in_place = is_in_place_call(name, kwargs) or name == "data="
        outputs = collect_tensors(args[:1] if in_place else [result])
        if not outputs and name.strip("_") not in CONVERSION_METHODS:
            return result
        operation = locate_operation("floordiv" if kwargs.get("rounding_mode") else name.strip("_="))
        if not outputs:
            self.dataflow.record_conversion(operation, args[0], result)
        compares_equal = not in_place and self._compares_equal_operands(operation, operands)
        for index, output in enumerate(outputs):
            if in_place or name == "detach_" or all(output is not argument for argument in args):
                inputs = operands[index : index + 1] if name in _BROADCAST_FUNCTIONS else operands
                provenance = self.dataflow.record_output(operation, inputs, output, in_place=in_place)
                input_origins = filter(None, (operand.provenance.non_finite_origin for operand in inputs))
                origin = provenance.non_finite_origin or next(input_origins, None)
                annotate_new_nodes(
                    self.registry, output, operation, first_sequence_number, origin, compares_equal
                )
                self.clamped_entries.record_call(operation, inputs, output)
        if in_place and operation.name not in _CONSTRAINT_WRITES:
            self._record_write(operation, outputs, operands)
        return result

    def _trace_backward(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run and analyze ``func``, which is ``backward`` or ``autograd.grad``."""
        self._scan_local_variables()
        self.state.save_new_tensors()
        self.history.discard_cleared_gradients()
        accumulates = func is not torch.autograd.grad
        operation = locate_operation("backward" if accumulates else "autograd.grad")
        losses = collect_tensors(args[:1])
        operands = [Operand(loss, self.dataflow.get_provenance(loss)) for loss in losses]
        reachable_mask = merge_masks(operand.provenance.reachable_mask for operand in operands)
        cuts = merge_cuts(*(operand.provenance.cuts for operand in operands))
        self._check_losses_finite(operands)

        backward_pass = BackwardPass(self.registry, operation, losses, self.history.update_masks)
        self.cancellations.record_pass(backward_pass, losses, reachable_mask)
        if accumulates:
            self.stale_gradients.record_pass(operation, Provenance(reachable_mask, cuts), self.history.losses)
        try:
            with backward_pass.install_hooks(), self.clamped_entries.install_hooks(backward_pass):
                result = func(*args, **kwargs)
        except RuntimeError as error:
            finding = self._explain_pass(backward_pass, str(error))
            if finding := finding or no_gradient.explain_backward_error(backward_pass, cuts, str(error)):
                self.finding_by_error[error] = finding
            raise
        self.stale_finding = self.stale_finding or self._explain_pass(backward_pass, "")
        self.clamp_bound_finding = self.clamp_bound_finding or non_finite.explain_clamp_bound(backward_pass)
        backward_pass.mark_executed_nodes()
        self.backward_count += 1
        all_cuts = merge_cuts(cuts, self.dataflow.conversions.forward_cuts)
        self.history.record_pass(reachable_mask, all_cuts, backward_pass.zero_gradient_cuts)
        if accumulates:
            self._record_loss(LossTerm(operation, reachable_mask, tuple(cuts.items())), operands)
        else:
            leaves = (tensor for tensor in collect_tensors(args[1:2]) if tensor.is_leaf)
            self.history.inspected_mask |= self.registry.get_mask(leaves)
            self._record_returned_gradients(backward_pass, operands, collect_tensors(result))
        return result

    def _check_losses_finite(self, losses: list[Operand]) -> None:
        if not any(loss.pending_mask & self.history.optimized_mask for loss in self.history.losses):
            self.loss_finding = None  # The gradient of the earlier loss was discarded.
        for loss in losses:
            origin = loss.provenance.non_finite_origin
            if loss.is_scalar and origin and not origin.is_from_backward:
                self.loss_finding = self.loss_finding or non_finite.explain_forward_value(origin)

    def _record_loss(self, total: LossTerm, losses: list[Operand]) -> None:
        """Record a call of ``backward``. ``total`` is the term of each loss that is not a sum."""
        terms: set[LossTerm] = set()
        for loss in losses:
            loss_terms = loss.provenance.decomposition.terms
            terms |= {total} if loss_terms is None else loss_terms
            if loss.is_scalar:
                self.dataflow.backpropagated_losses[loss.value] = True
        pending_mask = total.reachable_mask & self.registry.parameter_mask
        if pending_mask:  # A sum may include a detached loss that was already backpropagated.
            terms = {term for term in terms if not dict(term.cuts).keys() <= self.dataflow.post_backward_cuts}
        self.history.losses.append(
            LossRecord(total.added_by, self.call_count, frozenset(terms), pending_mask)
        )

    def _record_returned_gradients(
        self, backward_pass: BackwardPass, losses: list[Operand], gradients: list[Tensor]
    ) -> None:
        if not all(map(is_finite, gradients)):  # The inputs of `autograd.grad` need not be leaves.
            finding = non_finite.explain_gradient(backward_pass, include_non_leaves=True)
            self.gradient_finding = finding or self.gradient_finding
        for gradient in gradients:
            self.dataflow.record_output(backward_pass.operation, losses, gradient, in_place=False)
            annotate_new_nodes(
                self.registry, gradient, backward_pass.operation, backward_pass.sequence_number
            )

    def _compares_equal_operands(self, operation: Operation, operands: list[Operand]) -> bool:
        """Return whether ``operation`` takes a distance between a value and itself, not at a perfect fit."""
        is_loss = operation.name.endswith("_loss") and "margin" not in operation.name
        if not (is_loss or operation.name in _DISTANCE_FUNCTIONS) or len(operands) < 2:
            return False
        (left, left_provenance), (right, right_provenance) = operands[:2]
        if not (isinstance(left, Tensor) and isinstance(right, Tensor)):
            return False
        shared_mask = left_provenance.dependency_mask & right_provenance.dependency_mask
        updated_mask = (
            left_provenance.reachable_mask | right_provenance.reachable_mask
        ) & self.history.applied_mask
        is_dense = left.layout == torch.strided and not (left.is_nested or right.is_sparse)
        is_comparable = is_dense and left.device == right.device
        return (
            bool(shared_mask | updated_mask)
            and is_comparable
            and torch.equal(left, right)
            and has_nonzero(left)
        )

    def _scan_local_variables(self) -> None:
        self.registry.scan_variables(
            [item for frame in iter_user_frames() for item in frame.f_locals.items()]
        )

    def _explain_pass(self, backward_pass: BackwardPass, error_message: str) -> Finding | None:
        if "returned nan values" in error_message:  # Anomaly mode raised before the NaN reached a leaf.
            return non_finite.explain_gradient(backward_pass, include_non_leaves=True)
        self.gradient_finding = non_finite.explain_gradient(backward_pass) or self.gradient_finding
        return stale_graphs.explain_pass(
            backward_pass, self.dataflow, self.history.last_optimizer_step, error_message
        )

    def _explain_forward_error(self, error: RuntimeError, call_name: str, operands: list[Operand]) -> None:
        if "Inference tensors cannot be saved for backward" in str(error):
            cuts = merge_cuts(*(operand.provenance.cuts for operand in operands))
            operation = locate_operation(call_name)
            self.finding_by_error[error] = no_gradient.explain_inference_tensor(
                self.registry, operation, cuts
            )
        if "is a view and its base or another view of its base has been modified" in str(error):
            tensors = collect_tensors(operand.value for operand in operands)
            views = [
                tensor for tensor in tensors if tensor.requires_grad and get_base_tensor(tensor) is not tensor
            ]
            if names := list(filter(None, map(self.registry.tensor_names.get, views))):
                self.finding_by_error[error] = create_stale_tensor_finding(
                    names, is_registered=True, in_distribution=self.registry.is_in_distribution(names)
                )

    def _record_gradient_access(self, call_name: str, args: tuple[Any, ...]) -> None:
        tensor = args[0]
        if call_name == "grad=":
            self.stale_gradients.record_clear(self.registry.get_bit(tensor))
        if call_name == "grad=" and args[1] is None:
            self.history.last_zero_grad = locate_operation("zero_grad")
            frames = (frame for frame in iter_step_frames() if frame.f_code.co_name == "zero_grad")
            callers = (frame.f_locals.get("self") for frame in frames)
            if any(caller is self.registry.model or isinstance(caller, Optimizer) for caller in callers):
                self.history.cleared_mask |= self.registry.get_bit(tensor)
        elif tensor.is_leaf and tensor.requires_grad and not isinstance(tensor, nn.Parameter):
            self.history.inspected_mask |= self.registry.get_bit(tensor)

    def _record_write(self, operation: Operation, targets: list[Tensor], operands: list[Operand]) -> None:
        storages = {get_storage(target) for target in targets}

        def is_written(tensor: Tensor | None) -> bool:
            return tensor is not None and get_storage(tensor) in storages

        if operation.name in _REPLACING_WRITES:
            self.stale_gradients.record_clear(
                self.registry.filter_parameters(lambda tensor: is_written(tensor.grad))
            )
        written_mask = self.registry.filter_parameters(is_written)
        if written_mask and self.backward_count:  # A write before the first backward pass is initialization.
            if operation.name in _MANUAL_UPDATE_WRITES:
                self.fatal_finding = self.fatal_finding or self.loss_finding
            dependency_mask = merge_masks(operand.provenance.dependency_mask for operand in operands)
            self.history.record_write(operation, written_mask, dependency_mask)

    def _on_optimizer_step_start(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._optimizer_step_depth += 1
        if not _has_closure(args, kwargs):
            self._record_optimizer_step(optimizer)

    @torch.no_grad()
    def _on_optimizer_step_end(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if _has_closure(args, kwargs):  # The closure computed the gradients during the step.
            self._record_optimizer_step(optimizer)
        optimizer_mask = self.history.get_optimizer_mask(optimizer)
        self._check_parameters_finite(optimizer_mask)
        self.stale_gradients.record_optimizer_step(optimizer_mask)
        self._optimizer_step_depth -= 1

    @torch.no_grad()
    def _record_optimizer_step(self, optimizer: Optimizer) -> None:
        operation = locate_operation(f"{type(optimizer).__name__}.step")
        if self.history.record_optimizer_step(optimizer, operation):
            self.clamped_entries.record_optimizer_step(self.history.get_optimizer_mask(optimizer))
            self.fatal_finding = self.fatal_finding or self.loss_finding
            if self.gradient_finding is self._previous_gradient_finding:
                self.gradient_finding = None
        elif self.gradient_finding is None and (origin := self.dataflow.last_non_finite_origin):
            # User code made the gradients non-finite after the backward pass.
            self.gradient_finding = non_finite.explain_forward_value(origin, "The gradient is not finite.")

    def _check_parameters_finite(self, mask: LeafMask) -> None:
        if self.fatal_finding is None and (non_finite_mask := self.history.get_newly_non_finite_mask(mask)):
            names = self.registry.get_names(non_finite_mask)
            update_finding = non_finite.explain_update(names, self.history.last_optimizer_step)
            self.fatal_finding = self.loss_finding or self.gradient_finding or update_finding


def _has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether the arguments of ``Optimizer.step``, which start with ``self``, include a closure."""
    return any(map(callable, [*args[1:], *kwargs.values()]))
