"""Combiners, learned weights, the teacher, augmentation, and `compare_gradients`."""

import copy
import io
from functools import partial
from importlib.resources import files

import pytest
import torch
import torch.nn.functional as F
import yaml
from hydra.utils import instantiate
from torch import nn
from torch.nn.utils import prune
from torchjd import aggregation, autojac

import hierloss as hl
from hierloss.engine.update.combine import Combiner
from tests.engine import problems, reference, simple
from tests.engine.problems import POLICIES, assert_same


@pytest.mark.parametrize("temporal", [False, True], ids=["stateless", "temporal"])
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(6))
def test_weights_losses_and_teacher_match_reference(seed, policy, temporal):
    create_problem = partial(problems.create_multi_loss_problem, seed, temporal=temporal, weighted=seed > 2)
    expected = create_problem()
    losses = reference.train(expected, policy)
    for options in ({}, {"chunk_rows": 3, "memory_budget": 0}):
        actual = create_problem()
        assert_same(actual.train(policy, **options), losses)
        assert_same(actual.get_weights(), expected.get_weights())


@pytest.mark.parametrize("seed", range(3))
def test_accumulated_batches_are_combined_as_one(seed):
    expected, actual = (
        problems.create_multi_loss_problem(seed, problems.create_accumulation_problem) for _ in range(2)
    )
    expected.batches = [problems.merge_batches(expected.batches, expected.levels)]
    reference.train(expected, "joint")
    actual.train("joint", accumulate=5, chunk_rows=4)
    assert_same(dict(actual.named_parameters()), dict(expected.named_parameters()))


@pytest.mark.parametrize("name", ["UPGrad", "MGDA", "PCGrad", "DualProj", "GradVac", "ConFIG"])
def test_torchjd_aggregators_match_torchjd_step(name):
    model = simple.create_model().double()
    batch = simple.create_batch()
    batch.frames = batch.frames.double()
    batch.targets["clip"] = -batch.targets["clip"]
    expected_model = copy.deepcopy(model)
    initial_weights = simple.flatten_parameters(model)
    outputs = expected_model(batch.frames)[..., 0]
    losses = [
        F.mse_loss(outputs, batch.targets["frame"].double()),
        0.5 * F.mse_loss(outputs.sum(1), batch.targets["clip"].double()),
    ]
    torch.manual_seed(1)
    autojac.backward(losses)
    autojac.jac_to_grad(expected_model.parameters(), getattr(aggregation, name)())
    simple.SGD(expected_model.parameters()).step()
    torch.manual_seed(1)
    hl.Loop(
        model, simple.SGD, simple.create_levels(weight=0.5), "joint", combine=getattr(aggregation, name)()
    ).step(batch)
    assert not torch.equal(simple.flatten_parameters(model), initial_weights)
    assert_same(simple.flatten_parameters(model), simple.flatten_parameters(expected_model))


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 0.05), (torch.float16, 0.01)])
def test_combiner_receives_unscaled_gradients_in_mixed_precision(dtype, error, accumulate):
    def get_teacher_change(**options):
        levels = [*simple.create_levels(weight="learned"), hl.Level("agree", F.mse_loss, target="teacher")]
        options |= {"combine": problems.combine_asymmetrically, "ema": 0.5, "accumulate": accumulate}
        loop = hl.Loop(simple.create_model().to(problems.DEVICE), simple.SGD, levels, "joint", **options)
        for seed in range(4):
            loop.step(simple.create_batch(seed=seed))
        return simple.flatten_parameters(loop.teacher) - simple.flatten_parameters(simple.create_model())

    expected = get_teacher_change()
    with torch.autocast(problems.DEVICE, dtype):
        actual = get_teacher_change(
            scaler=torch.amp.GradScaler(problems.DEVICE, 64.0, enabled=dtype == torch.float16)
        )
    assert 0 < (actual - expected).norm() < error * expected.norm()


