"""Recorded torch calls, and their replay as a function of parameters and constants."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import UnionType
from typing import Any

import torch
from torch import Tensor


@dataclass(eq=False)
class RecordedInput:
    """A parameter, or a constant tensor with a copy of its value at the time of the call."""

    tensor: Tensor
    constant_value: Tensor | None = None


@dataclass(eq=False)
class RecordedCall:
    """One output of a torch call. Each tensor argument is replaced with its recorded input or call."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output_index: int = 0
    in_place: bool = False
    grad_enabled: bool = True
    has_dynamic_shape: bool = False  # The output shape depends on the values of a parameter.


@dataclass(frozen=True)
class _ValueIndex:
    """A reference to an input or an intermediate result of a replay."""

    index: int


class Replay:
    """Runs ``calls`` on new values of ``inputs``. Unlike a closure, it can be copied and pickled."""

    def __init__(self, calls: list[RecordedCall], inputs: list[RecordedInput]) -> None:
        indices = {record: _ValueIndex(index) for index, record in enumerate([*inputs, *calls])}
        self.calls = []
        for call in calls:
            args, kwargs = map_nested(indices.get, (call.args, call.kwargs), RecordedInput | RecordedCall)
            self.calls.append(replace(call, args=args, kwargs=kwargs))
        self.recorded_device = next(
            (item.tensor.device for item in inputs if item.constant_value is None), None
        )

    def __call__(self, *inputs: Tensor) -> Tensor:
        values = list(inputs)

        def resolve_argument(argument: _ValueIndex | torch.device) -> Tensor | torch.device:
            if isinstance(argument, _ValueIndex):
                return values[argument.index]
            # The model may have moved to another device since the recording.
            return inputs[0].device if argument == self.recorded_device else argument

        for call in self.calls:
            args, kwargs = map_nested(resolve_argument, (call.args, call.kwargs), _ValueIndex | torch.device)
            if call.in_place:
                args = (args[0].clone(), *args[1:])
            result = call.func(*args, **kwargs)
            value = args[0] if call.in_place else collect_nested(result)[call.output_index]
            values.append(value if call.grad_enabled else value.detach())
        return values[-1]

    def __repr__(self) -> str:
        return f"replay of {len(self.calls)} calls"


def sort_dependencies(last_call: RecordedCall) -> tuple[list[RecordedCall], list[RecordedInput]]:
    """Return ``last_call`` and the calls that it depends on, in topological order, and their inputs."""
    ordered_records: dict[RecordedInput | RecordedCall, None] = {}
    stack: list[RecordedInput | RecordedCall] = [last_call]
    while stack:
        record = stack[-1]
        arguments = (record.args, record.kwargs) if isinstance(record, RecordedCall) else ()
        dependencies = collect_nested(arguments, RecordedInput | RecordedCall)
        if unvisited := [dependency for dependency in dependencies if dependency not in ordered_records]:
            stack += reversed(unvisited)
        else:
            ordered_records[stack.pop()] = None
    calls = [record for record in ordered_records if isinstance(record, RecordedCall)]
    inputs = [record for record in ordered_records if isinstance(record, RecordedInput)]
    return calls, inputs


def map_nested(function: Callable[[Any], Any], value: Any, item_type: type | UnionType) -> Any:
    """Apply ``function`` to each ``item_type`` in the nested lists, tuples, dicts and slices of ``value``."""
    if isinstance(value, dict):
        return {key: map_nested(function, item, item_type) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*map_nested(function, (value.start, value.stop, value.step), item_type))
    if isinstance(value, list | tuple):
        items = [map_nested(function, item, item_type) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value) if isinstance(value, item_type) else value


def collect_nested(value: Any, item_type: type | UnionType = object) -> list[Any]:
    """Return each ``item_type`` in the nested lists, tuples, dicts and slices of ``value``."""
    items: list[Any] = []
    map_nested(items.append, value, item_type)
    return items
