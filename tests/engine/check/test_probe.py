"""Probes of the frames that the outputs of a model depend on."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hierloss as hl
from hierloss.losses import binary_loss
from tests.engine import simple
from tests.engine.problems import POLICIES


class Apply(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function = function
        self.layer = layer

    def forward(self, x):
        return self.function(x) if self.layer is None else self.function(self.layer, x)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + self.gate * x.roll(3, 0)


class Centring(nn.Module):
    def forward(self, x):
        return x - x.mean(0) if self.training else x


MIXERS = {
    "gru": lambda: Apply(lambda rnn, x: rnn(x)[0], nn.GRU(8, 8)),
    "gru after BatchNorm": lambda: nn.Sequential(nn.BatchNorm1d(8), MIXERS["gru"]()),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 8, batch_first=True),
    "convolution along rows": lambda: Apply(lambda conv, x: conv(x.T).T, nn.Conv1d(8, 8, 3, padding=1)),
    "difference": lambda: Apply(lambda x: x.diff(dim=0, prepend=x[:1])),
    "detached mean": lambda: Apply(lambda x: x - x.mean(0).detach()),
    "maximum": lambda: Apply(lambda x: x / x.abs().max()),
    "softmax on the wrong axis": lambda: nn.Softmax(0),
    "zero-initialized gate": Gated,
    "only in training mode": Centring,
    "in groups of three": lambda: Apply(lambda x: x.view(-1, 3, 8).roll(1, 1).flatten(0, 1)),
}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", MIXERS)
def test_row_mixing_raises_unless_mixes_rows_is_set(name, policy):
    model = simple.create_model(MIXERS[name]())
    before = simple.flatten_parameters(model)
    loop = hl.Loop(model, simple.SGD, simple.create_levels(), policy)
    with pytest.raises(hl.InputError, match=r"temporal=True.*mixes_rows"):
        loop.step(simple.create_batch(3))
    assert torch.equal(simple.flatten_parameters(model), before)
    model.mixes_rows = True
    loop.step(simple.create_batch(3))
    assert not torch.equal(simple.flatten_parameters(model), before)


@pytest.mark.parametrize("frames", [torch.randint(5, (4, 6)), torch.ones(4, 6, dtype=torch.long)])
def test_row_mixing_is_detected_after_embedding(frames):
    model = nn.Sequential(nn.Embedding(5, 8), MIXERS["gru"](), nn.Linear(8, 1))
    with pytest.raises(hl.InputError, match="temporal=True"):
        hl.Loop(model, simple.SGD, simple.create_levels()).step(
            hl.Clips(frames, simple.create_batch().targets)
        )


def test_row_mixing_in_readout_raises():
    with pytest.raises(hl.InputError, match="in a readout"):
        hl.Loop(simple.create_model(), simple.SGD, simple.create_levels(readout=nn.Softmax(0))).step(
            simple.create_batch()
        )


class Experts(nn.Module):
    """Routes rows to experts, so changing one row changes the rounding and dropout masks of the others."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Dropout()) for _ in range(2))

    def forward(self, x):
        output = torch.zeros_like(x)
        for expert, row_mask in zip(self.experts, (x[:, 0] > 0, x[:, 0] <= 0), strict=True):
            output[row_mask] = expert(x[row_mask]).to(output.dtype)
        return output


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize(
    "layer",
    [
        Experts(),
        nn.BatchNorm1d(8, track_running_stats=False),
        Apply(lambda x: F.dropout(x, 0.5)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
        nn.Sequential(
            nn.Unflatten(1, (2, 4)), nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), nn.Flatten()
        ),
    ],
    ids=type,
)
def test_independent_rows_pass(layer, dtype):
    with torch.autocast("cpu", dtype, enabled=bool(dtype)):
        assert hl.Loop(simple.create_model(layer), simple.SGD, simple.create_levels()).step(
            simple.create_batch()
        )


