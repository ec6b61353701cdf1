"""Single rules of the contract that the random problems do not cover."""

import copy
import io
import itertools
import random
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hierloss as hl
from hierloss.engine import Policy
from hierloss.models import GRU, ClipAttention
from tests.engine import problems, simple
from tests.engine.problems import POLICIES, assert_same

SPARSE_LABELS = {"frame": (torch.arange(6) == 2) & (torch.arange(4)[:, None] == 0)}


def train_model(model, policy="recompute", batches=None, levels=None, optimizer=simple.SGD, **options):
    loop = hl.Loop(model.to(problems.DEVICE), optimizer, levels or simple.create_levels(), policy, **options)
    for batch in batches or [simple.create_batch(seed=0), simple.create_batch(seed=1)]:
        loop.step(batch)
    return simple.flatten_parameters(model)


@pytest.mark.parametrize(
    ("policy", "rows"), [("recompute", [1, 24]), ("snapshot", [12, 12]), ("joint", [24])]
)
def test_unlabelled_frames_share_a_call(policy, rows):
    model = simple.create_model()
    row_counts = simple.record_row_counts(model)
    train_model(model, policy, [simple.create_batch(labelled=SPARSE_LABELS)])
    assert row_counts == rows


@pytest.mark.parametrize("policy", ["recompute", "snapshot"])
@pytest.mark.parametrize("budget", [1, None])
def test_batch_norm_statistics_count_each_real_frame_once(policy, budget):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
    batch = simple.create_batch(
        labelled=SPARSE_LABELS, mask=torch.arange(6) < torch.tensor([[6], [6], [4], [1]])
    )
    batch.frames[~batch.mask] = torch.nan
    expected = nn.BatchNorm1d(3)
    for t in range(6):
        expected(batch.frames[batch.mask[:, t], t])
    train_model(model, policy, [batch], memory_budget=budget)
    assert_same(dict(model[0].named_buffers()), dict(expected.named_buffers()), 1e-6)


def test_predict_returns_every_level_and_restores_modes():
    model = simple.create_model(nn.Dropout(0.5), nn.BatchNorm1d(8).eval())
    levels = [*simple.create_levels(aggregate="mean"), hl.Level("day", F.mse_loss, aggregate="max", span=4)]
    loop = hl.Loop(model, simple.SGD, levels)
    mask = torch.arange(6) < torch.tensor([[6], [3], [5], [1]])
    batch = hl.Clips(simple.create_batch().frames.masked_fill(~mask[..., None], torch.nan), mask=mask)
    actual = loop.predict(batch)
    assert [module.training for module in model] == [True, True, False, True, True]
    frames = model.eval()(batch.frames.nan_to_num().flatten(0, 1)).view(4, 6, 1).detach() * mask[..., None]
    assert_same(actual["frame"], frames, 1e-6)
    assert_same(actual["clip"], frames.sum(1) / mask.sum(1, keepdim=True), 1e-6)
    assert_same(actual["day"][1], torch.stack([frames[1, :3].amax(0), torch.zeros(1)]), 1e-6)
    assert_same(loop.predict(batch, frames=True)["clip"], frames, 1e-6)


def test_zero_weight_level_is_reported_but_not_trained():
    loop = hl.Loop(simple.create_model().to(problems.DEVICE), simple.SGD, simple.create_levels(weight=0))
    assert set(loop.step(simple.create_batch())) == {"frame", "clip"}
    frames_only = hl.Clips(simple.create_batch().frames, {"frame": simple.create_batch().targets["frame"]})
    assert torch.equal(
        simple.flatten_parameters(loop.model), train_model(simple.create_model(), batches=[frames_only])
    )
    assert loop.step(hl.Clips(frames_only.frames)) == {}


def test_ignore_nan_masks_by_element():
    model = nn.Linear(3, 2)
    frames = torch.randn(2, 1, 3)
    target = torch.tensor([[[1.0, torch.nan]], [[2.0, 3.0]]])
    expected = (model(frames) - target).square().nanmean().detach()
    loop = hl.Loop(model, simple.SGD, [hl.Level("tags", hl.ignore_nan(F.mse_loss))])
    assert_same(loop.step(hl.Clips(frames, {"tags": target}))["tags"], expected, 1e-6)
    assert simple.flatten_parameters(model).isfinite().all()


