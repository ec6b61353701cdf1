"""A recurrent model for `temporal=True`."""

import torch
from torch import Tensor, nn

from hierloss.core.rows import Rows
from hierloss.models.frame_features import FrameShape, count_features, flatten_features


class GRU(nn.Module):
    """Maps frames `[B, L, ...]` to `[B, L, outputs]`. A masked frame leaves the hidden state unchanged.

    Args:
        frame_shape: The shape of one frame, or a dict of shapes. Frames are flattened and concatenated.
        outputs: The number of outputs per frame.
        hidden: The size of the hidden state.
        layers: The number of stacked GRU layers.
        dropout: The dropout rate after each layer.
    """

    temporal = True

    def __init__(
        self, frame_shape: FrameShape, outputs: int, hidden: int = 64, layers: int = 1, dropout: float = 0.0
    ) -> None:
        super().__init__()
        input_sizes = [count_features(frame_shape)] + [hidden] * (layers - 1)
        self.layers = nn.ModuleList(nn.GRU(size, hidden, batch_first=True) for size in input_sizes)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(hidden, outputs)

    def forward(self, frames: Rows, mask: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the outputs and the final hidden state, which like `state` is `[layers, B, hidden]`."""
        x = flatten_features(frames)
        final_states = []
        is_dense = not torch.compiler.is_compiling() and bool(mask.all())
        for index, layer in enumerate(self.layers):
            initial_state = None if state is None else state[index : index + 1]
            if is_dense:
                x, final_state = layer(x, initial_state)
            else:
                x, final_state = _run_masked_layer(layer, x, mask, initial_state)
            x = self.dropout(x)
            final_states.append(final_state)
        return self.head(x), torch.cat(final_states)


def _run_masked_layer(
    layer: nn.Module, x: Tensor, mask: Tensor, initial_state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Run `layer` on the frames where `mask` is true, and repeat the previous output at the other frames.

    The valid frames of each clip are sorted first, so that one fused call also handles interior gaps.
    """
    order = mask.logical_not().to(torch.uint8).argsort(dim=1, stable=True)
    packed, _ = layer(_gather_frames(x, order), initial_state)
    prefix = torch.zeros_like(packed[:, :1]) if initial_state is None else initial_state.transpose(0, 1)
    outputs = _gather_frames(torch.cat([prefix, packed], 1), mask.cumsum(1))
    return outputs, outputs[None, :, -1]


def _gather_frames(x: Tensor, index: Tensor) -> Tensor:
    """Index the time dimension of `x`. Unlike `take_along_dim`, this compiles with dynamic shapes."""
    return x.gather(1, index[..., None].expand(-1, -1, x.shape[2]))