def test_overflow_skips_step_and_never_reaches_combiner():
    scaler = torch.amp.GradScaler(problems.DEVICE, 2.0**127)
    model = simple.create_model().to(problems.DEVICE)
    hl.Loop(model, simple.SGD, simple.create_levels(), "joint", combine=pytest.fail, scaler=scaler).step(
        simple.create_batch()
    )
    assert (
        torch.equal(simple.flatten_parameters(model), simple.flatten_parameters(simple.create_model()))
        and scaler.get_scale() == 2.0**126
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"combine": lambda rows: rows}, hl.InputError, r"combine must map rows \[2, 41\].*got.*\[2, 41\]"),
        ({"combine": aggregation.Constant(torch.ones(3))}, hl.InputError, "combine must map rows.*raised"),
        ({"combine": lambda rows: rows[0] / 0}, hl.NonFiniteError, "combine=.*non-finite"),
        ({"augment": lambda batch: batch.frames}, hl.InputError, "augment must return a hierloss.Clips"),
        (
            {"levels": simple.create_levels(target="none")},
            hl.InputError,
            "target='none', so a batch must not label it",
        ),
        (
            {"ema": 0.9, "model": simple.create_model().bfloat16()},
            hl.InputError,
            "ema needs weights in float32",
        ),
    ],
)
def test_invalid_option_leaves_weights_unchanged(options, error, message):
    loop = hl.Loop(
        **{"model": simple.create_model(), "levels": simple.create_levels()} | options,
        optimizer=simple.SGD,
        policy="joint",
    )
    before = simple.flatten_parameters(loop.model)
    with pytest.raises(error, match=message):
        loop.step(simple.create_batch())
    assert torch.equal(simple.flatten_parameters(loop.model), before)


@pytest.mark.parametrize("options", [{"combine": sum}, {"levels": simple.create_levels(weight="learned")}])
def test_option_without_shared_step_warns(options):
    with pytest.warns(UserWarning, match=r"has no effect.*policy='joint'"):
        hl.Loop(simple.create_model(), simple.SGD, **{"levels": simple.create_levels()} | options)


def test_learned_weight_converges_to_reciprocal_loss():
    levels = [
        simple.create_levels()[0],
        hl.Level("noise", F.mse_loss, weight="learned", readout=lambda y: 0 * y),
    ]
    loop = hl.Loop(simple.create_model(), partial(torch.optim.SGD, lr=0.1), levels, "joint")
    for _ in range(80):
        losses = loop.step(hl.Clips(simple.create_batch().frames, {"noise": torch.full((4, 6), 2.0)}))
    assert losses["noise"] == 4 and loop.weights() == {"frame": 1, "noise": pytest.approx(0.25, abs=0.01)}


def test_teacher_averages_statistics_copies_counters_and_can_predict():
    model = simple.create_model(nn.BatchNorm1d(8), nn.Dropout())
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    loop = hl.Loop(model, simple.SGD, simple.create_levels(), ema=0.75, use_teacher=True)
    batch = simple.create_batch()
    loop.step(batch)
    assert_same(loop.teacher[1].running_mean, model[1].running_mean / 4, 1e-6)
    assert loop.teacher[1].num_batches_tracked == 6 and torch.equal(loop.teacher.mask, model.mask)
    assert_same(loop.predict(batch)["frame"].flatten(0, 1), loop.teacher(batch.frames.flatten(0, 1)), 1e-6)


def test_augmentation_transforms_teacher_targets_with_frames():
    def reverse_frames(batch):
        return hl.Clips(batch.frames.flip(1), {name: item.flip(1) for name, item in batch.targets.items()})

    level = hl.Level("agree", F.mse_loss, target="teacher")
    loop = hl.Loop(simple.create_model(), simple.SGD, [level], "joint", ema=0.9, augment=reverse_frames)
    assert loop.step(hl.Clips(simple.create_batch().frames))["agree"] < 1e-12


def add_noise(batch):
    batch.frames += 0.1 * torch.randn_like(batch.frames)
    return batch


@pytest.mark.parametrize("policy", POLICIES)
def test_resume_and_compare_gradients_do_not_affect_training(policy):
    def create_loop():
        problem = problems.create_multi_loss_problem(2, noisy=True, batches=4)
        return problem, problem.create_loop(policy, augment=add_noise, combine=aggregation.GradVac())

    results = []
    for interrupted in (False, True):
        problem, loop = create_loop()
        for batch in problem.batches:
            if interrupted:
                assert loop.compare_gradients(batch)
                torch.save(loop.state_dict(), file := io.BytesIO())
                _, loop = create_loop()
                loop.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            loop.step(batch)
        results.append([loop.model.state_dict(), loop.teacher.state_dict(), loop.weights()])
    assert_same(*results, tolerance=0)


