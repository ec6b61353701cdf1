"""Conversion between a model call and the flat tensor lists that a kernel takes and returns."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hierloss.compiled import torch_internals
from hierloss.compiled.recurrent_layers import RecurrentLayerMode
from hierloss.core import rows
from hierloss.core.rows import Rows
from hierloss.engine.backend_interface import (
    ForwardCall,
    ModelRunner,
    ParameterSubstitution,
    call_temporal_model,
    check_outputs,
    flatten_time_major,
    get_state_tensors,
)


class ModelCaller:
    """Calls the model inside a `Program`.

    The dynamic inputs of the program start with the frame tensors, one row per frame. For a temporal model,
    the rows are ordered by clip, and the dynamic inputs end with the temporal inputs: the padding mask and,
    if the call has an input state, the tensors of that state.
    """

    def __init__(
        self, runner: ModelRunner, levels: Sequence[nn.Module], parameters: Sequence[Tensor]
    ) -> None:
        self._model = runner.model
        self._signature = runner.signature
        self._stride = runner.batch.stride
        self._modules = nn.ModuleList([runner.model, *levels])
        self._parameters = parameters
        self._frame_structure = rows.map_tensors(lambda tensor: tensor.new_empty(0), runner.batch.frames)
        self._state_structure: Any = None  # Flags for the leaves that are tensors, and the pytree spec.
        self.is_temporal = runner.is_temporal
        self.frame_tensor_count = len(rows.get_tensors(self._frame_structure))
        self.state_tensor_count = 0

    def count_temporal_inputs(self, has_state: bool) -> int:
        return int(self.is_temporal) + (self.state_tensor_count if has_state else 0)

    def call_and_flatten_state(
        self, dynamic_inputs: Sequence[Tensor], has_state: bool
    ) -> tuple[Rows, list[Tensor]]:
        """Return the model outputs as rows, and the tensors of the next state."""
        outputs, next_state = self.call_model(dynamic_inputs, has_state)
        return outputs, self._flatten_state(next_state) if self.is_temporal else []

    def call_model(self, dynamic_inputs: Sequence[Tensor], has_state: bool) -> tuple[Rows, Any]:
        """Return the model outputs as rows, and the next state."""
        frame_tensors = dynamic_inputs[: self.frame_tensor_count]
        if not self.is_temporal:
            outputs = self._signature.call_model(
                self._model, rows.pack_tensors(self._frame_structure, frame_tensors)
            )
            check_outputs(outputs, frame_tensors[0].shape[0])
            return outputs, None
        temporal_inputs = dynamic_inputs[-self.count_temporal_inputs(has_state) :]
        mask, *state_leaves = [tensor.clone() for tensor in temporal_inputs]
        clips = [tensor.unflatten(0, mask.shape) for tensor in frame_tensors]
        padded_tensors = [tensor.masked_fill(~rows.unsqueeze_mask(mask, tensor), 0) for tensor in clips]
        frames = rows.pack_tensors(self._frame_structure, padded_tensors)
        state = self.unflatten_state(state_leaves) if has_state else None
        # Outside tracing, torch's recurrent layers are used, so that verification is independent.
        with RecurrentLayerMode() if torch.compiler.is_compiling() else nullcontext():
            outputs, state = call_temporal_model(
                self._model, self._signature, self._stride, frames, mask, state
            )
        return flatten_time_major(outputs), state

    def call_with_weights[T](self, weights: Sequence[Tensor], function: Callable[..., T], *args: object) -> T:
        """Return `function(leaves, *args)` with the parameters replaced by leaves that alias `weights`."""
        leaves = [weight.detach().requires_grad_() for weight in weights]
        with torch.enable_grad():
            return ParameterSubstitution(self._modules, self._parameters).call_with_values(
                leaves, function, leaves, *args
            )

    def unflatten_state(self, tensors: Sequence[Tensor]) -> Any:
        """Build the model's state from the first `state_tensor_count` items of `tensors`."""
        tensor_flags, spec = self._state_structure
        iterator = iter(tensors)
        leaves = [next(iterator) if is_tensor else None for is_tensor in tensor_flags]
        return torch_internals.tree_unflatten(leaves, spec)

    def _flatten_state(self, state: Any) -> list[Tensor]:
        leaves, spec = torch_internals.tree_flatten(state)
        tensors = [leaf for leaf in leaves if leaf is not None]
        # A container without tensors would be indistinguishable from the initial state, which is None.
        is_empty_container = state is not None and not tensors
        if is_empty_container or not all(isinstance(tensor, Tensor) for tensor in tensors):
            raise NotImplementedError("the model's state contains a Python value (store it in a tensor)")
        structure = ([leaf is not None for leaf in leaves], spec)
        if self._state_structure is None:
            self._state_structure = structure
            self.state_tensor_count = len(tensors)
        if structure != self._state_structure:
            raise NotImplementedError("the structure of the model's state differs between calls")
        return tensors


class BatchInputs:
    """Builds the `ModelCaller` inputs for each call of one batch."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._device = runner.batch.device
        self._window_cache: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self.frame_tensors = [tensor.contiguous() for tensor in rows.get_tensors(runner.batch.frames)]

    def get_call_inputs(self, call: ForwardCall, state: Any) -> tuple[list[Tensor], list[Tensor], Hashable]:
        """Return the gather inputs for the frames of `call`, its temporal inputs, and the state signature.

        The signature is `()` if there is no input state.
        """
        if not self._runner.is_temporal:
            return self._get_gather_inputs(call.index), [], ()
        key = (call.start, call.stop)
        if key not in self._window_cache:
            batch_mask = self._runner.batch.input_mask
            window = self._runner.get_input_slice(call)
            clip_offsets = np.arange(0, batch_mask.size, batch_mask.shape[1])
            row_indices = clip_offsets[:, None] + np.arange(window.start, window.stop)
            self._window_cache[key] = (
                torch.as_tensor(row_indices.ravel(), device=self._device),
                torch.as_tensor(batch_mask[:, window].copy(), device=self._device),
            )
        index, mask = self._window_cache[key]
        state_leaves = [tensor.contiguous() for tensor in get_state_tensors(state)]
        return self._get_gather_inputs(index), [mask, *state_leaves], get_tensor_signature(state_leaves)

    def _get_gather_inputs(self, index: Tensor) -> list[Tensor]:
        return [tensor for source in self.frame_tensors for tensor in (source, index)]


def get_tensor_signature(tensors: Iterable[Tensor]) -> Hashable:
    """Return the dtypes and ranks, on which a kernel specializes even if all sizes are dynamic."""
    return tuple([(tensor.dtype, tensor.ndim) for tensor in tensors])
