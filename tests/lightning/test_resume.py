"""A run that is interrupted at any batch and resumed must be bitwise equal to an uninterrupted run."""

import os
import random
import signal
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader

import hierloss as hl
from hierloss.data import ClipLoader
from hierloss.errors import InputError
from hierloss.lightning import Checkpoints, read_checkpoint
from tests.lightning.helpers import CallAtStep, flatten_parameters, make_clips, make_module, make_trainer

BATCH_COUNT = 9  # Three epochs of three batches.


class NoisyDataset(list):
    """Dataset that simulates augmentation with the generators of torch, Python and NumPy."""

    def __getitem__(self, index):
        clip = super().__getitem__(index)
        noise = torch.randn(()) + random.random() + np.random.rand()
        return clip | {"frames": clip["frames"] + 0.1 * noise}


class SimulatedCrash(Exception):
    pass


def raise_crash(module):
    raise SimulatedCrash


def compute_ramp_weight(batch_count):
    return min(batch_count / 5, 1.0)


def run_training(
    directory,
    *callbacks,
    resume=False,
    worker_count=0,
    module_options=None,
    checkpoint_options=None,
    use_float16=False,
    **trainer_options,
):
    # A resumed run starts from another seed, so it matches only if the RNG states are restored.
    seed = int(resume)
    random.seed(seed)
    np.random.seed(seed)
    scheduler = partial(StepLR, step_size=2, gamma=0.8)
    module = make_module(dropout=0.3, weight=compute_ramp_weight, scheduler=scheduler, **module_options or {})
    torch.manual_seed(seed)
    checkpoints = Checkpoints(directory, **checkpoint_options or {})
    if use_float16:
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17, growth_interval=4)
        trainer_options["plugins"] = [MixedPrecision("16-mixed", "cpu", scaler)]
    trainer = make_trainer(callbacks=[*callbacks, checkpoints], **{"max_epochs": 3} | trainer_options)
    train_loader = ClipLoader(NoisyDataset(make_clips(10)), batch_size=4, shuffle=True, workers=worker_count)
    val_loader = ClipLoader(NoisyDataset(make_clips(5, seed=1)), batch_size=2)
    trainer.fit(module, train_loader, val_loader, ckpt_path=directory / "last.ckpt" if resume else None)
    return trainer


def read_final_state(directory):
    last = read_checkpoint(directory / "last.ckpt")
    best = read_checkpoint(directory / "best.ckpt")
    return {
        "last": last["state_dict"],
        "best": best["state_dict"],
        "counters": (last["global_step"], best["global_step"], last["epoch"]),
        "best_score": last["callbacks"]["Checkpoints"]["best_score"],
        "optimizer_states": [state["state"] for state in last["optimizer_states"]],
        "epoch_losses": last["hierloss"]["losses"],
    }


def assert_runs_equal(actual_directory, expected_directory):
    actual = read_final_state(actual_directory)
    torch.testing.assert_close(actual, read_final_state(expected_directory), rtol=0, atol=0)


CONFIGURATIONS = {
    "default": {},
    "snapshot with replay": {"module_options": {"policy": "snapshot", "memory_budget": 1}},
    "gradient accumulation": {"module_options": {"policy": "joint", "accumulate": 2}},
    "mid-epoch validation": {"val_check_interval": 2},
    "validation interval across epochs": {"val_check_interval": 2, "check_val_every_n_epoch": None},
    "max_steps": {"max_steps": BATCH_COUNT, "max_epochs": -1},
    "float16": {"use_float16": True},
}


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_signal_in_any_batch_saves_and_resumes_exactly(tmp_path, name):
    options = CONFIGURATIONS[name]
    run_training(tmp_path / "reference", **options)
    for step in range(BATCH_COUNT):  # Each resumed run is interrupted again after one batch.
        signal_number = (signal.SIGTERM, signal.SIGINT)[step % 2]
        previous_handler = signal.getsignal(signal_number)
        sender = CallAtStep(step, lambda _, number=signal_number: os.kill(os.getpid(), number))
        with pytest.raises(SystemExit) as exit_info:
            run_training(tmp_path / "resumed", sender, resume=step > 0, **options)
        assert exit_info.value.code == 128 + signal_number
        assert signal.getsignal(signal_number) is previous_handler
        assert read_checkpoint(tmp_path / "resumed/last.ckpt")["global_step"] == step + 1
    run_training(tmp_path / "resumed", resume=True, **options)
    assert_runs_equal(tmp_path / "resumed", tmp_path / "reference")


