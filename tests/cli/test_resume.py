"""Resuming a run, and rejecting an incompatible resume."""

import shutil
import statistics
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from hierloss.cli.loading import load_model, load_run
from hierloss.errors import InputError
from tests.cli.helpers import (
    DIGITS,
    QUIET,
    SUMS,
    USER_CONFIGS,
    load_saved_weights,
    read_file_contents,
    read_metrics,
)
from tests.lightning.helpers import corrupt_checkpoint


def test_new_run_does_not_modify_existing_run_directory(train):
    # A run without results leaves the directory usable.
    train(*SUMS, "+model.typo=1", "hydra.run.dir=run", fails=True)
    train(*SUMS, "hydra.run.dir=run")
    previous = read_file_contents("run")
    assert "already holds results" in train(*SUMS, "seed=1", "hydra.run.dir=run", fails=True)
    assert read_file_contents("run") == previous
    with FileLock("busy/.lock"):
        assert "still using" in train(*SUMS, "hydra.run.dir=busy", fails=True)


def test_resume_needs_only_directory_and_can_add_epochs(train, monkeypatch, tmp_path):
    overrides = [*DIGITS, "model.dropout=0.2", "policy=snapshot", "seed=3"]
    train(*overrides, "trainer.max_epochs=3", "hydra.run.dir=uninterrupted")
    train(*overrides, "hydra.run.dir=resumed")
    train(*overrides, "trainer.max_epochs=2", "resume=resumed")  # A job queue repeats the first command.
    monkeypatch.chdir("uninterrupted")
    train("resume=../resumed", "trainer.max_epochs=3")
    monkeypatch.chdir(tmp_path)
    train("resume=resumed")
    for name in ("last", "best"):
        torch.testing.assert_close(
            load_saved_weights("resumed", name), load_saved_weights("uninterrupted", name), rtol=0, atol=0
        )
    assert read_metrics("resumed") == read_metrics("uninterrupted")
    assert not list(Path("runs").iterdir())


def test_gpu_run_resumes_on_cpu_with_its_settings(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        train(*SUMS, "trainer.max_time=00:01:00:00", "trainer.log_every_n_steps=3", "hydra.run.dir=run")
    assert b"cuda:0" in Path("run/checkpoints/last.ckpt").read_bytes()
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("accelerator: auto", "accelerator: cuda"))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    assert "trainer.accelerator=cpu" in train("resume=run", fails=True)
    previous = load_run("run").config["trainer"]
    train("resume=run", "trainer=cpu", "trainer.max_epochs=3")
    assert load_run("run").config["trainer"] == previous | {"accelerator": "cpu", "max_epochs": 3}


def test_incompatible_resume_modifies_no_file(train):
    train(*SUMS, "hydra.run.dir=run")
    train(*SUMS, "seed=1", "hydra.run.dir=other")
    config = Path("run/config.yaml")
    last = Path("run/checkpoints/last.ckpt")

    def resume_with_error(*overrides):
        previous = read_file_contents("run")
        output = train("resume=run", *overrides, fails=True)
        assert read_file_contents("run") == previous and "Traceback" not in output
        return output

    assert "optimizer.lr: 0.05 -> 0.1" in resume_with_error("optimizer.lr=0.1")
    assert "policy: recompute -> joint" in resume_with_error("policy=joint")
    assert "at least the 2 already begun" in resume_with_error("trainer.max_epochs=1")
    text = config.read_text()
    config.write_text(text.replace("batch_size: 5", "batch_size: 6"))
    assert "loader.batch_size: 5 -> 6" in resume_with_error()
    config.write_text(text)
    corrupt_checkpoint(last)
    assert "corrupt" in resume_with_error()
    with pytest.raises(InputError, match="corrupt"):
        load_model("run", checkpoint="last")
    shutil.copy("other/checkpoints/last.ckpt", last)
    assert "seed: 1 -> 0" in resume_with_error()
    last.write_bytes(last.read_bytes()[:2000])
    assert "truncated" in resume_with_error()
    last.unlink()
    assert "no checkpoint at" in resume_with_error()


def test_run_killed_between_first_two_checkpoints_resumes(train):
    train(*DIGITS, "model.dropout=0.2", "trainer.max_epochs=2", "hydra.run.dir=uninterrupted")
    train(*DIGITS, "model.dropout=0.2", "hydra.run.dir=resumed")
    for name in ("metrics.json", "checkpoints/last.ckpt"):
        Path("resumed", name).unlink()
    train("resume=resumed", "trainer.max_epochs=2")
    torch.testing.assert_close(
        load_saved_weights("resumed"), load_saved_weights("uninterrupted"), rtol=0, atol=0
    )


def test_cross_validation_trains_and_resumes_all_folds(train):
    Path("scale.txt").write_text("2")
    overrides = [*USER_CONFIGS, "data=folded", "model=net", "trainer.max_epochs=1", *QUIET]
    assert "Add data.path=" in train(*overrides, fails=True)
    assert "+/-" in train(*overrides, "data.path=scale.txt", "hydra.run.dir=cv")
    losses = [read_metrics(f"cv/fold_0{index}")["test/frame/loss"] for index in range(3)]
    assert len(set(losses)) == 3 and read_metrics("cv")["test/frame/loss"] == pytest.approx(
        statistics.mean(losses)
    )
    assert load_run("cv/fold_01").data_state == {"scale": 2.0}
    with pytest.raises(InputError, match="fold_00"):
        load_model("cv")

    previous = read_metrics("cv")
    shutil.rmtree("cv/fold_02")
    train("resume=cv")
    assert read_metrics("cv") == previous
    Path("scale.txt").write_text("3")
    assert "data has changed" in train("resume=cv", fails=True)


def test_resume_accepts_only_equivalent_encoding(train):
    rows = [f"{day},{'süd' if hour else 'nord'},{hour + 0.5}" for day in range(12) for hour in range(4)]
    Path("hours.csv").write_text("\n".join(["day,side,flow", *rows]), encoding="utf-8")
    table = ["data=table", "data.path=hours.csv", "data.clip=day", "data.target=flow"]
    train(*table, "trainer.max_epochs=1", "hydra.run.dir=run", *QUIET)
    resume_overrides = ["resume=run", "trainer.max_epochs=2"]
    assert "data has changed" in train(*resume_overrides, "++data.encoding=cp1252", fails=True)
    assert "Run directory" in train(*resume_overrides, "++data.encoding=utf-8")