@pytest.mark.parametrize("policy", POLICIES)
def test_model_may_modify_input_in_place(policy):
    def train_variant(inplace):
        return train_model(nn.Sequential(nn.LeakyReLU(0.5, inplace), simple.create_model()), policy)

    assert torch.equal(train_variant(True), train_variant(False))


def test_aliased_parameter_is_not_stale():
    class Aliased(nn.Module):
        def __init__(self, uses_alias):
            super().__init__()
            self.net = simple.create_model()
            self.uses_alias = uses_alias
            self.alias = [self.net[2].weight]

        def forward(self, x):
            return F.linear(self.net[:2](x), self.alias[0] if self.uses_alias else self.net[2].weight)

    fused = partial(torch.optim.SGD, lr=0.05, fused=True)
    assert_same(
        *(train_model(Aliased(uses_alias), "snapshot", optimizer=fused) for uses_alias in (True, False)), 1e-6
    )


@pytest.mark.parametrize("policy", POLICIES)
def test_replay_repeats_python_and_numpy_draws(policy):
    def train_variant(budget):
        random.seed(0)
        np.random.seed(0)
        model = simple.create_model()
        model.register_forward_hook(lambda _, inputs, output: output * (random.random() + np.random.rand()))
        return (
            train_model(model, policy, memory_budget=budget, chunk_rows=5),
            random.random(),
            np.random.rand(),
        )

    assert_same(train_variant(1), train_variant(None), 1e-6)


@pytest.mark.parametrize("modifies_weights", [False, True])
def test_replay_runs_step_hooks_only_if_they_modify_weights(modifies_weights):
    def train_variant(budget):
        model = simple.create_model()
        calls = []
        optimizer = simple.SGD(model.parameters())
        optimizer.register_step_post_hook(
            lambda *_: calls.append(model[0].weight.data.mul_(1 - modifies_weights / 50))
        )
        return train_model(model, "snapshot", optimizer=optimizer, memory_budget=budget), len(calls)

    (replayed, count) = train_variant(1)
    (kept, expected) = train_variant(None)
    assert_same(replayed, kept, 1e-6)
    assert modifies_weights or count == expected == 14


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("budget", [1, None])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.05), (torch.float16, 0.01)])
@pytest.mark.parametrize("fused", [False, True])
def test_clipped_updates_under_autocast_match_float32(policy, budget, dtype, tolerance, fused):
    device = problems.DEVICE
    initial_weights = simple.flatten_parameters(simple.create_model())
    options = {"optimizer": partial(simple.SGD, fused=fused), "max_grad_norm": 0.5, "chunk_rows": 8}
    options["levels"] = simple.create_levels(weight=0.5)
    expected = train_model(simple.create_model(), policy, **options) - initial_weights
    scaler = torch.amp.GradScaler(device, 64.0, enabled=dtype == torch.float16, growth_interval=5)
    with torch.autocast(device, dtype):  # One block around all steps, to expose stale cached casts.
        actual = train_model(simple.create_model(), policy, memory_budget=budget, scaler=scaler, **options)
    assert 0 < (actual - initial_weights - expected).norm() < tolerance * expected.norm()


def test_sum_aggregate_uses_float32():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    batch = hl.Clips(torch.ones(1, 1001, 1, dtype=torch.bfloat16))
    assert hl.Loop(model, simple.SGD, simple.create_levels()).predict(batch)["clip"].item() == 1001


def test_accumulating_equals_one_larger_batch():
    batches = [simple.create_batch(seed=seed) for seed in range(3)]
    merged = hl.Clips(
        torch.cat([batch.frames for batch in batches[:2]]),
        {name: torch.cat([batch.targets[name] for batch in batches[:2]]) for name in ("frame", "clip")},
    )
    loop = hl.Loop(
        simple.create_model(),
        simple.SGD,
        simple.create_levels(weight=3),
        "joint",
        accumulate=2,
        max_grad_norm=5,
    )
    for batch in batches:
        loop.step(batch)
    loop.flush()
    expected = train_model(
        simple.create_model(), "joint", [merged, batches[2]], simple.create_levels(weight=3), max_grad_norm=5
    )
    assert_same(simple.flatten_parameters(loop.model), expected, 1e-6)


