import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import hierloss as hl
from hierloss.diagnosis import check_model
from hierloss.errors import InputError


class ScaledLinear(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.scale = scale

    def forward(self, inputs):
        return self.layer(inputs) * self.scale


class StaleScaleParent(nn.Module):
    def __init__(self):
        super().__init__()
        self.raw = nn.Parameter(torch.ones(1))
        self.build_child()

    def build_child(self):
        self.child = ScaledLinear()
        self.child.scale = self.raw**2

    def forward(self, inputs):
        return self.child(inputs)


class RefreshingParent(StaleScaleParent):
    def forward(self, inputs):
        self.refresh_scale()
        return self.child(inputs)

    def refresh_scale(self):
        self.child.scale = self.raw**2


class OutputRecorder(ScaledLinear):
    def __init__(self):
        super().__init__()
        self.history = []
        self.by_name = {}

    def forward(self, inputs):
        self.attention = self.layer(inputs).softmax(1)
        self.history.append(self.attention)
        self.by_name["last"] = self.attention
        return self.attention * self.by_name["last"] * self.history[-1]


def create_model(**attributes):
    model = ScaledLinear()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def store_forward_result(model):
    model.result = model(torch.ones(2, 3))
    return model


def create_hooked_model():
    model = ScaledLinear()
    model.layer.register_forward_hook(lambda module, args, output: setattr(module, "last_output", output))
    return store_forward_result(model)


def create_aliased_model():
    model = ScaledLinear()
    model.order = [model.layer, {"bias": model.layer.bias}]
    model.layer.parent = [model]
    return model


VALID_MODELS = {
    "weight_norm": lambda: nn.utils.weight_norm(nn.Linear(3, 3)),
    "spectral_norm": lambda: store_forward_result(nn.utils.spectral_norm(nn.Linear(3, 3))),
    "prune": lambda: prune.l1_unstructured(nn.Linear(3, 3), "weight", 0.5),
    "weight_norm_on_rnn": lambda: nn.utils.weight_norm(nn.GRU(3, 3), "weight_hh_l0"),
    "lstm": lambda: nn.LSTM(3, 3),
    "lazy": lambda: nn.LazyLinear(3),
    "stored_outputs": lambda: store_forward_result(OutputRecorder()),
    "stored_by_hook": create_hooked_model,
    "refreshed_by_parent": RefreshingParent,
    "frozen_teacher": lambda: create_model(teacher=[nn.Linear(3, 3).requires_grad_(False)]),
    "teacher_in_eval_mode": lambda: create_model(teacher=(nn.Linear(3, 3).eval(),)),
    "aliases": create_aliased_model,
    "child_with_parent_reference": lambda: nn.Sequential(create_aliased_model().layer),
}
FAULTY_MODELS = {
    "scale": lambda: ScaledLinear(nn.Parameter(torch.ones(1)).exp()),
    "child.scale": StaleScaleParent,
    "1.child.scale": lambda: nn.Sequential(RefreshingParent(), StaleScaleParent()),
    "gains": lambda: create_model(gains=[nn.Parameter(torch.ones(1)).exp()]),
    "blocks": lambda: create_model(blocks=[nn.Linear(3, 3)]),
    "nested": lambda: create_model(nested={"a": (nn.Parameter(torch.ones(1)),)}),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", VALID_MODELS)
def test_valid_model_passes(name):
    assert check_model(VALID_MODELS[name]()) is None


@pytest.mark.parametrize("name", FAULTY_MODELS)
def test_error_names_faulty_attribute(name):
    with pytest.raises(InputError, match=f"`{name}`") as error:
        check_model(FAULTY_MODELS[name]())
    assert str(error.value).count("Fix:") == 1


class Recurrent(nn.Module):
    def __init__(self, layer_class, reparametrize):
        super().__init__()
        self.rnn = reparametrize(layer_class(2, 2, batch_first=True), "weight_hh_l0")

    def forward(self, inputs, mask, state):
        return self.rnn(inputs, state)


REPARAMETRIZATIONS = [
    parametrizations.weight_norm,
    parametrizations.orthogonal,
    lambda layer, name: parametrizations.spectral_norm(layer, name).eval(),
    partial(prune.l1_unstructured, amount=0.5),
]


@pytest.mark.parametrize("policy", ["recompute", "snapshot", "joint"])
@pytest.mark.parametrize("layer_class", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("reparametrize", REPARAMETRIZATIONS)
def test_parametrized_recurrent_layer_matches_plain_torch(reparametrize, layer_class, policy):
    torch.manual_seed(0)
    model = Recurrent(layer_class, reparametrize)
    torch.manual_seed(0)
    reference_model = Recurrent(layer_class, reparametrize)
    frames, targets = torch.randn(2, 3, 4, 2)
    levels = [hl.Level("frame", F.mse_loss, span=4)]
    loop = hl.Loop(model, partial(torch.optim.SGD, lr=0.5), levels, policy, temporal=True)
    optimizer = torch.optim.SGD(reference_model.parameters(), lr=0.5)
    for _ in range(2):
        loop.step(hl.Clips(frames, {"frame": targets}))
        optimizer.zero_grad()
        F.mse_loss(reference_model(frames, None, None)[0], targets).backward()
        optimizer.step()
    torch.testing.assert_close(list(model.parameters()), list(reference_model.parameters()))


def test_check_model_does_not_import_torch_internals():
    code = "import sys, hierloss.diagnosis; sys.exit('hierloss.diagnosis.torch_internals' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
