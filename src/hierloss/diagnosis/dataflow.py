"""Forward dataflow analysis: the leaves that each tensor depends on, and the cuts between them."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hierloss.diagnosis.conversions import ConversionTracker
from hierloss.diagnosis.leaf_masks import GradientCuts, LeafMask, merge_cuts, merge_masks
from hierloss.diagnosis.node_kinds import get_grad_fn
from hierloss.diagnosis.provenance import (
    NonFiniteOrigin,
    Operand,
    Provenance,
    SumDecomposition,
    decompose_output,
)
from hierloss.diagnosis.registry import TensorRegistry
from hierloss.diagnosis.tensor_values import collect_tensors, get_max_abs, get_storage, is_finite
from hierloss.diagnosis.torch_calls import Operation, iter_step_frames, locate_operation, uses_only_metadata
from hierloss.diagnosis.torch_internals import get_base_tensor, get_sequence_number
from hierloss.engine.autograd_graph import is_custom_node

_ZERO_DERIVATIVE_OPERATIONS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "floordiv"}
_ZERO_DERIVATIVE_OPERATIONS |= {"normal", "bernoulli", "poisson"}
# Loss functions whose names do not end in "_loss".
_OTHER_LOSS_FUNCTIONS = {"kl_div", "cross_entropy", "binary_cross_entropy_with_logits", "cosine_similarity"}
# Methods that read only metadata from all arguments except the first.
_CAST_METHODS = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


class InPlaceWrite(NamedTuple):
    """The last operation that wrote to a storage, and the cuts of all values written to it."""

    operation: Operation
    cuts: GradientCuts


class DataflowTracker:
    """Maintains a :class:`Provenance` for every tensor that ``step`` uses.

    Attributes:
        backpropagated_losses: The scalar losses whose backward pass has completed.
        post_backward_cuts: The cuts that were applied to those losses, as for logging.
        rewrapped_mask: The leaves that were created from the storage of another tensor.
        last_non_finite_origin: The origin of the most recent non-finite output.
    """

    def __init__(self, registry: TensorRegistry) -> None:
        self.conversions = ConversionTracker(registry)
        self.backpropagated_losses = WeakIdKeyDictionary()
        self.post_backward_cuts: set[Operation] = set()
        self.rewrapped_mask: LeafMask = 0
        self.last_non_finite_origin: NonFiniteOrigin | None = None
        self._registry = registry
        self._used_as_target_mask: LeafMask = 0
        self._used_as_input_mask: LeafMask = 0
        self._provenance_by_tensor = WeakIdKeyDictionary()
        self._provenance_by_storage = WeakIdKeyDictionary()
        self._write_by_storage = WeakIdKeyDictionary()
        self._no_grad_cut: Operation | None = None

    @property
    def target_only_mask(self) -> LeafMask:
        """The leaves whose detached outputs were used only as targets of a loss, as a teacher's are."""
        return self._used_as_target_mask & ~self._used_as_input_mask

    def get_last_write(self, tensor: Tensor) -> InPlaceWrite | None:
        return self._write_by_storage.get(get_storage(tensor))

    def get_provenance(self, tensor: Tensor) -> Provenance:
        provenance = self._provenance_by_tensor.get(tensor)
        if provenance is None:
            provenance = self._provenance_by_tensor[tensor] = self._infer_provenance(tensor)
        node = get_grad_fn(tensor)
        if node is not None and get_sequence_number(node) != provenance.sequence_number:
            # The tensor is the output of a custom Function, or the base of a view that was written to.
            custom_input_mask = merge_masks(provenance.cuts.values()) if is_custom_node(node) else 0
            provenance = self._provenance_by_tensor[tensor] = replace(
                provenance,
                reachable_mask=self._registry.get_reachable_mask(node) | custom_input_mask,
                decomposition=SumDecomposition(),
                sequence_number=get_sequence_number(node),
            )
        elif node is None and tensor.requires_grad and get_base_tensor(tensor) is tensor:
            provenance = replace(provenance, reachable_mask=self._registry.get_bit(tensor))
        if write := self.get_last_write(tensor):
            provenance = replace(provenance, cuts=merge_cuts(provenance.cuts, write.cuts))
        return provenance

    def get_operands(self, call_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Operand]:
        """Return the arguments whose values the call ``call_name`` reads. Must precede the call."""
        arguments = [*args, *kwargs.values()]
        if uses_only_metadata(call_name) or call_name in ("new_tensor", "data=", "copy_"):
            arguments = arguments[1:]
        tensors = collect_tensors(arguments[:1] if call_name in _CAST_METHODS else arguments)
        operands = [Operand(tensor, self.get_provenance(tensor)) for tensor in tensors]
        return [*operands, *self.conversions.iter_dependent_operands(call_name, arguments)]

    def record_output(
        self, operation: Operation, operands: list[Operand], output: Tensor, *, in_place: bool
    ) -> Provenance:
        """Compute, store and return the provenance of ``output`` from that of ``operands``."""
        node = get_grad_fn(output)
        reachable_mask = merge_masks(operand.provenance.reachable_mask for operand in operands)
        cuts = merge_cuts(*(operand.provenance.cuts for operand in operands))
        if torch.is_grad_enabled():
            self._no_grad_cut = None
        if reachable_mask and (node is None or operation.name in _ZERO_DERIVATIVE_OPERATIONS):
            if self._is_backpropagated_loss(operands[0].value):
                self.post_backward_cuts.add(operation)
            cuts = merge_cuts(cuts, {self._identify_cut(operation): reachable_mask})
            reachable_mask = 0
        if reachable_mask and cuts:
            self._record_detached_operands(operation, operands)
        provenance = Provenance(
            reachable_mask,
            cuts,
            decompose_output(operation, operands),
            None if is_finite(output) else self._record_non_finite_output(operation, operands, output),
            None if node is None else get_sequence_number(node),
        )
        if in_place:
            previous_write = self.get_last_write(output)
            written_cuts = merge_cuts(previous_write.cuts if previous_write else {}, cuts)
            self._write_by_storage[get_storage(output)] = InPlaceWrite(operation, written_cuts)
        self._provenance_by_tensor[output] = provenance
        self._provenance_by_storage[get_storage(output)] = provenance
        return provenance

    def record_conversion(self, operation: Operation, tensor: Tensor, result: object) -> None:
        """Record that ``operation`` converted ``tensor`` to the Python or NumPy value ``result``."""
        provenance = self.get_provenance(tensor)
        if self._is_backpropagated_loss(tensor):
            self.post_backward_cuts.add(operation)
        new_cut = {operation: provenance.reachable_mask} if provenance.reachable_mask else {}
        self.conversions.record_conversion(result, tensor.numel(), merge_cuts(provenance.cuts, new_cut))

    def _is_backpropagated_loss(self, value: object) -> bool:
        return isinstance(value, Tensor) and value in self.backpropagated_losses

    def _record_detached_operands(self, operation: Operation, operands: list[Operand]) -> None:
        detached_mask = merge_masks(
            provenance.dependency_mask for _, provenance in operands if not provenance.reachable_mask
        )
        is_loss = operation.name in _OTHER_LOSS_FUNCTIONS or operation.name.endswith("_loss")
        if (is_loss and operands[0].provenance.reachable_mask) or operation.name == "sub":
            self._used_as_target_mask |= detached_mask
        else:
            self._used_as_input_mask |= detached_mask

    def _infer_provenance(self, tensor: Tensor) -> Provenance:
        """Return the provenance of a ``tensor`` that no traced call returned."""
        is_parameter = isinstance(tensor, nn.Parameter)
        if tensor in self._registry.tensor_names and not is_parameter:
            return Provenance()
        source = self._provenance_by_storage.get(get_storage(tensor))
        if source is None or get_grad_fn(tensor) is not None:
            return Provenance() if is_parameter else Provenance(cuts=self.conversions.pending_cuts)
        if tensor.requires_grad and (source.reachable_mask or source.cuts):
            self.rewrapped_mask |= self._registry.get_bit(tensor)
        constructor_cut = {}
        if source.reachable_mask:
            constructor_cut[locate_operation(f"{type(tensor).__name__}(...)")] = source.reachable_mask
        cuts = merge_cuts(source.cuts, constructor_cut)
        return Provenance(cuts=cuts, non_finite_origin=source.non_finite_origin)

    def _identify_cut(self, operation: Operation) -> Operation:
        """Return ``operation``, or one shared cut for all the operations in a ``no_grad`` block."""
        if torch.is_grad_enabled():
            return operation
        if self._no_grad_cut is None:
            codes = (frame.f_code for frame in iter_step_frames())
            torch_callers = {code.co_name for code in codes if "torch" in code.co_filename}
            name = next((name for name in ("sample", "checkpoint") if name in torch_callers), "no_grad")
            self._no_grad_cut = Operation(name, operation.site)
        return self._no_grad_cut

    def _record_non_finite_output(
        self, operation: Operation, operands: list[Operand], output: Tensor
    ) -> NonFiniteOrigin:
        origins = [provenance.non_finite_origin for _, provenance in operands if provenance.non_finite_origin]
        inputs = [value for value, _ in operands if isinstance(value, Tensor) and value is not output]
        if origins:
            origin = next((origin for origin in origins if origin.first_nan_operation), origins[0])
        elif non_finite_inputs := [value for value in inputs if not is_finite(value)]:
            origin = NonFiniteOrigin(operation, self._registry.get_name(non_finite_inputs[0]))
        else:
            origin = NonFiniteOrigin(operation, max_abs_input=max(map(get_max_abs, inputs), default=0))
        if origin.first_nan_operation is None and math.isnan(get_max_abs(output)):
            origin = origin._replace(first_nan_operation=operation)
        self.last_non_finite_origin = origin
        return origin
