import copy
import operator
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal, constraints
from torch.optim import swa_utils
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from hierloss.derived import Derived, constrained, partly_learnable
from hierloss.errors import InputError
from hierloss.losses import rmse_loss
from tests.derived.modules import DoubleFunction, Scale, square_with_offset

INPUTS = torch.tensor([[0.5, -1.0], [2.0, 0.25]])
ARITHMETIC_OPERATORS = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.truediv,
    operator.matmul,
    operator.mod,
]
EXPRESSIONS = [
    *(
        lambda weight, binary_operator=binary_operator: (
            binary_operator(weight, INPUTS)
            + binary_operator(INPUTS, weight)
            + binary_operator(weight, weight)
        )
        for binary_operator in ARITHMETIC_OPERATORS
    ),
    lambda weight: 2**weight + weight**2 + (1 - weight) + 3 / weight - abs(-weight),
    lambda weight: F.linear(INPUTS, weight, bias=weight[0]),
    lambda weight: torch.cat([weight, INPUTS]) + torch.stack(tensors=(weight, weight)).flatten(0, 1),
    lambda weight: torch.einsum("ij,jk->ik", INPUTS, weight),
    lambda weight: weight.T[1:, ...].sum(0) * len(weight) * weight.shape[0] * weight.size(1),
    lambda weight: sum(row * index for index, row in enumerate(weight)),
    lambda weight: torch.where((weight > 1) & (weight != 0), weight, INPUTS),
    lambda weight: weight.to(torch.float64) + weight.double() + weight.float() + weight.type_as(INPUTS),
    lambda weight: INPUTS.clone().mul_(weight),
    lambda weight: Normal(INPUTS, weight).log_prob(INPUTS + 1),
    lambda weight: checkpoint(torch.mul, INPUTS.clone().requires_grad_(), weight, use_reentrant=True),
]


class DerivedNetwork(nn.Module):
    """Uses shared, nested and multi-source `Derived` values, and both factories."""

    def __init__(self):
        super().__init__()
        self.raw = nn.Parameter(torch.randn(2))
        gain = Derived(square_with_offset, self.raw)
        self.first = Scale(gain)
        self.second = nn.Sequential(Scale(gain), Scale(Derived(torch.log1p, gain)))
        self.product = Derived(torch.matmul, torch.randn(2, 3), torch.randn(3, 2))
        self.rate = constrained([0.3, 0.6], constraints.interval(torch.zeros(2), torch.tensor([1.0, 2.0])))
        self.floor = constrained(0.5, constraints.positive)
        self.matrix = partly_learnable([[1, 0], [0, 2]], [[True, False], [False, False]])

    def forward(self, inputs):
        return (self.rate * self.second(self.first(inputs) @ self.product)) @ self.matrix + self.floor


def compute_gradients(model, compiled_model=None):
    model.zero_grad()
    (model if compiled_model is None else compiled_model)(INPUTS).square().sum().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.fixture
def model():
    torch.manual_seed(0)
    return DerivedNetwork()


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_value_and_gradient_match_plain_tensor(expression):
    derived = Derived(torch.exp, INPUTS)
    raw = INPUTS.clone().requires_grad_()
    actual = expression(derived)
    expected = expression(raw.exp())
    actual.sum().backward()
    expected.sum().backward()
    assert_close(actual, expected)
    assert_close(derived.sources[0].grad, raw.grad)
    assert derived.sources[0].dtype == torch.float32


