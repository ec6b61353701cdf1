"""Detection of gradients that cancel, by repeating part of a backward pass with scaled seed gradients.

A true gradient is proportional to the seed gradient, however small it is. Rounding noise is proportional only
for a factor of two, which is exact in floating point. A hook that clips or adds noise fails for both factors.
"""

import contextlib
import math
from collections.abc import Container
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from hierloss.diagnosis.backward_pass import Gradients
from hierloss.diagnosis.leaf_masks import LeafMask
from hierloss.diagnosis.node_kinds import VIEW_KINDS, get_node_kind
from hierloss.diagnosis.registry import TensorRegistry
from hierloss.diagnosis.tensor_values import get_max_abs
from hierloss.engine.autograd_graph import Node, collect_nodes, is_leaf_node

# A zero gradient from these nodes means that their output is invariant to their input.
_NORMALIZATION_SUFFIXES = ("Softmax", "BatchNorm", "LayerNorm", "GroupNorm")
_SCALING_KINDS = {"Mul", "Div", "Mean"}
_ZERO_PRESERVING_KINDS = VIEW_KINDS | _SCALING_KINDS | {"Sub", "Cat", "Stack"}
_DEFAULT_TOLERANCE = 0.01
_LOW_PRECISION_TOLERANCE = 0.1


class Attenuation(NamedTuple):
    """The largest decrease in gradient magnitude along a path through the graph."""

    ratio: float = math.inf
    node: Node = None
    is_reduction: bool = False  # It occurred in the sum over the rows that share a parameter.
    is_cancellation: bool = False  # A ratio of zero is not caused by a mask or a ReLU.


class _IncomingGradient(NamedTuple):
    magnitude: float = 0.0
    sender: Node = None
    attenuation: Attenuation = Attenuation()


class GradientProbe:
    """Backpropagates ``seeds`` from ``root``, without freeing the graph or modifying ``.grad``.

    Attributes:
        significant_mask: The parameters whose gradient exceeds rounding noise.
        cancellations: The attenuation of each parameter whose gradient cancels, by bit.
        captured_gradients: The output gradients of each node in ``captured_nodes``.
    """

    def __init__(
        self, registry: TensorRegistry, root: Node, seeds: Gradients, captured_nodes: Container[Node] = ()
    ) -> None:
        self.significant_mask: LeafMask = 0
        self.cancellations: dict[LeafMask, Attenuation] = {}
        self.captured_gradients: dict[Node, Gradients] = {}
        self._registry = registry
        self._captured_nodes = captured_nodes
        self._largest_incoming: dict[Node, _IncomingGradient] = {}
        self._tolerance = _DEFAULT_TOLERANCE
        reachable_parameters = registry.iter_parameters(registry.get_reachable_mask(root))
        if parameters := {bit: tensor for bit, tensor in reachable_parameters if tensor.requires_grad}:
            self._classify_parameters(parameters, root, seeds)

    def _classify_parameters(self, parameters: dict[LeafMask, Tensor], root: Node, seeds: Gradients) -> None:
        seed_by_edge = {
            GradientEdge(root, index): seed for index, seed in enumerate(seeds) if seed is not None
        }

        @cache
        def compute_gradients(factor: float) -> dict[LeafMask, Tensor]:
            gradients = torch.autograd.grad(
                list(seed_by_edge),
                list(parameters.values()),
                [factor * seed for seed in seed_by_edge.values()],
                retain_graph=True,
                allow_unused=True,
            )
            pairs = zip(parameters, gradients, strict=True)
            return {bit: gradient / factor for bit, gradient in pairs if gradient is not None}

        def changes_with_scale(bit: LeafMask, factor: float) -> bool:
            expected = compute_gradients(1)[bit]
            actual = compute_gradients(factor)[bit]
            magnitude = max(get_max_abs(expected), get_max_abs(actual))
            return get_max_abs(actual - expected) > self._tolerance * magnitude

        with contextlib.ExitStack() as hooks:
            for node in collect_nodes([root], lambda node: not is_leaf_node(node)):
                hooks.enter_context(node.register_hook(partial(self._on_node_end, node)))
            unscaled_gradients = compute_gradients(1)
        for bit, gradient in unscaled_gradients.items():
            magnitude = get_max_abs(gradient)
            is_noise = changes_with_scale(bit, math.sqrt(2)) and not changes_with_scale(bit, 2)
            leaf_node = get_gradient_edge(parameters[bit]).node
            attenuation = self._get_attenuation(leaf_node, magnitude, is_reduction=True)
            if magnitude and not is_noise:
                self.significant_mask |= bit
            elif attenuation.node is not None and (is_noise or attenuation.is_cancellation):
                self.cancellations[bit] = attenuation

    def _get_attenuation(self, node: Node, magnitude: float, *, is_reduction: bool = False) -> Attenuation:
        """Return the attenuation up to ``node``, whose incoming gradients sum to ``magnitude``."""
        incoming = self._largest_incoming.get(node, _IncomingGradient())
        if incoming.magnitude and (ratio := magnitude / incoming.magnitude) < incoming.attenuation.ratio:
            return Attenuation(ratio, incoming.sender, is_reduction, is_cancellation=True)
        return incoming.attenuation

    def _on_node_end(self, node: Node, input_gradients: Gradients, output_gradients: Gradients) -> None:
        if node in self._captured_nodes:
            self.captured_gradients[node] = output_gradients
        defined_gradients = [gradient for gradient in output_gradients if gradient is not None]
        output_magnitude = max(map(get_max_abs, defined_gradients), default=0)
        output_size = max(map(Tensor.numel, defined_gradients), default=0)
        # Accelerators may multiply float32 matrices with the precision of float16.
        if any(gradient.itemsize < 4 or not gradient.is_cpu for gradient in defined_gradients):
            self._tolerance = _LOW_PRECISION_TOLERANCE
        prior_attenuation = self._get_attenuation(node, output_magnitude)
        for (child, _), gradient in zip(node.next_functions, input_gradients, strict=False):
            if child is None or gradient is None:
                continue
            magnitude = get_max_abs(gradient)
            attenuation = prior_attenuation
            is_reduction = gradient.numel() < output_size
            is_scaling = magnitude and not is_reduction and get_node_kind(node) in _SCALING_KINDS
            if output_magnitude and magnitude / output_magnitude < attenuation.ratio and not is_scaling:
                is_cancellation = magnitude == 0 and self._is_invariant(node)
                attenuation = Attenuation(magnitude / output_magnitude, node, is_reduction, is_cancellation)
            if child not in self._largest_incoming or magnitude > self._largest_incoming[child].magnitude:
                self._largest_incoming[child] = _IncomingGradient(magnitude, node, attenuation)

    def _is_invariant(self, node: Node) -> bool:
        """Return whether ``node`` ignores its input, or takes the distance between a value and itself."""
        operation = self._registry.get_node_info(node).operation
        is_ctc_loss = operation is not None and operation.name == "ctc_loss"
        if is_ctc_loss or get_node_kind(node).endswith(_NORMALIZATION_SUFFIXES):
            return True
        input_nodes = collect_nodes(
            [node], lambda other: other is node or get_node_kind(other) in _ZERO_PRESERVING_KINDS
        )
        return any(self._registry.get_node_info(other).compares_equal_operands for other in input_nodes)
