"""Each invalid input raises one specific error, and leaves the weights unchanged."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hierloss as hl
from hierloss.models import GRU, ClipAttention
from tests.engine import simple
from tests.engine.problems import POLICIES, Attention

UNNESTED_LEVELS = [hl.Level("a", F.mse_loss, span=2), hl.Level("b", F.mse_loss, aggregate="sum", span=3)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policy": "snapshto"}, "policy must be one of recompute, snapshot, joint.*'snapshto'"),
        ({"levels": UNNESTED_LEVELS}, "span=2 for 'a' and span=3 for 'b'"),
        ({"levels": simple.create_levels()[:1] * 2}, "names must be different"),
        ({"levels": []}, "levels must be a list of Level"),
        ({"optimizer": "adam"}, "optimizer must be a torch optimizer"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "none of the trainable"),
        ({"optimizer": torch.optim.LBFGS}, "closure"),
        ({"scheduler": lambda optimizer: 0.5}, "scheduler must return a scheduler"),
        ({"ema": 1}, "ema must be from 0 to below 1"),
        ({"use_teacher": True}, "needs a teacher"),
        ({"levels": simple.create_levels(target="teacher")}, "'clip' with target='teacher' needs a teacher"),
        ({"combine": "upgrad"}, "combine must be a function or a module"),
        ({"max_grad_norm": 0}, "max_grad_norm must be a positive number or None; got 0"),
        ({"memory_budget": "1GB"}, "memory_budget must be a number of bytes"),
        ({"accumulate": 2}, "needs policy='joint'"),
        ({"model": simple.create_model(nn.SyncBatchNorm(8))}, "model.1 is a SyncBatchNorm"),
        ({"model": nn.LazyLinear(1)}, "still lazy"),
        ({"temporal": True}, r"model\(frames \[B, L, ...\], mask"),
        ({"model": GRU([3], 1)}, "pass temporal=True"),
        ({"model": GRU([3], 1), "temporal": True}, r"'frame' must state its span.*model\(frames"),
        ({"model": ClipAttention([3], 1), "temporal": True}, "needs policy='joint'"),
    ],
)
def test_invalid_argument_raises(arguments, message):
    with pytest.raises(hl.InputError, match=message):
        hl.Loop(
            **{"model": simple.create_model(), "optimizer": simple.SGD, "levels": simple.create_levels()}
            | arguments
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregate": "summ"}, "one of sum, mean, max.*'summ'"),
        ({"span": 0}, "span must be a positive integer"),
        ({"span": 2.5}, "got 2.5"),
        ({"weight": -1}, "weight must be a finite number >= 0"),
        ({"loss": nn.MSELoss}, "a module instance"),
        ({"loss": nn.MSELoss(reduction="sum")}, "reduction must be 'mean'"),
        ({"metrics": ["mae"]}, "torchmetrics instances"),
    ],
)
def test_invalid_level_raises(options, message):
    with pytest.raises(hl.InputError, match=message):
        simple.create_levels(**options)


def test_shared_optimizer_without_level_parameters_raises():
    model = simple.create_model()
    with pytest.raises(hl.InputError, match=r"levels.clip.aggregate.score.weight.*hierloss.parameters"):
        hl.Loop(model, simple.SGD(model.parameters()), simple.create_levels(aggregate=Attention()))


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("targets", "clip", "message"),
    [
        ({"clpi": torch.zeros(4)}, {}, "'clpi', which is not one of the levels"),
        ({"frame": torch.zeros(4, 5)}, {}, r"starts with \[4, 6\] in this batch; got \[4, 5\]"),
        ({"clip": torch.zeros(4, 4)}, {}, r"'clip'.*broadcast them; got \[1\] and \[4\]"),
        ({"clip": torch.zeros(4, 2, dtype=torch.long)}, {}, "broadcast"),
        ({"clip": torch.tensor([[1.0, torch.nan]] * 4)}, {}, r"partly NaN at \[0\].*ignore_nan"),
        (
            {"clip": torch.full((4,), 2)},
            {"loss": F.cross_entropy, "readout": nn.ZeroPad1d((0, 1))},
            "class ind",
        ),
        ({}, {"readout": "head"}, "readout='head' must be a key"),
        ({}, {"readout": torch.Tensor.detach}, "'clip' has no gradient for any trainable parameter"),
        ({}, {"aggregate": lambda values, mask: values.sum()}, "aggregate must map"),
        ({}, {"loss": lambda prediction, target: (prediction - target) ** 2}, "must return a scalar"),
    ],
)
def test_invalid_batch_leaves_state_unchanged(policy, targets, clip, message):
    model = simple.create_model()
    batch = simple.create_batch()
    loop = hl.Loop(model, simple.SGD, simple.create_levels(**clip), policy)
    before = simple.flatten_parameters(model)
    with pytest.raises(hl.InputError, match=message):
        loop.step(hl.Clips(batch.frames, batch.targets | targets))
    assert torch.equal(simple.flatten_parameters(model), before)
    assert loop.batches_done == 0 and not any(optimizer.state for optimizer in loop.optimizers)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (
            lambda prediction, target: F.mse_loss(prediction, target) * torch.inf,
            "Non-finite loss at level 'clip'[,.]",
        ),
        (
            lambda prediction, target: F.mse_loss(prediction, target) + torch.inf,
            "Non-finite loss at level 'clip'[,.]",
        ),
        (
            lambda prediction, target: (prediction - prediction).abs().mean().sqrt(),
            "Non-finite gradient at level .*'clip'",
        ),
    ],
)
def test_non_finite_error_names_level_and_weights_stay_finite(policy, loss, message):
    model = simple.create_model()
    with pytest.raises(hl.NonFiniteError, match=message):
        hl.Loop(model, simple.SGD, simple.create_levels(loss=loss), policy).step(simple.create_batch())
    assert simple.flatten_parameters(model).isfinite().all()


def test_single_row_without_running_statistics_raises():
    model = simple.create_model(nn.BatchNorm1d(8, track_running_stats=False))
    before = simple.flatten_parameters(model)
    with pytest.raises(hl.InputError, match=r"one row.*LayerNorm"):
        hl.Loop(model, simple.SGD, simple.create_levels()).step(
            simple.create_batch(2, mask=torch.arange(6) < torch.tensor([[6], [5]]))
        )
    assert torch.equal(simple.flatten_parameters(model), before)


@pytest.mark.parametrize(
    "corrupt_result",
    [lambda output: output, lambda output: (output[:, 1:], None), lambda output: (output, object())],
)
def test_invalid_temporal_result_error_includes_signature(corrupt_result):
    class Model(nn.Linear):
        def forward(self, frames, mask, state):
            return corrupt_result(super().forward(frames))

    loop = hl.Loop(Model(3, 1), simple.SGD, simple.create_levels(), "joint", temporal=True)
    with pytest.raises(hl.InputError, match=r"temporal model must (be|give) .*\[B, "):
        loop.step(simple.create_batch(2))


@pytest.mark.parametrize("policy", POLICIES)
def test_non_reproducible_replay_raises(policy):
    generator = torch.Generator().manual_seed(0)
    model = simple.create_model()
    model.register_forward_hook(
        lambda _, inputs, output: output * torch.rand(output.shape, generator=generator)
    )
    loop = hl.Loop(model, simple.SGD, simple.create_levels(), policy, memory_budget=1, chunk_rows=4)
    with pytest.raises(hl.InputError, match="replayed to stay within memory_budget"):
        loop.step(simple.create_batch())


def test_level_without_gradient_raises_in_shared_step():
    class Heads(nn.ModuleDict):
        def forward(self, x):
            return {name: head(x) for name, head in self.items()}

    model = Heads({"frame": nn.Linear(3, 1), "clip": nn.Linear(3, 1)})
    levels = [hl.Level("frame", F.mse_loss, readout="frame"), simple.create_levels(readout="clip")[1]]
    with pytest.raises(hl.InputError, match="'clip' has no gradient for any trainable parameter"):
        hl.Loop(model, simple.SGD(model["frame"].parameters()), levels, "joint").step(simple.create_batch())


def test_batch_norm_in_readout_raises():
    loop = hl.Loop(simple.create_model(), simple.SGD, simple.create_levels(readout=nn.BatchNorm1d(1)))
    with pytest.raises(hl.InputError, match="Move that head into the model"):
        loop.step(simple.create_batch())


def test_parameter_write_in_forward_raises_under_snapshot():
    loop = hl.Loop(nn.Embedding(5, 1, max_norm=0.1), simple.SGD, simple.create_levels(), "snapshot")
    with pytest.raises(hl.InputError, match="writes to its parameters"):
        loop.step(hl.Clips(torch.randint(5, (4, 6)), simple.create_batch().targets))


def test_nan_frame_leaves_running_statistics_finite():
    model = simple.create_model(nn.BatchNorm1d(8))
    batch = simple.create_batch()
    batch.frames[0, 2] = torch.nan
    with pytest.raises(hl.NonFiniteError):
        hl.Loop(model, simple.SGD, simple.create_levels()).step(batch)
    assert model[1].running_var.isfinite().all()
