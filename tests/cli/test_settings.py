"""Every config option runs, and an invalid setting prints an error message."""

import os
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import yaml

from hierloss.cli.loading import load_run
from hierloss.training.launch import launch_job
from hierloss.training.schedulers import create_cosine_scheduler
from tests.cli.helpers import DIGITS, QUIET, SUMS, read_metrics

SCHEDULER = "+scheduler._target_=torch.optim.lr_scheduler."


OPTIONS = [
    f"{group}={option.name.removesuffix('.yaml')}"
    for group in ("policy", "model", "optimizer", "scheduler", "trainer", "logger", "callbacks")
    for option in sorted(files("hierloss.configs").joinpath(group).iterdir(), key=str)
    if option.name != "timm.yaml"  # It would download weights.
]


@pytest.mark.parametrize(
    "option", [*OPTIONS, "trainer.precision=bf16-mixed", "trainer.precision=16-mixed", "memory_budget=1"]
)
def test_every_option_runs(train, option):
    if option == "trainer=gpu" and not torch.cuda.is_available():
        assert "not available" in train(option, *DIGITS, fails=True)
    elif option == "logger=tensorboard" and not (find_spec("tensorboard") or find_spec("tensorboardX")):
        assert "tensorboard" in train(option, *DIGITS, fails=True)
    elif option == "model=crnn":
        assert "CRNN needs frames of shape (bands,)" in train(option, *DIGITS, fails=True)
    else:
        train(option, *DIGITS, "hydra.run.dir=run")
        assert 0 < read_metrics("run")["test/frame/error"] <= 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("policy=fresh", "snapshot"),
        ("strategy=deepspeed", "ddp_spawn"),
        ("+trainer.strategy=dp", "config group"),
        ("trainer.max_epoch=1", "max_epoch"),
        ("+max_grad_nrom=1", "Did you mean 'max_grad_norm'"),
        ("+trainer.epochs=1", "unexpected keyword argument 'epochs'"),
        ("+optimizer.betta=1", "Could not build optimizer"),
        ("+trainer.gradient_clip_val=1", "max_grad_norm"),
        ("trainer.devices=0", "trainer.devices must be"),
        ("trainer.num_nodes=2", "MASTER_ADDR"),
        ("+levels.day.weight=1", "Unknown level 'day'. The data's levels are: frame, clip"),
        ("+levels.clip.wieght=1", "wieght"),
        ("+levels.clip.loss=nothing", "torch.nn.functional"),
        ("levels.clip.aggregate=total", "total"),
        ("model._target_=nowhere.Net", "nowhere"),
        ("model.hidden=64", "model.hidden must be a list of integers"),
        ("scheduler=step scheduler.step_size=abc", "scheduler.step_size must be an integer, got 'abc'"),
        ("scheduler=step scheduler.step_size=0", "scheduler.step_size must be above 0"),
        ("scheduler=step scheduler.gamma=null", "scheduler.gamma must be a number"),
        ("scheduler=cosine trainer.max_epochs=-1", "cosine needs the run's length"),
        ("scheduler=null", "scheduler must name an option, such as cosine, none, plateau, step"),
        (f"{SCHEDULER}MultiStepLR +scheduler.milestones=abc", "milestones must be a list of integers"),
        (f"{SCHEDULER}OneCycleLR +scheduler.max_lr=0.1 +scheduler.total_steps=1", "scheduler"),
        ("hydra.run.dir=/dev/null/run", "Could not write to"),
        ("hydra.mode=MULTIRUN hydra.sweep.dir=/dev/null/sweep", "Could not write to"),
        ("optimizer.fused=no", "optimizer.fused must be true or false"),
        ("+optimizer.betas=[0.9,x]", "optimizer.betas must be a list of numbers"),
        ("+optimizer.foreach=true", "Could not build optimizer"),
        ("model=conv model.channels=[8,0]", "model.channels must be above 0"),
        ("model=attention model.heads=2.0", "heads must be a positive integer"),
        ("+loader.pin_memory=no", "loader.pin_memory must be true or false"),
        ("callbacks=early_stopping callbacks.early_stopping.patience=x", "patience must be an integer"),
        ("levels=abc", "levels must be a mapping"),
        ("import_paths=src", "import_paths must be a list"),
        *(
            (f"trainer.max_time={time}", "above zero")
            for time in ("00:00:00:00", "01:30:00", 60, "{hours:0}")
        ),
        ("+model.outputs=11", "clip"),
        ("accumulate=2", "joint"),
        ("monitor=val/frame/accuracy", "mode=max"),
        ("seed=x", "seed must be"),
        ("fold=1", "fold must be"),
        ("optimizer.lr=1e30", "finite"),
        ("resume=nowhere", "not a run directory"),
        ("trainer.max_epochs=0", "trainer.max_epochs must be a positive integer"),
        ("trainer.max_steps=many", "trainer.max_steps must be a positive integer"),
        ("trainer.limit_train_batches=0.1", "leaves none of the 2 batches"),
        ("trainer.val_check_interval=3 trainer.check_val_every_n_epoch=1", "more than an epoch's 2 batches"),
        ("~optimizer", "needs optimizer"),
        ("loader=4", "loader must be a mapping"),
        ("plots=no", "plots must be true or false"),
        ("monitor=1", "monitor must name"),
        ("split.test=0.3", "split has no effect on Digits"),
        ("levels={frame:{weight:0},clip:{weight:0}}", "nothing would be learned"),
    ],
)
def test_invalid_setting_prints_message_without_traceback(train, override, message):
    output = train(*DIGITS, *override.split(), fails=True)
    assert message in output and "Traceback" not in output
    assert not list(Path().rglob("*.ckpt"))


