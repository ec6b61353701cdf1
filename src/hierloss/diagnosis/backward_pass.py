"""Observation of one backward pass, with hooks on every graph node."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from hierloss.core.torch_internals import get_version
from hierloss.diagnosis.leaf_masks import GradientCuts, LeafMask, merge_cuts, merge_masks
from hierloss.diagnosis.node_kinds import (
    CLAMP_KINDS,
    get_grad_fn,
    get_node_kind,
    is_linear_node,
    is_view_node,
)
from hierloss.diagnosis.provenance import NonFiniteOrigin
from hierloss.diagnosis.registry import TensorRegistry
from hierloss.diagnosis.tensor_values import compute_checksum, get_max_abs, has_nonzero, is_finite
from hierloss.diagnosis.torch_calls import Operation
from hierloss.diagnosis.torch_internals import (
    get_base_tensor,
    get_next_sequence_number,
    get_saved_tensors,
    get_sequence_number,
    get_within_bounds_mask,
    is_checkpointed,
)
from hierloss.engine.autograd_graph import Node, collect_nodes, get_children, is_custom_node, is_leaf_node

type Gradients = Sequence[Tensor | None]

_SATURATING_KINDS = CLAMP_KINDS | {"Relu", "Hardtanh", "Threshold", "Sigmoid", "Tanh", "Exp"}
_SATURATING_KINDS |= {"Softmax", "LogSoftmax", "Pow", "Abs", "ToCopy"}


def annotate_new_nodes(
    registry: TensorRegistry,
    output: Tensor,
    operation: Operation,
    first_sequence_number: int,
    non_finite_origin: NonFiniteOrigin | None = None,
    compares_equal_operands: bool = False,
) -> None:
    """Fill the ``NodeInfo`` of the nodes of ``output`` that were created from ``first_sequence_number``."""

    def is_new(node: Node) -> bool:
        # A node for a missing derivative has no valid sequence number, so the annotation is checked too.
        return (
            not is_leaf_node(node)
            and get_sequence_number(node) >= first_sequence_number
            and registry.get_node_info(node).operation is None
        )

    for node in collect_nodes([get_grad_fn(output)], is_new):
        info = registry.get_node_info(node)
        info.operation = operation
        info.non_finite_origin = non_finite_origin
        info.compares_equal_operands = compares_equal_operands
        # BatchNorm saves running statistics that its backward does not read.
        is_batch_norm = "BatchNorm" in get_node_kind(node)
        for key, tensor in get_saved_tensors(node).items():
            info.saved_versions[key] = get_version(tensor)
            base = get_base_tensor(tensor)
            if isinstance(base, nn.Parameter) or (base in registry.tensor_names and not is_batch_norm):
                info.saved_checksums[key] = compute_checksum(tensor)


def get_base_parameter(tensor: Tensor) -> Tensor | None:
    """Return the trainable parameter that ``tensor`` is, or is a view of, if any."""
    base = get_base_tensor(tensor)
    return base if isinstance(base, nn.Parameter) and base.requires_grad else None


class BackwardPass:
    """The observations from one call of ``backward`` or ``autograd.grad``.

    Args:
        registry: The registry of the diagnosis.
        operation: The call that starts the pass.
        losses: The tensors that the call differentiates.
        update_masks: The parameters that each update so far has changed.

    Attributes:
        sequence_number: The next sequence number at the start of the pass.
        current_node: The node that started last. If the pass raises, this node failed.
        modified_saved_tensors: The saved tensors that changed between the forward pass and each node's run.
        outdated_node: The first node that ran again after an update of a parameter that it depends on.
        zero_gradient_cuts: The operations that mapped a nonzero gradient to all zeros.
        non_finite_sources: For each node that received a non-finite gradient, the node that produced it.
        clamp_bound_source: A node whose non-finite gradient reached a clamp at the value of its bound.
    """

    def __init__(
        self,
        registry: TensorRegistry,
        operation: Operation,
        losses: list[Tensor],
        update_masks: list[LeafMask],
    ) -> None:
        self.registry = registry
        self.operation = operation
        self.roots = [loss.grad_fn for loss in losses if loss.grad_fn]
        self.nodes = [node for node in collect_nodes(self.roots) if not is_leaf_node(node)]
        self.sequence_number = get_next_sequence_number()
        self.current_node: Node = None
        self.modified_saved_tensors: dict[Node, list[Tensor]] = {}
        self.outdated_node: Node = None
        self.zero_gradient_cuts: GradientCuts = {}
        self.non_finite_sources: dict[Node, Node] = {}
        self.clamp_bound_source: Node = None
        self._update_masks = update_masks
        self._has_scalar_loss = len(losses) == 1 and losses[0].dim() == 0
        self._uses_autocast = any(torch.is_autocast_enabled(loss.device.type) for loss in losses)
        self._executed_nodes: list[Node] = []

    @cached_property
    def loss_term_nodes(self) -> set[Node]:
        """The nodes whose outputs enter the loss through linear operations only."""
        linear_nodes = collect_nodes(self.roots, is_linear_node)
        return {*self.roots, *(child for node in linear_nodes for child in get_children(node))}

    @contextlib.contextmanager
    def install_hooks(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for node in self.nodes:
                hooks.enter_context(node.register_prehook(partial(self._on_node_start, node)))
                hooks.enter_context(node.register_hook(partial(self._on_node_end, node)))
            yield

    def mark_executed_nodes(self) -> None:
        """Record in each ``NodeInfo`` that the node ran. Call this after the pass has been analyzed."""
        for node in self._executed_nodes:
            info = self.registry.get_node_info(node)
            if not info.has_run:
                info.prior_update_count = len(self._update_masks)
            info.last_backward_sequence_number = self.sequence_number

    def get_operation(self, node: Node) -> Operation:
        operation = self.registry.get_node_info(node).operation
        return operation or Operation(get_node_kind(node) or node.name())

    def is_reused(self, node: Node) -> bool:
        """Return whether ``node`` ran in an earlier pass or predates the diagnosis, and is not a view."""
        predates_diagnosis = get_sequence_number(node) < self.registry.initial_sequence_number
        # A view shares the storage of its base, so it cannot be out of date.
        return (self.registry.get_node_info(node).has_run or predates_diagnosis) and not is_view_node(node)

    def get_modified_tensors(self, node: Node) -> list[Tensor]:
        """Return the saved tensors of ``node`` that changed after the forward pass."""
        if node in self.modified_saved_tensors:
            return self.modified_saved_tensors[node]
        info = self.registry.get_node_info(node)
        return [
            tensor
            for key, tensor in get_saved_tensors(node).items()
            if (key in info.saved_versions and get_version(tensor) != info.saved_versions[key])
            or (key in info.saved_checksums and compute_checksum(tensor) != info.saved_checksums[key])
        ]

    def get_updated_dependencies(self, node: Node) -> LeafMask:
        """Return the parameters that ``node`` depends on and that were updated after it first ran."""
        updated_mask = merge_masks(self._update_masks[self.registry.get_node_info(node).prior_update_count :])
        return updated_mask & self.registry.get_reachable_mask(node) if updated_mask else 0

    def _on_node_start(self, node: Node, output_gradients: Sequence[Tensor]) -> None:
        self.current_node = node
        self._executed_nodes.append(node)
        if (
            node in self.non_finite_sources
            and get_node_kind(node) in CLAMP_KINDS
            and get_saved_tensors(node)
            and not is_finite(output_gradients[0][get_within_bounds_mask(node)])
        ):
            self.clamp_bound_source = self.non_finite_sources[node]
        if modified_tensors := self.get_modified_tensors(node):
            self.modified_saved_tensors[node] = modified_tensors
        if (
            self.outdated_node is None
            and self.registry.get_node_info(node).has_run
            and self._requires_current_parameters(node)
            and self.get_updated_dependencies(node)
        ):
            self.outdated_node = node

    def _requires_current_parameters(self, node: Node) -> bool:
        """Return whether it is a fault to run ``node`` again after an update.

        Within one call of ``step``, a graph with unmodified saved tensors gives the valid gradient of a
        snapshot. The exceptions are a reused scalar loss, a cached autocast copy, and a checkpointed node.
        """
        if get_sequence_number(node) < self.registry.call_sequence_numbers[-1]:
            return self.is_reused(node)
        uses_autocast_cache = self._uses_autocast and torch.is_autocast_cache_enabled()
        is_cached_cast = uses_autocast_cache and get_node_kind(node) == "ToCopy"
        return is_cached_cast or (node in self.roots and self._has_scalar_loss) or is_checkpointed(node)

    def _on_node_end(self, node: Node, input_gradients: Gradients, output_gradients: Gradients) -> None:
        edges = zip(node.next_functions, input_gradients, strict=False)
        magnitudes = [(child, get_max_abs(gradient)) for (child, _), gradient in edges if child]
        for child, magnitude in magnitudes:
            if not math.isfinite(magnitude) and (
                node in self.non_finite_sources or all(map(is_finite, output_gradients))
            ):
                self.non_finite_sources.setdefault(child, self.non_finite_sources.get(node, node))
        zeroed_children = [child for child, magnitude in magnitudes if magnitude == 0]
        if not zeroed_children:
            return
        is_all_zero = len(zeroed_children) == len(magnitudes)
        is_cut = is_custom_node(node) or (is_all_zero and self._is_zero_gradient_unintended(node))
        if is_cut and any(map(has_nonzero, output_gradients)):
            cut = {self.get_operation(node): self.registry.get_reachable_mask(*zeroed_children)}
            self.zero_gradient_cuts = merge_cuts(self.zero_gradient_cuts, cut)

    def _is_zero_gradient_unintended(self, node: Node) -> bool:
        """Return whether ``node`` saturated or has an all-zero parameter, and is not a mask or a hinge."""
        if get_node_kind(node) in _SATURATING_KINDS:
            return node not in self.loss_term_nodes
        saved_tensors = get_saved_tensors(node).values()
        return any(
            get_base_parameter(tensor) is not None and not has_nonzero(tensor) for tensor in saved_tensors
        )
