"""The mean teacher, learned level weights, gradient statistics and plateau schedulers under a Trainer."""

from functools import partial

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

import hierloss as hl
from hierloss.data import ClipLoader
from tests.engine import problems, reference
from tests.lightning.helpers import (
    BatchLoader,
    flatten_parameters,
    make_clips,
    make_module,
    make_problem_module,
    make_trainer,
)


def make_loaders():
    return ClipLoader(make_clips(), batch_size=4), ClipLoader(make_clips(seed=1), batch_size=4)


@pytest.mark.parametrize("policy", problems.POLICIES)
@pytest.mark.parametrize("seed", range(3))
def test_weights_and_teacher_match_reference_loop(seed, policy):
    expected = problems.create_multi_loss_problem(seed, weighted=True)
    actual = problems.create_multi_loss_problem(seed, weighted=True)
    reference.train(expected, policy)
    module = make_problem_module(actual, policy)
    make_trainer(val_check_interval=1).fit(
        module, BatchLoader(actual.batches), BatchLoader(actual.batches[:1])
    )
    actual.teacher = module.teacher
    problems.assert_same(actual.get_weights(), expected.get_weights())


def test_class_weighted_validation_loss_is_independent_of_batching():
    problem = problems.create_accumulation_problem(1)
    single_batch = [problems.merge_batches(problem.batches, problem.levels)]
    results = [
        make_trainer().validate(make_problem_module(problem, "joint"), BatchLoader(batches), verbose=False)
        for batches in (problem.batches, single_batch)
    ]
    problems.assert_same(*results, tolerance=1e-6)


def test_logging_gradient_statistics_does_not_change_training():
    def run_training(interval):
        module = make_module("joint", dropout=0.3, weight="learned", compare_gradients_every=interval)
        trainer = make_trainer(max_epochs=2)
        trainer.fit(module, *make_loaders())
        return module, trainer.callback_metrics

    module, metrics = run_training(2)
    expected, _ = run_training(None)
    assert torch.equal(flatten_parameters(module), flatten_parameters(expected))
    assert metrics["train/clip/weight"] == pytest.approx(module.engine.weights()["clip"]) != 1
    assert metrics["train/frame/gradient_norm"] > 0 and -1 <= metrics["train/frame/cosine/clip"] <= 1
    assert metrics["val/loss"] == metrics["val/frame/loss"] + metrics["val/clip/loss"]


def test_use_teacher_validates_teacher_weights():
    module = make_module(ema=0.9, use_teacher=True)
    train_loader, val_loader = make_loaders()
    trainer = make_trainer()
    trainer.fit(module, train_loader, val_loader)
    teacher_module = make_module()
    teacher_module.model.load_state_dict(module.teacher.state_dict())
    (expected,) = make_trainer().validate(teacher_module, val_loader, verbose=False)
    assert float(trainer.callback_metrics["val/loss"]) == pytest.approx(expected["val/loss"])


def test_plateau_scheduler_steps_after_each_validation():
    scheduler = partial(ReduceLROnPlateau, mode="max", threshold=10, patience=0, factor=0.5)
    module = make_module(scheduler=scheduler, monitor="val/clip/mae")
    make_trainer(max_epochs=3).fit(module, *make_loaders())
    assert [optimizer.param_groups[0]["lr"] for optimizer in module.engine.optimizers] == [0.005, 0.005]
    with pytest.raises(hl.InputError, match="no validation"):
        make_trainer().fit(make_module(scheduler=scheduler), make_loaders()[0])
    with pytest.raises(hl.InputError, match="monitor must be one of val/"):
        make_trainer().fit(make_module(scheduler=scheduler, monitor="mae"), *make_loaders())
