"""Small convolutional networks that process each image independently."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hierloss.errors import InputError


class ConvNet(nn.Module):
    """Maps images `[N, C, H, W]` or `[N, H, W]` to `[N, outputs]`.

    Args:
        frame_shape: `(C, H, W)` or `(H, W)`.
        outputs: The number of outputs per frame.
        channels: The output channels of each 3 x 3 convolution. A ReLU and 2 x 2 max pooling follow each.
        hidden: The width of the linear layer before the output.
        dropout: The dropout rate after the `hidden` layer.
    """

    def __init__(
        self,
        frame_shape: Sequence[int],
        outputs: int,
        *,
        channels: Sequence[int] = (16, 32),
        hidden: int = 64,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if not isinstance(frame_shape, Sequence) or len(frame_shape) not in (2, 3):
            raise InputError(f"ConvNet needs frames of shape (C, H, W) or (H, W), got {frame_shape}")
        in_channels, height, width = (1, *frame_shape)[-3:]
        self.features = nn.Sequential()
        for out_channels in channels:
            self.features.append(nn.Conv2d(in_channels, out_channels, 3, padding=1))
            self.features.append(nn.ReLU()).append(nn.MaxPool2d(2, ceil_mode=True))
            in_channels = out_channels
            height = (height + 1) // 2
            width = (width + 1) // 2
        self.hidden = nn.Sequential(nn.Flatten(), nn.Linear(in_channels * height * width, hidden), nn.ReLU())
        if dropout:
            self.hidden.append(nn.Dropout(dropout))
        self.head = nn.Linear(hidden, outputs)

    def forward(self, frames: Tensor) -> Tensor:
        images = frames.unsqueeze(1) if frames.ndim == 3 else frames
        return self.head(self.hidden(self.features(images)))


class ImageNetwork(nn.Module):
    """Maps images `[N, C, H, W]` of any size, with values in [0, 1], to `[N, outputs]`.

    The head reads features averaged over the image and over each quadrant, which suits counting tasks with
    few labels.

    Args:
        frame_shape: `(C, H, W)`.
        outputs: The number of outputs per frame.
        channels: The output channels of each 3 x 3 convolution, which has stride 2 and a ReLU.
    """

    def __init__(
        self, frame_shape: Sequence[int], outputs: int, *, channels: Sequence[int] = (16, 32, 64)
    ) -> None:
        super().__init__()
        if not isinstance(frame_shape, Sequence) or len(frame_shape) != 3:
            raise InputError(f"ImageNetwork needs frames of shape (C, H, W), got {frame_shape}")
        self.features = nn.Sequential()
        in_channels = frame_shape[0]
        for out_channels in channels:
            layer = nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1)
            nn.init.kaiming_normal_(layer.weight)
            self.features.append(layer).append(nn.ReLU())
            in_channels = out_channels
        self.head = nn.Linear(5 * in_channels, outputs)
        nn.init.zeros_(self.head.weight)

    def forward(self, frames: Tensor) -> Tensor:
        quadrants = F.adaptive_avg_pool2d(self.features(4 * frames - 2), 2).flatten(2)
        return self.head(torch.cat([quadrants.mean(2), quadrants.flatten(1) / 4], 1))
