"""Training, logging, evaluation and setting validation of `HierLossModule` in a single process."""

import csv
import pickle
from datetime import timedelta
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassRecall

import hierloss as hl
from hierloss.data import ClipLoader
from hierloss.errors import InputError
from tests.engine import problems, reference
from tests.lightning.helpers import (
    BatchLoader,
    flatten_parameters,
    ignore_checkpointing_warning,
    make_clips,
    make_levels,
    make_model,
    make_module,
    make_problem_module,
    make_trainer,
)


def make_loader(count=10, seed=0, batch_size=4):
    return DataLoader(make_clips(count, seed), batch_size=batch_size, collate_fn=hl.collate)


@ignore_checkpointing_warning
@pytest.mark.parametrize("policy", problems.POLICIES)
@pytest.mark.parametrize("seed", range(12))
def test_weights_match_reference_loop(seed, policy):
    expected = problems.create_problem(seed, temporal=seed % 3 == 2)
    actual = problems.create_problem(seed, temporal=seed % 3 == 2)
    reference.train(expected, policy)
    trainer = make_trainer(val_check_interval=1)
    trainer.fit(
        make_problem_module(actual, policy), BatchLoader(actual.batches), BatchLoader(actual.batches[:1])
    )
    problems.assert_same(actual.get_weights(), expected.get_weights())


def test_global_step_counts_labelled_and_unlabelled_batches():
    clips = make_clips(12)
    for clip in clips[4:8]:
        clip.update(targets={}, labelled={})
    trainer = make_trainer(max_epochs=-1, max_steps=7)
    module = make_module(scheduler=partial(StepLR, step_size=1))
    trainer.fit(module, ClipLoader(clips, batch_size=4))
    assert trainer.global_step == module.engine.batches_done == 7
    assert [config.scheduler.last_epoch for config in trainer.lr_scheduler_configs] == [7, 7]


@pytest.mark.filterwarnings("ignore:Using ModelCheckpoint with manual optimization")
def test_builtin_callbacks_are_supported(tmp_path):
    step_checkpoint = callbacks.ModelCheckpoint(
        tmp_path / "steps", "{step}", every_n_train_steps=2, save_top_k=-1
    )
    best_checkpoint = callbacks.ModelCheckpoint(tmp_path / "best", monitor="val/frame/mae")
    early_stopping = callbacks.EarlyStopping("val/loss", min_delta=1e9, patience=1)
    lr_monitor = callbacks.LearningRateMonitor("step")
    trainer = make_trainer(
        max_epochs=9,
        callbacks=[step_checkpoint, best_checkpoint, early_stopping, lr_monitor, callbacks.WeightAveraging()],
        logger=CSVLogger(tmp_path),
        log_every_n_steps=1,
    )
    trainer.fit(make_module(), make_loader(), make_loader(seed=1))
    assert sorted(path.stem for path in (tmp_path / "steps").iterdir()) == ["step=2", "step=4", "step=6"]
    assert torch.load(best_checkpoint.best_model_path, weights_only=True)["hierloss"]["format"] == 1
    assert trainer.current_epoch == 2
    assert list(lr_monitor.lrs.values()) == [[0.02] * 6] * 2


def test_logged_losses_match_loop_losses(tmp_path):
    loop = hl.Loop(make_model(), partial(torch.optim.AdamW, lr=0.02), make_levels())
    expected = [float(loop.step(batch)["clip"]) for batch in make_loader(16)]
    trainer = make_trainer(logger=CSVLogger(tmp_path, version=0), log_every_n_steps=2)
    trainer.fit(make_module(), make_loader(16))
    with open(tmp_path / "lightning_logs/version_0/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    losses_by_step = {
        int(row["step"]): float(row["train/clip/loss_step"]) for row in rows if row["train/clip/loss_step"]
    }
    assert losses_by_step == pytest.approx({1: expected[1], 3: expected[3]})
    assert float(rows[-1]["train/clip/loss"]) == pytest.approx(sum(expected) / 4)
    assert float(trainer.callback_metrics["train/clip/loss"]) == pytest.approx(sum(expected) / 4)


