"""``no-gradient`` findings for parameter entries in the zero-gradient region of a clamp.

A clamp here is any operation that is constant beyond a fixed threshold, such as ``clamp``, ``relu`` or
``maximum``. If its input is an elementwise function of one parameter, no batch can give the entries in that
region a gradient. A clamp of an activation depends on the batch, and is ignored.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from hierloss.diagnosis.backward_pass import BackwardPass, Gradients
from hierloss.diagnosis.finding import Finding, format_names
from hierloss.diagnosis.leaf_masks import LeafMask, merge_masks
from hierloss.diagnosis.node_kinds import CLAMP_KINDS, VIEW_KINDS, get_grad_fn, get_node_kind
from hierloss.diagnosis.provenance import Operand
from hierloss.diagnosis.registry import TensorRegistry
from hierloss.diagnosis.torch_calls import Operation
from hierloss.diagnosis.torch_internals import is_batched_gradient
from hierloss.engine.autograd_graph import Node, get_children, is_leaf_node

_COMPARISONS = {"gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal"}
_SELECTION_KINDS = {"Where", "MaskedFill"}
_MASKING_KINDS = _SELECTION_KINDS | {"Mul"}  # A clamp, if the mask compares the input with a constant.
_THRESHOLD_KINDS = CLAMP_KINDS | {"Maximum", "Minimum", "Fmax", "Fmin", "Relu", "Hardtanh", "Threshold"}
_THRESHOLD_KINDS |= {"Hardsigmoid", "Hardswish", "Softshrink", "Hardshrink"}
# Each output entry of these nodes is a function of at most one entry of the differentiable input.
_ELEMENTWISE_KINDS = VIEW_KINDS | _THRESHOLD_KINDS | _SELECTION_KINDS
_ELEMENTWISE_KINDS |= {"Clone", "ToCopy", "UnsafeView", "Repeat", "Split", "SplitWithSizes", "Unbind", "Flip"}
_ELEMENTWISE_KINDS |= {"Index", "DiagEmbed", "Tril", "Triu", "Add", "Sub", "Rsub", "Mul", "Div", "Neg", "Abs"}
_ELEMENTWISE_KINDS |= {"Reciprocal", "Pow", "Sqrt", "Rsqrt", "Exp", "Exp2", "Expm1", "Log", "Log2", "Log1P"}
_ELEMENTWISE_KINDS |= {"Sigmoid", "Tanh", "Softplus", "LogSigmoid", "Elu"}
_FIX = (
    "initialize every entry strictly inside the bounds, and replace the operation with a smooth one: "
    "hl.constrained(initial, constraint), softplus or sigmoid. Alternatively, remove the operation from the "
    "forward pass and clamp the parameter in place after each optimizer.step(), under torch.no_grad()."
)


@dataclass
class _ClampedParameter:
    """Boolean tensors with the shape of one parameter, accumulated over all calls of ``step``."""

    is_blocked: Tensor  # A clamp mapped a nonzero gradient of the entry to zero.
    has_gradient: Tensor  # The entry had a nonzero gradient in an optimizer step.
    operation: Operation | None = None  # The first clamp that blocked an entry.


class ClampedEntryDetector:
    """Detects the parameter entries that a clamp blocks and that get no gradient from any other path."""

    def __init__(self, registry: TensorRegistry) -> None:
        self._registry = registry
        self._threshold_comparisons: set[Operation] = set()
        self._parameters: dict[LeafMask, _ClampedParameter] = {}

    def record_call(self, operation: Operation, operands: list[Operand], output: Tensor) -> None:
        """Record in the ``NodeInfo`` of ``output`` whether the other ``operands`` are constants."""
        if operation.name in _COMPARISONS:
            dependent_operands = [operand for operand in operands if operand.provenance.dependency_mask]
            if len(dependent_operands) == 1:
                self._threshold_comparisons.add(operation)
        node = get_grad_fn(output)
        if node is None or (kind := get_node_kind(node)) not in _ELEMENTWISE_KINDS:
            return
        info = self._registry.get_node_info(node)
        reachable_mask = merge_masks(operand.provenance.reachable_mask for operand in operands)
        other_operands = [operand for operand in operands if not operand.provenance.reachable_mask]
        cuts = [cut for operand in other_operands for cut in operand.provenance.cuts.items()]
        if kind in _SELECTION_KINDS or (cuts and kind in _MASKING_KINDS):
            info.selects_by_threshold = bool(cuts) and all(
                cut in self._threshold_comparisons and mask == reachable_mask for cut, mask in cuts
            )
            info.has_variable_operand = not info.selects_by_threshold
        elif cuts or kind in _THRESHOLD_KINDS:
            info.has_variable_operand = bool(cuts)
        elif reachable_mask.bit_count() == 1:
            info.has_variable_operand = not all(self._is_constant(item, operands) for item in other_operands)

    def _is_constant(self, operand: Operand, all_operands: list[Operand]) -> bool:
        """Return whether ``operand`` is a floating scalar, or a buffer that does not add a batch axis."""
        value = operand.value
        if not isinstance(value, Tensor) or (operand.is_scalar and value.is_floating_point()):
            return True
        return any(value is buffer for buffer in self._registry.model.buffers()) and all(
            value.numel() <= other.numel()
            for other, provenance in all_operands
            if isinstance(other, Tensor) and provenance.reachable_mask
        )

    @contextlib.contextmanager
    def install_hooks(self, backward_pass: BackwardPass) -> Iterator[None]:
        """Observe each node of ``backward_pass`` that clamps an elementwise function of one parameter."""
        with contextlib.ExitStack() as hooks:
            for node in filter(self._is_clamp, backward_pass.nodes):
                if bit := self._find_source_parameter(node):
                    if bit not in self._parameters:
                        no_entries = torch.zeros_like(self._registry.parameters[bit], dtype=torch.bool)
                        self._parameters[bit] = _ClampedParameter(no_entries, no_entries.clone())
                    hooks.enter_context(
                        node.register_hook(partial(self._on_clamp_end, backward_pass, node, bit))
                    )
            yield

    def _is_clamp(self, node: Node) -> bool:
        kind = get_node_kind(node)
        return kind in _THRESHOLD_KINDS or (
            kind in _MASKING_KINDS and self._registry.get_node_info(node).selects_by_threshold
        )

    def _find_source_parameter(self, node: Node) -> LeafMask:
        """Return the bit of the parameter of which ``node`` is an elementwise function, or 0."""
        while not is_leaf_node(node):
            children = set(get_children(node))
            is_elementwise = get_node_kind(node) in _ELEMENTWISE_KINDS and len(children) == 1
            if not is_elementwise or self._registry.get_node_info(node).has_variable_operand:
                return 0
            node = children.pop()
        is_dense = node.variable.layout == torch.strided
        return self._registry.get_bit(node.variable) & self._registry.parameter_mask if is_dense else 0

    def _on_clamp_end(
        self,
        backward_pass: BackwardPass,
        node: Node,
        bit: LeafMask,
        input_gradients: Gradients,
        output_gradients: Gradients,
    ) -> None:
        edges = zip(node.next_functions, input_gradients, strict=False)
        inputs = [(edge, gradient) for edge, gradient in edges if edge[0] and gradient is not None]
        output_gradient = output_gradients[0]
        if len(inputs) != 1 or output_gradient is None or is_batched_gradient(output_gradient):
            return
        (child, output_index), input_gradient = inputs[0]
        if input_gradient.numel() != output_gradient.numel():  # The parameter is a bound for a batch.
            return
        is_blocked = (input_gradient == 0) & (output_gradient.reshape(input_gradient.shape) != 0)
        if not is_blocked.any() or _is_hinge_penalty(backward_pass, node, output_gradient):
            return
        if not is_leaf_node(child):  # Map the entries of the clamp's input to those of the parameter.
            (gradient,) = torch.autograd.grad(
                [GradientEdge(child, output_index)],
                [self._registry.parameters[bit]],
                [is_blocked.to(input_gradient.dtype)],
                retain_graph=True,
            )
            is_blocked = gradient.abs() > 0
        record = self._parameters[bit]
        record.is_blocked |= is_blocked
        record.operation = record.operation or backward_pass.get_operation(node)

    def record_optimizer_step(self, optimizer_mask: LeafMask) -> None:
        """Record the nonzero gradient entries that an optimizer with ``optimizer_mask`` applies."""
        for bit, parameter in self._registry.iter_parameters(optimizer_mask & merge_masks(self._parameters)):
            if parameter.grad is not None:
                self._parameters[bit].has_gradient |= parameter.grad.to_dense() != 0

    def count_blocked_entries(self, mask: LeafMask) -> dict[LeafMask, int]:
        """Count the blocked entries that never had a gradient, for each parameter in ``mask`` with any."""
        counts = {
            bit: int((record.is_blocked & ~record.has_gradient).sum())
            for bit, record in self._parameters.items()
            if bit & mask
        }
        return {bit: count for bit, count in counts.items() if count}

    def iter_findings(self, blocked_counts: dict[LeafMask, int]) -> Iterator[Finding]:
        """Yield one finding per clamp, for the result ``blocked_counts`` of :meth:`count_blocked_entries`."""
        for operation in filter(
            None, dict.fromkeys(self._parameters[bit].operation for bit in blocked_counts)
        ):
            bits = [bit for bit in blocked_counts if self._parameters[bit].operation == operation]
            blocked_count = sum(blocked_counts[bit] for bit in bits)
            entry_count = sum(self._registry.parameters[bit].numel() for bit in bits)
            yield Finding(
                "no-gradient",
                f"{operation} has a zero derivative at {blocked_count} of the {entry_count} entries of "
                f"{format_names(self._registry.get_names(merge_masks(bits)))}, which are at or beyond its "
                "bound. No batch can give these entries a gradient, so they are not trained.",
                _FIX,
                operation.site,
            )


def _is_hinge_penalty(backward_pass: BackwardPass, node: Node, output_gradient: Tensor) -> bool:
    """Return whether the loss adds the sum or mean of the output of ``node``, as in ``relu(-w).sum()``."""
    return node in backward_pass.loss_term_nodes and bool(output_gradient.amin() == output_gradient.amax())
