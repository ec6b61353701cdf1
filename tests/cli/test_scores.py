"""The scores and intervals that a run reports, against references computed from its data."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

import hierloss as hl
from hierloss.data.digits import Digits
from tests.cli.helpers import DIGITS, QUIET, read_metrics

TABLE_JOB = [
    "data=table",
    "data.path=rows.csv",
    "data.target=y",
    "baselines=false",
    "hydra.run.dir=run",
    *QUIET,
]


def make_noise_table(week_count):
    generator = np.random.default_rng(5)
    table = pl.DataFrame(generator.normal(size=(7 * week_count, 3)), ["a", "b", "c"], orient="row")
    return table.with_columns(week=np.arange(len(table)) // 7, y=generator.normal(50, 5, len(table)))


def test_default_job_reports_a_constant_baseline_and_label_counts(train):
    output = train(*DIGITS, "hydra.run.dir=run")
    data = Digits(clips=24)
    train_counts, test_counts = (
        torch.stack([clip["targets"]["clip"] for clip in clips]) for clips in (data.train, data.test)
    )
    expected_mae = float((test_counts - train_counts.median(0).values).abs().mean())
    assert read_metrics("run")["test/clip/constant_mae"] == pytest.approx(expected_mae)
    assert read_metrics("run")["test/clip/label_count"] == len(data.test)
    assert read_metrics("run")["test/frame/label_count"] == test_counts.sum()
    row = next(line for line in output.splitlines() if "test/clip/mae" in line)
    assert row.split()[2:] == [f"{expected_mae:.4g}", str(len(data.test))]


def test_noise_target_scores_near_constant_baseline(train):
    table = make_noise_table(200)
    table[:84].write_csv("rows.csv")
    train(*TABLE_JOB, "data.clip=week", "data.split.test=0", "trainer.max_epochs=100")
    errors = hl.load_run("run").predict(table[84:].drop("y"))["frame"]["predicted_y"] - table["y"][84:]
    assert errors.abs().mean() < 1.05 * (table["y"][84:] - table["y"][:84].median()).abs().mean()


def test_small_table_validates_on_every_label(train):
    table = make_noise_table(6).with_columns(y=pl.when(pl.int_range(42) % 7 == 0).then("y"))
    table.write_csv("rows.csv")
    job = [*TABLE_JOB, "data.clip=week", "data.split.test=0", "trainer.max_epochs=1"]
    train(*job)
    assert read_metrics("run")["val/frame/label_count"] == 6
    train("resume=run", "trainer.max_epochs=2")
    assert "only 1 label(s)" in train(*job, "model=mlp", "hydra.run.dir=mlp", stream="err")


def test_intervals_cover_dates_after_a_level_trend(train):
    generator = np.random.default_rng(1)
    days = np.arange(300).repeat(4)
    x = generator.normal(size=len(days))
    y = 500 + 0.2 * days + 3 * x + generator.normal(size=len(days))
    table = pl.DataFrame(
        {"date": np.datetime64("2024-01-01") + days.astype("timedelta64[D]"), "x": x, "y": y}
    )
    table[:400].write_csv("rows.csv")
    train(*TABLE_JOB, "data.clip=date", "trainer.max_epochs=10")
    run = hl.load_run("run")
    bounds = run.predict(table[:720].drop("y"), interval=0.9)["frame"]
    assert table["y"][:720].is_between(bounds["lower_y"], bounds["upper_y"])[400:].mean() >= 0.9
    widths = bounds["upper_y"] - bounds["lower_y"]
    assert widths[200] < widths[440] < widths[719]
    with pytest.raises(hl.InputError, match=r"interval=0.9 is not calibrated for rows .* after"):
        run.predict(table.drop("y"), interval=0.9)

    path = Path("run/calibration.json")  # Format 2 stored only these keys.
    path.write_text(json.dumps({key: json.loads(path.read_text())[key] for key in ("checkpoint", "errors")}))
    assert run.predict(table[200:204].drop("y"), interval=0.9)["frame"].equals(bounds[200:204])
    with pytest.raises(hl.InputError, match="resume=RUN_DIR"):
        run.predict(table[:720].drop("y"), interval=0.9)
    train("resume=run")
    assert run.predict(table[:720].drop("y"), interval=0.9)["frame"].equals(bounds)
