"""Functions that read an autograd graph without running it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from hierloss.core import torch_internals

type Node = Any  # `torch.autograd.graph.Node` declares few of the attributes that real nodes have.

_BYTES_PER_NODE = 600  # A node with its edges and saved-tensor records.


def get_children(node: Node) -> list[Node]:
    """Return the nodes that receive a gradient from `node`."""
    return [child for child, _ in node.next_functions if child is not None]


def collect_nodes(roots: Iterable[Node | None], include: Callable[[Node], bool] | None = None) -> list[Node]:
    """Return each node reachable from `roots` once, depth first.

    A node for which `include` returns False is neither returned nor traversed.
    """
    stack: list[Node] = [*roots]
    visited: dict[Node, None] = {}
    while stack:
        node = stack.pop()
        if node is not None and node not in visited and (include is None or include(node)):
            visited[node] = None
            stack += [child for child, _ in node.next_functions]
    return [*visited]


def get_leaf_tensors(*roots: Node | None) -> list[Tensor]:
    """Return the tensors into which a backward pass from the nodes `roots` would accumulate gradients."""
    return [node.variable for node in collect_nodes(roots) if is_leaf_node(node)]


def is_leaf_node(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def is_custom_node(node: Node) -> bool:
    """Return whether `node` belongs to a `torch.autograd.Function`."""
    return isinstance(node, BackwardCFunction)


def get_storage_address(tensor: object) -> int:
    """Return the address of the storage of a dense tensor, or 0 for any other value."""
    return tensor.untyped_storage().data_ptr() if _is_dense_tensor(tensor) else 0  # type: ignore[attr-defined]


@dataclass(slots=True)
class GraphSummary:
    """What a backward pass will read.

    Attributes:
        storage_bytes: The size of each saved storage, by address.
        overhead_bytes: The estimated size of the nodes themselves.
        runs_python: Whether the pass runs Python code, which may read any state of the model.
    """

    storage_bytes: dict[int, int]
    overhead_bytes: float
    runs_python: bool

    def saves_any(self, tensors: Iterable[Tensor]) -> bool:
        return any(get_storage_address(tensor) in self.storage_bytes for tensor in tensors)


def summarize_graph(outputs: Sequence[Tensor]) -> GraphSummary:
    """Summarize the graph of `outputs`. Assume the worst case if torch does not expose saved tensors."""
    if not torch_internals.can_read_saved_tensors():
        return GraphSummary({}, math.inf, runs_python=True)
    nodes = collect_nodes([output.grad_fn for output in outputs])
    records = torch_internals.get_saved_tensor_records(nodes)
    tensors = (*outputs, *(record.data for record in records))
    storages = [tensor.untyped_storage() for tensor in tensors if _is_dense_tensor(tensor)]
    storage_bytes = {storage.data_ptr(): size for storage in storages if (size := storage.nbytes())}
    return GraphSummary(storage_bytes, len(nodes) * _BYTES_PER_NODE, _runs_python(nodes, records))


def may_read_parameters(
    outputs: Sequence[Tensor], parameters: Sequence[Tensor], copies: Iterable[Tensor]
) -> bool:
    """Return whether backward from `outputs` may read `parameters`, although forward ran on `copies`."""
    copy_nodes = {copy.grad_fn for copy in copies}
    nodes = collect_nodes([output.grad_fn for output in outputs], lambda node: node not in copy_nodes)
    if not torch_internals.can_read_saved_tensors() or _runs_python(
        nodes, torch_internals.get_saved_tensor_records(nodes)
    ):
        return True
    parameter_ids = {*map(id, parameters)}
    return any([id(node.variable) in parameter_ids for node in nodes if is_leaf_node(node)])


def _runs_python(nodes: Iterable[Node], records: Iterable[Any]) -> bool:
    has_custom_node = any(issubclass(node_type, BackwardCFunction) for node_type in {*map(type, nodes)})
    return has_custom_node or any([record.unpack_hook for record in records])


def _is_dense_tensor(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