def test_every_source_is_registered_once_and_gets_a_gradient(model):
    gradients = compute_gradients(model)
    assert len(gradients) == 6
    assert all(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_is_independent_and_preserves_shared_sources(model, clone):
    model_copy = clone(model)
    copy_gradients = compute_gradients(model_copy)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert model_copy.first.factor.sources[0] is model_copy.raw
    assert_close(copy_gradients, compute_gradients(model))


def test_state_dict_loads_and_model_changes_dtype_and_device(model):
    loaded_model = DerivedNetwork()
    loaded_model.load_state_dict(model.state_dict())
    assert_close(loaded_model(INPUTS), model(INPUTS))
    assert loaded_model.half()(INPUTS.half()).dtype == torch.float16
    assert loaded_model.to("meta")(INPUTS.half().to("meta")).is_meta


def test_functional_call_swaps_the_sources():
    model = Scale(Derived(torch.exp, torch.zeros(2)))
    assert_close(
        torch.func.functional_call(model, {"factor.source0": torch.ones(2)}, INPUTS), INPUTS * torch.e
    )


def test_model_compiles_without_graph_breaks(model):
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert_close(compute_gradients(model, compiled), compute_gradients(model))
        torch.optim.SGD(model.parameters(), lr=1e-3).step()


class DoubleWithoutContext(DoubleFunction):
    setup_context = staticmethod(lambda ctx, inputs, output: None)

    @staticmethod
    def forward(inputs):
        return 2 * inputs


@pytest.mark.parametrize(
    "invalid_use",
    [
        DoubleWithoutContext.apply,
        DoubleFunction.apply,
        torch.as_tensor,
        nn.init.zeros_,
        nn.init.normal_,
        lambda derived: derived.clamp_(0, 1),
        lambda derived: operator.setitem(derived, 0, 1.0),
        lambda derived: setattr(derived, "data", INPUTS),
        lambda derived: setattr(derived, "requires_grad", False),
        lambda derived: derived.data.clamp_(max=1),
        lambda derived: derived.detach().view(-1)[1:].zero_(),
        lambda derived: operator.setitem(derived.data, 0, 1.0),
        lambda derived: operator.setitem(derived[0], 1, 1.0),
        lambda derived: operator.imul(derived.data, 2),
        lambda derived: setattr(derived.T, "data", INPUTS),
        lambda derived: nn.init.normal_(derived.data),
        lambda derived: torch.diagonal(derived).fill_(1),
        lambda derived: torch.mul(INPUTS, 2, out=derived.data),
        lambda derived: derived.float().data.copy_(derived),
        lambda derived: [row.zero_() for row in derived],
        lambda derived: Derived(torch.take, INPUTS, torch.tensor([0, 1])).sources[1].zero_(),
    ],
)
def test_in_place_write_or_lost_gradient_raises(invalid_use):
    with pytest.raises(InputError, match="Derived"):
        invalid_use(Derived(torch.exp, INPUTS))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda parameter: Derived(parameter, torch.exp), "fn must be a function"),
        (lambda parameter: Derived(torch.exp), "at least one"),
        (lambda parameter: Derived(torch.exp, 1.0), "got 1.0"),
        (lambda parameter: Derived(torch.exp, parameter * 2), "MulBackward"),
        (lambda parameter: Derived(torch.unbind, parameter), "one tensor"),
        (lambda parameter: Derived(lambda source: source * parameter, INPUTS), "not among its sources"),
        (lambda parameter: constrained(-1.0, constraints.positive), "GreaterThan.*-1"),
        (lambda parameter: constrained(1.0, constraints.unit_interval), "strictly inside"),
        (lambda parameter: constrained([1.0, 0.0], constraints.simplex), "strictly inside"),
        (lambda parameter: constrained(1, constraints.boolean), "continuous"),
        (lambda parameter: constrained(1.0, "positive"), "'positive'"),
        (lambda parameter: partly_learnable(INPUTS, [True, False]), r"learnable_mask.*\(2, 2\), got \(2,\)"),
        (lambda parameter: constrained(None, constraints.positive), "initial must be a tensor"),
        (
            lambda parameter: constrained(torch.ones(2, 2), constraints.positive_semidefinite),
            "must lie inside",
        ),
        (lambda parameter: constrained(INPUTS + 1, constraints.greater_than(parameter)), "fixed bounds"),
        (lambda parameter: Derived(torch.exp, torch.tensor(1)), "floating tensor"),
        (lambda parameter: partly_learnable(INPUTS, None), "learnable_mask must be a tensor"),
        (lambda parameter: partly_learnable(INPUTS, INPUTS), "True and False"),
    ],
)
def test_error_describes_invalid_argument(build, message):
    with pytest.raises(InputError, match=message):
        build(nn.Parameter(INPUTS.clone()))


@pytest.mark.parametrize(
    ("initial", "constraint"),
    [
        (torch.tensor(0.3), constraints.unit_interval),
        (torch.tensor([2.0, 5.0]), constraints.greater_than(1.5)),
        (torch.tensor([0.2, 0.3, 0.5]), constraints.simplex),
        (torch.tensor([[2.0, 0.5], [0.5, 1.0]]), constraints.positive_definite),
    ],
)
def test_constrained_starts_at_initial_value_and_satisfies_constraint(initial, constraint):
    value = constrained(initial, constraint)
    assert_close(value(), initial)
    optimizer = torch.optim.Adam(value.parameters(), lr=0.1)
    for _ in range(30):
        optimizer.zero_grad()
        value.flatten()[0].backward()
        optimizer.step()
    assert constraint.check(value()).all()
    assert value.flatten()[0] < initial.flatten()[0] - 0.1


