"""Combiners, learned weights, the teacher and mixed batches, from the command line."""

from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.image import imread

import hierloss as hl
from hierloss.training.run_record import read_run_checkpoint
from tests.cli.helpers import DIGITS, QUIET, SUMS, load_saved_weights, read_metrics
from tests.data.helpers import add_daily_totals, build_hourly_table, write_table
from tests.data.test_arrays import write_clips

COMBINERS = [file.stem for file in Path(__file__).parents[2].glob("configs/combine/*") if file.stem != "sum"]


def read_history(directory):
    return read_run_checkpoint(Path(directory, "checkpoints", "last.ckpt"))["run"]["history"]


@pytest.mark.parametrize("name", COMBINERS)
def test_combiner_trains_and_run_loads_without_torchjd(train, monkeypatch, name):
    train(*SUMS, "policy=joint", "hydra.run.dir=sum")
    train(*SUMS, "policy=joint", f"combine={name}", "hydra.run.dir=run")
    assert read_metrics("run") != read_metrics("sum")
    monkeypatch.setattr("hierloss.training.factories.find_spec", lambda name: None)
    hl.load_run("run")
    assert "pip install 'torchjd" in train(*SUMS, f"combine={name}", fails=True)


def test_gradient_comparison_is_plotted_and_leaves_weights_unchanged(train):
    overrides = [
        *DIGITS,
        "trainer.max_epochs=3",
        "model.dropout=0.2",
        "consistency=2",
        "levels.frame.weight=learned",
    ]
    train(*overrides, "hydra.run.dir=plain")
    train(*overrides, "compare_gradients_every=1", "plots=true", "hydra.run.dir=run")
    torch.testing.assert_close(load_saved_weights("run"), load_saved_weights("plain"), rtol=0, atol=0)
    first, *_, last = read_history("run")
    assert first["train/consistency/weight"] < last["train/consistency/weight"] == 2
    assert last["train/frame/weight"] != 1 and abs(last["train/frame/cosine/clip"]) <= 1
    assert imread("run/plots/balance.png").shape[1] > 1000


@pytest.mark.parametrize("source", ["user", "table", "totals", "bags", "gru"])
def test_consistency_trains_on_every_source(train, tmp_path, source):
    table = add_daily_totals(build_hourly_table(20)).with_columns(flag=np.arange(120) // 6 % 2)
    files = ["data=table", f"data.path={write_table(tmp_path, table)}", "data.clip=date", "baselines=false"]
    overrides = {
        "user": SUMS,
        "gru": [*DIGITS, "model=gru"],
        "table": [*files, "data.target=count", "data.exclude=[total]"],
        "totals": [*files, "data.coarse.clip.column=total", "data.exclude=[count]"],
        "bags": [*files, "data.coarse.clip.column=flag"],
    }[source]
    train(*overrides, *QUIET, "trainer.max_epochs=2", "consistency=1", "hydra.run.dir=run")
    assert read_history("run")[-1]["train/consistency/loss"] > 0
    if "data=table" in overrides:
        assert "consistency" not in hl.load_run("run").predict(table)


def test_use_teacher_loads_and_predicts_with_ema_weights(train, tmp_path):
    path = write_clips(tmp_path / "clips")
    overrides = ["data=arrays", f"data.path={path}", "data.target=classes", "trainer.max_epochs=3", *QUIET]
    train(*overrides, "data.task=multiclass", "use_teacher=true", "ema=0.9", "hydra.run.dir=run")
    weights = load_saved_weights("run", "best")
    model = hl.load_model("run")
    for name, value in model.named_parameters():
        assert torch.equal(value, weights[f"teacher.{name}"]) and not torch.equal(
            value, weights[f"model.{name}"]
        )
    raw = torch.from_numpy(np.load(f"{path}/clip0.npz")["frames"])
    run = hl.load_run("run")
    torch.testing.assert_close(run.module(hl.Clips(raw[None]))["frame"][0], model(raw))
    actual = run.predict(raw.numpy())["frame"].select("p_0", "p_1", "p_2")
    np.testing.assert_allclose(actual, model(raw).softmax(1).detach(), rtol=1e-5)


@pytest.mark.parametrize(("monitor", "mode"), [("val/frame/error", "min"), ("val/frame/accuracy", "max")])
def test_plateau_scheduler_uses_monitor_and_mode(train, monitor, mode):
    train(*DIGITS, "scheduler=plateau", f"monitor={monitor}", f"mode={mode}", "hydra.run.dir=run")
    state = read_run_checkpoint(Path("run/checkpoints/last.ckpt"))["lr_schedulers"][0]
    assert (state["mode"], state["best"]) == (mode, pytest.approx(read_history("run")[0][monitor]))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("consistency=-1", "consistency must be a weight"),
        ("consistency=much", "consistency must be a weight"),
        ("ema=1", "ema must be from 0 to below 1"),
        ("use_teacher=maybe", "use_teacher must be"),
        ("loader.mix={strong:1,unlabelled:1}", "'unlabelled' clips, but the dataset has none"),
        ("loader.mix=3", "mix must be a mapping"),
    ],
)
def test_invalid_setting_is_named_in_error(train, setting, message):
    assert message in train(*DIGITS, setting, fails=True)
