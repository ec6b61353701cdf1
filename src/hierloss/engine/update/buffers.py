"""Buffer synchronization. Running statistics are averaged by frame count, and other buffers follow rank 0."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from hierloss.core.groups import FloatArray
from hierloss.engine.gradient.model_runner import is_norm_layer

_MAX_PACKED_BYTES = 4096


class BufferPacker:
    """Packs the buffers of `roots` into an array whose sum over ranks synchronizes them.

    Args:
        roots: The model and the levels.
        frame_count: The number of real frames on this rank.
        is_global_zero: Whether this is rank 0.

    Attributes:
        large_buffers: The buffers that are not packed, and must be broadcast.
    """

    def __init__(self, roots: Sequence[nn.Module], frame_count: int, is_global_zero: bool) -> None:
        self._frame_count = frame_count
        self._is_global_zero = is_global_zero
        self._averaged_buffers: list[Tensor] = []
        self._copied_buffers: list[Tensor] = []
        self.large_buffers: list[Tensor] = []
        for module, buffer in get_persistent_buffers(roots):
            if is_norm_layer(module) and not module.training:
                continue
            if is_norm_layer(module) and buffer.is_floating_point():
                self._averaged_buffers.append(buffer)
            elif buffer.nbytes <= _MAX_PACKED_BYTES:
                self._copied_buffers.append(buffer)
            else:
                self.large_buffers.append(buffer)

    def pack_buffers(self) -> FloatArray:
        """Return this rank's summand. Copied buffers are packed as bytes, so every dtype stays exact."""
        averaged = _concatenate_on_host([buffer.detach().double() for buffer in self._averaged_buffers])
        copied = _concatenate_on_host([_copy_to_bytes(buffer) for buffer in self._copied_buffers])
        return np.concatenate(
            [[self._frame_count], averaged * self._frame_count, copied * self._is_global_zero]
        )

    def unpack_buffers(self, sums: FloatArray) -> None:
        """Set the buffers from `sums`, the result of `pack_buffers` summed over ranks."""
        offset = 1 + sum([buffer.numel() for buffer in self._averaged_buffers])
        if self._averaged_buffers and sums[0]:
            copy_from_flat(torch.from_numpy(sums[1:offset] / sums[0]), self._averaged_buffers)
        for buffer in self._copied_buffers:
            buffer_bytes = sums[offset : offset + buffer.nbytes].astype(np.uint8)
            offset += buffer.nbytes
            if len(buffer_bytes):
                copy_from_flat(torch.from_numpy(buffer_bytes).view(buffer.dtype), [buffer])


def copy_from_flat(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    """Copy consecutive slices of `flat` into `tensors`."""
    for tensor, values in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.data.copy_(values.view(tensor.shape))


def get_persistent_buffers(roots: Sequence[nn.Module]) -> list[tuple[nn.Module, Tensor]]:
    """Return the dense, non-expanded buffers in the `state_dict` of `roots`, with their modules.

    Non-persistent buffers are caches, whose sizes may differ between ranks.
    """
    buffers = [
        (module, buffer) for root in roots for module in root.modules() for buffer in module.buffers(False)
    ]
    if not buffers:
        return []
    persistent_ids = {id(value) for root in roots for value in root.state_dict(keep_vars=True).values()}
    return [
        (module, buffer)
        for module, buffer in buffers
        if id(buffer) in persistent_ids
        and buffer.layout == torch.strided
        and all(stride or size <= 1 for stride, size in zip(buffer.stride(), buffer.shape, strict=True))
    ]


def _copy_to_bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.numel()).copy_(tensor.detach().reshape(-1)).view(torch.uint8)


def _concatenate_on_host(tensors: Sequence[Tensor]) -> FloatArray:
    return torch.cat([tensor.reshape(-1) for tensor in tensors]).numpy(force=True) if tensors else np.zeros(0)
