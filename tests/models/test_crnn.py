import pytest
import torch

from hierloss.models import CRNN


@pytest.mark.parametrize("training", [False, True])
def test_output_is_independent_of_padding(training):
    model = CRNN((20,), 3, dropout=0).double().train(training)
    frames = torch.randn(2, 30, 20).double()
    mask = torch.arange(30) < torch.tensor([[13], [22]])
    padded_output = model(frames.where(mask[..., None], torch.nan), mask)
    trimmed_output = model(frames[:, :22], mask[:, :22])
    torch.testing.assert_close(padded_output[mask[:, ::4]], trimmed_output[mask[:, :22:4]])
    if not training:
        torch.testing.assert_close(padded_output[0, :4], model(frames[:1, :13], mask[:1, :13])[0])
