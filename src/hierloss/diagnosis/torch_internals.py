"""The private torch APIs that ``diagnose`` and ``repair`` use. ``check_model`` does not import this."""

from typing import Any

import torch
from torch import Tensor

from hierloss.core.torch_internals import get_saved_attribute_names
from hierloss.diagnosis.node_kinds import get_node_kind
from hierloss.engine.autograd_graph import Node

type SavedTensorKey = tuple[str, int]  # The attribute name, and the index within a list of saved tensors.


def get_base_tensor(tensor: Tensor) -> Tensor:
    """Return the base of ``tensor`` if it is a view, and otherwise ``tensor``."""
    return tensor if tensor._base is None else tensor._base


def is_functorch_active() -> bool:
    """Return whether the caller runs inside a ``torch.func`` transform such as ``vmap``."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def is_batched_gradient(gradient: Tensor) -> bool:
    """Return whether ``gradient`` comes from ``is_grads_batched=True``, which makes its values unreadable."""
    return torch._C._functorch.is_legacy_batchedtensor(gradient)


def get_sequence_number(node: Node) -> int:
    """Return the index of ``node`` in the order in which autograd created its nodes."""
    return node._sequence_nr()


def get_next_sequence_number() -> int:
    """Return the sequence number that autograd will assign to the next node."""
    return torch.autograd._get_sequence_nr()


def get_saved_tensors(node: Node) -> dict[SavedTensorKey, Tensor]:
    """Return the tensors that ``node`` saved for backward, except those that need an unpack hook."""
    records = _get_saved_records(node).items()
    return {
        key: record.data for key, record in records if record.unpack_hook is None and record.data is not None
    }


def get_within_bounds_mask(clamp_node: Node) -> Tensor:
    """Return a Boolean mask of the input entries of ``clamp_node`` that lie in its closed interval."""
    inputs = clamp_node._saved_self
    lower_bound = getattr(clamp_node, "_saved_min", None)
    upper_bound = getattr(clamp_node, "_saved_max", None)
    return inputs == inputs.clamp(lower_bound, upper_bound)


def is_checkpointed(node: Node) -> bool:
    """Return whether activation checkpointing recomputes ``node``, using the current parameter values."""
    records = _get_saved_records(node).values()
    hook_modules = (getattr(record.unpack_hook, "__module__", None) for record in records)
    return get_node_kind(node) == "CheckpointFunction" or "torch.utils.checkpoint" in hook_modules


def _get_saved_records(node: Node) -> dict[SavedTensorKey, Any]:
    records = {}
    for name in get_saved_attribute_names(node.__class__):
        try:
            value = getattr(node, name)
        except RuntimeError:  # A backward pass freed this list of saved tensors.
            continue
        for index, record in enumerate(value if isinstance(value, tuple) else [value]):
            if record is not None:
                records[name, index] = record
    return records
