"""Compiled training steps compared with eager ones: policies, losses, optimizers and errors."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hierloss as hl
from hierloss.compiled.backend import CompiledBackend
from tests.compiled.helpers import (
    ADAM,
    assert_compiled_matches_eager,
    create_ragged_batches,
    get_log_messages,
    record_results,
)
from tests.engine import problems, simple
from tests.engine.problems import DEVICE, POLICIES, assert_same

ONE_CYCLE = partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=9)


@pytest.mark.parametrize("seed", [0, pytest.param(1, id="1-inductor"), 2, 3, 4, 5])
def test_random_problems_match_eager(seed, compiled_graphs, caplog):
    policy = POLICIES[seed % 3]
    expected = problems.create_problem(seed, batches=2)
    actual = problems.create_problem(seed, batches=2)
    initial_unused_weight = actual.model.heads["unused"].weight.clone()
    losses = actual.train(policy, compile=True, memory_budget=1 if seed == 4 else None)
    assert_same(losses, expected.train(policy))
    assert_same(actual.get_weights(), expected.get_weights())
    assert torch.equal(actual.model.heads["unused"].weight, initial_unused_weight)
    assert compiled_graphs and not get_log_messages(caplog)


@pytest.mark.parametrize("policy", POLICIES)
def test_inductor_does_not_recompile_for_new_rates_weights_masks_or_lengths(policy, compiled_graphs, caplog):
    batches = [simple.create_batch(3 + index % 2, 4 + index % 4, index) for index in range(6)]
    for index, batch in enumerate(batches):
        batch.mask = torch.ones(batch.shape, dtype=torch.bool)
        batch.mask[0, index % 3 :: 3] = False
    graph_counts = []
    assert_compiled_matches_eager(
        simple.create_model(),
        policy,
        before_batch=lambda loop, batch_index: graph_counts.append(len(compiled_graphs)),
        batches=batches,
        levels=simple.create_levels(weight=lambda batch_count: 1 / (batch_count + 1)),
        scheduler=ONE_CYCLE,
        max_grad_norm=1.0,
    )
    assert 0 < graph_counts[-5] == len(compiled_graphs) and not get_log_messages(caplog)


def test_checkpoint_loads_in_compiled_and_eager_runs():
    initial_settings = []

    def reload_checkpoint(loop, batch_index):
        if batch_index == 0:
            initial_settings.append(loop.config.compile)
        loop.config.compile = initial_settings[-1] and batch_index != 2
        loop.load_state_dict(copy.deepcopy(loop.state_dict()))

    assert_compiled_matches_eager(simple.create_model(), before_batch=reload_checkpoint)


@pytest.mark.parametrize(("policy", "accumulate"), [("recompute", 1), ("snapshot", 1), ("joint", 2)])
def test_class_weights_and_accumulation_match_eager(policy, accumulate, caplog):
    batches = [simple.create_batch(seed=seed) for seed in range(4)]
    for batch in batches:
        batch.targets["frame"] = (batch.targets["frame"] > 0.5).long()
    frame_level = hl.Level("frame", nn.CrossEntropyLoss(torch.tensor([1.0, 5.0])), span=2)
    levels = [frame_level, simple.create_levels(readout=lambda scores: scores[:, 0])[1]]
    assert_compiled_matches_eager(
        nn.Linear(3, 2), policy, batches=batches, levels=levels, accumulate=accumulate
    )
    assert not get_log_messages(caplog)


@pytest.mark.parametrize(("seed", "policy"), [(0, "recompute"), (2, "joint")])
def test_multiple_losses_match_eager(seed, policy, caplog):
    expected = problems.create_multi_loss_problem(seed, batches=2, checkpointing=False)
    actual = problems.create_multi_loss_problem(seed, batches=2, checkpointing=False)
    assert_same(actual.train(policy, compile=True), expected.train(policy))
    assert_same(actual.get_weights(), expected.get_weights())
    assert not get_log_messages(caplog)


def test_gradient_hook_applies_to_compiled_gradients(caplog):
    def register_hook(loop, batch_index):
        if batch_index == 0:
            loop.model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))

    assert_compiled_matches_eager(
        simple.create_model(), "snapshot", before_batch=register_hook, optimizer=simple.SGD
    )
    assert not get_log_messages(caplog)


def test_non_separable_loss_receives_only_labelled_rows(compiled_graphs):
    batch = simple.create_batch(labelled={"frame": torch.rand(4, 6) < 0.5})
    frame_level = hl.Level(
        "frame", lambda outputs, targets: F.mse_loss(outputs, targets).sqrt() + (len(outputs) > 2)
    )
    assert_compiled_matches_eager(
        simple.create_model(), batches=[batch] * 2, levels=[frame_level, simple.create_levels()[1]]
    )
    assert compiled_graphs


def test_dict_frames_are_passed_as_keyword_arguments(caplog):
    class KeywordLinear(nn.Linear):
        def forward(self, values, shift):
            return super().forward(values + shift)

    batch = simple.create_batch()
    batch.frames = {"values": batch.frames, "shift": batch.frames.sin()}
    assert_compiled_matches_eager(KeywordLinear(3, 1), "snapshot", batches=[batch] * 2)
    assert not get_log_messages(caplog)


def test_scheduled_momentum_compiles_once(compiled_graphs):
    assert_compiled_matches_eager(simple.create_model(), "joint", optimizer=simple.SGD, scheduler=ONE_CYCLE)
    assert len(compiled_graphs) == 1


def test_warmup_from_zero_learning_rate_matches_eager():
    warmup = partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda batch_count: batch_count / 4)
    assert_compiled_matches_eager(simple.create_model(nn.Threshold(9, 0)), "joint", scheduler=warmup)


def test_inductor_accepts_loaded_adam_step_of_any_dtype():
    def convert_step_dtype(loop, batch_index):
        for state in loop.optimizers[0].state.values():
            state["step"] = state["step"].to(torch.float64 if batch_index == 2 else torch.float32)

    optimizer = partial(torch.optim.Adam, lr=0.01, eps=1e-4)
    assert_compiled_matches_eager(
        simple.create_model(), "joint", before_batch=convert_step_dtype, optimizer=optimizer
    )


@pytest.mark.parametrize("policy", ["recompute", "snapshot"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.05), (torch.float16, 0.01)])
def test_clipped_updates_under_autocast_match_float32(policy, dtype, tolerance, compiled_graphs, caplog):
    def compute_weight_change(**options):
        model = simple.create_model().to(DEVICE)
        loop = hl.Loop(model, simple.SGD, simple.create_levels(), policy, max_grad_norm=0.5, **options)
        for seed in range(3):
            loop.step(simple.create_batch(seed=seed))
        return simple.flatten_parameters(model) - simple.flatten_parameters(simple.create_model())

    expected = compute_weight_change()
    scaler = torch.amp.GradScaler(DEVICE, 64.0, enabled=dtype == torch.float16, growth_interval=5)
    with torch.autocast(DEVICE, dtype):
        actual = compute_weight_change(compile=True, scaler=scaler)
    assert 0 < (actual - expected).norm() < tolerance * expected.norm()
    assert compiled_graphs and not get_log_messages(caplog)


@pytest.mark.parametrize(
    ("policy", "clip_count", "memory_budget"),
    [
        ("recompute", 1, None),
        ("recompute", 4, None),
        ("snapshot", 4, None),
        ("snapshot", 4, 2000),
    ],
)
def test_step_groups_match_eager(policy, clip_count, memory_budget, monkeypatch, caplog):
    group_results = record_results(monkeypatch, CompiledBackend, "apply_step_group")
    assert_compiled_matches_eager(
        simple.create_model().double(),
        policy,
        batches=create_ragged_batches(2, clip_count, length=27),
        tolerance=1e-9,
        memory_budget=memory_budget,
        max_grad_norm=1.0,
    )
    assert bool(group_results) == (memory_budget is None and DEVICE == "cpu")
    assert not get_log_messages(caplog)


def test_step_group_reports_the_step_with_non_finite_gradient():
    model = simple.create_model().to(DEVICE)
    batch = simple.create_batch(length=20)
    batch.targets["frame"][1, 11] = torch.inf
    with pytest.raises(hl.NonFiniteError, match="level 'frame', in the step on frames 11 to 11"):
        hl.Loop(model, simple.SGD, simple.create_levels(), "recompute", compile=True).step(batch)
    assert simple.flatten_parameters(model).isfinite().all()


@pytest.mark.parametrize("policy", ["recompute", "snapshot"])
def test_inductor_reports_and_skips_non_finite_gradient(policy):
    model = simple.create_model().to(DEVICE)
    batch = simple.create_batch()
    batch.targets["frame"][1, 3] = torch.inf
    with pytest.raises(hl.NonFiniteError, match="level 'frame', in the step on frames 3 to 3"):
        hl.Loop(model, ADAM, simple.create_levels(), policy, compile=True).step(batch)
    assert simple.flatten_parameters(model).isfinite().all()


def test_logits_passed_to_probability_pooling_raise_non_finite_error():
    model = nn.Linear(3, 1)
    loop = hl.Loop(model, simple.SGD, simple.create_levels(aggregate="noisy_or"), "joint", compile=True)
    nn.init.zeros_(model.weight)
    nn.init.constant_(model.bias, 0.5)
    loop.step(simple.create_batch())
    nn.init.constant_(model.bias, -3)
    with pytest.raises(hl.NonFiniteError):
        loop.step(simple.create_batch())


@pytest.mark.skipif(DEVICE != "cpu", reason="On a GPU, the device-side assertion terminates the process.")
def test_inductor_raises_input_error_for_out_of_range_class_index():
    loop = hl.Loop(nn.Linear(3, 2), simple.SGD, [hl.Level("frame", F.cross_entropy)], "joint", compile=True)
    loop.step(hl.Clips(torch.randn(2, 3, 3), {"frame": torch.full((2, 3), 1)}))
    expected_weights = simple.flatten_parameters(loop.model)
    with pytest.raises(hl.InputError, match="class index"):
        loop.step(hl.Clips(torch.randn(2, 3, 3), {"frame": torch.full((2, 3), 2)}))
    assert torch.equal(simple.flatten_parameters(loop.model), expected_weights)