@pytest.mark.parametrize("memory_budget", [None, 1])
def test_on_before_optimizer_step_is_called_once_per_step(memory_budget):
    class StepCounter(pl.Callback):
        step_count = 0

        def on_before_optimizer_step(self, trainer, module, optimizer):
            assert module.model[0].weight.grad is not None
            self.step_count += 1

    batch = hl.Clips(torch.randn(2, 5, 3), {"frame": torch.randn(2, 5), "clip": torch.randn(2)})
    counter = StepCounter()
    module = make_module("snapshot", memory_budget=memory_budget)
    for _ in range(2):
        make_trainer(callbacks=[counter]).fit(module, DataLoader([batch], batch_size=None))
    assert counter.step_count == 2 * (5 + 1)


def test_metrics_are_averaged_over_rows():
    module = make_module(weight=0.25)
    clips = make_clips(7)
    with torch.no_grad():
        outputs = [module.model(clip["frames"])[:, 0] for clip in clips]
    pairs = list(zip(outputs, clips, strict=True))
    frame_errors = torch.cat(
        [(output - clip["targets"]["frame"])[clip["labelled"]["frame"]] for output, clip in pairs]
    )
    clip_errors = torch.stack([output.sum() - clip["targets"]["clip"] for output, clip in pairs])
    expected = {
        "frame/loss": frame_errors.square().mean(),
        "frame/mae": frame_errors.abs().mean(),
        "clip/loss": clip_errors.square().mean(),
        "clip/mae": clip_errors.abs().mean(),
        "loss": frame_errors.square().mean() + 0.25 * clip_errors.square().mean(),
    }
    trainer = make_trainer()
    for stage, evaluate in {"val": trainer.validate, "test": trainer.test}.items():
        (metrics,) = evaluate(module, ClipLoader(clips, batch_size=3), verbose=False)
        assert metrics == pytest.approx(
            {f"{stage}/{key}": float(value) for key, value in expected.items()}, rel=1e-5
        )


def test_total_loss_excludes_level_with_scheduled_weight():
    (metrics,) = make_trainer().validate(
        make_module(weight=lambda step: step / 100), make_loader(), verbose=False
    )
    assert metrics["val/loss"] == metrics["val/frame/loss"]


def test_each_validation_loader_has_separate_metrics():
    trainer = make_trainer()
    module = make_module()
    combined = trainer.validate(module, [make_loader(seed=1), make_loader(seed=2)], verbose=False)[0]
    for index, seed in enumerate((1, 2)):
        (separate,) = trainer.validate(module, make_loader(seed=seed), verbose=False)
        assert combined[f"val/clip/mae/dataloader_idx_{index}"] == separate["val/clip/mae"]


def test_per_class_metric_is_logged_by_class():
    level = hl.Level("frame", F.cross_entropy, metrics={"recall": MulticlassRecall(2, average=None)})
    model = nn.Linear(2, 2, bias=False)
    nn.init.eye_(model.weight)
    batch = hl.Clips(torch.tensor([[[1.0, 0], [1, 0], [0, 1]]]), {"frame": torch.tensor([[0, 1, 1]])})
    module = hl.HierLossModule(model, partial(torch.optim.SGD, lr=0.1), [level])
    (metrics,) = make_trainer().test(module, DataLoader([batch], batch_size=None), verbose=False)
    assert (metrics["test/frame/recall/0"], metrics["test/frame/recall/1"]) == (1.0, 0.5)


