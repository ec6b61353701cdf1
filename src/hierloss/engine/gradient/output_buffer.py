"""`OutputBuffer`, which concatenates the outputs of a step's calls."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hierloss.core import rows
from hierloss.core.rows import Rows, describe_value
from hierloss.engine.plan.grouping import ForwardCall
from hierloss.errors import InputError


class OutputBuffer:
    """One tensor for each output of the model, with the rows of all `calls` in order."""

    def __init__(self, calls: Sequence[ForwardCall]) -> None:
        self._calls = calls
        self._call_sizes = [len(call.rows) for call in calls]
        self.row_count = sum(self._call_sizes)
        self._buffer: Any = None
        self._pending_outputs: list[Rows] = []
        self._copied_call_count = 0
        self._copied_row_count = 0
        self._differentiable_indices: set[int] = set()

    def add_outputs(self, outputs: Rows, differentiable_indices: Sequence[int]) -> None:
        """Add the `outputs` of the next call, of which those at `differentiable_indices` need a gradient."""
        self._differentiable_indices.update(differentiable_indices)
        self._pending_outputs.append(outputs)

    def copy_pending_outputs(self) -> None:
        """Copy the added outputs into the buffer. Small tensors between activations fragment the heap."""
        pending = self._pending_outputs
        if not pending:
            return
        self._pending_outputs = []
        if self._buffer is None:
            self._buffer = rows.map_tensors(
                lambda tensor: tensor.new_empty(self.row_count, *tensor.shape[1:]), pending[0]
            )
        expected_shapes = rows.get_row_shapes(self._buffer)
        for outputs in pending:
            if rows.get_row_shapes(outputs) != expected_shapes:
                raise InputError(
                    "The model must return the same keys and row shapes on every call; "
                    f"got {describe_value(outputs)} after {describe_value(self._buffer)}."
                )
        first_call = self._copied_call_count
        first_row = self._copied_row_count
        self._copied_call_count += len(pending)
        self._copied_row_count += sum(self._call_sizes[first_call : self._copied_call_count])
        is_single_output = isinstance(self._buffer, Tensor)
        columns: Any = [pending] if is_single_output else zip(*map(rows.get_tensors, pending), strict=True)
        for buffer, column in zip(rows.get_tensors(self._buffer), columns, strict=True):
            torch.cat(column, out=buffer[first_row : self._copied_row_count])

    def get_leaves(self) -> Rows | None:
        """Return all outputs as leaves with the model's `requires_grad`, or None without calls."""
        self.copy_pending_outputs()
        for index in self._differentiable_indices:
            rows.get_tensors(self._buffer)[index].requires_grad_()
        return self._buffer

    def split_by_call(self, tensors: Sequence[Tensor | None]) -> dict[ForwardCall, Sequence[Any]]:
        """Split each of `tensors`, which have `row_count` rows, into the rows of each call."""
        columns = [
            [None] * len(self._calls) if tensor is None else tensor.split_with_sizes(self._call_sizes)
            for tensor in tensors
        ]
        return dict(zip(self._calls, zip(*columns, strict=True), strict=False))

    def get_call_outputs(self, call: ForwardCall) -> Sequence[Tensor]:
        return self._outputs_by_call[call]

    @cached_property
    def _outputs_by_call(self) -> dict[ForwardCall, Sequence[Any]]:
        return self.split_by_call([tensor.detach() for tensor in rows.get_tensors(self._buffer)])