def test_probe_has_no_side_effects():
    def train_model(is_probed):
        model = simple.create_model(nn.BatchNorm1d(8), nn.Dropout())
        row_counts = simple.record_row_counts(model)
        loop = hl.Loop(model, simple.SGD, simple.create_levels())
        with pytest.MonkeyPatch.context() as patch:
            if not is_probed:
                patch.setattr("hierloss.engine.check.probe.check_independence", lambda *_: None)
            loop.step(simple.create_batch())
        return row_counts, model.state_dict(), torch.rand(2)

    torch.testing.assert_close(train_model(True), train_model(False), rtol=0, atol=0)


class DataDependentInit(nn.Linear):
    """On its first call it registers a hook, and takes a shift from the rows."""

    def __init__(self):
        super().__init__(3, 1)
        self.is_initialized = False
        self.shift = nn.Parameter(torch.zeros(3), requires_grad=False)

    def forward(self, x):
        if not self.is_initialized:
            self.is_initialized = True
            self.shift.data.copy_(x.mean(0))
            self.weight.register_hook(lambda grad: grad / 2)
        return super().forward(x - self.shift)


def test_data_dependent_initialization_uses_first_training_call():
    model = DataDependentInit()
    batch = simple.create_batch()
    expected = copy.deepcopy(model)
    F.mse_loss(expected(batch.frames.flatten(0, 1))[:, 0], batch.targets["frame"].flatten()).backward()
    simple.SGD(expected.parameters()).step()
    hl.Loop(model, simple.SGD, simple.create_levels(weight=0), "joint").step(batch)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


class SequenceModel(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.head = nn.LazyLinear(1)
        self(torch.zeros(2, 2, 3), None, None)

    def forward(self, frames, mask, state):
        outputs = self.body(frames)
        return self.head(outputs[0] if isinstance(outputs, tuple) else outputs), None


@pytest.mark.parametrize(
    "body",
    [
        nn.LSTM(3, 4, batch_first=True, bidirectional=True),
        nn.TransformerEncoderLayer(3, 1, 4, batch_first=True),
        Apply(lambda conv, x: conv(x.mT).mT, nn.Conv1d(3, 4, 3, padding=1)),
    ],
    ids=type,
)
@pytest.mark.parametrize("span", [1, 4])
def test_look_ahead_model_with_short_span_raises(body, span):
    def step(policy, span):
        levels = [hl.Level("frame", F.mse_loss, span=span), simple.create_levels()[1]]
        return hl.Loop(SequenceModel(body), simple.SGD, levels, policy, temporal=True).step(
            simple.create_batch()
        )

    assert step("joint", span) and step("snapshot", "clip")
    with pytest.raises(hl.InputError, match=r"looks ahead.*policy='joint'"):
        step("recompute", span)


def test_recurrence_across_clips_raises():
    loop = hl.Loop(SequenceModel(nn.GRU(3, 4)), simple.SGD, simple.create_levels(), "joint", temporal=True)
    with pytest.raises(hl.InputError, match="batch_first=True"):
        loop.step(simple.create_batch())


@pytest.mark.parametrize("name", ["linear_softmax", "noisy_or"])
def test_probability_pooling_rejects_logits(name):
    batch = hl.Clips(simple.create_batch().frames, {"clip": torch.ones(4)})
    with pytest.raises(hl.InputError, match=f"{name} pools probabilities.*readout=torch.sigmoid"):
        hl.Loop(simple.create_model(), simple.SGD, [hl.Level("clip", binary_loss, aggregate=name)]).step(
            batch
        )


class RunningMean(nn.Module):
    """Subtracts a running mean before `layer`. `update` selects how the buffer is written."""

    def __init__(self, update, layer):
        super().__init__()
        self.update = update
        self.layer = layer
        self.mean = nn.Buffer(torch.zeros(8))

    def forward(self, x):
        batch_mean = x.detach().mean(0)
        if self.update == "assignment":
            self.mean = 0.9 * self.mean + 0.1 * batch_mean
        elif self.update == "data":
            self.mean.data = 0.9 * self.mean + 0.1 * batch_mean
        elif self.training or self.update == "always":
            self.mean.lerp_(batch_mean, 0.1)
        uses_batch_mean = self.update == "batch statistics" and self.training
        return self.layer(x - (x.mean(0) if uses_batch_mean else self.mean))


@pytest.mark.parametrize("update", ["training", "always", "assignment", "data", "batch statistics"])
@pytest.mark.parametrize("mixer", ["gru", "transformer", "only in training mode"])
def test_running_statistics_do_not_hide_row_mixing(update, mixer):
    def train(layer):
        model = simple.create_model(RunningMean(update, layer), nn.Linear(8, 8))
        return hl.Loop(model, simple.SGD, simple.create_levels()).step(simple.create_batch())

    assert train(nn.Linear(8, 8))
    with pytest.raises(hl.InputError, match="depend on other rows"):
        train(nn.Sequential(MIXERS[mixer](), nn.Linear(8, 8)))


def test_recurrent_state_in_buffer_is_not_a_running_statistic():
    class Smoother(nn.Module):
        def __init__(self):
            super().__init__()
            self.state = nn.Buffer(torch.zeros(8))

        def forward(self, x):
            return torch.stack([row + self.state.lerp_(row.detach(), 0.5) for row in x])

    with pytest.raises(hl.InputError, match="depend on other rows"):
        hl.Loop(simple.create_model(Smoother()), simple.SGD, simple.create_levels()).step(
            simple.create_batch()
        )


def test_model_that_needs_gradients_is_probed_with_gradients():
    def train(layer):
        derivative = Apply(lambda x: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0])
        return hl.Loop(simple.create_model(derivative, layer), simple.SGD, simple.create_levels()).step(
            simple.create_batch()
        )

    assert train(nn.Identity())
    with pytest.raises(hl.InputError, match="depend on other rows"):
        train(MIXERS["gru"]())


