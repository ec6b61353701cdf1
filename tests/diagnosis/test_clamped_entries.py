"""`diagnose` reports parameter entries that a clamp excludes from training, and no other zero gradient."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import constraints
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import hierloss as hl
from tests.diagnosis.factories import INPUTS, TARGETS, Network, build_case, compute_mse

INITIAL_GAIN = torch.tensor([-4.0, -0.4, 0.3, 0.6, 1.5, 7.0])
ENTRY_MASK = torch.tensor([False, False, True, True, True, True])

CLAMPS = {
    "clamp": lambda gain: gain.clamp(0, 1),
    "clamp_with_tensor_bounds": lambda gain: torch.clamp(gain, torch.zeros(6), torch.ones(6)),
    "clamp_min": lambda gain: gain.clamp_min(0),
    "clamp_max": lambda gain: torch.clamp_max(input=gain, max=1),
    "clip": lambda gain: torch.clip(gain, -1, 1),
    "in_place_clamp": lambda gain: (gain * 2).clamp_(min=0),
    "relu": torch.relu,
    "relu_module": nn.ReLU(),
    "relu6": F.relu6,
    "hardtanh": F.hardtanh,
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "softshrink": F.softshrink,
    "threshold": lambda gain: F.threshold(gain, 0.1, 0.1),
    "maximum": lambda gain: torch.maximum(gain, torch.zeros_like(gain)),
    "minimum": lambda gain: torch.minimum(torch.tensor(1.0), gain),
    "binary_max": lambda gain: gain.max(torch.tensor(0.0)),
    "fmin": lambda gain: torch.fmin(gain, torch.ones(6)),
    "where": lambda gain: torch.where(gain > 0, gain, 0.0),
    "masked_fill": lambda gain: gain.masked_fill(gain < 0, 0),
    "product_with_mask": lambda gain: gain * (gain > 0),
    "two_clamps": lambda gain: gain.clamp(max=10).clamp(0, 1),
    "after_exp": lambda gain: gain.exp().clamp(max=2),
    "after_affine": lambda gain: (1 - 0.5 * gain).relu(),
    "after_view": lambda gain: gain.view(1, 6).expand(8, 6).clamp(min=0),
    "after_cast": lambda gain: gain.double().clamp(min=0).float(),
    "one_chunk": lambda gain: torch.cat([gain.chunk(2)[0].relu(), gain.chunk(2)[1]]),
    "checkpointed": lambda gain: checkpoint(
        lambda value: value.exp().clamp(max=2), gain, use_reentrant=False
    ),
}

VALID_TRANSFORMS = {
    "all_entries_inside": lambda gain: gain.clamp(-10, 10),
    "straight_through": lambda gain: gain + (gain.clamp(0, 1) - gain).detach(),
    "unclamped_second_path": lambda gain: gain.relu() + 0.1 * gain,
    "positive_and_negative_parts": lambda gain: gain.relu() - 0.5 * (-gain).relu(),
    "leaky_relu": F.leaky_relu,
    "clamped_entries_are_unused": lambda gain: gain.relu() * ENTRY_MASK,
    "fixed_mask": lambda gain: torch.where(ENTRY_MASK, gain, 0.0),
    "magnitude_pruning": lambda gain: torch.where(gain.abs() >= gain.abs().median(), gain, 0.0),
    "bound_from_statistics": lambda gain: gain.clamp(max=gain.detach().mean()),
    "activation_with_bias": lambda gain: (INPUTS[:, :1].abs() * 0.1 + gain).relu(),
    "activation_of_one_sample": lambda gain: (INPUTS[:2].flatten() + gain).relu(),
    "threshold_for_a_batch": lambda gain: torch.maximum(INPUTS[:, :1].expand(8, 6), gain),
    "max_pooling": lambda gain: gain.view(2, 3).max(0).values.repeat(2),
}


class GainNetwork(Network):
    """Multiplies the hidden features by `transform(gain)`."""

    def __init__(self, transform, gain=None):
        torch.manual_seed(0)
        super().__init__(
            transform=transform, gain=nn.Parameter(INITIAL_GAIN.clone()) if gain is None else gain
        )

    def forward(self, inputs):
        return self.head(self.body(inputs) * self.transform(self.gain))


def build_gain_case(model, compute_loss=None):
    return build_case(model, compute_loss, torch.optim.Adam(model.parameters(), lr=1e-3))


def assert_reports_entries(findings, stuck_count, name):
    assert [finding.kind for finding in findings] == ["no-gradient"], "\n".join(map(str, findings))
    assert re.search(rf"at {stuck_count} of the \d+ entries of `{name}`", findings[0].problem)


@pytest.mark.parametrize("name", CLAMPS)
def test_reported_count_equals_count_of_entries_that_training_does_not_change(name):
    model, optimizer, run_step = build_gain_case(GainNetwork(CLAMPS[name]))
    findings = hl.diagnose(model, optimizer, run_step)
    for _ in range(10):
        run_step()
    unchanged_count = int((model.gain == INITIAL_GAIN).sum())
    assert 0 < unchanged_count < 6
    assert_reports_entries(findings, unchanged_count, "gain")
    assert findings[0].site.file == __file__


@pytest.mark.parametrize("name", VALID_TRANSFORMS)
def test_valid_transform_gives_no_finding(name):
    assert hl.diagnose(*build_gain_case(GainNetwork(VALID_TRANSFORMS[name]))) == []


def test_fully_clamped_parameter_gives_one_finding():
    model = GainNetwork(lambda gain: torch.maximum(gain, torch.tensor(8.0)))
    assert_reports_entries(hl.diagnose(*build_gain_case(model)), 6, "gain")


def test_weight_decay_does_not_hide_clamped_entries():
    model = GainNetwork(torch.relu)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    assert_reports_entries(hl.diagnose(*build_case(model, optimizer=optimizer)), 2, "gain")


def test_clamp_inside_derived_is_reported():
    model = GainNetwork(lambda gain: gain, hl.Derived(torch.relu, INITIAL_GAIN))
    assert_reports_entries(hl.diagnose(*build_gain_case(model)), 2, "gain.source0")


def test_clamp_inside_parametrization_is_reported():
    model = GainNetwork(lambda gain: gain)
    parametrize.register_parametrization(model, "gain", nn.Hardtanh())
    assert_reports_entries(hl.diagnose(*build_gain_case(model)), 3, "parametrizations.gain.original")


@pytest.mark.parametrize("policy", ["recompute", "snapshot", "joint"])
def test_clamped_entries_are_reported_for_loop(policy):
    model = GainNetwork(torch.relu)
    levels = [hl.Level("frame", F.mse_loss), hl.Level("clip", F.mse_loss, aggregate="sum")]
    loop = hl.Loop(model, partial(torch.optim.Adam, lr=1e-3), levels, policy)
    batch = hl.Clips(INPUTS.view(2, 4, 3), {"frame": TARGETS.view(2, 4, 1), "clip": TARGETS[:2]})
    assert_reports_entries(hl.diagnose(model, loop.optimizers, lambda: loop.step(batch)), 2, "gain")


def test_frozen_parameter_is_not_reported():
    model = GainNetwork(torch.relu)
    model.gain.requires_grad_(False)
    assert hl.diagnose(*build_gain_case(model)) == []


def test_inactive_relu_unit_is_not_reported():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 1))
    nn.init.constant_(model[0].bias[:2], -50)
    assert hl.diagnose(*build_gain_case(model)) == []


@pytest.mark.parametrize(
    "compute_loss",
    [
        lambda model: compute_mse(model(model.table(torch.arange(8)).relu())),
        lambda model: compute_mse(model(model.table.weight[:8])) + (model.table.weight - 1).relu().sum(),
        lambda model: compute_mse(model(model.table.weight.clamp(-9, 9)[:8])),
    ],
    ids=["relu_after_lookup", "hinge_penalty", "clamp_before_lookup"],
)
def test_embedding_with_unused_rows_is_not_reported(compute_loss):
    torch.manual_seed(0)
    assert hl.diagnose(*build_gain_case(Network(table=nn.Embedding(20, 3)), compute_loss)) == []


def test_advice_to_use_constrained_trains_every_entry():
    initial = INITIAL_GAIN.clamp(0.1, 0.9)
    model = GainNetwork(lambda gain: gain, hl.constrained(initial, constraints.unit_interval))
    _, optimizer, run_step = build_gain_case(model)
    assert hl.diagnose(model, optimizer, run_step) == []
    run_step()
    assert ((model.gain() - initial).abs() > 1e-5).all()


def test_advice_to_project_after_each_step_gives_every_entry_a_gradient():
    model, optimizer, run_gradient_step = build_gain_case(GainNetwork(lambda gain: gain))

    def run_step():
        run_gradient_step()
        with torch.no_grad():
            model.gain.clamp_(0, 1)

    assert hl.diagnose(model, optimizer, run_step) == []
    run_step()
    run_step()
    assert model.gain.grad.all()
