import copy
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from hierloss.derived import Derived, repair
from hierloss.diagnosis import check_model
from hierloss.errors import InputError
from tests.derived.modules import DoubleFunction, Scale

INITIAL_VALUES = torch.tensor([[0.5, -1.0], [2.0, 0.25]])


class Model(nn.Module):
    def __init__(self, compute_factor):
        super().__init__()
        self.raw = nn.Parameter(torch.empty(2, 2))
        nn.init.normal_(self.raw)
        self.raw.data.copy_(INITIAL_VALUES)
        self.child = Scale(compute_factor(self.raw))

    def forward(self, inputs):
        return self.child(inputs)


def assign_entries(raw):
    matrix = torch.eye(2)
    matrix[0, 0] = raw[1, 1]
    matrix[1, 0] += raw[0, 0]
    return matrix


def assign_through_views(raw):
    matrix = torch.eye(2)
    matrix[1][0] = raw[0, 0]
    matrix.diagonal().mul_(raw[1])
    return matrix


def modify_constant_after_use(raw):
    constant = torch.ones(2)
    value = raw.exp() + constant
    constant.mul_(3)
    return value + constant


def validate_and_print(raw):
    if not raw.isfinite().all() or raw.max().item() > 9:
        raise ValueError(f"{raw} is too large")
    print(f"{raw.norm():.2f}", raw.sum().item(), raw.tolist())
    return F.normalize(raw**2 + 0.1)


def branch_on_item(raw):
    total = raw.sum().item()
    first = raw.exp()
    second = raw.sin()
    return first if total > 0 else second


def initialize_after_use(raw):
    value = raw.exp()
    nn.init.zeros_(raw)
    return value


@pytest.mark.parametrize(
    "compute_factor",
    [
        torch.exp,
        lambda raw: raw**2 + 1e-3,
        lambda raw: raw.unsqueeze(0).repeat(3, 1, 1),
        lambda raw: (1 - raw.T) @ raw / 2**raw,
        lambda raw: torch.stack(raw.chunk(2)[::-1]).max(0).values,
        lambda raw: F.softplus(raw, beta=2) * (raw > 0) / raw.detach().norm(),
        lambda raw: F.relu(raw + torch.ones_like(raw), inplace=True).to(raw.device),
        assign_entries,
        assign_through_views,
        modify_constant_after_use,
        validate_and_print,
        lambda raw: raw * torch.full_like(INITIAL_VALUES, raw[0, 0].detach()),
    ],
)
def test_repaired_model_matches_computation_in_forward(compute_factor):
    model = pickle.loads(pickle.dumps(copy.deepcopy(repair(lambda: Model(compute_factor)))))
    check_model(model)
    raw = INITIAL_VALUES.clone().requires_grad_()
    optimizer = torch.optim.SGD([*model.parameters(), raw], lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        model(INITIAL_VALUES).square().sum().backward()
        (INITIAL_VALUES * compute_factor(raw)).square().sum().backward()
        optimizer.step()
    assert_close(model.raw, raw)
    assert not torch.equal(raw, INITIAL_VALUES)
    assert model.double().child.factor.dtype == torch.float64


def test_repair_converts_aliases_lists_plain_leaves_and_buffers():
    class MixedAttributes(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = self.alias = nn.Parameter(torch.ones(2)).exp()
            self.plain_leaf = torch.ones(2, requires_grad=True)
            self.scales = [self.plain_leaf * 2, self.plain_leaf * 3]
            self.register_buffer("mask", torch.tensor([1.0, 0.0]))
            self.register_buffer("masked", self.scale * self.mask)

    model = repair(MixedAttributes)
    assert isinstance(model.scale, Derived) and model.scale is model.alias
    assert len(list(model.parameters())) == 2
    assert model.scales[1].sources[0] is model.plain_leaf
    model.mask.fill_(2.0)
    assert_close(model.masked(), 2 * model.scale)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_attribute_assigned_by_hook_is_not_converted():
    model = repair(lambda: nn.utils.weight_norm(nn.Linear(2, 2)))
    assert type(model.weight) is torch.Tensor
    assert model(INITIAL_VALUES).shape == (2, 2)


@pytest.mark.parametrize(
    "compute_factor",
    [
        F.dropout,
        lambda raw: F.dropout(raw, 1e-9),
        initialize_after_use,
        lambda raw: nn.init.constant_(raw + 1, 3.0),
        DoubleFunction.apply,
        lambda raw: [raw + 1, 2],
        lambda raw: torch.distributions.Normal(0.0, raw.exp()),
    ],
)
def test_error_names_attribute_that_cannot_be_replayed(compute_factor):
    with pytest.raises(InputError, match=r"`child\.factor`"):
        repair(lambda: Model(compute_factor))


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize(
    "compute_factor",
    [
        lambda raw: raw / raw.sum().item(),
        lambda raw: raw / raw[1, 0].item() + 2.0,
        lambda raw: raw * math.exp(raw[0, 0]),
        lambda raw: raw.clamp(max=float(raw.mean())),
        lambda raw: raw + torch.tensor(raw.tolist()),
        lambda raw: raw * torch.from_numpy(np.abs(raw.detach().numpy())),
        lambda raw: raw * np.asarray(raw.detach()).std(),
        lambda raw: raw * torch.Tensor([raw[0, 0], raw[1, 1]]),
        lambda raw: raw ** int(raw.max()),
        lambda raw: raw ** round(raw.max().item()),
        lambda raw: [raw.exp(), raw.sin()][raw.sum(1).argmax()],
        lambda raw: raw.exp() if raw.sum() > 0 else raw.sin(),
        lambda raw: raw.exp() if torch.equal(raw, INITIAL_VALUES) else raw.sin(),
        lambda raw: raw / len(raw[raw > 0]),
        lambda raw: raw / max(1.0, raw.sum().item() / 10),
        lambda raw: raw / float(f"{raw.sum():.2f}"),
        branch_on_item,
    ],
)
def test_conversion_to_python_value_raises(compute_factor):
    with pytest.raises(InputError, match=r"`child\.factor`.*test_repair.py:\d+ converted to a Python value"):
        repair(lambda: Model(compute_factor))


@pytest.mark.parametrize("assign", [False, True])
def test_model_repaired_on_meta_device_loads_state_dict(assign):
    def build_model():
        return repair(
            lambda: Model(lambda raw: assign_entries(raw)[torch.tensor([1, 0])].to(raw.device) + raw.exp())
        )

    original = build_model()
    with torch.device("meta"):
        meta_model = build_model()
        with pytest.raises(InputError, match="random"):
            repair(lambda: Model(F.dropout))
    (meta_model if assign else meta_model.to_empty(device="cpu")).load_state_dict(
        original.state_dict(), assign=assign
    )
    assert list(dict(meta_model.named_parameters())) == ["raw"]
    assert_close(
        *(torch.autograd.grad(model(INITIAL_VALUES).sum(), model.raw) for model in (meta_model, original))
    )


def test_module_instance_as_build_argument_raises():
    with pytest.raises(InputError, match="lambda"):
        repair(Model(torch.exp))