def test_predict_does_not_require_targets():
    clips = [{"frames": clip["frames"], "targets": {}} for clip in make_clips(5)]
    module = make_module(dropout=0.5)
    batches = make_trainer().predict(module, DataLoader(clips, batch_size=2, collate_fn=hl.collate))
    expected = torch.stack([module.model.eval()(clip["frames"]).sum(0) for clip in clips])
    torch.testing.assert_close(torch.cat([batch["clip"] for batch in batches]), expected)


def test_validation_preserves_eval_mode_of_batch_norm():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4).eval(), nn.Linear(4, 1))
    module = hl.HierLossModule(model, partial(torch.optim.SGD, lr=0.01), make_levels())
    make_trainer(max_epochs=2).fit(module, make_loader(), make_loader(seed=1))
    assert model[0].training and not model[1].training and model[1].num_batches_tracked == 0


def test_epoch_end_flushes_accumulated_gradients():
    loop = hl.Loop(make_model(), partial(torch.optim.AdamW, lr=0.02), make_levels(), "joint", accumulate=2)
    for _ in range(2):
        for batch in make_loader():
            loop.step(batch)
        loop.flush()
    module = make_module("joint", accumulate=2)
    make_trainer(max_epochs=2).fit(module, make_loader())
    problems.assert_same(
        flatten_parameters(module), flatten_parameters(loop.model), 0 if problems.DEVICE == "cpu" else 1e-6
    )


def test_level_without_labels_warns():
    levels = [*make_levels(), hl.Level("unlabelled", F.mse_loss, aggregate="sum", span=2)]
    with pytest.warns(UserWarning, match="'unlabelled' had no label"):
        make_trainer().fit(
            hl.HierLossModule(make_model(), partial(torch.optim.SGD, lr=0.01), levels), make_loader()
        )


def test_trained_module_is_picklable():
    module = make_module()
    make_trainer().fit(module, make_loader(), make_loader())
    restored = pickle.loads(pickle.dumps(module))
    assert restored.engine.model is restored.model
    assert torch.equal(flatten_parameters(restored), flatten_parameters(module))


@pytest.mark.parametrize(
    ("make_options", "message"),
    [
        (lambda: {"gradient_clip_val": 1.0}, "max_grad_norm"),
        (lambda: {"accumulate_grad_batches": 2}, "policy='joint'"),
        (lambda: {"strategy": "ddp", "sync_batchnorm": True}, "plain BatchNorm"),
        (lambda: {"strategy": DDPStrategy(static_graph=True)}, "static_graph"),
        (lambda: {"strategy": DDPStrategy(ddp_comm_hook=print)}, "would be ignored"),
        (lambda: {"strategy": ModelParallelStrategy()}, "got ModelParallelStrategy"),
        (lambda: {"callbacks": [callbacks.ModelCheckpoint(train_time_interval=timedelta(1))]}, "Checkpoints"),
        (lambda: {"callbacks": [callbacks.ModelCheckpoint(save_on_exception=True)]}, "middle of a clip"),
        (lambda: {"callbacks": [callbacks.StochasticWeightAveraging(0.1)]}, "WeightAveraging instead"),
    ],
)
def test_unsupported_settings_raise_before_first_step(make_options, message):
    module = make_module()
    initial_weights = flatten_parameters(module)
    with pytest.raises(InputError, match=message):
        make_trainer(**make_options()).fit(module, make_loader())
    assert torch.equal(flatten_parameters(module), initial_weights)


def test_default_collate_error_names_collate_fn():
    with pytest.raises(InputError, match=r"collate_fn=hierloss\.collate"):
        make_trainer().fit(make_module(), DataLoader(make_clips(2), batch_size=1))


def test_stale_derived_tensor_raises():
    class StaleScaleModel(nn.Linear):
        def __init__(self):
            super().__init__(3, 1)
            self.scale = self.bias.exp()

        def forward(self, frames):
            return super().forward(frames) * self.scale

    with pytest.raises(InputError, match="scale"):
        hl.HierLossModule(StaleScaleModel(), partial(torch.optim.SGD, lr=0.1), make_levels())
