"""`Tuner.lr_find` and `LearningRateFinder` with a `HierLossModule`."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.tuner import Tuner
from torch.optim.lr_scheduler import StepLR

import hierloss as hl
from hierloss.data import ClipLoader
from hierloss.errors import InputError
from hierloss.lightning import Checkpoints
from tests.lightning.helpers import (
    flatten_parameters,
    make_clips,
    make_levels,
    make_model,
    make_module,
    make_trainer,
)

SEARCH_DEFAULTS = {"min_lr": 1e-4, "update_attr": False}
SGD = partial(torch.optim.SGD, lr=0.01)


def make_loader():
    return ClipLoader(make_clips(12), batch_size=4)


@pytest.mark.parametrize("policy", ["joint", "recompute"])
def test_search_trains_at_reported_learning_rates(policy):
    model = make_model()
    scheduler = partial(StepLR, step_size=1)
    module = hl.HierLossModule(model, SGD(model.parameters()), make_levels(0.5), policy, scheduler=scheduler)
    tuner = Tuner(make_trainer(max_epochs=10))
    search = tuner.lr_find(
        module, make_loader(), max_lr=0.05, num_training=15, early_stop_threshold=None, **SEARCH_DEFAULTS
    )
    rates = search.results["lr"]
    assert rates == sorted(set(rates)) and rates[-1] == pytest.approx(0.05) and search.suggestion() in rates

    model = make_model()
    loop = hl.Loop(model, SGD(model.parameters()), make_levels(0.5), policy)
    average = 0.0
    smoothed_losses = []
    for step, (rate, batch) in enumerate(zip(rates, list(make_loader()) * 5, strict=True), 1):
        loop.optimizers[0].param_groups[0]["lr"] = rate
        losses = loop.step(batch)
        average = 0.98 * average + 0.02 * float(losses["frame"] + 0.5 * losses["clip"])
        smoothed_losses.append(average / (1 - 0.98 ** (step + 1)))
    assert search.results["loss"] == pytest.approx(smoothed_losses, rel=1e-4)


@pytest.mark.parametrize("as_callback", [False, True])
@pytest.mark.parametrize("max_lr", [0.1, 1e30])
def test_search_restores_state_even_after_divergence(tmp_path, as_callback, max_lr):
    options = {"optimizer": SGD, "accumulate": 2, "weight": lambda step: 1 / (1 + step), "dropout": 0.2}
    expected = make_module("joint", **options)
    make_trainer(max_epochs=6).fit(expected, make_loader())
    module = make_module("joint", **options)
    search_options = {"max_lr": max_lr, "early_stop_threshold": None, **SEARCH_DEFAULTS}
    callbacks = [LearningRateFinder(num_training_steps=13, **search_options)] if as_callback else []
    trainer = make_trainer(max_epochs=6, callbacks=[*callbacks, Checkpoints(tmp_path)])
    if not as_callback:
        Tuner(trainer).lr_find(module, make_loader(), num_training=13, **search_options)
        assert module.engine.batches_done == 0
    trainer.fit(module, make_loader())
    assert torch.equal(flatten_parameters(module), flatten_parameters(expected))


def test_search_with_several_optimizers_raises():
    with pytest.raises(InputError, match="optimizer instance"):
        Tuner(make_trainer()).lr_find(make_module(), make_loader(), **SEARCH_DEFAULTS)
