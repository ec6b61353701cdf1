"""Pooling functions and losses, compared with reference formulas on the unmasked frames."""

import pytest
import torch
import torch.nn.functional as F
from scipy.stats import entropy
from sklearn.metrics import mean_poisson_deviance

from hierloss import losses, pooling
from hierloss.errors import InputError

MASK = torch.tensor([[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 1, 0], [0, 0, 0, 0]]).bool()
parametrize_pooling = pytest.mark.parametrize("name", pooling.POOLING_REGISTRY)


def compute_attention(pool, x, gate=1):
    return ((torch.tanh(pool.project(x)) * gate) @ pool.score.weight.T).softmax(0).T @ x


REFERENCE_FORMULAS = {
    "linear_softmax": lambda pool, x: (x**2).sum(0) / x.sum(0),
    "exp_softmax": lambda pool, x: (x * x.exp()).sum(0) / x.exp().sum(0),
    "log_sum_exp": lambda pool, x: x.exp().mean(0).log(),
    "noisy_or": lambda pool, x: 1 - (1 - x).prod(0),
    "top_k": lambda pool, x: x.amax(0),
    "class_attention": lambda pool, x: compute_attention(pool, x).diagonal(),
    "auto_pool": lambda pool, x: (x * (pool.alpha * x).exp()).sum(0) / (pool.alpha * x).exp().sum(0),
    "attention": lambda pool, x: compute_attention(pool, x)[0],
    "gated_attention": lambda pool, x: compute_attention(pool, x, pool.gate(x).sigmoid())[0],
}


def make_pool(name, features=3):
    pool = pooling.POOLING_REGISTRY[name]
    return pool(features) if isinstance(pool, type) else pool


@parametrize_pooling
def test_values_and_gradients_match_formula_with_masked_nan(name):
    pool = make_pool(name)
    pool = pool.double() if isinstance(pool, torch.nn.Module) else pool
    values = torch.rand(4, 4, 3, dtype=torch.float64, requires_grad=True)
    pooled = pool(values.masked_fill(~MASK[..., None], torch.nan), MASK)
    rows = [REFERENCE_FORMULAS[name](pool, values[row, MASK[row]]) for row in range(3)]
    expected = torch.stack([*rows, torch.zeros(3)])
    torch.testing.assert_close(pooled, expected)
    inputs = [values, *(pool.parameters() if isinstance(pool, torch.nn.Module) else [])]
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (pooled, expected)))


@parametrize_pooling
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_extreme_inputs_give_finite_values_and_gradients(name, dtype):
    logits = () if name in ("linear_softmax", "noisy_or") else (1e4, -1e4)
    for value in (0.0, 1e-42, 1e-30, 1.0, *logits):
        values = torch.full((4, 4, 3), value, dtype=dtype, requires_grad=True)
        pooled = make_pool(name)(values, MASK)
        pooled.sum().backward()
        assert pooled.dtype == torch.float32 and pooled.isfinite().all() and values.grad.isfinite().all()


@parametrize_pooling
def test_compiles_without_graph_breaks_on_scalar_scores(name):
    pool = pooling.POOLING_REGISTRY[name]
    pool = pool() if isinstance(pool, type) else pool
    values = torch.rand(4, 4)
    compiled = torch.compile(pool, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(values, MASK), pool(values, MASK))


def test_noisy_or_preserves_small_probabilities():
    assert pooling.noisy_or(torch.full((1, 4), 1e-12), MASK[:1]).item() == pytest.approx(
        4e-12, rel=1e-5, abs=0
    )


def test_attention_error_names_required_feature_count():
    with pytest.raises(InputError, match=r"AttentionPool\(3\)"):
        pooling.AttentionPool()(torch.rand(4, 4, 3), MASK)


def test_losses_match_reference_implementations():
    prediction, target = torch.rand(2, 6, 3, dtype=torch.float64)
    proportions = prediction / prediction.sum(1, keepdim=True)
    assert losses.proportion_loss(proportions, 100 * target) == pytest.approx(
        entropy(target, proportions, axis=1).mean()
    )
    assert losses.binary_loss(prediction, target.round()) == pytest.approx(
        F.binary_cross_entropy(prediction, target.round()).item()
    )
    counts = (5 * target).floor().flatten()
    assert losses.poisson_loss(prediction.flatten(), counts) == pytest.approx(
        mean_poisson_deviance(counts, prediction.flatten()) / 2
    )


@pytest.mark.parametrize("loss", [losses.proportion_loss, losses.binary_loss, losses.poisson_loss])
def test_saturated_wrong_prediction_has_finite_gradient_towards_target(loss):
    prediction = torch.tensor([[0.0, 1.0]], requires_grad=True)
    loss(prediction, torch.tensor([[1.0, 0.0]])).backward()
    assert prediction.grad.isfinite().all() and prediction.grad[0, 0] < 0


def test_proportions_converge_to_target():
    logits = torch.randn(1, 5, 3, requires_grad=True)
    target = torch.tensor([[0.5, 0.3, 0.2]])
    optimizer = torch.optim.SGD([logits], lr=5)
    for _ in range(200):
        optimizer.zero_grad()
        losses.proportion_loss(logits.softmax(-1).mean(1), target).backward()
        optimizer.step()
    torch.testing.assert_close(logits.softmax(-1).mean(1), target, atol=1e-3, rtol=0)


def test_ramp_up_matches_formula():
    ramp = losses.RampUp(2.0, 100)
    assert [ramp(step) for step in (0, 50, 100, 900)] == pytest.approx([0.013476, 0.573010, 2, 2], rel=1e-4)


@pytest.mark.parametrize(("k", "counts"), [(2, [2, 2, 1]), (0.75, [3, 2, 1])])
def test_top_k_accepts_count_or_fraction_of_unmasked_frames(k, counts):
    values = torch.randn(4, 4, 3)
    expected = [values[row, MASK[row]].topk(count, 0).values.mean(0) for row, count in enumerate(counts)]
    torch.testing.assert_close(pooling.top_k(values, MASK, k=k)[:3], torch.stack(expected))
