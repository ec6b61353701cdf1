import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hierloss as hl
from hierloss.diagnosis import diagnose
from hierloss.errors import InputError
from tests.diagnosis.factories import INPUTS, TARGETS, Network, build_case, compute_mse, create_sgd
from tests.diagnosis.faulty_cases import build_adam_in_half_precision

OPTIMIZER_FACTORIES = {
    "momentum": partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    "adam": torch.optim.Adam,
    "fused": partial(torch.optim.AdamW, fused=True),
    "lbfgs": partial(torch.optim.LBFGS, lr=0.01, max_iter=2),
}


def train_model(create_optimizer, diagnosis_index):
    """Run six steps that use buffers, retained gradients and three generators, with one `diagnose` call."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.2), Network())
    model.register_buffer("center", torch.zeros(3))
    optimizer = create_optimizer(model.parameters())

    def run_closure():
        inputs = INPUTS * random.random() + np.random.rand()
        model.center = 0.9 * model.center + 0.1 * inputs.mean(0)
        loss = compute_mse(model(inputs - model.center))
        loss.backward()
        return loss

    def run_step():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(0.5)
        optimizer.step(run_closure)
        optimizer.param_groups[0]["lr"] *= 0.9

    for index in range(6):
        if index == diagnosis_index:
            assert diagnose(model, optimizer, run_step) == []
        run_step()
    return model.state_dict()


@pytest.mark.parametrize("name", OPTIMIZER_FACTORIES)
@pytest.mark.parametrize("diagnosis_index", [0, 3])
def test_training_after_diagnose_is_bitwise_identical(name, diagnosis_index):
    assert_close(
        train_model(OPTIMIZER_FACTORIES[name], diagnosis_index),
        train_model(OPTIMIZER_FACTORIES[name], None),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("options", [{}, {"policy": "joint", "accumulate": 3}])
def test_loop_after_diagnose_is_bitwise_identical(options):
    def train_loop(diagnosis_index):
        torch.manual_seed(0)
        model = Network()
        create_scheduler = partial(torch.optim.lr_scheduler.StepLR, step_size=2, gamma=0.5)
        clip_level = hl.Level(
            "clip", nn.MSELoss(), aggregate="sum", weight=lambda batch_count: 0.1 * (1 + batch_count)
        )
        levels = [hl.Level("frame", nn.MSELoss(), readout=nn.Linear(1, 1)), clip_level]
        loop = hl.Loop(model, torch.optim.Adam, levels, scheduler=create_scheduler, **options)
        run_step = partial(
            loop.step, hl.Clips(INPUTS.view(2, 4, 3), {"frame": TARGETS.view(2, 4, 1), "clip": TARGETS[:2]})
        )
        for index in range(7):
            if index == diagnosis_index:
                assert diagnose(model, loop.optimizers, run_step) == []
            run_step()
        return model.state_dict(), loop.batches_done, [scheduler.last_epoch for scheduler in loop.schedulers]

    assert_close([train_loop(0), train_loop(1)], [train_loop(None)] * 2, rtol=0, atol=0)


def test_scheduler_is_restored():
    model, optimizer, run_step = build_case(Network())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    assert diagnose(model, optimizer, lambda: (run_step(), scheduler.step())) == []
    assert (scheduler.last_epoch, scheduler.get_last_lr()) == (0, [0.05])


def test_non_finite_parameters_are_restored():
    model, optimizer, run_step = build_adam_in_half_precision()
    initial_values = [parameter.clone() for parameter in model.parameters()]
    assert diagnose(model, optimizer, run_step)
    assert_close(list(model.parameters()), initial_values, rtol=0, atol=0)
    assert not optimizer.state and all(parameter.grad is None for parameter in model.parameters())


def test_unknown_error_propagates_and_state_is_restored():
    model, optimizer, run_step = build_case(Network())
    initial_values = model.head.weight.clone()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        diagnose(model, optimizer, lambda: (run_step(), model.eval(), model(INPUTS.T)))
    assert torch.equal(model.head.weight, initial_values) and model.training
    assert not torch.overrides.has_torch_function((INPUTS,))


def test_finding_site_is_in_user_code():
    (finding,) = diagnose(
        *build_case(Network(), lambda model: compute_mse(model.head(model.body(INPUTS).detach())))
    )
    assert finding.site.file == __file__
    assert "model.body(INPUTS).detach()" in str(finding)


def test_independent_faults_give_separate_findings():
    model = Network(hidden=[nn.Linear(1, 1)])
    arguments = build_case(
        model,
        lambda model: compute_mse(model.hidden[0](model.head(model.body(INPUTS).detach()))),
        create_sgd(model.body),
    )
    assert sorted(finding.kind for finding in diagnose(*arguments)) == [
        "no-gradient",
        "not-optimized",
        "unregistered",
    ]


def test_calls_sets_call_count_of_valid_step():
    model, optimizer, run_step = build_case(Network())
    results = []
    diagnose(model, optimizer, lambda: results.append(run_step()), calls=7)
    assert len(results) == 7


@pytest.mark.parametrize(
    "invalid_argument",
    [{"model": print}, {"optimizer": []}, {"optimizer": create_sgd}, {"step": 3}, {"calls": 0}],
)
def test_error_names_invalid_argument(invalid_argument):
    arguments = dict(zip(["model", "optimizer", "step"], build_case(Network()), strict=True))
    with pytest.raises(InputError, match=f"^{next(iter(invalid_argument))} must"):
        diagnose(**{**arguments, **invalid_argument})


def test_rebound_storage_is_restored_without_writing_to_its_source():
    model, optimizer, run_step = build_case(Network())
    original_data = model.head.weight.data
    expected = original_data.clone()
    replacement = torch.ones(1, 6)

    def run_step_and_rebind():
        model.head.weight.data = original_data
        run_step()
        model.head.weight.data = replacement

    diagnose(model, optimizer, run_step_and_rebind)
    assert model.head.weight.data_ptr() == original_data.data_ptr()
    assert torch.equal(model.head.weight, expected)
    assert torch.equal(replacement, torch.ones(1, 6))


def test_lazy_module_stays_initialized_and_untrained():
    def build_model():
        torch.manual_seed(0)
        return nn.LazyLinear(1)

    expected = build_model()(INPUTS)
    model = build_model()
    assert diagnose(*build_case(model)) == []
    assert torch.equal(model(INPUTS), expected)
    assert model.weight.grad is None
