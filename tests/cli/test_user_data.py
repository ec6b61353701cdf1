"""Prediction with a run on a user-defined data set, and splitting of such data by group."""

from pathlib import Path

import polars as pl
import pytest
import torch

import hierloss as hl
from hierloss.cli import predict
from hierloss.data.splits import SplitData
from tests.cli.helpers import SUMS


def test_command_predicts_with_replaced_data_set_arguments(train, monkeypatch):
    train(*SUMS, "hydra.run.dir=run")
    monkeypatch.setattr("sys.argv", ["predict", "run=run", "+data.size=3", "output=out"])
    predict.main()
    frames, clips = (pl.read_csv(f"out/{name}.csv") for name in ("frame", "clip"))
    assert frames["clip"].to_list() == [0] * 2 + [1] * 3 + [2] * 4 and frames["frame"].max() == 3
    expected = hl.load_model("run")(torch.randn(4, 3, generator=torch.Generator().manual_seed(2)))[:, 0]
    torch.testing.assert_close(frames["predicted"].tail(4).to_torch().float(), expected)
    assert clips["predicted"][2] == pytest.approx(expected.sum().item(), abs=1e-5)

    tables = hl.load_run("run").predict([{"frames": torch.ones(2, 3), "name": "a.wav"}])
    assert tables["frame"]["clip"].to_list() == ["a.wav"] * 2


def test_data_with_another_fitted_state_raises(train):
    Path("one.txt").write_text("1")
    Path("two.txt").write_text("2")
    train(*SUMS, "data=folded", "data.path=one.txt", "fold=0", "hydra.run.dir=run")
    assert len(hl.load_run("run").predict("one.txt")["clip"]) == 4
    with pytest.raises(hl.InputError, match="fits another state"):
        hl.load_run("run").predict("two.txt")


def test_split_does_not_divide_groups():
    class GroupedClips(list):
        groups = [f"camera {index % 7}" for index in range(35)]  # noqa: RUF012

    data = SplitData(GroupedClips([{"frames": torch.ones(1, 1)}] * 35), {"val": 0.3, "test": 0.3}, 0)
    assert [len(set(clips % 7)) for clips in data.parts.values()] == [3, 2, 2]
