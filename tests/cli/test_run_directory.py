"""A new run or sweep overwrites no file, and a resumed run keeps its split."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from hierloss.data.splits import SplitData
from hierloss.errors import InputError
from hierloss.training.run_directory import RunFile, check_no_results
from hierloss.training.split_check import check_fingerprint, fingerprint_split
from tests.cli.helpers import QUIET, SUMS, read_file_contents

TABLE_JOB = ["data=table", "data.path=rows.csv", "data.clip=day", "data.target=label", "trainer.max_epochs=1"]


def write_rows(labels):
    """Write two rows per day. The features are equal on all days, so no split changes the fitted scaling."""
    days = np.arange(len(labels)).repeat(2)
    columns = {"day": days, "x": [0.5, 1.5] * len(labels), "label": np.repeat(labels, 2)}
    pl.DataFrame(columns).write_csv("rows.csv")


def remove_split_fingerprints(run_directory):
    """Convert the checkpoints to those of format 2, which have no fingerprint."""
    for path in Path(run_directory).rglob("*.ckpt"):
        checkpoint = torch.load(path, weights_only=True)
        del checkpoint["run"]["split"]
        torch.save(checkpoint, path)


def test_every_output_of_a_sweep_is_protected(train):
    write_rows(np.linspace(0, 9, 12) + 0.25)
    folds = ["data.split.method=kfold", "data.split.folds=2", "baselines=false"]
    train("-m", *TABLE_JOB, *folds, "hydra.sweep.dir=sweep")
    paths = [path.relative_to("sweep") for path in read_file_contents("sweep") if path.name != ".lock"]
    assert {"splits.csv", "calibration.json", "curves.png", "multirun.yaml"} <= {path.name for path in paths}
    for index, path in enumerate(paths):
        user_file = Path(f"user_{index}", *(path.parts[1:] or path.parts))
        user_file.parent.mkdir(parents=True)
        user_file.write_text("user data")
        with pytest.raises(InputError, match=user_file.name):
            check_no_results(Path(f"user_{index}"))


@pytest.mark.parametrize("mode", [["hydra.run.dir=out"], ["hydra.mode=MULTIRUN", "hydra.sweep.dir=out"]])
@pytest.mark.parametrize("name", [RunFile.DETECTOR, RunFile.OVERRIDES, RunFile.SWEEP_CONFIG])
def test_user_file_is_not_overwritten(train, mode, name):
    Path("out").mkdir()
    Path("out", name).write_text("[1]")
    assert name in train(*SUMS, *mode, fails=True)
    assert read_file_contents("out") == {Path("out", name): b"[1]"}


def test_directory_with_unrelated_files_and_a_failed_run_is_usable(train):
    for name in ("notes.txt", "logs/slurm.out"):
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_text("user data")
    user_files = read_file_contents("out")
    assert "finite" in train(*SUMS, "optimizer.lr=1e30", "hydra.run.dir=out", fails=True)
    shutil.copytree("out", "copy")
    train(*SUMS, "hydra.run.dir=out")
    assert user_files.items() <= read_file_contents("out").items()

    Path("copy/splits.csv").write_text("user data")
    assert "splits.csv" in train(*SUMS, "hydra.run.dir=copy", fails=True)


@pytest.mark.parametrize("has_fingerprint", [True, False])
@pytest.mark.parametrize(
    "options",
    [["model=mlp"], ["data.split.test=0"], ["model=mlp", "data.split.method=kfold", "data.split.folds=2"]],
    ids=["test_split", "ensemble_folds", "cross_validation"],
)
def test_resume_that_would_change_the_split_is_rejected(train, options, has_fingerprint):
    labels = ["bird", "cat", "dog"] * 8
    write_rows(labels)
    train(*TABLE_JOB, *options, *QUIET, "baselines=false", "hydra.run.dir=run")
    if not has_fingerprint:
        remove_split_fingerprints("run")
    stored_files = read_file_contents("run")
    write_rows(["dog", *labels[1:]])
    assert "split is fixed" in train("resume=run", "trainer.max_epochs=2", fails=True)
    assert read_file_contents("run") == stored_files
    write_rows(labels)
    train("resume=run", "trainer.max_epochs=2")


def test_reordered_plain_data_set_is_rejected():
    clips = [{"frames": torch.full((2, 1), float(index))} for index in range(20)]
    stored, same, reordered = (
        fingerprint_split(SplitData(items, {}, 0)) for items in (clips, clips[:], clips[1:] + clips[:1])
    )
    check_fingerprint(same, stored, Path("last.ckpt"))
    with pytest.raises(InputError, match="other frames"):
        check_fingerprint(reordered, stored, Path("last.ckpt"))


def test_randomly_augmented_data_set_has_no_checksums():
    class Augmented(list):
        def __getitem__(self, index):
            return {"frames": torch.randn(2, 1)}

    assert fingerprint_split(SplitData(Augmented(range(20)), {}, 0))["checksums"] is None
