"""A convolutional recurrent neural network (CRNN) for sound event detection."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hierloss.errors import InputError


class CRNN(nn.Module):
    """Maps spectrograms `[B, L, bands]` to `[B, ceil(L / 4), outputs]`. It is non-causal and ignores padding.

    Args:
        frame_shape: `(bands,)`.
        outputs: The number of outputs per output frame.
        channels: The output channels of the first of three convolutions. Each later one doubles them.
        hidden: The size of the LSTM's hidden state, in each direction.
        dropout: The dropout rate after the convolutions and after the LSTM.
    """

    temporal = True
    looks_ahead = True
    stride = 4

    def __init__(
        self,
        frame_shape: Sequence[int],
        outputs: int,
        *,
        channels: int = 16,
        hidden: int = 48,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        if not isinstance(frame_shape, Sequence) or len(frame_shape) != 1:
            raise InputError(f"CRNN needs frames of shape (bands,), got {frame_shape}")
        self.blocks = nn.ModuleList(
            [
                _ConvBlock(nn.Conv2d(2, channels, 5, (2, 1), 2, bias=False), pool=2),
                _ConvBlock(nn.Conv2d(channels, 2 * channels, 3, (2, 1), 1, bias=False), pool=2),
                _ConvBlock(nn.Conv2d(2 * channels, 4 * channels, 3, 1, 1, bias=False), pool=4),
            ]
        )
        feature_count = 4 * channels * math.ceil(frame_shape[0] / 16)
        self.merge = _ConvBlock(nn.Conv2d(feature_count, 2 * hidden, (3, 1), padding=(1, 0), bias=False))
        self.onward = nn.LSTM(2 * hidden, hidden, batch_first=True)
        self.backward = nn.LSTM(2 * hidden, hidden, batch_first=True)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(4 * hidden, outputs)
        nn.init.constant_(self.head.bias, -3)  # A low prior, because most frames contain no event.

    def forward(self, frames: Tensor, mask: Tensor) -> Tensor:
        x = _normalize_spectrogram(frames, mask)
        for block in self.blocks:
            x, mask = block(x, mask)
        x = self.merge(self.dropout(x.flatten(2))[:, :, None], mask)[0][:, :, 0]
        # Reverse only the unpadded prefix of each clip, so that the backward LSTM never starts on padding.
        indices = torch.arange(x.shape[1], device=x.device)
        last_indices = (indices * mask).amax(1, keepdim=True)
        reversed_indices = torch.where(indices <= last_indices, last_indices - indices, indices)
        reversed_indices = reversed_indices[..., None].expand_as(x)
        forward_states, _ = self.onward(x)
        backward_states, _ = self.backward(x.gather(1, reversed_indices))
        backward_states = backward_states.gather(1, reversed_indices[..., : backward_states.shape[2]])
        return self.head(self.dropout(torch.cat([x, forward_states, backward_states], 2)))


def _normalize_spectrogram(frames: Tensor, mask: Tensor) -> Tensor:
    """Return `[B, L, bands, 2]`: each band standardized over the clip, and the centred mean spectrum.

    The second channel preserves stationary sounds, which the standardization removes.
    """
    valid = mask[..., None]
    count = valid.sum(1, keepdim=True).clamp_min(1)
    mean = frames.where(valid, 0).sum(1, keepdim=True) / count
    centred = (frames - mean).where(valid, 0)
    std = (centred.square().sum(1, keepdim=True) / count + 0.0125).sqrt()
    return torch.stack([centred / std, (mean - mean.mean(2, keepdim=True)) * valid], 3)


class _ConvBlock(nn.Module):
    """Applies `convolution`, max pooling over `pool` bands, BatchNorm and a ReLU to `[B, L, bands, C]`.

    The batch statistics exclude masked frames, whose outputs are zero.
    """

    def __init__(self, convolution: nn.Conv2d, pool: int = 1) -> None:
        super().__init__()
        self.convolution = convolution
        self.norm = nn.BatchNorm1d(convolution.out_channels)
        self.pool = nn.MaxPool2d((1, pool), ceil_mode=True) if pool > 1 else nn.Identity()

    def forward(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        x = self.pool(self.convolution(x.permute(0, 3, 1, 2))).permute(0, 2, 3, 1)
        mask = mask[:, :: self.convolution.stride[0]].contiguous()
        if not self.norm.training:
            return self.norm(x.flatten(0, 2)).view_as(x).relu() * mask[..., None, None], mask
        if torch.compiler.is_compiling():
            return _apply_masked_batch_norm(self.norm, x, mask[..., None, None]).relu(), mask
        indices = mask.flatten().nonzero()[:, 0]
        rows = x.flatten(0, 1).index_select(0, indices)
        rows = self.norm(rows.flatten(0, 1)).view_as(rows).relu()
        return rows.new_zeros(mask.numel(), *x.shape[2:]).index_copy_(0, indices, rows).view(x.shape), mask


def _apply_masked_batch_norm(norm: Any, x: Tensor, valid: Tensor) -> Tensor:
    """Apply `norm` in training mode to the frames where `valid` is true, without data-dependent shapes."""
    dtype = x.dtype
    x = x.to(norm.weight.dtype)
    count = valid.sum() * x.shape[2]
    mean = x.where(valid, 0).sum((0, 1, 2)) / count
    centred = (x - mean).where(valid, 0)
    squared_sum = centred.square().sum((0, 1, 2))
    norm.running_mean.lerp_(mean.detach(), norm.momentum)
    norm.running_var.lerp_(squared_sum.detach() / (count - 1).clamp_min(1), norm.momentum)
    norm.num_batches_tracked.add_(1)
    normalized = centred * (squared_sum / count + norm.eps).rsqrt()
    return (normalized * norm.weight + norm.bias).where(valid, 0).to(dtype)
