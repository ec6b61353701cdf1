"""Models and synthetic batches for the speed and memory benchmarks."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hierloss as hl
from hierloss.models import GRU, ClipAttention


def build_mlp(*sizes: int, batch_norm_dropout: bool = False) -> nn.Module:
    layers = []
    for input_size, output_size in pairwise(sizes[:-1]):
        layers.append(nn.Linear(input_size, output_size))
        if batch_norm_dropout:
            layers += [nn.BatchNorm1d(output_size), nn.ReLU(), nn.Dropout(0.1)]
        else:
            layers.append(nn.ReLU())
    return nn.Sequential(*layers, nn.Linear(*sizes[-2:]))


def build_cnn(channel_counts: tuple[int, int, int], image_size: int, batch_norm: bool = False) -> nn.Module:
    layers = []
    for in_channels, out_channels in pairwise(channel_counts):
        layers.append(nn.Conv2d(in_channels, out_channels, 3, padding=1))
        if batch_norm:
            layers.append(nn.BatchNorm2d(out_channels))
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    feature_count = channel_counts[-1] * (image_size // 4) ** 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(feature_count, 64), nn.ReLU(), nn.Linear(64, 1))


class LSTM(nn.Module):
    """LSTM with a linear head. Ignores `mask`, because padding occurs only at the end of a clip."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(input_size, hidden_size, batch_first=True)
        self.head = nn.Linear(hidden_size, 1)

    def forward(self, frames: Tensor, mask: Tensor, state: object) -> tuple[Tensor, object]:
        outputs, state = self.lstm(frames, state)
        return self.head(outputs), state


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.body = nn.Sequential(
            _build_conv_bn(in_channels, out_channels, 3, stride),
            nn.ReLU(),
            _build_conv_bn(out_channels, out_channels, 3, 1),
        )
        self.skip = _build_conv_bn(in_channels, out_channels, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        return F.relu(self.body(inputs) + self.skip(inputs))


def _build_conv_bn(in_channels: int, out_channels: int, kernel_size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


def build_resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [_build_conv_bn(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    blocks = [ResidualBlock(*channel_counts) for channel_counts in pairwise(widths)]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1))


@dataclass(frozen=True)
class Workload:
    """A model factory and the shape of its batches.

    Attributes:
        span: Frames per optimizer step. A value above 1 marks the model as temporal.
        verify_weights: Whether hierloss must reach the baseline's weights. False if dropout, or BatchNorm on
            small batches, makes the two diverge.
    """

    build_model: Callable[[], nn.Module]
    frame_shape: tuple[int, ...]
    batch_size: int
    clip_length: int
    batches_per_round: int
    span: int = 1
    verify_weights: bool = True

    def create_levels(self) -> list[hl.Level]:
        return [hl.Level("frame", F.mse_loss, span=self.span), hl.Level("clip", F.mse_loss, aggregate="sum")]

    def generate_batch(self, label_fraction: float = 1.0, ragged: bool = False) -> hl.Clips:
        """Return a random batch in which each frame is labelled with probability `label_fraction`."""
        shape = (self.batch_size, self.clip_length)
        frames = torch.randn(*shape, *self.frame_shape)
        values = frames.flatten(2)[..., :1].sin()
        min_length = self.clip_length // 2 if ragged else self.clip_length
        lengths = torch.randint(min_length, self.clip_length + 1, (self.batch_size, 1))
        mask = torch.arange(self.clip_length) < lengths
        labelled = None
        if ragged or label_fraction < 1:
            labelled = {"frame": mask & (torch.rand(shape) < label_fraction)}
        targets = {"frame": values, "clip": (values * mask[..., None]).sum(1)}
        return hl.Clips(frames, targets, mask if ragged else None, labelled)


WORKLOADS = {
    "tiny": Workload(lambda: build_mlp(16, 8, 1), (16,), 1, 32, batches_per_round=40),
    "mlp": Workload(lambda: build_mlp(32, 128, 128, 1), (32,), 32, 24, batches_per_round=20),
    "conv": Workload(lambda: build_cnn((1, 16, 32), 28), (1, 28, 28), 8, 16, batches_per_round=4),
    "gru": Workload(lambda: GRU((16,), 1), (16,), 16, 64, batches_per_round=8, span=8),
    "lstm": Workload(lambda: LSTM(16, 64), (16,), 16, 64, batches_per_round=8, span=8),
    "attention": Workload(lambda: ClipAttention((16,), 1), (16,), 16, 32, batches_per_round=8, span=32),
    "mlp-bn": Workload(
        lambda: build_mlp(32, 128, 128, 1, batch_norm_dropout=True),
        (32,),
        32,
        24,
        batches_per_round=12,
        verify_weights=False,
    ),
    "conv-bn": Workload(
        lambda: build_cnn((1, 16, 32), 28, batch_norm=True),
        (1, 28, 28),
        8,
        16,
        batches_per_round=4,
        verify_weights=False,
    ),
    "resnet": Workload(build_resnet18, (3, 64, 64), 4, 4, batches_per_round=1, verify_weights=False),
    "tiny-b": Workload(lambda: build_mlp(10, 12, 6, 1), (10,), 3, 50, batches_per_round=20),
    "mlp-b": Workload(lambda: build_mlp(20, 96, 64, 1), (20,), 24, 40, batches_per_round=12),
    "conv-b": Workload(lambda: build_cnn((3, 12, 24), 20), (3, 20, 20), 6, 20, batches_per_round=4),
    "conv-odd": Workload(lambda: build_cnn((2, 10, 20), 24), (2, 24, 24), 10, 12, batches_per_round=4),
    # Held-out workloads, which test whether the speedups generalize. Do not tune on these.
    "tiny-c": Workload(lambda: build_mlp(7, 16, 1), (7,), 2, 40, batches_per_round=30),
    "mlp-c": Workload(lambda: build_mlp(48, 160, 80, 1), (48,), 16, 30, batches_per_round=16),
    "conv-c": Workload(lambda: build_cnn((3, 8, 16), 32), (3, 32, 32), 4, 14, batches_per_round=4),
    "gru-c": Workload(lambda: GRU((10,), 1, hidden=48), (10,), 12, 60, batches_per_round=8, span=6),
    "lstm-c": Workload(lambda: LSTM(24, 40), (24,), 8, 50, batches_per_round=10, span=5),
    "mlp-bn-c": Workload(
        lambda: build_mlp(20, 96, 48, 1, batch_norm_dropout=True),
        (20,),
        16,
        30,
        batches_per_round=12,
        verify_weights=False,
    ),
    "conv-bn-c": Workload(
        lambda: build_cnn((3, 12, 20), 24, batch_norm=True),
        (3, 24, 24),
        6,
        10,
        batches_per_round=6,
        verify_weights=False,
    ),
}
