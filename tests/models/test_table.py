from functools import partial

import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from torch import nn

from hierloss.models import BagNet, Ensemble, TableNet, Trend, with_penalties
from hierloss.models.bags import KernelMachine


def test_ensemble_routes_each_row_to_its_member():
    ensemble = Ensemble(nn.Linear(3, 1) for _ in range(3))
    frames = torch.randn(5, 3)
    member = torch.tensor([2, 0, 2, 0, 0])
    outputs = torch.stack([network(frames) for network in ensemble.members])
    torch.testing.assert_close(ensemble({"frames": frames, "member": member}), outputs[member, range(5)])
    torch.testing.assert_close(ensemble(frames), outputs.mean(0))


@pytest.mark.parametrize("scaled", [False, True])
def test_optimizer_step_includes_penalty_gradient(scaled):
    torch.manual_seed(0)
    model = TableNet((3,), 1, penalty=0.2)
    frames = torch.randn(4, 3)
    (gradient,) = torch.autograd.grad(model(frames).sum() + 0.2 * model.gate.abs().sum(), model.gate)
    optimizer = with_penalties(partial(torch.optim.SGD, lr=0.1, fused=True), model)(model.parameters())
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    scaler.scale(model(frames).sum()).backward()
    scaler.step(optimizer)
    torch.testing.assert_close(model.gate.detach(), 1 - 0.1 * gradient)


def test_trend_interpolates_linearly_between_knots():
    trend = Trend(0, 100, 1)
    day = np.linspace(0, 100, 777)
    nn.init.normal_(trend.knots)
    knots = np.split(trend.knots.detach().numpy()[:, 0], trend.knot_offsets[1:].tolist())
    expected = sum(
        float(gain) * np.interp(day / spacing + 0.5, range(len(values)), values)
        for values, gain, spacing in zip(knots, trend.gains, (16, 4, 1), strict=True)
    )
    actual = trend(torch.tensor(day / 25 - 2).float()[:, None]).detach()
    np.testing.assert_allclose(actual[:, 0], expected, atol=1e-4)


def test_trend_decays_to_half_beyond_training_days():
    trend = Trend(0, 100, 1, margin=12)
    nn.init.normal_(trend.knots)
    last_value, extrapolated_value = trend(torch.tensor([[1.6], [2.0]]))
    torch.testing.assert_close(extrapolated_value, last_value / 2)


def test_bag_logit_is_invariant_to_order_padding_and_batch():
    model = BagNet((3,), 1, summaries=torch.randn(8, 9)).eval()
    frames = torch.randn(2, 5, 3)
    nn.init.normal_(model.kernel.values)
    mask = torch.arange(5) < torch.tensor([[3], [5]])
    batched_outputs = model(frames.where(mask[..., None], torch.nan), mask)[0]
    single_outputs = model(frames[:1, :3].flip(1), mask[:1, :3])[0]
    torch.testing.assert_close(batched_outputs[0, :3], single_outputs[0].flip(0))


def test_kernel_machine_matches_kernel_ridge_regression():
    torch.manual_seed(0)
    examples = torch.randn(20, 6)
    rows = torch.randn(7, 6)
    targets = torch.randn(20, 2)
    machine = KernelMachine(examples, 2)
    machine.values.data = targets / 20
    ridge = KernelRidge(alpha=0.03, kernel="laplacian", gamma=machine.gamma).fit(examples, targets)
    np.testing.assert_allclose(machine(rows).detach(), ridge.predict(rows), atol=1e-4)