def test_probe_that_raises_does_not_pass():
    def require_unique_rows(x):
        if len(x.unique(dim=0)) < len(x):
            raise RuntimeError("duplicate rows")
        return x

    model = simple.create_model(Apply(require_unique_rows))
    loop = hl.Loop(model, simple.SGD, simple.create_levels())
    with pytest.raises(hl.InputError, match=r"duplicate rows.*mixes_rows = True"):
        loop.step(simple.create_batch())
    model.mixes_rows = True
    assert loop.step(simple.create_batch())


def test_model_error_propagates_from_probe_unchanged():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        hl.Loop(nn.Linear(5, 1), simple.SGD, simple.create_levels()).step(simple.create_batch())


def create_private_noise(library, scale):
    """Return a layer that adds noise from a generator that no snapshot restores."""
    if library == "torch":
        torch_generator = torch.Generator().manual_seed(0)
        return Apply(lambda x: x + scale * torch.randn(x.shape, generator=torch_generator))
    numpy_generator = np.random.default_rng(0)
    return Apply(lambda x: x + scale * torch.from_numpy(numpy_generator.normal(size=x.shape)).float())


@pytest.mark.parametrize("library", ["torch", "numpy"])
@pytest.mark.parametrize(("mixer", "scale"), [("gru", 1.0), ("transformer", 1.0), ("detached mean", 1e-3)])
def test_private_noise_does_not_hide_row_mixing(library, mixer, scale):
    def train(layer):
        model = simple.create_model(create_private_noise(library, scale), layer)
        return hl.Loop(model, simple.SGD, simple.create_levels()).step(simple.create_batch())

    assert train(nn.Sequential(nn.BatchNorm1d(8), Experts(), Apply(lambda x: (x - x.max()).softmax(1))))
    with pytest.raises(hl.InputError, match="depend on other rows"):
        train(MIXERS[mixer]())


def test_private_noise_does_not_hide_row_mixing_of_integer_frames():
    def train(layer):
        model = nn.Sequential(nn.Embedding(5, 8), create_private_noise("numpy", 0.01), layer, nn.Linear(8, 1))
        batch = hl.Clips(torch.arange(24).view(4, 6) % 5, simple.create_batch().targets)
        return hl.Loop(model, simple.SGD, simple.create_levels()).step(batch)

    torch.manual_seed(0)
    assert train(nn.Identity())
    with pytest.raises(hl.InputError, match="depend on other rows"):
        train(MIXERS["gru"]())
