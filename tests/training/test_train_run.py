"""`train_run` trains what the command trains, accepts Python objects, and leaves the process unchanged."""

import logging
import os
import random
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import hydra
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import torch.nn.functional as F
from polars.testing import assert_frame_equal
from torch import nn

import hierloss as hl
from hierloss.data.arrays import ArrayData
from hierloss.data.digits import Digits
from hierloss.data.media import AudioData, VideoData
from hierloss.data.table import TableData
from tests.cli.conftest import train  # noqa: F401
from tests.cli.helpers import load_saved_weights
from tests.cli.user_configs.user_components import Folded, Sums

SHORT_RUN = {"trainer": {"max_epochs": 2, "accelerator": "cpu"}, "plots": False, "baselines": False}
SHORT_COMMAND = ["trainer.max_epochs=2", "trainer.accelerator=cpu", "plots=false", "baselines=false"]
TOTAL_LEVELS = {"frame": {"loss": F.mse_loss}, "clip": {"loss": F.mse_loss, "aggregate": "sum"}}
#: A function that constructs the data, and the command's options for the same data.
SOURCES = {
    "table": (
        lambda: TableData(
            "hours.csv", "day", "cars", coarse={"clip": {"column": "total"}}, labelled_share=0.3
        ),
        "data=table data.path=hours.csv data.clip=day data.target=cars data.coarse.clip.column=total "
        "data.labelled_share=0.3",
    ),
    "arrays": (lambda: ArrayData(Path("clips"), "level"), "data=arrays data.path=clips data.target=level"),
    "audio": (
        lambda: AudioData("wavs", events="strong.tsv"),
        "data=audio data.path=wavs data.events=strong.tsv",
    ),
    "video": (
        lambda: VideoData("videos", target="count", target_path="counts.csv", task="count"),
        "data=video data.path=videos data.target=count data.target_path=counts.csv data.task=count",
    ),
    "digits": (lambda: Digits(clips=24), "data.clips=24"),
}


@pytest.fixture(autouse=True)
def _data_files(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parents[1] / "cli/stored_runs/format_2.zip", tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("source", SOURCES)
def test_weights_and_files_equal_those_of_the_command(train, source):  # noqa: F811
    create_data, options = SOURCES[source]
    run = hl.train_run(create_data(), seed=3, output_directory="python", **SHORT_RUN)
    train(*options.split(), *SHORT_COMMAND, "seed=3", "hydra.run.dir=command")
    torch.testing.assert_close(load_saved_weights("python"), load_saved_weights("command"), rtol=0, atol=0)
    assert sorted(os.listdir("python")) == sorted(os.listdir("command"))
    assert run.config == hl.load_run("command").config | {"import_paths": run.config["import_paths"]}
    assert run.metrics == hl.load_run("command").metrics
    train("resume=python", "trainer.max_epochs=3")


@pytest.mark.parametrize("read_csv", [pl.read_csv, pd.read_csv])
def test_data_frames_give_the_predictions_of_files(train, read_csv):  # noqa: F811
    hours = pl.read_csv("hours.csv")
    hours.select("day", "total").unique().write_csv("days.csv")
    hours.drop("total").write_csv("hours.csv")
    options = "data=table data.path=hours.csv data.clip=day data.target=cars"
    totals = "data.coarse.clip.path=days.csv data.coarse.clip.column=total"
    train(*options.split(), *totals.split(), *SHORT_COMMAND, "hydra.run.dir=command")
    coarse = {"clip": {"path": read_csv("days.csv"), "column": "total"}}
    data = TableData(read_csv("hours.csv"), clip="day", target="cars", coarse=coarse)
    run = hl.train_run(data, output_directory="python", **SHORT_RUN)
    expected = hl.load_run("command").predict("hours.csv", totals="days.csv")["frame"]
    for python_run in (run, hl.load_run("python")):
        actual = python_run.predict(read_csv("hours.csv"), totals=read_csv("days.csv"))["frame"]
        assert_frame_equal(actual, expected)
    hl.train_run(data, resume="python", trainer={"max_epochs": 3})


def test_model_instance_receives_weights_and_is_needed_to_load():
    model = nn.Linear(3, 1)
    optimizer = partial(torch.optim.Adam, lr=0.1)
    settings = SHORT_RUN | {"trainer": {"max_epochs": 20}, "levels": TOTAL_LEVELS, "optimizer": optimizer}
    run = hl.train_run(Sums(40), model=model, output_directory="run", **settings)
    torch.testing.assert_close(model.weight, torch.ones(1, 3), rtol=0, atol=0.05)
    assert run.config["optimizer"] == {"_target_": "torch.optim.adam.Adam", "lr": 0.1}
    with pytest.raises(hl.InputError, match=r"model is <in memory: Linear>.*Pass model="):
        hl.load_model("run")
    assert torch.equal(hl.load_model("run", model=nn.Linear(3, 1)).weight, model.weight)
    loaded = hl.load_run("run", model=nn.Linear(3, 1), levels=TOTAL_LEVELS)
    assert_frame_equal(loaded.predict(Sums(4))["clip"], run.predict(Sums(4))["clip"])


def test_clip_data_with_local_model_class_resumes_exactly():
    class LocalModel(nn.Linear):
        def __init__(self, frame_shape):
            super().__init__(frame_shape[0], 1)

    data = hl.ClipData(Sums(12), Sums(4), levels=TOTAL_LEVELS)
    settings = SHORT_RUN | {"model": LocalModel, "optimizer": "sgd", "augment": lambda batch: batch}
    hl.train_run(data, output_directory="complete", **settings)
    hl.train_run(data, output_directory="resumed", **settings | {"trainer": {"max_epochs": 1}})
    hl.train_run(data, resume="resumed", **settings)
    torch.testing.assert_close(load_saved_weights("resumed"), load_saved_weights("complete"), rtol=0, atol=0)
    with pytest.raises(hl.InputError, match="Pass data="):
        hl.load_run("resumed", model=LocalModel)


def test_two_ranks_equal_one():
    data = hl.ClipData([Sums()[index] for index in range(20)], levels=TOTAL_LEVELS)
    weights = []
    for device_count in (1, 2):
        torch.manual_seed(0)
        trainer = {"max_epochs": 2, "devices": device_count, "accelerator": "cpu", "precision": "64-true"}
        run = hl.train_run(data, model=nn.Linear(3, 1), **SHORT_RUN | {"trainer": trainer})
        weights.append(load_saved_weights(run.directory))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-9)