def test_resume_raises_for_unserializable_combiner_state():
    class Solver(nn.Module):
        def forward(self, rows):
            self.problem = object()
            return rows.sum(0)

    loop = hl.Loop(simple.create_model(), simple.SGD, simple.create_levels(), "joint", combine=Solver())
    loop.step(simple.create_batch())
    resumed_loop = hl.Loop(
        simple.create_model(), simple.SGD, simple.create_levels(), "joint", combine=Solver()
    )
    with pytest.raises(hl.InputError, match=r"combine=.*cannot hold, in problem"):
        resumed_loop.load_state_dict(loop.state_dict())


@pytest.mark.parametrize("policy", POLICIES)
def test_compare_gradients_returns_norms_and_cosines(policy):
    model = simple.create_model()
    batch = simple.create_batch()
    outputs = model(batch.frames)[..., 0]
    losses = (
        F.mse_loss(outputs, batch.targets["frame"]),
        3 * F.mse_loss(outputs.sum(1), batch.targets["clip"]),
    )
    frame_gradient, clip_gradient = (
        nn.utils.parameters_to_vector(torch.autograd.grad(loss, [*model.parameters()], retain_graph=True))
        for loss in losses
    )
    expected = {
        "frame/gradient_norm": frame_gradient.norm(),
        "clip/gradient_norm": clip_gradient.norm(),
        "frame/cosine/clip": F.cosine_similarity(frame_gradient, clip_gradient, 0),
    }
    actual = hl.Loop(model, simple.SGD, simple.create_levels(weight=3), policy).compare_gradients(batch)
    assert actual == pytest.approx({key: float(value) for key, value in expected.items()}, rel=1e-4)


def test_plateau_scheduler_steps_only_on_metric():
    plateau = partial(torch.optim.lr_scheduler.ReduceLROnPlateau, patience=0, factor=0.5)
    loop = hl.Loop(simple.create_model(), simple.SGD, simple.create_levels(), scheduler=plateau)
    for metric in (2.0, 1.0, 1.5):
        loop.step(simple.create_batch())
        loop.step_schedulers(metric)
    assert [item.param_groups[0]["lr"] for item in loop.optimizers] == [0.01, 0.01]


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated:FutureWarning")
@pytest.mark.parametrize(
    "reparametrize", [nn.utils.weight_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)]
)
def test_teacher_averages_model_with_cached_weight(reparametrize):
    model = simple.create_model(reparametrize(nn.Linear(8, 8)))
    expected = simple.flatten_parameters(model)
    loop = hl.Loop(model, simple.SGD, simple.create_levels(), ema=0.9, use_teacher=True)
    for seed in range(3):
        loop.step(simple.create_batch(seed=seed))
        expected = 0.9 * expected + 0.1 * simple.flatten_parameters(model)
    assert_same(simple.flatten_parameters(loop.teacher), expected, 1e-6)
    nn.utils.vector_to_parameters(expected, model.parameters())
    assert_same(
        loop.predict(simple.create_batch())["frame"], model(simple.create_batch().frames).detach(), 1e-6
    )


@pytest.mark.parametrize("scale", [1e-3, 1e-9])
def test_upgrad_config_is_scale_invariant(scale):
    upgrad = instantiate(yaml.safe_load((files("hierloss.configs") / "combine/upgrad.yaml").read_text()))
    jacobian = torch.tensor([[-4.0, 1.0, 1.0], [6.0, 1.0, 1.0]])
    assert_same(upgrad(scale * jacobian) / scale, aggregation.UPGrad()(jacobian), 1e-4)


def test_combiner_state_returns_to_device_type_that_it_was_saved_from():
    original = Combiner(aggregation.GradVac())
    original.function(torch.randn(2, 3))
    original.function.on_accelerator = torch.zeros(2, device="meta")
    state = original.state_dict()
    state["values"]["", "on_accelerator"] = torch.zeros(2)  # As after torch.load(map_location="cpu").
    restored = Combiner(aggregation.GradVac())
    restored.load_state_dict(state, torch.device("meta"))
    assert_same([*restored.function.buffers()], [*original.function.buffers()])
    assert all(buffer.is_cpu for buffer in restored.function.buffers())
    assert restored.function.on_accelerator.is_meta