def test_views_can_be_read_copied_and_saved():
    derived = Derived(torch.exp, INPUTS)
    with pytest.raises(ValueError, match="read-only"):
        derived.data.numpy()[0] = 1
    for copied in derived.data.clone(), copy.deepcopy(derived.data), pickle.loads(pickle.dumps(derived.data)):
        assert type(copied) is torch.Tensor
        assert_close(copied.mul_(2), 2 * INPUTS.exp())
    for leaf in derived.detach().requires_grad_(), nn.Parameter(derived.data):
        leaf.square().sum().backward()
        assert_close(leaf.grad, 2 * INPUTS.exp())
    torch.optim.SGD([leaf], lr=0.5).step()
    assert not leaf.any()


def create_average_fn(decay):
    return lambda average, new, count: decay * average + (1 - decay) * new


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "options",
    [{}, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.996)}, {"avg_fn": create_average_fn(0.9)}],
)
def test_moving_average_preserves_integer_sources(options, dtype):
    order = torch.randperm(70_000, generator=torch.Generator().manual_seed(0))[:500] - 300
    values = torch.arange(70_000.0) % 2
    model = nn.ModuleList(
        [
            partly_learnable(values, values > 0),
            *(
                Derived(lambda weight, index: index, INPUTS, index)
                for index in (order, nn.Buffer(order.int()))
            ),
        ]
    ).to(dtype)
    teacher = swa_utils.AveragedModel(model, use_buffers=True, **options)
    for _ in range(20):
        teacher.update_parameters(model)
    assert_close([derived() for derived in teacher.module], [values.to(dtype), order, order.int()])


def test_state_dict_contains_decoded_integers():
    state = {
        "source0": torch.tensor([5.0]),
        "source1": torch.tensor([1.0, 2.0]),
        "source2": torch.tensor([1]),
    }
    matrix = partly_learnable([0.0, 0.0], [True, False])
    assert torch.func.functional_call(matrix, state, ()).tolist() == [1, 5]
    matrix.load_state_dict(state)
    assert matrix.tolist() == [1, 5]
    assert_close(matrix.state_dict(), state)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        lambda: constrained(0.3, constraints.unit_interval),
        lambda: constrained([0.2, 0.8], constraints.simplex),
        lambda: constrained(torch.eye(2), constraints.positive_definite),
        lambda: constrained(torch.ones(2), constraints.greater_than(torch.zeros(2))),
        lambda: partly_learnable([1, 2, 3], np.array([True, False, True])),
        lambda: partly_learnable(torch.ones(3, 3), torch.ones(3, 3).tril().bool()),
        lambda: partly_learnable([1, 2], [False, False]),
    ],
)
def test_derived_built_on_meta_device_loads_state_dict(build, assign):
    original = build()
    nn.init.normal_(original.sources[0])
    with torch.device("meta"):
        meta_derived = build()
    assert all(tensor.is_meta for tensor in meta_derived.state_dict().values())
    (meta_derived if assign else meta_derived.to_empty(device="cpu")).load_state_dict(
        original.state_dict(), assign=assign
    )
    assert_close(meta_derived(), original())
    assert_close(
        *(
            torch.autograd.grad(derived.square().sum(), derived.sources[0])
            for derived in (meta_derived, original)
        )
    )


def test_numpy_scalar_works_as_left_operand():
    derived = Derived(torch.exp, INPUTS)
    (np.sqrt(4.0) * derived).sum().backward()
    assert_close(derived.sources[0].grad, 2 * INPUTS.exp())


def test_weight_decay_does_not_change_fixed_entries():
    mask = torch.tensor([[False, True], [False, False]])
    matrix = partly_learnable(INPUTS.T, mask)
    matrix.sum().backward()
    torch.optim.AdamW(matrix.parameters(), lr=0.1, weight_decay=0.5).step()
    assert torch.equal(matrix != INPUTS.T, mask)


def test_rmse_equals_sqrt_of_mse_with_finite_gradient_at_zero():
    actual_input = INPUTS.clone().requires_grad_()
    expected_input = INPUTS.clone().requires_grad_()
    losses = rmse_loss(actual_input, INPUTS.T), F.mse_loss(expected_input, INPUTS.T).sqrt()
    assert_close(*losses)
    assert_close(*torch.autograd.grad(losses, [actual_input, expected_input]))
    assert_close(torch.autograd.grad(rmse_loss(actual_input, INPUTS), actual_input)[0], torch.zeros(2, 2))
    assert rmse_loss(torch.full((9,), 6e4).half(), torch.zeros(9).half()).item() == pytest.approx(6e4)
    with pytest.raises(InputError, match="shape"):
        rmse_loss(INPUTS, INPUTS[0])