def test_cross_validation_returns_every_fold():
    Path("scale.txt").write_text("2")
    result = hl.train_run(Folded("scale.txt"), model=nn.Linear(3, 1), **SHORT_RUN)
    losses = [run.metrics["test/loss"] for run in result.runs]
    assert len(set(losses)) == 3
    assert result.metrics["test/loss"] == pytest.approx(np.mean(losses))


def capture_process_state():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
        dict(os.environ),
        list(sys.path),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        torch.are_deterministic_algorithms_enabled(),
        [(logger.level, list(logger.handlers)) for logger in map(logging.getLogger, ["", "hierloss"])],
        hydra.compose("predict").checkpoint,
    )


def test_process_state_is_preserved_and_progress_is_printed(capsys):
    data = Digits(clips=24)
    with hydra.initialize_config_module("hierloss.configs", version_base="1.3"):
        expected = capture_process_state()
        hl.train_run(data, trainer={"max_epochs": 2, "deterministic": True})
        assert capture_process_state() == expected
    assert "Epoch 2/2" in capsys.readouterr().out


def test_interrupt_saves_and_raises_keyboard_interrupt():
    def send_sigint(batch):
        signal.raise_signal(signal.SIGINT)
        return batch

    with pytest.raises(KeyboardInterrupt):
        hl.train_run(Digits(clips=24), augment=send_sigint, output_directory="run", **SHORT_RUN)
    assert load_saved_weights("run")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": "hours.csv"}, "data must be a ClipData"),
        ({"data": pl.DataFrame({"count": [1]})}, "data must be a ClipData"),
        ({"sead": 1}, "Did you mean 'seed'"),
        ({"policy": "fresh"}, "snapshot"),
        ({"trainer": {"max_epoch": 1}}, "max_epoch"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "got a SGD instance"),
        ({"overrides": ["data.clips=3"]}, "data's constructor"),
        ({"overrides": "seed=1"}, "list of strings"),
        ({"output_directory": "digits"}, "already holds results"),
        ({"resume": "digits", "output_directory": "other"}, "not both"),
    ],
)
def test_invalid_argument_raises(arguments, message):
    with pytest.raises(hl.InputError, match=message):
        hl.train_run(**{"data": Digits(clips=24)} | arguments)