@pytest.mark.parametrize(
    ("options", "expected_step", "worker_count"),
    [
        ({}, 3, 0),
        ({"every_n_batches": 2}, 4, 0),
        ({"every_n_seconds": 1e-9}, 5, 0),
        ({"every_n_batches": 2}, 4, 2),
    ],
)
def test_crashed_run_resumes_from_last_checkpoint(tmp_path, options, expected_step, worker_count):
    directory = tmp_path / "resumed"
    run_training(tmp_path / "reference", worker_count=min(worker_count, 1))
    with pytest.raises(SimulatedCrash):
        run_training(
            directory, CallAtStep(5, raise_crash), checkpoint_options=options, worker_count=worker_count
        )
    assert read_checkpoint(directory / "last.ckpt")["global_step"] == expected_step
    run_training(directory, resume=True, worker_count=worker_count)
    assert_runs_equal(directory, tmp_path / "reference")


@pytest.mark.parametrize("initial_limit", [{"max_epochs": 1}, {"max_steps": 3}, {"max_steps": 4}])
@pytest.mark.parametrize("extended_limit", [{}, {"max_steps": 100}])
def test_completed_run_can_be_extended(tmp_path, initial_limit, extended_limit):
    run_training(tmp_path / "reference")
    run_training(tmp_path / "resumed", checkpoint_options={"every_n_epochs": None}, **initial_limit)
    run_training(tmp_path / "resumed", resume=True, **extended_limit)
    assert_runs_equal(tmp_path / "resumed", tmp_path / "reference")


def test_early_stopping_persists_after_resume(tmp_path):
    for resume in (False, True):
        trainer = run_training(tmp_path, EarlyStopping("val/loss", min_delta=1e9, patience=1), resume=resume)
        assert trainer.global_step == 6


@pytest.mark.filterwarnings("ignore:The dirpath has changed")
def test_model_checkpoint_and_data_loader_resume_exactly_between_epochs(tmp_path):
    def train_epochs(epoch_count, checkpoint_path=None):
        resume = checkpoint_path is not None
        module = make_module(dropout=0.3)
        callback = ModelCheckpoint(tmp_path / f"{epoch_count}_{resume}")
        torch.manual_seed(resume)
        loader = DataLoader(make_clips(), batch_size=4, shuffle=True, collate_fn=hl.collate)
        trainer = make_trainer(max_epochs=epoch_count, callbacks=[callback])
        trainer.fit(module, loader, ckpt_path=checkpoint_path)
        return flatten_parameters(module), callback.best_model_path

    _, checkpoint_path = train_epochs(1)
    actual, _ = train_epochs(3, checkpoint_path)
    expected, _ = train_epochs(3)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(("mode", "select_best"), [("min", min), ("max", max)])
def test_best_checkpoint_optimizes_monitored_metric(tmp_path, mode, select_best):
    scores = {}

    class ScoreRecorder(Callback):
        def on_validation_end(self, trainer, module):
            if not trainer.sanity_checking:
                scores[trainer.global_step] = float(trainer.callback_metrics["val/frame/mae"])

    run_training(tmp_path, ScoreRecorder(), checkpoint_options={"monitor": "val/frame/mae", "mode": mode})
    assert read_checkpoint(tmp_path / "best.ckpt")["global_step"] == select_best(scores, key=scores.get)


def test_new_run_does_not_overwrite_existing_checkpoint(tmp_path):
    run_training(tmp_path, max_epochs=1)
    expected = (tmp_path / "last.ckpt").read_bytes()
    with pytest.raises(InputError, match="earlier run"):
        run_training(tmp_path)
    assert (tmp_path / "last.ckpt").read_bytes() == expected


def test_unknown_monitor_error_lists_available_metrics(tmp_path):
    with pytest.raises(InputError, match=r"val/frame/mae.*got 'val/mae'"):
        run_training(tmp_path, checkpoint_options={"monitor": "val/mae"})