def test_sparse_gradients_match_dense_ones():
    def train_variant(sparse):
        torch.manual_seed(0)
        batch = hl.Clips(torch.randint(5, (4, 6)), simple.create_batch().targets)
        return train_model(nn.Embedding(5, 1, sparse=sparse), "snapshot", [batch], max_grad_norm=1)

    assert_same(train_variant(True), train_variant(False), 1e-6)


@pytest.mark.parametrize(("policy", "options"), [("snapshot", {}), ("joint", {"accumulate": 2})])
def test_state_dict_resumes_bitwise(policy, options):
    uninterrupted = problems.create_problem(1, noisy=True, batches=4)
    uninterrupted.train(policy, **options)
    first = problems.create_problem(1, noisy=True, batches=4)
    file = io.BytesIO()
    loop = first.create_loop(policy, **options)
    loop.step(first.batches[0])
    torch.save(loop.state_dict(), file)
    second = problems.create_problem(1, noisy=True, batches=4)
    loop = second.create_loop(policy, **options)
    loop.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for batch in second.batches[1:]:
        loop.step(batch)
    assert_same(second.get_weights(), uninterrupted.get_weights(), 0)


def test_incompatible_state_leaves_weights_unchanged():
    loop = hl.Loop(simple.create_model(), simple.SGD, simple.create_levels())
    other = copy.deepcopy(loop.state_dict())
    before = simple.flatten_parameters(loop.model)
    other["model"] |= {"0.bias": torch.ones(8), "2.bias": torch.ones(2)}
    for state, message in ((other, "size mismatch"), (loop.model.state_dict(), "must come from")):
        with pytest.raises(hl.InputError, match=message):
            loop.load_state_dict(state)
    assert torch.equal(simple.flatten_parameters(loop.model), before)


def test_custom_policy_matches_builtin_policy():
    class Mixed(Policy):
        def calls(self, step, grouping):
            return grouping.first_pass(step) if step.stop - step.start > 100 else grouping.fresh(step)

    assert torch.equal(
        train_model(simple.create_model(), Mixed()), train_model(simple.create_model(), "recompute")
    )


@pytest.mark.parametrize("model", [GRU([3], 2, 8, layers=2), ClipAttention([3], 2, 8)], ids=type)
def test_builtin_temporal_models_ignore_masked_frames(model):
    frames = torch.randn(3, 6, 3)
    mask = torch.tensor([[1, 0, 1, 1, 0, 0], [0] * 6, [0, 1, 1, 1, 1, 1]]).bool()
    outputs, state = model(frames, mask, None)
    other, _ = model(torch.where(mask[..., None], frames, 9.0), mask, None)
    assert_same(other[mask], outputs[mask], 1e-6)
    assert outputs.isfinite().all()
    if state is not None:
        unpadded_outputs, final_state = model(frames[:1, mask[0]], torch.ones(1, 3, dtype=torch.bool), None)
        assert_same((outputs[0, mask[0]], state[:, :1]), (unpadded_outputs[0], final_state), 1e-6)
        _, middle_state = model(frames[:, :2], mask[:, :2], None)
        assert_same(model(frames[:, 2:], mask[:, 2:], middle_state), (outputs[:, 2:], state), 1e-6)