def test_settings_incompatible_with_split_raise(train):
    assert "split.method cannot be" in train(*SUMS, "+split.method=folds", fails=True)
    for setting in ("callbacks=early_stopping", "monitor=val/loss"):
        assert "no validation clips" in train(*SUMS, "split.val=0", setting, fails=True)


def test_auto_devices_on_cpu_is_one_process_despite_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert (
        launch_job({"trainer": {"accelerator": "cpu", "devices": "auto"}, "strategy": "auto"}, os.getpid)
        == os.getpid()
    )


@pytest.mark.parametrize("name", ["${z}", "cost ${in 100%"])
def test_interpolation_syntax_in_column_name_is_literal(train, name):
    rows = [f"{day},{hour},{(day * hour) % 7 + 0.5}" for day in range(12) for hour in range(4)]
    Path("hours.csv").write_text("\n".join([f"day,hour,{name}", *rows]))
    target = "data.target='{}'".format(name.replace("${", "\\${"))
    overrides = ["data=table", "data.path=hours.csv", "data.clip=day", target, *QUIET]
    train(*overrides, "trainer.max_epochs=1", "hydra.run.dir=run")
    train(*overrides, "trainer.max_epochs=2", "resume=run")
    assert load_run("run").config["data"]["target"] == name


def test_paths_are_relative_to_data_dir(train):
    Path("hours.csv").touch()
    Path("directory").mkdir()
    for name, overrides in {"without": [], "with": ["+data.dir=directory"]}.items():
        # Sums accepts neither argument.
        train(*SUMS, "+data.path=hours.csv", *overrides, f"hydra.run.dir={name}", fails=True)
    saved = {
        name: yaml.safe_load(Path(name, "config.yaml").read_text())["data"] for name in ("without", "with")
    }
    assert saved["without"]["path"] == str(Path("hours.csv").absolute())
    assert (saved["with"]["dir"], saved["with"]["path"]) == (str(Path("directory").absolute()), "hours.csv")


def test_cosine_scheduler_warms_up_and_decays_to_floor():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    scheduler = create_cosine_scheduler(optimizer, total_batches=6, warmup_batches=2, floor=0.5)
    rates = []
    for _ in range(8):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert [rates[batch] for batch in (0, 1, 2, 4, 6, 7)] == pytest.approx([1, 2, 2, 1.5, 1, 1])
