import numpy as np
import polars as pl
import pytest

import hierloss as hl
from hierloss.data.table import TableData
from hierloss.data.tasks import Target, Task
from hierloss.results.drift import fit_drift
from hierloss.results.intervals import Intervals, compute_sorted_errors


@pytest.mark.parametrize("kind", ["regression", "count"])
@pytest.mark.parametrize("label_count", [19, 10_001])
def test_mean_coverage_equals_the_requested_probability(kind, label_count):
    task = Task(kind, [], {"frame": Target(["y"], "value", None, None, 1)}, [1], [0], [0], signed=False)
    generator = np.random.default_rng(0)
    is_covered = []
    for _ in range(400 if label_count < 100 else 10):
        rates = generator.uniform(20, 500, (label_count + 1000, 1))
        labels = generator.poisson(rates).astype(float)
        errors = {"frame": compute_sorted_errors(task, rates[:label_count], labels[:label_count])}
        bounds = Intervals(task, errors, 0.9).compute_bounds("frame", rates[label_count:], ["y"])
        new_labels = labels[label_count:, 0]
        is_covered.append((bounds["lower_y"] <= new_labels) & (new_labels <= bounds["upper_y"]))
    assert np.mean(is_covered) == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize("horizon", [10, 60, 200])
@pytest.mark.parametrize(("step_deviation", "slope"), [(0, 0), (0.2, 0), (2, 0), (0, 0.1)])
def test_drift_radius_covers_later_dates(step_deviation, slope, horizon):
    generator = np.random.default_rng(0)
    days = np.arange(200 + horizon).repeat(6)
    is_covered = []
    for _ in range(200):
        level = generator.normal(slope, step_deviation, 200 + horizon).cumsum()
        residuals = (level - level[:200].mean() / 2 - level[199] / 2)[days] + generator.normal(size=len(days))
        drift = fit_drift(days[:1200].astype(float), residuals[:1200], 199)
        radii = np.hypot(1.645, drift.compute_radius(days[1200:] - 199, 0.9))
        is_covered.append(np.abs(residuals[1200:]) <= radii)
    assert np.mean(is_covered) >= 0.89
    if not (step_deviation or slope):
        assert np.mean(is_covered) < 0.97


@pytest.mark.parametrize(
    "compute_level",
    [lambda day: np.exp(day / 50), lambda day: -((day / 25) ** 2), lambda day: 0.5 * (day - 150).clip(0)],
    ids=["exponential", "quadratic", "recent ramp"],
)
def test_drift_radius_covers_an_accelerating_level(compute_level):
    generator = np.random.default_rng(0)
    days = np.arange(240).repeat(6)
    residuals = compute_level(days) - 0.9 * compute_level(days)[1199] + generator.normal(size=len(days))
    drift = fit_drift(days[:1200].astype(float), residuals[:1200], 199)
    radii = np.hypot(1.645, drift.compute_radius(days[1200:] - 199, 0.9))
    assert (np.abs(residuals[1200:]) <= radii).mean() >= 0.9


def test_intervals_follow_a_numeric_day_key(tmp_path):
    generator = np.random.default_rng(0)
    days = np.arange(200).repeat(4)
    feature, noise = generator.normal(size=(2, len(days)))
    table = pl.DataFrame({"day": days, "x": feature, "y": 0.3 * days + 3 * feature + noise - 10})
    run = hl.train_run(
        TableData(table.filter(pl.col("day") < 60), clip="day", target="y", context=False),
        output_directory=tmp_path / "run",
        overrides=["plots=false", "baselines=false", "logger=none", "trainer.max_epochs=2"],
    )
    later_rows = table.filter(pl.col("day").is_between(60, 89))
    predictions = run.predict(later_rows.drop("y"), interval=0.9)["frame"]
    assert later_rows["y"].is_between(predictions["lower_y"], predictions["upper_y"]).mean() >= 0.9
    with pytest.raises(hl.InputError, match=r"step\(s\) of 'day' after the training dates, \d to 5\d"):
        run.predict(table.drop("y"), interval=0.9)
