"""Grouping of consecutive steps into one kernel call, to amortize the call overhead for small models."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from hierloss.engine.backend_interface import Step

_GROUP_SIZE = 8
# The kernel of a group takes several times longer to compile than that of one step.
_MAX_PARAMETER_ELEMENTS = 4096
_MAX_PARAMETER_TENSORS = 8


class StepGroup(NamedTuple):
    steps: Sequence[Step]
    gather_indices: list[Tensor]  # For each step, the row indices of its frames and of its terms' targets.
    layout: list[Tensor]


def should_group_steps(parameters: Sequence[Tensor]) -> bool:
    """Return whether `parameters` are on the CPU and small enough for the call overhead to dominate."""
    return (
        len(parameters) <= _MAX_PARAMETER_TENSORS
        and sum([parameter.numel() for parameter in parameters]) <= _MAX_PARAMETER_ELEMENTS
        and parameters[0].is_cpu
    )


def find_step_groups(steps: Sequence[Step], frame_tensor_count: int) -> dict[int, StepGroup]:
    """Return the groups among `steps`, keyed by the index of their first step."""
    groups: dict[int, StepGroup] = {}
    if len(steps) < _GROUP_SIZE:
        return groups
    for key, similar_steps in groupby(steps, _get_grouping_key):
        if key is None:
            continue
        for members in split_into_groups([*similar_steps], is_enabled=True):
            if len(members) == 1 or any([step.starting_step_indices for step in members[1:]]):
                continue
            gather_indices = []
            for step in members:
                gather_indices += [step.calls[0].index] * frame_tensor_count
                gather_indices += [term.label_index for term in step.terms]
            layout = [tensor for step in members for term in step.terms for tensor in term.layout]
            groups[members[0].window.step_index] = StepGroup(members, gather_indices, layout)
    return groups


def split_into_groups[T](items: list[T], is_enabled: bool) -> list[list[T]]:
    """Split `items` into lists of `_GROUP_SIZE` if `is_enabled`, and the remainder into lists of one."""
    end = len(items) // _GROUP_SIZE * _GROUP_SIZE if is_enabled else 0
    full_groups = [items[start : start + _GROUP_SIZE] for start in range(0, end, _GROUP_SIZE)]
    return full_groups + [[item] for item in items[end:]]


def _get_grouping_key(step: Step) -> object:
    """Return a key that is equal for steps that can share a kernel call, or None if `step` cannot.

    The key includes which row counts equal 1, because each combination would need a separate variant.
    """
    if (
        not (step.is_direct and step.window.updates_weights and len(step.scheduled_calls) == 1)
        or step.calls[0].is_repeat
    ):
        return None
    term_keys = [
        (term.level_index, term.gather_index is None, len(term.label_rows) == 1) for term in step.terms
    ]
    return (
        step.window.timescale,
        len(step.calls[0].rows) == 1,
        step.scheduled_calls[0].consumer_indices[1:],
        term_keys,
    )
