import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hierloss as hl
from hierloss.pooling import AttentionPool
from hierloss.results.inference import infer_batches


class StridedModel(nn.Linear):
    def forward(self, frames, mask, state):
        return super().forward(frames[:, ::2]), None


@pytest.mark.parametrize("stride", [1, 2])
def test_one_model_call_gives_the_predictions_and_losses_of_the_engine(stride):
    torch.manual_seed(0)
    levels = [
        hl.Level("frame", F.mse_loss, span="clip", readout=torch.tanh),
        hl.Level("window", F.mse_loss, aggregate="sum", span=2),
        hl.Level("clip", F.mse_loss, aggregate=AttentionPool(2)),
    ]
    model = StridedModel(3, 2) if stride > 1 else nn.Linear(3, 2)
    module = hl.HierLossModule(model, torch.optim.SGD, levels, "joint", temporal=stride > 1, stride=stride)
    clips = [
        {
            "frames": torch.randn(stride * length, 3),
            "targets": {
                "frame": torch.randn(length, 2),
                "window": torch.randn((length + 1) // 2, 2),
                "clip": torch.randn(2),
            },
        }
        for length in (5, 2, 3)
    ]
    expected_predictions = module(hl.collate(clips))
    expected_results = module.engine.evaluate(hl.collate(clips))
    calls = []
    model.register_forward_hook(lambda *_: calls.append(None))
    (batch,) = infer_batches(module, clips)
    torch.testing.assert_close(batch.pool_levels(), expected_predictions)
    torch.testing.assert_close(batch.evaluate_levels(), expected_results)
    assert len(calls) == 1
