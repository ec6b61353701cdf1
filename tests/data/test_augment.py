import pytest
import torch

import hierloss as hl
from hierloss.data import Noise


def test_noise_scales_with_per_clip_std_and_skips_integer_frames():
    torch.manual_seed(0)
    frames = 50 + torch.randn(2, 200, 50) * torch.tensor([1.0, 1000.0]).view(2, 1, 1)
    mask = torch.arange(200).expand(2, -1) < 150
    tokens = torch.ones(2, 200, dtype=torch.long)
    frames[0, 150:] = 1e9
    frames[1, 150:] = torch.nan
    noisy_frames = Noise(0.5)(hl.Clips({"x": frames, "tokens": tokens}, mask=mask)).frames
    assert (noisy_frames["x"] - frames)[:, :150].std((1, 2)).tolist() == pytest.approx([0.5, 500], rel=0.05)
    assert torch.equal(noisy_frames["tokens"], tokens)


def test_negative_std_raises():
    with pytest.raises(hl.InputError, match="std must be"):
        Noise(-1)
