"""Context features use other rows of a clip, and never expose a row's own label."""

import numpy as np
import polars as pl
import pytest

from hierloss.data.plan import RunContext
from tests.data.helpers import load_table

TARGET = pl.col("y")
NOISE = pl.col("noise")
DERIVED_COLUMNS = {
    "lag 1": TARGET.shift(1),
    "lag 7": TARGET.shift(7),
    "lag 22": TARGET.shift(22),
    "lag within the clip": TARGET.shift(2).over("day"),
    "lead": TARGET.shift(-1),
    "rescaled lag": (TARGET.shift(1) / 3).exp(),
    "noisy lag": TARGET.shift(1) + NOISE / 2,
    "lagged rolling mean": TARGET.shift(1).rolling_mean(24),
    "rolling mean": TARGET.rolling_mean(6),
    "lagged moving average": TARGET.shift(1).ewm_mean(alpha=0.2),
    "lagged difference": TARGET.shift(1).diff(),
    "lagged cumulative sum": (TARGET + 20).shift(1).cum_sum(),
    "cumulative sum within the clip": TARGET.cum_sum().over("day"),
    "binned lag": pl.when(TARGET.shift(1) > TARGET.shift(25)).then(pl.lit("up")).otherwise(pl.lit("down")),
}


def build_series(derived_column, label_fraction=1.0, daily_amplitude=0.0):
    generator = np.random.default_rng(1)
    day, hour = np.divmod(np.arange(24 * 100), 24)
    noise, other, innovation = generator.normal(size=(3, len(day)))
    target = daily_amplitude * np.sin(hour * np.pi / 12) + innovation
    table = pl.DataFrame({"day": day, "hour": hour, "y": target, "noise": noise, "other": other})
    is_labelled = pl.Series(generator.random(len(day)) < label_fraction)
    return table.with_columns(derived=derived_column, y=pl.when(is_labelled).then("y")).drop("noise")


def load_series(directory, table, **options):
    return load_table(directory, table, clip="day", time="hour", target="y", **options)


def get_context_columns(data):
    return {feature["name"] for feature in data.source_state["features"] if feature.get("context")}


@pytest.mark.parametrize(("label_fraction", "daily_amplitude"), [(1, 0), (0.06, 0), (0.15, 3)])
@pytest.mark.parametrize("name", DERIVED_COLUMNS)
def test_columns_derived_from_the_target_get_no_context(tmp_path, name, label_fraction, daily_amplitude):
    data = load_series(tmp_path, build_series(DERIVED_COLUMNS[name], label_fraction, daily_amplitude))
    assert "derived" in [feature["name"] for feature in data.source_state["features"]]
    assert get_context_columns(data) - {"hour"} == {"other"}


@pytest.mark.parametrize("label_fraction", [1, 0.06])
@pytest.mark.parametrize(
    "mixture", [TARGET.shift(1) - 6 * pl.col("other"), TARGET.shift(3) + 4 * pl.col("other")]
)
def test_lag_mixed_with_another_feature_gets_no_context(tmp_path, mixture, label_fraction):
    assert "derived" not in get_context_columns(load_series(tmp_path, build_series(mixture, label_fraction)))


def test_correlated_features_keep_their_context(tmp_path):
    table = build_series(NOISE + 4 * pl.col("other")).with_columns(y=TARGET + pl.col("other"))
    assert get_context_columns(load_series(tmp_path, table)) - {"hour"} == {"derived", "other"}


def test_strong_predictor_of_its_own_row_keeps_its_context(tmp_path):
    table = build_series(NOISE).with_columns(y=TARGET + 3 * pl.col("other"))
    assert get_context_columns(load_series(tmp_path, table)) - {"hour"} == {"derived", "other"}


def test_white_noise_is_unpredictable_from_the_encoded_features(tmp_path):
    data = load_series(tmp_path, build_series(TARGET.shift(1)))
    clips = [data.train[index] for index in range(len(data.train))]
    inputs = np.concatenate([clip["frames"] for clip in clips]).astype(float)
    target = np.concatenate([clip["targets"]["frame"] for clip in clips]).ravel()
    residuals = target - inputs @ np.linalg.lstsq(inputs, target)[0]
    assert residuals.std() > 0.98 * target.std()


def test_difference_of_a_smooth_target_gets_no_context(tmp_path):
    table = build_series(TARGET).with_columns(y=TARGET.cum_sum(), derived=TARGET.shift(1))
    table = table.with_columns(y=pl.when(pl.int_range(pl.len()) % 29 == 0).then("y"))
    assert get_context_columns(load_series(tmp_path, table)) - {"hour"} == {"other"}


@pytest.mark.parametrize("name", ["lag24", "rollingMax", "load_yesterday"])
def test_column_named_as_derived_gets_no_context(tmp_path, name):
    table = build_series(NOISE).rename({"derived": name, "y": "load"})
    assert get_context_columns(load_table(tmp_path, table, clip="day", target="load")) - {"hour"} == {"other"}


def test_lagged_class_gets_no_context(tmp_path):
    states = pl.Series(np.random.default_rng(2).choice(["walk", "run", "sit"], 24 * 100 // 8).repeat(8))
    table = build_series(TARGET).with_columns(y=states, derived=states.shift(3))
    assert get_context_columns(load_series(tmp_path, table)) - {"hour"} == {"other"}


def test_resumed_run_of_revision_1_keeps_its_features(tmp_path):
    table = build_series(TARGET.shift(1))
    state = load_series(tmp_path, table).state_dict()
    for key in ("revision", "numeric_dates", "schedule"):
        del state["source"][key]
    for feature in state["source"]["features"]:
        feature["context"] = True
    assert load_series(tmp_path, table, run_context=RunContext(resumed=state)).source_state == state["source"]
