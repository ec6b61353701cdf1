"""Mixed and double precision under a Trainer."""

from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from hierloss.data import ClipLoader
from tests.engine.problems import DEVICE
from tests.lightning.helpers import flatten_parameters, make_clips, make_module, make_trainer

TOLERANCE = {"16-mixed": 4 * 2**-10, "bf16-mixed": 4 * 2**-7}  # Four ULPs.


def make_plugin(precision, scale=1024.0):
    scaler = torch.amp.GradScaler(DEVICE, init_scale=scale) if precision == "16-mixed" else None
    return MixedPrecision(precision, DEVICE, scaler)


def compute_update(policy, fused, plugins=None, **options):
    """Return the weight change after three batches of clipped SGD, which is sensitive to the loss scale."""
    optimizer = partial(torch.optim.SGD, lr=0.05, momentum=0.5, fused=fused)
    module = make_module(policy, optimizer=optimizer, max_grad_norm=0.1, **options)
    initial_weights = flatten_parameters(module)
    make_trainer(plugins=plugins).fit(
        module, ClipLoader(make_clips(12), batch_size=4), ClipLoader(make_clips(3))
    )
    return flatten_parameters(module) - initial_weights


def compute_relative_error(precision, policy, fused, memory_budget):
    expected = compute_update(policy, fused)
    actual = compute_update(policy, fused, [make_plugin(precision)], memory_budget=memory_budget)
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("memory_budget", [None, 1])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("policy", ["recompute", "snapshot", "joint"])
@pytest.mark.parametrize("precision", TOLERANCE)
def test_clipped_updates_match_float32(precision, policy, fused, memory_budget):
    assert 0 < compute_relative_error(precision, policy, fused, memory_budget) < TOLERANCE[precision]


@pytest.mark.parametrize("fused", [False, True])
def test_overflow_skips_step_and_reduces_scale(fused):
    plugin = make_plugin("16-mixed", scale=2.0**40)
    assert not compute_update("joint", fused, [plugin]).any()
    assert plugin.scaler.get_scale() == 2.0**37


def test_float64_precision_converts_model_and_batches():
    module = make_module()
    make_trainer(precision="64-true").fit(module, ClipLoader(make_clips(), batch_size=4))
    float64_clips = [clip | {"frames": clip["frames"].double()} for clip in make_clips()]
    reference = make_module(dtype=torch.float64)
    make_trainer().fit(reference, ClipLoader(float64_clips, batch_size=4))
    torch.testing.assert_close(flatten_parameters(module), flatten_parameters(reference), rtol=0, atol=1e-12)
