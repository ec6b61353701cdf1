"""A multilayer perceptron that processes each frame independently."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from hierloss.errors import InputError
from hierloss.models.frame_features import FrameShape, count_features

_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh}


class MLP(nn.Module):
    """Maps frames `[N, ...]` to `[N, outputs]`. Frames are flattened, and a dict is concatenated.

    Args:
        frame_shape: The shape of one frame, or a dict of shapes.
        outputs: The number of outputs per frame.
        hidden: The width of each hidden layer.
        dropout: The dropout rate after each hidden layer.
        activation: "relu", "gelu", "silu" or "tanh".
    """

    def __init__(
        self,
        frame_shape: FrameShape,
        outputs: int,
        *,
        hidden: Sequence[int] = (128, 128),
        dropout: float = 0.0,
        activation: str = "relu",
    ) -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise InputError(f"activation must be one of {', '.join(_ACTIVATIONS)}, got {activation!r}")
        if not isinstance(hidden, Sequence) or not all(type(size) is int and size > 0 for size in hidden):
            raise InputError(f"hidden must be a list of positive widths, such as [64,64], got {hidden!r}")
        self.input_keys = list(frame_shape) if isinstance(frame_shape, Mapping) else []
        width = count_features(frame_shape)
        self.layers = nn.Sequential()
        # The layers are named, so that the `state_dict` keys do not depend on `dropout`.
        for index, size in enumerate(hidden):
            self.layers.add_module(f"linear{index}", nn.Linear(width, size))
            self.layers.add_module(f"activation{index}", _ACTIVATIONS[activation]())
            if dropout:
                self.layers.add_module(f"dropout{index}", nn.Dropout(dropout))
            width = size
        self.layers.add_module("head", nn.Linear(width, outputs))

    def forward(self, frames: Tensor | Mapping[str, Tensor]) -> Tensor:
        if isinstance(frames, Tensor):
            return self.layers(_flatten_frames(frames))
        return self.layers(torch.cat([_flatten_frames(frames[key]) for key in self.input_keys], dim=1))


def _flatten_frames(frames: Tensor) -> Tensor:
    return frames.flatten(1) if frames.ndim > 1 else frames.unsqueeze(1)
