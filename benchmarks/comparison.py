"""Compare the default settings with scikit-learn tree ensembles on public data. Method: docs/comparison.md.

    python benchmarks/comparison.py series DIRECTORY --seeds 20 21 22
    python benchmarks/comparison.py series DIRECTORY --seeds 24 25 --late
    python benchmarks/comparison.py bags DIRECTORY --seeds 51 52 53

DIRECTORY is searched recursively. Datasets whose files are missing are skipped.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor, HistGradientBoostingRegressor
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score

sys.path.insert(0, str(Path(__file__).parents[1]))

import hierloss as hl
from benchmarks.commands import DISABLE_REPORTS, read_metric, run_training

HOURS_PER_DAY = 24
TEST_FRACTION = 0.2
LABEL_FRACTION = 0.02
SELF_TRAINING_ROUND_COUNT = 3
TREE_REGRESSORS = {"Boosting": HistGradientBoostingRegressor, "Extra trees": ExtraTreesRegressor}


def parse_timestamp(date_column: str, date_format: str, hour_column: str) -> pl.Expr:
    return pl.col(date_column).str.to_datetime(date_format) + pl.duration(hours=hour_column)


@dataclass(frozen=True)
class SeriesConfig:
    """Schema of an hourly dataset. `aggregate` is the reduction from hourly targets to the daily label."""

    filename: str
    timestamp: pl.Expr
    target_column: str
    aggregate: str
    feature_columns: list[str] | slice


SERIES_CONFIGS = {
    "Washington bikes": SeriesConfig(
        "hour.csv",
        parse_timestamp("dteday", "%F", "hr"),
        "cnt",
        "sum",
        ["holiday", "workingday", "weathersit", "temp", "atemp", "hum", "windspeed"],
    ),
    "Seoul bikes": SeriesConfig(
        "SeoulBikeData.csv",
        parse_timestamp("Date", "%d/%m/%Y", "Hour"),
        "Rented Bike Count",
        "sum",
        slice(3, None),
    ),
    "Beijing PM2.5": SeriesConfig(
        "pollution.csv", pl.datetime("year", "month", "day", "hour"), "pm2.5", "mean", slice(6, None)
    ),
    "Transformer oil": SeriesConfig("ETTh1.csv", pl.col("date").str.to_datetime(), "OT", "mean", slice(1, 7)),
}
BAG_FILENAMES = {"MUSK1": "musk1.csv", "Elephant": "elephant.csv"}


class HourlyErrors(NamedTuple):
    """Mean absolute error per test hour, without and with reconciliation to the daily test labels."""

    unreconciled: float
    reconciled: float


@dataclass
class SeriesSplit:
    """The complete days of an hourly dataset, with a train/test split.

    Attributes:
        table: One row per hour, with the features and the columns `time` and `y`.
        aggregate: Reduction from hourly targets to the daily label, "sum" or "mean".
        targets: True values, of shape [days, hours].
        test_mask: True for test days, of shape [days].
        label_mask: True for labelled training hours, of shape [days, hours].
    """

    table: pl.DataFrame
    aggregate: str
    targets: np.ndarray
    test_mask: np.ndarray
    label_mask: np.ndarray

    def compute_mae(self, predictions: np.ndarray) -> float:
        return float(np.abs(predictions[self.test_mask] - self.targets[self.test_mask]).mean())

    def compute_errors(self, predictions: np.ndarray) -> HourlyErrors:
        return HourlyErrors(
            self.compute_mae(predictions), self.compute_mae(self.reconcile_daily(predictions))
        )

    def reconcile_daily(self, predictions: np.ndarray) -> np.ndarray:
        """Scale `predictions` to the true daily means, or shift them if any target is negative."""
        daily_means = self.targets.mean(1, keepdims=True)
        if (self.targets < 0).any():
            return predictions + (daily_means - predictions.mean(1, keepdims=True))
        predictions = np.maximum(predictions, 1e-9)
        return predictions * (daily_means / predictions.mean(1, keepdims=True))


def load_series_split(path: Path, config: SeriesConfig, seed: int, chronological: bool) -> SeriesSplit:
    """Read `path` and sample the labelled hours. Test days are the last if `chronological`, else random."""
    table = pl.read_csv(path, infer_schema_length=None, null_values="NA", encoding="latin-1")
    feature_columns = config.feature_columns
    if isinstance(feature_columns, slice):
        feature_columns = table.columns[feature_columns]
    table = table.select(*feature_columns, time=config.timestamp, y=config.target_column)
    table = (
        table.drop_nulls("y").sort("time").filter(pl.len().over(pl.col("time").dt.date()) == HOURS_PER_DAY)
    )
    targets = table["y"].cast(float).to_numpy().reshape(-1, HOURS_PER_DAY)
    rng = np.random.default_rng(seed)
    day_quantiles = np.linspace(1, 0, len(targets)) if chronological else rng.random(len(targets))
    test_mask = day_quantiles < TEST_FRACTION
    label_mask = (rng.random(targets.shape) < LABEL_FRACTION) & ~test_mask[:, None]
    return SeriesSplit(table, config.aggregate, targets, test_mask, label_mask)


def evaluate_tree_ensembles(split: SeriesSplit) -> dict[str, HourlyErrors]:
    """Return the errors of each of `TREE_REGRESSORS`, before and after self-training on the daily labels."""
    timestamp = pl.col("time").dt
    table = split.table.with_columns(
        hour=timestamp.hour(), weekday=timestamp.weekday(), day=timestamp.ordinal_day(), year=timestamp.year()
    )
    features = table.drop("time", "y").to_dummies(pl.selectors.string()).cast(float).to_numpy()
    label_mask = split.label_mask.ravel()
    train_mask = np.repeat(~split.test_mask, HOURS_PER_DAY)
    targets = split.targets.ravel()
    sample_weights = np.where(label_mask, 10.0, 1.0)
    errors = {}
    for name, regressor_class in TREE_REGRESSORS.items():
        model = regressor_class(random_state=0).fit(features[label_mask], targets[label_mask])
        predictions = model.predict(features).reshape(-1, HOURS_PER_DAY)
        errors[name] = split.compute_errors(predictions)
        for _ in range(SELF_TRAINING_ROUND_COUNT):
            pseudo_labels = np.where(label_mask, targets, split.reconcile_daily(predictions).ravel())
            model = HistGradientBoostingRegressor(random_state=0)
            model.fit(
                features[train_mask], pseudo_labels[train_mask], sample_weight=sample_weights[train_mask]
            )
            predictions = model.predict(features).reshape(-1, HOURS_PER_DAY)
        errors[f"{name}, self-trained"] = split.compute_errors(predictions)
    return errors


def train_on_table(directory: Path, seed: int, *overrides: str) -> Path:
    """Run `hierloss-train data=table` with `overrides` in `directory`, and return the run directory."""
    run_training(
        "data=table", "hydra.run.dir=run", f"seed={seed}", *overrides, *DISABLE_REPORTS, cwd=directory
    )
    return directory / "run"


def evaluate_hierloss(split: SeriesSplit, seed: int) -> tuple[HourlyErrors, float]:
    """Return the errors of hierloss, and the coverage of its 90% prediction interval on the test hours."""
    test_hour_mask = np.repeat(split.test_mask, HOURS_PER_DAY)
    hours = split.table.with_columns(y=pl.when(pl.Series(split.label_mask.ravel())).then("y"))
    dates = split.table["time"][::HOURS_PER_DAY].dt.date()
    days = pl.DataFrame({"time": dates, "total": getattr(split.targets, split.aggregate)(1)})
    with tempfile.TemporaryDirectory() as directory:
        hours.filter(~test_hour_mask).write_csv(Path(directory, "hours.csv"))
        days.filter(~split.test_mask).write_csv(Path(directory, "days.csv"))
        run_directory = train_on_table(
            Path(directory),
            seed,
            "data.path=hours.csv",
            "data.clip=time",
            "data.period=1d",
            "data.time=time",
            "data.target=y",
            "data.coarse.clip.path=days.csv",
            "data.coarse.clip.column=total",
            f"data.coarse.clip.aggregate={split.aggregate}",
            "data.split.test=0",
        )
        test_features = hours.filter(test_hour_mask).drop("y")
        run = hl.load_run(run_directory)
        predictions = run.predict(test_features, totals=days.filter(split.test_mask), interval=0.9)["frame"]
    targets = split.table["y"].filter(test_hour_mask)
    errors = HourlyErrors(
        unreconciled=(predictions["predicted_y"] - targets).abs().mean(),
        reconciled=(predictions["split_y"] - targets).abs().mean(),
    )
    return errors, targets.is_between(predictions["lower_y"], predictions["upper_y"]).mean()


def compare_series(paths: dict[str, Path], seeds: list[int], chronological: bool) -> None:
    """Print the errors of every method on each hourly dataset in `paths`, averaged over `seeds`."""
    error_ratios = []
    for name, path in paths.items():
        splits = [load_series_split(path, SERIES_CONFIGS[name], seed, chronological) for seed in seeds]
        tree_errors = [evaluate_tree_ensembles(split) for split in splits]
        rows = {method: np.mean([errors[method] for errors in tree_errors], 0) for method in tree_errors[0]}
        best_tree_errors = np.min(list(rows.values()), 0)
        uniform_errors = [split.compute_errors(np.ones_like(split.targets)).reconciled for split in splits]
        rows["Uniform"] = (np.nan, np.mean(uniform_errors))
        hierloss_errors, coverages = zip(*map(evaluate_hierloss, splits, seeds), strict=True)
        rows["hierloss"] = np.mean(hierloss_errors, 0)
        rows["hierloss / best"] = rows["hierloss"] / best_tree_errors
        error_ratios.append(rows["hierloss / best"])
        for method, (unreconciled, reconciled) in rows.items():
            print(f"{name:17} {method:26} unreconciled {unreconciled:8.3g}  reconciled {reconciled:8.3g}")
        print(f"{name:17} 90% interval coverage {np.round(coverages, 3)}", flush=True)
    geometric_means = np.exp(np.log(error_ratios).mean(0))
    print("Geometric mean of the ratios, unreconciled and reconciled:", geometric_means.round(2))


def compare_bags(paths: dict[str, Path], seeds: list[int]) -> None:
    """Print the cross-validated bag accuracy on each dataset in `paths`, averaged over `seeds`."""
    for name, path in paths.items():
        has_header = path.read_text().lstrip()[0].isalpha()
        table = pl.read_csv(path, has_header=has_header, infer_schema_length=None)
        if not has_header:
            table = table.rename({table.columns[0]: "label", table.columns[1]: "bag"})
        bags = table.group_by("bag", maintain_order=True)
        statistics = (bags.mean(), bags.max(), bags.min())
        bag_features = np.hstack([statistic.drop("bag", "label") for statistic in statistics])
        bag_labels = bags.max()["label"].to_numpy()
        hierloss_accuracies = []
        baseline_accuracies = []
        for seed in seeds:
            folds = RepeatedStratifiedKFold(n_splits=10, n_repeats=3, random_state=seed)
            classifier = ExtraTreesClassifier(random_state=seed)
            baseline_accuracies.append(cross_val_score(classifier, bag_features, bag_labels, cv=folds).mean())
            with tempfile.TemporaryDirectory() as directory:
                table.write_csv(Path(directory, "bags.csv"))
                run_directory = train_on_table(
                    Path(directory),
                    seed,
                    "data.path=bags.csv",
                    "data.clip=bag",
                    "data.coarse.clip.column=label",
                    "data.split.method=kfold",
                    "data.split.folds=10",
                    "data.split.repeats=3",
                )
                hierloss_accuracies.append(read_metric(run_directory, "test/clip/accuracy"))
        print(
            f"{name}: hierloss {np.mean(hierloss_accuracies):.3f}, "
            f"extra trees {np.mean(baseline_accuracies):.3f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["series", "bags"])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[20, 21, 22])
    parser.add_argument("--late", action="store_true", help="test on the last 20%% of the days")
    arguments = parser.parse_args()
    series_filenames = {name: config.filename for name, config in SERIES_CONFIGS.items()}
    filenames = BAG_FILENAMES if arguments.task == "bags" else series_filenames
    directory = arguments.data_directory
    paths = {name: path for name, filename in filenames.items() for path in directory.rglob(filename)}
    if not paths:
        parser.error(f"{directory} contains none of {', '.join(filenames.values())}")
    if arguments.task == "bags":
        compare_bags(paths, arguments.seeds)
    else:
        compare_series(paths, arguments.seeds, chronological=arguments.late)


if __name__ == "__main__":
    main()
