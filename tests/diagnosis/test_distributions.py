"""A `torch.distributions` object that is constructed once is reported, with a fix that works."""

import pytest
import torch
from torch import distributions, nn
from torch.testing import assert_close

import hierloss as hl
from hierloss.diagnosis import check_model
from hierloss.errors import InputError
from tests.diagnosis.factories import build_case, create_scalar

ADVICE = "construct the distribution on every use, in forward() or in a @property"
SAMPLES = 2 + 0.5 * torch.randn(64, generator=torch.Generator().manual_seed(0))


def create_normal(parameter):
    return distributions.Normal(2.0, parameter.exp())


def create_nested_normal(parameter):
    distribution = create_normal(parameter)
    for _ in range(4):
        distribution = distributions.Independent(distribution, 0)
    return distribution


STALE_DISTRIBUTIONS = {
    "computed_scale": create_normal,
    "shifted_mean": lambda parameter: distributions.Normal(parameter + 1, 1.0),
    "nested": create_nested_normal,
    "transform": lambda parameter: distributions.TransformedDistribution(
        distributions.Normal(0.0, 1.0), [distributions.AffineTransform(0.0, parameter.exp())]
    ),
}


class StoredPrior(nn.Module):
    """Constructs `prior` once. Only the loss reads it."""

    def __init__(self, create_distribution):
        super().__init__()
        self.parameter = create_scalar(0.3)
        self.prior = create_distribution(self.parameter)


class StoredPriorWithForward(StoredPrior):
    def forward(self, samples):
        return self.prior.log_prob(samples)


class PropertyPrior(nn.Module):
    """`StoredPrior(create_normal)`, rewritten as the finding advises."""

    def __init__(self):
        super().__init__()
        self.parameter = create_scalar(0.3)

    @property
    def prior(self):
        return create_normal(self.parameter)


def compute_nll(model):
    return -model.prior.log_prob(SAMPLES).mean()


def assert_gives_distribution_advice(findings, expected_kind):
    assert [finding.kind for finding in findings] == [expected_kind]
    assert "`prior" in findings[0].problem
    assert ADVICE in findings[0].fix
    assert "hl.Derived" not in findings[0].fix and "hl.repair" not in findings[0].fix


@pytest.mark.parametrize("name", STALE_DISTRIBUTIONS)
@pytest.mark.parametrize("retain_graph", [False, True])
def test_diagnose_advises_constructing_distribution_on_use(name, retain_graph):
    case = build_case(StoredPrior(STALE_DISTRIBUTIONS[name]), compute_nll, retain_graph=retain_graph)
    assert_gives_distribution_advice(hl.diagnose(*case), "stale-graph")


def test_diagnose_gives_same_advice_for_lazily_cached_tensor():
    model = StoredPrior(lambda parameter: distributions.Bernoulli(probs=parameter))
    case = build_case(model, lambda model: -model.prior.log_prob(torch.tensor(1.0)))
    assert_gives_distribution_advice(hl.diagnose(*case), "stale-graph")


def test_diagnose_gives_same_advice_for_unregistered_parameter():
    model = StoredPrior(lambda _: distributions.Normal(create_scalar(0.0), 1.0))
    assert_gives_distribution_advice(hl.diagnose(*build_case(model, compute_nll)), "unregistered")


def test_following_advice_reaches_maximum_likelihood_estimate():
    model = PropertyPrior()
    _, optimizer, run_step = build_case(model, compute_nll)
    assert hl.diagnose(model, optimizer, run_step) == []
    for _ in range(200):
        run_step()
    assert_close(model.prior.scale, (SAMPLES - 2).square().mean().sqrt())


@pytest.mark.parametrize("name", STALE_DISTRIBUTIONS)
@pytest.mark.parametrize("model_class", [StoredPrior, StoredPriorWithForward])
def test_repair_rejects_stale_distribution(model_class, name):
    with pytest.raises(InputError, match="`prior`") as error:
        hl.repair(lambda: model_class(STALE_DISTRIBUTIONS[name]))
    assert ADVICE in str(error.value)


def test_repair_rejects_distribution_that_caches_on_first_use():
    with pytest.raises(InputError, match="`prior`"):
        hl.repair(lambda: StoredPrior(lambda parameter: distributions.Bernoulli(logits=parameter)))


def test_repair_accepts_constant_distribution():
    model = hl.repair(lambda: StoredPriorWithForward(lambda parameter: create_normal(parameter.detach())))
    assert not model(SAMPLES).requires_grad


@pytest.mark.parametrize("name", STALE_DISTRIBUTIONS)
def test_check_model_rejects_stale_distribution(name):
    with pytest.raises(InputError, match="`prior`") as error:
        check_model(StoredPriorWithForward(STALE_DISTRIBUTIONS[name]))
    assert ADVICE in str(error.value)


def test_distribution_of_parameter_views_is_valid():
    model = StoredPriorWithForward(lambda parameter: distributions.Normal(parameter, torch.ones(64)))
    check_model(model)
    assert hl.diagnose(*build_case(model, compute_nll)) == []
