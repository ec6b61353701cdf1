"""Non-finite gradients, whether values are read at each step or at the batch's end."""

from functools import partial

import pytest
import torch
from torch import nn

import hierloss as hl
from hierloss.engine.update import finite
from tests.engine import problems, reference, simple


@pytest.fixture(autouse=True, params=["actual device", "simulated accelerator"])
def _patch_host_device(request, monkeypatch):
    if "accelerator" in request.param:
        monkeypatch.setattr(finite, "is_host_device", lambda device: False)


@pytest.mark.parametrize("seed", range(4))
def test_finite_steps_match_reference(seed):
    expected = problems.create_problem(seed)
    actual = problems.create_problem(seed)
    problems.assert_same(actual.train("snapshot", memory_budget=1), reference.train(expected, "snapshot"))
    problems.assert_same(actual.get_weights(), expected.get_weights())


def test_long_clip_reports_its_mean_loss():
    model = simple.create_model().to(problems.DEVICE)
    batch = simple.create_batch(1, 1100)
    loop = hl.Loop(model, partial(torch.optim.SGD, lr=0.0, fused=True), simple.create_levels())
    problems.assert_same(loop.step(batch)["frame"], loop.evaluate(batch)["frame"].loss, 1e-5)


def test_loss_scale_underflow_raises():
    model = simple.create_model().to(problems.DEVICE)
    model[0].weight.register_hook(lambda grad: grad * torch.inf)
    loop = hl.Loop(model, simple.SGD, simple.create_levels(), scaler=torch.amp.GradScaler(problems.DEVICE))
    with pytest.raises(hl.NonFiniteError, match="gradient at level 'frame'"):
        loop.step(simple.create_batch(length=50))
    assert torch.equal(simple.flatten_parameters(model), simple.flatten_parameters(simple.create_model()))


@pytest.mark.parametrize("policy", ["recompute", "snapshot"])
@pytest.mark.parametrize("optimizer", problems.OPTIMIZERS)
@pytest.mark.parametrize(("frame", "budget"), [(0, None), (3, 1)])
def test_non_finite_gradient_reaches_neither_weights_nor_optimizer(policy, optimizer, frame, budget):
    model = simple.create_model().to(problems.DEVICE)
    batch = simple.create_batch()
    batch.targets["frame"][1, frame] = torch.inf
    loop = hl.Loop(
        model, problems.OPTIMIZERS[optimizer], simple.create_levels(), policy, memory_budget=budget
    )
    with pytest.raises(hl.NonFiniteError, match=f"level 'frame', in the step on frames {frame} to {frame}"):
        loop.step(batch)
    assert all(loss.isfinite() for loss in loop.step(simple.create_batch()).values())
    assert simple.flatten_parameters(model).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fused", [False, True])
def test_half_precision_weights_train_and_reject_non_finite_gradients(dtype, fused):
    model = simple.create_model().to(problems.DEVICE, dtype)
    batch = simple.create_batch()
    batch.frames = batch.frames.to(dtype)
    loop = hl.Loop(model, partial(torch.optim.SGD, lr=0.01, fused=fused), simple.create_levels())
    losses = [loop.step(batch)["frame"] for _ in range(8)]
    assert losses[-1] < losses[0] / 2
    batch.targets["frame"][0, 2] = torch.inf
    with pytest.raises(hl.NonFiniteError, match="frames 2 to 2"):
        loop.step(batch)
    assert simple.flatten_parameters(model).isfinite().all()


def test_non_finite_gradient_of_large_model_raises():
    model = nn.Sequential(nn.Linear(3, 1100), nn.Linear(1100, 1000), nn.Linear(1000, 1))
    batch = simple.create_batch()
    model[1].weight.register_hook(lambda grad: grad.index_fill(0, torch.tensor([7]), torch.nan))
    before = simple.flatten_parameters(model)
    with pytest.raises(hl.NonFiniteError, match="gradient at level 'frame'"):
        hl.Loop(model, simple.SGD, simple.create_levels()).step(batch)
    assert torch.equal(simple.flatten_parameters(model), before)
