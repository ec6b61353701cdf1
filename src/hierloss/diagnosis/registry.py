"""Registry that maps each autograd leaf tensor to a bit, and tensors and graph nodes to qualified names."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hierloss.diagnosis.attributes import (
    is_distribution,
    iter_attributes,
    iter_distribution_values,
    iter_nested_values,
)
from hierloss.diagnosis.leaf_masks import ALL_LEAVES, LeafMask, merge_masks
from hierloss.diagnosis.node_kinds import get_grad_fn
from hierloss.diagnosis.provenance import NonFiniteOrigin
from hierloss.diagnosis.torch_calls import Operation, locate_operation
from hierloss.diagnosis.torch_internals import SavedTensorKey, get_next_sequence_number, get_sequence_number
from hierloss.engine.autograd_graph import Node, get_leaf_tensors


@dataclass
class NodeInfo:
    """Annotations of one graph node. They are stored in ``node.metadata``, and reference no tensor.

    Attributes:
        operation: The call that created the node.
        output_name: The variable or attribute that referenced the node's output.
        saved_versions: The version counter of each saved tensor, after the forward call.
        saved_checksums: The checksum of each saved tensor that outlives the step, after the forward call.
        non_finite_origin: The origin of the non-finite values in the call's operands or output.
        compares_equal_operands: Whether the call computed a distance between a value and itself.
        has_variable_operand: Whether a non-differentiable operand can change between steps.
        selects_by_threshold: Whether the call's condition compares its input with a constant.
        last_backward_sequence_number: The next sequence number when the node last ran, or ``None``.
        prior_update_count: The number of parameter updates before the node first ran.
    """

    operation: Operation | None = None
    output_name: str | None = None
    saved_versions: dict[SavedTensorKey, int] = field(default_factory=dict)
    saved_checksums: dict[SavedTensorKey, int] = field(default_factory=dict)
    non_finite_origin: NonFiniteOrigin | None = None
    compares_equal_operands: bool = False
    has_variable_operand: bool = False
    selects_by_threshold: bool = False
    last_backward_sequence_number: int | None = None
    prior_update_count: int = 0

    @property
    def has_run(self) -> bool:
        return self.last_backward_sequence_number is not None


class TensorRegistry:
    """Assigns a bit to each leaf tensor, and collects names from the model and from user variables.

    Attributes:
        initial_sequence_number: The next sequence number when the diagnosis started.
        call_sequence_numbers: The next sequence number at the start of each call of ``step``.
        parameters: The leaves that appear intended for training, by bit. Some may be plain tensors.
        first_uses: The operation that first used each ``nn.Parameter``, by bit.
        tensor_names: The qualified name of each tensor that has one.
        container_paths: The model attribute that references each unregistered leaf, by bit.
        derived_attributes: The ``grad_fn`` of each model attribute that predates the diagnosis, by path.
        retained_graphs: The ``grad_fn`` of each variable that existed before the current call, by path.
        known_floats: The floats that existed before the current call.
        registered_mask: The parameters in ``model.parameters()``.
        persistent_mask: The parameters that user variables reference between calls.
        eval_mode_mask: The parameters of modules in eval mode, which are taken as intentionally constant.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.initial_sequence_number = get_next_sequence_number()
        self.call_sequence_numbers: list[int] = []
        self.parameters: dict[LeafMask, Tensor] = {}
        self.first_uses: dict[LeafMask, Operation] = {}
        self.tensor_names = WeakIdKeyDictionary()
        self.container_paths: dict[LeafMask, str] = {}
        self.derived_attributes: dict[str, Node] = {}
        self.retained_graphs: dict[str, Node] = {}
        self.known_floats: set[float] = set()
        self.registered_mask: LeafMask = 0
        self.persistent_mask: LeafMask = 0
        self.eval_mode_mask: LeafMask = 0
        self._distribution_paths: set[str] = set()
        self._bits = WeakIdKeyDictionary()
        self._leaf_count = 0
        self._metadata_key = object()
        self.scan_variables([])

    @property
    def parameter_mask(self) -> LeafMask:
        return merge_masks(self.parameters)

    def get_bit(self, leaf: Tensor, *, is_parameter: bool = False) -> LeafMask:
        """Return the bit of ``leaf``, assigning one if needed. ``is_parameter`` marks a plain tensor."""
        if (bit := self._bits.get(leaf)) is None:
            bit = self._bits[leaf] = 1 << self._leaf_count
            self._leaf_count += 1
            if isinstance(leaf, nn.Parameter):
                self.first_uses[bit] = locate_operation("use")
        if is_parameter or isinstance(leaf, nn.Parameter):
            self.parameters[bit] = leaf
        return bit

    def get_mask(self, leaves: Iterable[Tensor], *, is_parameter: bool = False) -> LeafMask:
        return merge_masks(self.get_bit(leaf, is_parameter=is_parameter) for leaf in leaves)

    def get_reachable_mask(self, *nodes: Node) -> LeafMask:
        """Return the leaves that a backward pass from ``nodes`` reaches."""
        return self.get_mask(get_leaf_tensors(*nodes))

    def iter_parameters(self, mask: LeafMask) -> Iterator[tuple[LeafMask, Tensor]]:
        """Yield the bit and the tensor of each parameter in ``mask``."""
        return ((bit, parameter) for bit, parameter in list(self.parameters.items()) if bit & mask)

    def filter_parameters(self, predicate: Callable[[Tensor], bool], mask: LeafMask = ALL_LEAVES) -> LeafMask:
        """Return the parameters in ``mask`` for which ``predicate`` is true."""
        return merge_masks(bit for bit, parameter in self.iter_parameters(mask) if predicate(parameter))

    def get_names(self, mask: LeafMask) -> list[str]:
        return [self.get_name(parameter) for _, parameter in self.iter_parameters(mask)]

    def get_name(self, tensor: Tensor) -> str:
        return self.tensor_names.get(tensor) or f"<{type(tensor).__name__} of shape {tuple(tensor.shape)}>"

    def get_node_info(self, node: Node) -> NodeInfo:
        if (info := node.metadata.get(self._metadata_key)) is None:
            info = node.metadata[self._metadata_key] = NodeInfo()
        return info

    def is_in_distribution(self, names: Iterable[str]) -> bool:
        """Return whether any of the tensors ``names`` is stored in a ``torch.distributions`` object."""
        return not self._distribution_paths.isdisjoint(names)

    def scan_variables(self, variables: Iterable[tuple[str, Any]], *, between_calls: bool = False) -> None:
        """Collect names from the model and from the ``(name, value)`` pairs in ``variables``.

        Pass ``between_calls=True`` while ``step`` is not running, to also record what outlives a call.
        """
        for name, parameter in self.model.named_parameters():
            self.tensor_names[parameter] = name
            self.registered_mask |= self.get_bit(parameter)
        if between_calls:
            self.known_floats = set()
            self.retained_graphs = {}
            self._record_eval_modes(self.model)
        for attribute in list(iter_attributes(self.model)):
            self._scan_value(attribute.path, attribute.value, attribute.path, between_calls)
        for name, value in variables:
            self._scan_value(name, value, None, between_calls)

    def _scan_value(self, name: str, value: Any, container_path: str | None, between_calls: bool) -> None:
        items = list(iter_nested_values(name, value, include_objects=True))
        for distribution_path, distribution in [pair for pair in items if is_distribution(pair[1])]:
            distribution_items = dict(iter_distribution_values(distribution_path, distribution))
            self._distribution_paths.update(distribution_items)
            items += distribution_items.items()
        for path, item in items:
            if isinstance(item, Tensor):
                self._record_tensor(path, item, container_path, between_calls)
            elif isinstance(item, nn.Module) and item is not self.model:
                self._record_module(path, item, container_path, between_calls)
            elif isinstance(item, float) and between_calls:
                self.known_floats.add(item)

    def _record_module(
        self, path: str, module: nn.Module, container_path: str | None, between_calls: bool
    ) -> None:
        if between_calls:
            self._record_eval_modes(module)
        if any(submodule is self.model for submodule in module.modules()):  # `module` is a parent.
            container_path = None
        attributes = [(attribute.path, attribute.value) for attribute in iter_attributes(module)]
        for name, value in [*module.named_parameters(), *attributes]:
            if isinstance(value, Tensor):
                self._record_tensor(f"{path}.{name}", value, container_path, between_calls)

    def _record_tensor(
        self, path: str, tensor: Tensor, container_path: str | None, between_calls: bool
    ) -> None:
        self.tensor_names.setdefault(tensor, path)
        if (node := get_grad_fn(tensor)) is not None:
            info = self.get_node_info(node)
            if between_calls and node not in self.retained_graphs.values():
                self.retained_graphs[path] = node
                info.output_name = path  # A name that outlives the call replaces a local variable's name.
            info.output_name = info.output_name or path
            if container_path and get_sequence_number(node) < self.initial_sequence_number:
                self.derived_attributes[path] = node
        elif container_path and tensor.requires_grad:
            self.container_paths.setdefault(self.get_bit(tensor, is_parameter=True), container_path)
        elif between_calls and _is_likely_parameter(tensor):
            self.persistent_mask |= self.get_bit(tensor, is_parameter=True)

    def _record_eval_modes(self, root: nn.Module) -> None:
        eval_mode_mask = self.get_mask(
            parameter
            for module in root.modules()
            if not module.training
            for parameter in module.parameters(recurse=False)
        )
        if not any(module.training for module in self.model.modules()):
            eval_mode_mask &= ~self.registered_mask  # The user trains the entire model in eval mode.
        self.eval_mode_mask |= eval_mode_mask


def _is_likely_parameter(tensor: Tensor) -> bool:
    """Return whether ``tensor`` is a ``Parameter`` or a scalar leaf. A larger leaf is usually an input."""
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.numel() == 1)
