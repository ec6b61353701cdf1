"""Classification of autograd graph nodes by operator."""

from torch import Tensor

from hierloss.engine.autograd_graph import Node

VIEW_KINDS = {"T", "Transpose", "Permute", "View", "ReshapeAlias", "Slice", "Select", "Expand", "AsStrided"}
VIEW_KINDS |= {"Squeeze", "Unsqueeze", "Alias", "Diagonal"}
CLAMP_KINDS = {"Clamp", "ClampMin", "ClampMax"}
_LINEAR_KINDS = VIEW_KINDS | {"Add", "Sub", "Mul", "Div", "Neg", "Sum", "Mean", "Stack", "Cat"}
_LINEAR_KINDS |= {"Index", "Where", "MaskedFill"}


def get_grad_fn(tensor: Tensor) -> Node | None:
    """Return ``tensor.grad_fn``, or ``None`` for a multi-output view whose base was modified in place."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def get_node_kind(node: Node) -> str:
    """Return the operator name of ``node``, such as ``"Addmm"`` for ``AddmmBackward0``."""
    return type(node).__name__.partition("Backward")[0]


def is_view_node(node: Node) -> bool:
    return get_node_kind(node) in VIEW_KINDS


def is_linear_node(node: Node) -> bool:
    """Return whether ``node`` only adds, scales, selects or reshapes, as when loss terms are combined."""
    return get_node_kind(node) in _LINEAR_KINDS
