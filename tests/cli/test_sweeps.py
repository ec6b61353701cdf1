"""Grid sweeps and Optuna searches."""

import csv
import statistics
from pathlib import Path
from unittest import mock

import pytest
import yaml

from tests.cli.helpers import SUMS, read_file_contents, read_metrics


def test_sweep_summarizes_successful_jobs(train):
    sweep = ["-m", *SUMS, "policy=recompute,joint", "seed=0,1", "hydra.sweep.dir=sweep"]
    assert "needs policy='joint'" in train(*sweep, "accumulate=1,2", fails=True)
    with open("sweep/summary.csv") as file:
        rows = list(csv.DictReader(file))
    assert [(row["policy"], row["accumulate"], row["runs"]) for row in rows] == [
        ("recompute", "1", "2"),
        ("joint", "1", "2"),
        ("joint", "2", "2"),
    ]
    errors = [read_metrics(f"sweep/{index}")["test/frame/mae"] for index in (0, 2)]
    assert float(rows[0]["test/frame/mae mean"]) == pytest.approx(statistics.mean(errors))
    assert float(rows[0]["test/frame/mae std"]) == pytest.approx(statistics.stdev(errors))
    previous = read_file_contents("sweep")
    assert "already holds results" in train(*sweep, fails=True)
    assert read_file_contents("sweep") == previous


def test_optuna_optimises_the_validation_metric(train):
    search = [*SUMS, "search=optuna", "hydra.sweeper.n_trials=3"]
    assert "val/loss" in train(*search, "hydra.sweep.dir=sweep")
    best = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())["best_value"]
    assert best == min(read_metrics(f"sweep/{index}")["val/loss"] for index in range(3))
    assert "direction=maximize" in train(*search, "mode=max", fails=True)


@pytest.mark.parametrize("direction", [[], ["mode=max", "hydra.sweeper.direction=maximize"]])
def test_diverged_trial_scores_worst_and_search_continues(train, direction):
    search = [*SUMS, *direction, "search=optuna", "hydra.sweeper.n_trials=5", "hydra.sweep.dir=sweep"]
    output = train(*search, "optimizer.lr=choice(1e30,0.05)")
    metrics_paths = list(Path("sweep").glob("*/metrics.json"))
    assert 0 < len(metrics_paths) < len(list(Path("sweep").glob("*/config.yaml"))) == 5
    best = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
    assert best["best_value"] == (max if direction else min)(
        read_metrics(path.parent)["val/loss"] for path in metrics_paths
    )
    assert "val/loss" in output and "test/" not in output
    assert "Every trial diverged" in train(*search, "optimizer.lr=1e30", "hydra.sweep.dir=bad", fails=True)


def test_failed_search_prints_no_test_metrics(train):
    output = []
    with mock.patch("hierloss.cli.sweep.print_table", lambda header, rows: output.extend(header)):
        train(*SUMS, "search=optuna", "accumulate=choice(1,2)", "hydra.sweeper.sampler.seed=0", fails=True)
    assert "val/loss" in output and not any(name.startswith("test/") for name in output)
