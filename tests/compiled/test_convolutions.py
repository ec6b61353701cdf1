"""Compiled convolutions and max pooling, which `operator_rewrites` replaces on a CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hierloss as hl
from hierloss import models
from tests.compiled.helpers import assert_compiled_matches_eager, get_log_messages
from tests.engine import simple
from tests.engine.problems import DEVICE


def test_inductor_max_pooling_with_ties_matches_eager(caplog):
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 1))
    batch = hl.Clips(torch.randint(-1, 2, (2, 3, 1, 4, 4)).float(), {"frame": torch.randn(2, 3)})
    assert_compiled_matches_eager(model, "joint", batches=[batch] * 2, optimizer=simple.SGD)
    assert not get_log_messages(caplog)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": (2, 3), "stride": (2, 1), "padding": (0, 2), "bias": False},
        {"kernel_size": 2, "padding": 1, "padding_mode": "circular"},
        {"kernel_size": 3, "padding": "same", "dilation": 2},
        pytest.param({"kernel_size": 3, "groups": 2}, id="groups-inductor"),
    ],
)
def test_first_convolution_matches_eager(options, caplog):
    model = nn.Sequential(nn.Conv2d(2, 4, **options), nn.Tanh(), nn.Flatten(), nn.LazyLinear(1))
    batch = hl.Clips(torch.randn(2, 3, 2, 5, 6), {"frame": torch.randn(2, 3)})
    model(batch.frames[0])  # Initializes the lazy layer.
    batch.frames = batch.frames.double()
    assert_compiled_matches_eager(
        model.double(), "joint", batches=[batch] * 2, optimizer=simple.SGD, tolerance=1e-10
    )
    assert not get_log_messages(caplog)


def test_convolution_output_supports_view_and_in_place_operations(caplog):
    class InPlaceModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = nn.Conv2d(1, 2, 3)
            self.head = nn.Linear(8, 1)

        def forward(self, images):
            return self.head(F.max_pool2d(self.convolution(images).relu_(), 2).view(-1, 8))

    model = InPlaceModel().double()
    batch = hl.Clips(torch.randn(2, 3, 1, 6, 6).double(), {"frame": torch.randn(2, 3)})
    assert_compiled_matches_eager(model, "joint", batches=[batch] * 2, optimizer=simple.SGD, tolerance=1e-10)
    assert not get_log_messages(caplog)


@pytest.mark.skipif(DEVICE != "cpu", reason="cuDNN does not support channels_last in float64.")
@pytest.mark.parametrize("channel_count", [1, 3])
def test_channels_last_format_is_preserved(channel_count, caplog):
    class ChannelsLastConv2d(nn.Conv2d):
        def forward(self, images):
            return super().forward(images).permute(0, 2, 3, 1).view(images.shape[0], -1).mean(1)

    model = ChannelsLastConv2d(channel_count, 4, 3).double().to(memory_format=torch.channels_last)
    batch = hl.Clips(torch.randn(4, 6, channel_count, 5, 5).double(), simple.create_batch().targets)
    assert_compiled_matches_eager(
        model, "snapshot", batches=[batch] * 2, optimizer=simple.SGD, tolerance=1e-10
    )
    assert not get_log_messages(caplog)


@pytest.mark.parametrize(
    ("model", "frame_shape"),
    [
        (models.TableNet((3,), 1, trend=models.Trend(0, 30, 1)), (3,)),
        (models.ConvNet((2, 8, 8), 1), (2, 8, 8)),
        (models.ImageNetwork((2, 16, 16), 1), (2, 16, 16)),
    ],
)
def test_builtin_frame_models_compile_once_for_all_row_counts(model, frame_shape, compiled_graphs, caplog):
    batches = [
        hl.Clips(torch.randn(2, length, *frame_shape).double(), {"frame": torch.randn(2, length)})
        for length in (3, 5)
    ]
    assert_compiled_matches_eager(
        model.double(), "joint", batches=batches, tolerance=1e-8, optimizer=simple.SGD
    )
    assert len(compiled_graphs) == 1 and not get_log_messages(caplog)
