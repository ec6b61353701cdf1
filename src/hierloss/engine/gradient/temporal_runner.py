"""`TemporalRunner`, which calls a model on a range of frames of all clips."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hierloss.core import rows
from hierloss.core.groups import BoolArray
from hierloss.core.rows import Rows, describe_value
from hierloss.engine.gradient.model_runner import ModelRunner, get_state_leaves, map_state
from hierloss.engine.gradient.signature import TEMPORAL_SIGNATURE, ModelSignature
from hierloss.engine.plan.grouping import ForwardCall, RowSet, TemporalGrouping
from hierloss.errors import InputError


class TemporalRunner(ModelRunner):
    """Calls a model that looks across frames, and may have a state or a stride.

    If `depends_on_padding` is set, the clips of each length are passed in a separate call without padding.
    """

    is_temporal = True
    grouping_type = TemporalGrouping

    def run_clips(self, frames: Rows) -> Rows:
        tensor = rows.get_tensors(frames)[0]
        return self.run_window(frames, tensor.new_ones(tensor.shape[:2], dtype=torch.bool), None)[0]

    def run_call(self, call: ForwardCall, state: Any = None) -> tuple[Rows, Any]:
        if self._uses_cudnn_dropout:
            self._reseed_cudnn()
        frame_slice = self.get_input_slice(call)
        mask = _copy_frames(self._device_mask, frame_slice)
        host_mask = self.batch.input_mask[:, frame_slice]
        has_padding = host_mask.size > np.count_nonzero(host_mask)

        def copy_input(clips: Tensor) -> Tensor:  # The model may modify its input in place.
            frames = _copy_frames(clips, frame_slice)
            return frames.masked_fill_(~rows.unsqueeze_mask(mask, frames), 0) if has_padding else frames

        frames = rows.map_tensors(copy_input, self._clips)
        if self.depends_on_padding and has_padding and host_mask.any():
            return flatten_time_major(self._run_by_length(frames, mask, host_mask)), None
        outputs, state = self.run_window(frames, mask, map_state(Tensor.clone, state))
        return flatten_time_major(outputs), state

    def run_window(self, frames: Rows, mask: Tensor, state: Any) -> tuple[Rows, Any]:
        """Return the outputs `[B, ceil(L / stride), ...]` for `frames [B, L, ...]`, and the output state."""
        return call_temporal_model(self.model, self.signature, self.batch.stride, frames, mask, state)

    def _run_by_length(self, frames: Rows, mask: Tensor, host_mask: BoolArray) -> Rows:
        lengths = host_mask.sum(1)
        if (host_mask != (np.arange(host_mask.shape[1]) < lengths[:, None])).any():
            raise InputError(
                f"Padding changes the outputs of {type(self.model).__name__}, or it takes no mask, so "
                "mask must not have holes. Exclude masked frames in the model, or split the clips there."
            )
        clip_indices = []
        outputs = []
        for length in np.unique(lengths[lengths > 0]).tolist():
            clip_index = torch.from_numpy(np.flatnonzero(lengths == length)).to(mask.device)
            unpadded = rows.pack_tensors(
                frames, [tensor[clip_index, :length] for tensor in rows.get_tensors(frames)]
            )
            clip_indices.append(clip_index)
            outputs.append(self.run_window(unpadded, mask[clip_index, :length], None)[0])
        shape = len(host_mask), -(-host_mask.shape[1] // self.batch.stride)
        columns = zip(*map(rows.get_tensors, outputs), strict=True)
        return rows.pack_tensors(
            outputs[0], [_scatter_clips(column, clip_indices, shape) for column in columns]
        )

    def _create_batch_calls(self) -> list[ForwardCall]:
        batch = self.batch
        return RowSet(np.ones_like(batch.mask), batch.length, batch.device).create_calls(
            0, batch.length, 0, None
        )

    @cached_property
    def _clips(self) -> Rows:
        return rows.map_tensors(
            lambda tensor: tensor.unflatten(0, self.batch.input_mask.shape), self.batch.frames
        )

    @cached_property
    def _device_mask(self) -> Tensor:
        return torch.as_tensor(self.batch.input_mask, device=self.batch.device)


def call_temporal_model(
    model: nn.Module, signature: ModelSignature, stride: int, frames: Rows, mask: Tensor, state: Any
) -> tuple[Rows, Any]:
    """Call `model`, validate its return value, and return its outputs and its output state."""
    outputs = signature.call_model(model, frames, mask, state)
    if signature.has_state:
        if not isinstance(outputs, tuple | list) or len(outputs) != 2:
            raise InputError(
                f"A temporal model must be {TEMPORAL_SIGNATURE}; it returned {describe_value(outputs)}."
            )
        outputs, state = outputs
    shape = (mask.shape[0], -(-mask.shape[1] // stride))
    if not rows.is_rows(outputs) or any(tensor.shape[:2] != shape for tensor in rows.get_tensors(outputs)):
        raise InputError(
            f"With stride={stride}, a temporal model must give [B, ceil(L / stride), ...] = "
            f"{list(shape)} for [B, L] = {list(mask.shape)}; its outputs were {describe_value(outputs)}. "
            "A model that pools time needs stride, and ceil_mode=True in its pooling."
        )
    for leaf in get_state_leaves(state):
        if not isinstance(leaf, Tensor | int | float | str | np.number | None):
            raise InputError(
                f"A temporal model must be {TEMPORAL_SIGNATURE}, where state is a tensor, or tuples, lists "
                f"and dicts of tensors and numbers; its state contained {describe_value(leaf)}."
            )
    return outputs, state


def flatten_time_major(outputs: Rows) -> Rows:
    """Flatten `outputs [B, L, ...]` into the row order of a call: by frame, and then by clip."""
    return rows.map_tensors(lambda tensor: tensor.transpose(0, 1).flatten(0, 1), outputs)


def _copy_frames(clips: Tensor, frame_slice: slice) -> Tensor:
    return clips[:, frame_slice].clone(memory_format=torch.contiguous_format)


def _scatter_clips(
    chunks: Sequence[Tensor], clip_indices: Sequence[Tensor], shape: tuple[int, int]
) -> Tensor:
    """Return a zero-padded tensor of leading `shape`, with each of `chunks` at its `clip_indices`."""
    padded = chunks[0].new_zeros(*shape, *chunks[0].shape[2:])
    for clip_index, chunk in zip(clip_indices, chunks, strict=True):
        padded[clip_index, : chunk.shape[1]] = chunk
    return padded