def test_loop_imports_neither_lightning_nor_hydra():
    code = (
        "import sys, hierloss; hierloss.Loop; print({'lightning', 'hydra', 'torchmetrics'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("policy", POLICIES)
def test_readout_may_work_in_place(policy):
    def train_variant(inplace):
        levels = [hl.Level("frame", F.mse_loss, readout=nn.ReLU(inplace)), simple.create_levels()[1]]
        return train_model(simple.create_model(), policy, levels=levels)

    assert torch.equal(train_variant(True), train_variant(False))


def test_replay_restores_optimizer_attribute():
    class WarmUp(torch.optim.SGD):
        def __init__(self, parameters):
            super().__init__(parameters)
            self.steps = 0

        def step(self):
            self.steps += 1
            self.param_groups[0]["lr"] = 1e-3 * self.steps
            super().step()

    assert_same(
        *(
            train_model(simple.create_model(), "snapshot", optimizer=WarmUp, memory_budget=budget)
            for budget in (1, None)
        ),
        1e-6,
    )


def test_replay_with_different_final_weights_raises():
    calls = itertools.count()  # A replay cannot restore this closure variable.

    def loss(prediction, target):
        return F.mse_loss(prediction, target) * (1 + next(calls) / 100)

    with pytest.raises(
        hl.InputError, match="other weights" if problems.DEVICE == "cpu" else "replayed to stay"
    ):
        train_model(
            simple.create_model(),
            "snapshot",
            levels=[hl.Level("frame", loss), simple.create_levels()[1]],
            memory_budget=1,
        )


def test_buffer_modified_in_forward_is_independent_of_budget():
    class MutatesBuffer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(()))

        def forward(self, x):
            return x / self.scale.lerp_(x.detach().std(), 0.1)

    assert_same(
        *(
            train_model(simple.create_model(MutatesBuffer()), "snapshot", memory_budget=budget)
            for budget in (1, None)
        ),
        1e-6,
    )


def test_timescales_do_not_share_tensor_learning_rate():
    optimizer = partial(torch.optim.Adam, lr=torch.tensor(0.5))
    scheduler = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    loop = hl.Loop(simple.create_model(), optimizer, simple.create_levels(), scheduler=scheduler)
    loop.step(simple.create_batch())
    assert [item.param_groups[0]["lr"] for item in loop.optimizers] == [0.25, 0.25]


def test_clip_without_frame_labels_updates_running_statistics():
    model = nn.Sequential(nn.Unflatten(1, (1, 3)), nn.BatchNorm1d(1), nn.Flatten(), nn.Linear(3, 1))
    train_model(model, batches=[hl.Clips(simple.create_batch(1).frames, {"clip": torch.ones(1)})])
    assert model[1].num_batches_tracked == 6


def test_custom_ignore_index_marks_unlabelled_rows():
    level = hl.Level("frame", nn.CrossEntropyLoss(ignore_index=255))
    batch = hl.Clips(torch.randn(1, 2, 3), {"frame": torch.tensor([[255, 1]])})
    assert hl.Loop(nn.Linear(3, 2), simple.SGD, [level]).step(batch)["frame"].isfinite()


@pytest.mark.parametrize("policy", ["recompute", "snapshot"])
@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_fused_recurrent_layers_are_independent_of_budget(policy, dropout):
    class Stacked(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(3, 4, 2, batch_first=True, dropout=dropout)
            self.head = nn.Linear(4, 1)

        def forward(self, frames, mask, state):
            outputs, state = self.lstm(frames.double(), state)
            return self.head(outputs), state

    def create_model():
        torch.manual_seed(0)
        return Stacked().double()

    levels = [hl.Level("frame", F.mse_loss, span=2), simple.create_levels()[1]]
    kept, replayed = (
        train_model(create_model(), policy, levels=levels, temporal=True, memory_budget=budget)
        for budget in (None, 1)
    )
    assert_same(replayed, kept)
    if not dropout:
        cpu_loop = hl.Loop(create_model(), simple.SGD, levels, policy, temporal=True)
        for seed in range(2):
            cpu_loop.step(simple.create_batch(seed=seed))
        assert_same(kept, simple.flatten_parameters(cpu_loop.model))


def test_output_that_aliases_mutable_buffer_is_copied():
    class MutatesBuffer(nn.Linear):
        def forward(self, x):
            self.level.data.add_(1)
            return {"value": super().forward(x), "level": self.level.expand(x.shape[0], 1)}

    def train_variant(budget):
        torch.manual_seed(0)
        model = MutatesBuffer(3, 1)
        model.register_buffer("level", torch.zeros(()))
        clip = simple.create_levels(readout=lambda outputs: outputs["value"] + outputs["level"] / 10)[1]
        levels = [hl.Level("frame", F.mse_loss, readout="value"), clip]
        return train_model(model, "snapshot", [simple.create_batch()], levels, memory_budget=budget)

    assert_same(train_variant(None), train_variant(1), 1e-6)
