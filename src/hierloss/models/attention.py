"""A transformer encoder with bidirectional attention over a clip."""

import torch
from torch import Tensor, nn

from hierloss.core.rows import Rows
from hierloss.errors import InputError
from hierloss.models.frame_features import FrameShape, count_features, flatten_features


class ClipAttention(nn.Module):
    """Maps frames `[B, L, ...]` to `[B, L, outputs]` with self-attention over the unmasked frames.

    The model is non-causal, so it requires `policy="joint"`, or `span="clip"` on every level.

    Args:
        frame_shape: The shape of one frame, or a dict of shapes. Frames are flattened and concatenated.
        outputs: The number of outputs per frame.
        hidden: The width of the encoder, an even multiple of `heads`.
        layers: The number of encoder layers.
        heads: The number of attention heads.
        dropout: The dropout rate inside each layer.
    """

    temporal = True
    looks_ahead = True

    def __init__(
        self,
        frame_shape: FrameShape,
        outputs: int,
        hidden: int = 64,
        layers: int = 1,
        heads: int = 4,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if isinstance(heads, float) or heads < 1:
            raise InputError(f"heads must be a positive integer; got {heads}.")
        if hidden % 2 or hidden % heads:
            raise InputError(f"hidden must be even and a multiple of heads={heads}; got {hidden}.")
        self.embed = nn.Linear(count_features(frame_shape), hidden)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(hidden, heads, 2 * hidden, dropout, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Linear(hidden, outputs)

    def forward(self, frames: Rows, mask: Tensor, state: None = None) -> tuple[Tensor, None]:
        x = self.embed(flatten_features(frames))
        x = x + _encode_positions(x)
        padding_mask = ~mask & mask.any(1, keepdim=True)  # A fully masked clip would produce NaN.
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=padding_mask)
        return self.head(x), None


def _encode_positions(x: Tensor) -> Tensor:
    """Return the sinusoidal position encoding `[L, hidden]` for `x` `[B, L, hidden]`."""
    _, length, width = x.shape
    dtype = torch.promote_types(x.dtype, torch.float32)
    frequencies = 10_000 ** -torch.linspace(0, 1, width // 2, dtype=dtype, device=x.device)
    angles = torch.arange(length, dtype=dtype, device=x.device)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1).to(x.dtype)
