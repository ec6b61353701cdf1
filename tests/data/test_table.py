"""Conversion of table rows to frames, labels and features."""

import datetime

import numpy as np
import polars as pl
import pytest
import torch

from hierloss.errors import InputError
from tests.data.helpers import (
    TOTAL,
    TRAIN_ONLY,
    add_daily_totals,
    assert_same_clips,
    build_hourly_table,
    compute_daily_totals,
    get_clip_keys,
    get_clips_by_key,
    get_feature_names,
    get_unscaled_targets,
    load_table,
    replace_cell,
    write_table,
)

TABLE = build_hourly_table()
HOURLY = {"time": "hour", "frequency": 1}
TIMESTAMP_TABLE = TABLE.with_columns(stamp=pl.format("{} 0{}:00", "date", "hour"))
MINIMAL_FEATURES = {"calendar": False, "context": False, "limit_inputs": False}
DAY = "2024-01-09"  # rows 6 to 11


def drop_rows(table, *rows):
    return table.filter(~pl.int_range(pl.len()).is_in(rows))


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (TABLE, HOURLY),
        (TABLE.with_columns(hour=pl.col("hour") / 2 + 8), {"time": "hour", "frequency": 0.5}),
        (TABLE.with_columns(hour=pl.int_range(pl.len()) + 1), HOURLY),
        (TABLE.with_columns(hour=pl.format("0{}:30", "hour")), {"time": "hour", "frequency": "1h"}),
        (TIMESTAMP_TABLE, {"time": "stamp", "frequency": "60min"}),
        (TIMESTAMP_TABLE.drop("date"), {"clip": "stamp", "period": "1d", "time": "stamp", "frequency": "1h"}),
        (
            TIMESTAMP_TABLE.drop("date").with_columns(pl.col("stamp") + ":00+03:00"),
            {"clip": "stamp", "period": "1d", "time": "stamp", "frequency": "1h"},
        ),
    ],
)
def test_missing_hours_are_holes_even_at_the_start(tmp_path, table, options):
    data = load_table(tmp_path, drop_rows(table, 6, 9).reverse(), **options)
    clip = get_clips_by_key(data)[DAY]
    assert clip["mask"].tolist() == [False, True, True, False, True, True]
    expected = TABLE["count"][6:12].to_torch().double().where(clip["mask"], torch.nan)
    torch.testing.assert_close(
        get_unscaled_targets(data, clip, "frame"), expected, equal_nan=True, rtol=1e-6, atol=0
    )


def test_repeated_daylight_saving_hour_is_not_a_duplicate(tmp_path):
    stamps = ["2024-10-27T01:00+02:00", "2024-10-27T02:00+02:00", "2024-10-27T02:00+01:00"]
    table = TABLE[:3].with_columns(date=pl.Series(stamps))
    data = load_table(tmp_path, table, period="1d", time="date", frequency="1h", split=TRAIN_ONLY)
    assert get_clips_by_key(data)["2024-10-27"]["mask"].tolist() == [True] * 3


def test_totals_from_a_column_and_from_another_file_agree(tmp_path):
    repeated = load_table(tmp_path, add_daily_totals(TABLE), coarse=TOTAL)
    totals = (
        compute_daily_totals(TABLE)
        .reverse()
        .select("total", day=pl.col("date").str.to_date().dt.strftime("%d/%m/%Y"))
    )
    coarse = {
        "clip": {"column": "total", "path": write_table(tmp_path, totals, "days.csv"), "key": {"date": "day"}}
    }
    joined = load_table(tmp_path, TABLE, coarse=coarse)
    assert_same_clips(repeated, joined)
    assert get_feature_names(repeated) == ["date", "hour", "temp", "town"]
    assert get_unscaled_targets(joined, get_clips_by_key(joined)[DAY], "clip") == pytest.approx(
        TABLE["count"][6:12].sum()
    )


@pytest.mark.parametrize("joined_by", ["time", "key", "column"])
def test_window_labels_are_joined_to_their_windows(tmp_path, joined_by):
    table = drop_rows(TABLE, 8).with_columns(shift=pl.col("hour") // 2)
    totals = table.group_by("date", "shift").agg(total=pl.sum("count")).with_columns(hour=pl.col("shift") * 2)
    level = {"column": "total", "span": 2, "holes": "zero"}
    if joined_by == "column":
        table = table.with_columns(total=pl.sum("count").over("date", "shift"))
    elif joined_by == "key":
        level |= {"path": write_table(tmp_path, totals.drop("hour"), "shifts.csv"), "key": ["date", "shift"]}
    else:
        level |= {"path": write_table(tmp_path, totals, "shifts.csv")}
    data = load_table(tmp_path, table, coarse={"shift": level}, **HOURLY)
    count = TABLE["count"]
    expected = [count[6] + count[7], count[9], count[10] + count[11]]
    assert get_unscaled_targets(data, get_clips_by_key(data)[DAY], "shift").tolist() == pytest.approx(
        expected
    )


def test_total_is_not_computed_from_partly_labelled_frames(tmp_path):
    data = load_table(
        tmp_path, replace_cell(TABLE, "count", 7, ""), coarse={"half": {"from_frames": True, "span": 3}}
    )
    first, second = get_unscaled_targets(data, get_clips_by_key(data)[DAY], "half")
    assert first.isnan() and second == pytest.approx(TABLE["count"][9:12].sum())


def test_segments_of_a_recording_stay_in_one_split(tmp_path):
    data = load_table(tmp_path, TABLE, clip_length=4)
    assert [len(clip["frames"]) for key, clip in get_clips_by_key(data).items() if key.startswith(DAY)] == [
        4,
        2,
    ]
    days = [
        {key.split()[0] for key in get_clip_keys(data, split)} for split in (data.train, data.val, data.test)
    ]
    assert sum(map(len, days)) == len(set.union(*days)) == 12


def test_nothing_is_fitted_on_held_out_clips(tmp_path):
    split = {"method": "time", "val": 0.25, "test": 0.25}
    late = pl.col("date") >= "2024-01-14"
    shifted = TABLE.with_columns(
        temp=pl.col("temp") + 1000 * late,
        count=pl.col("count") * (1 + 9 * late),
        town=pl.when(late).then(pl.lit("Oslo")).otherwise("town"),
    )
    plain, other = (
        load_table(tmp_path, add_daily_totals(t), split=split, coarse=TOTAL) for t in (TABLE, shifted)
    )
    assert plain.state_dict() == other.state_dict()
    other = load_table(tmp_path, shifted, split=split, **MINIMAL_FEATURES)
    train = torch.cat([other.train[index]["frames"] for index in range(6)])
    temp = TABLE["temp"].to_numpy()[:36]
    np.testing.assert_allclose(train[:, 1], (temp - temp.mean()) / temp.std(), atol=1e-6)
    assert train[:, 2:].argmax(1).tolist() == (TABLE["town"][:36].rank("dense") - 1).to_list()
    assert not other.test[0]["frames"][:, 2:].any()  # Oslo is new


def test_missing_feature_is_imputed_with_the_mean_and_flagged(tmp_path):
    frames = get_clips_by_key(
        load_table(tmp_path, replace_cell(TABLE, "temp", 7, "NA"), split=TRAIN_ONLY, **MINIMAL_FEATURES)
    )[DAY]["frames"]
    assert frames[1, 1] == 0 and frames[:, 2].tolist() == [0, 1, 0, 0, 0, 0]


def test_large_offsets_keep_their_precision(tmp_path):
    assert_same_clips(
        load_table(tmp_path, TABLE), load_table(tmp_path, TABLE.with_columns(pl.col("temp") + 1e8))
    )


def test_cyclic_columns_and_dates_are_periodic(tmp_path):
    frames = load_table(tmp_path, TABLE, features=["hour"], cyclic={"hour": 4}).train[0]["frames"]
    torch.testing.assert_close(frames[:2], frames[4:])
    by_day = get_clips_by_key(load_table(tmp_path, TIMESTAMP_TABLE, features=["stamp"], split=TRAIN_ONLY))
    torch.testing.assert_close(by_day["2024-01-08"]["frames"], by_day["2024-01-15"]["frames"])
    assert not torch.allclose(by_day["2024-01-08"]["frames"], by_day[DAY]["frames"])


def test_leaking_columns_are_excluded_unless_listed(tmp_path, caplog):
    part = pl.col("count") % 97
    table = TABLE.with_columns(a=part, b=pl.col("count") - part, copy="count", row=pl.int_range(pl.len()))
    assert get_feature_names(load_table(tmp_path, table.drop("copy"))) == ["date", "hour", "temp", "town"]
    assert "'a', 'b' add up to 'count'" in caplog.text
    assert get_feature_names(load_table(tmp_path, table.drop("b"))) == ["date", "a", "hour", "temp", "town"]
    assert get_feature_names(load_table(tmp_path, table, features=["a", "b"])) == ["a", "b"]


@pytest.mark.parametrize("pool", ["sum", "mean", "max"])
def test_clip_aggregate_of_the_target_is_not_a_feature(tmp_path, caplog, pool):
    table = build_hourly_table(30, 6)
    pooled = getattr(pl.col("count"), pool)().over(table.columns[0])
    assert get_feature_names(load_table(tmp_path, table.with_columns(day=pooled))) == [
        "date",
        "hour",
        "temp",
        "town",
    ]
    assert f"'day' is not a feature, because it is the {pool}" in caplog.text


def test_clips_of_one_row_get_a_hint(tmp_path, caplog):
    load_table(tmp_path, build_hourly_table(30, 2))
    assert "data.period" not in caplog.text
    load_table(tmp_path, build_hourly_table(30, 1))
    assert "data.period" in caplog.text


def test_labelled_share_does_not_affect_test_clips(tmp_path):
    options = {"labelled_share": 0.1, "coarse": {"clip": {"from_frames": True}}, "seed": 1}
    data = load_table(
        tmp_path, build_hourly_table(50, 10), split={"method": "periodic", "test": 0.2}, **options
    )
    assert data.parts["test"].tolist() == list(range(4, 50, 5))

    def count_labels(part, level):
        return sum(int(part[index]["targets"][level].isfinite().sum()) for index in range(len(part)))

    assert count_labels(data.train, "frame") + count_labels(data.val, "frame") == 40
    assert (count_labels(data.test, "frame"), count_labels(data.train, "clip")) == (100, len(data.train))


def test_folds_are_stratified_and_test_each_clip_once(tmp_path):
    table = build_hourly_table(30, 2).with_columns(bag=(pl.int_range(pl.len()) < 20).cast(int))
    split = {"method": "kfold", "folds": 5, "repeats": 2}
    data = load_table(tmp_path, table, target=None, coarse={"clip": {"column": "bag"}}, split=split)
    folds = [data.fold(index) for index in range(data.folds)]
    for fold in folds:
        assert sorted(np.concatenate(list(fold.parts.values()))) == list(range(30))
        assert (fold.parts["test"] < 10).sum() == 2 and len(fold.val) > 0
    tested = np.concatenate([fold.parts["test"] for fold in folds]).tolist()
    assert sorted(tested[:30]) == sorted(tested[30:]) == list(range(30)) and tested[:30] != tested[30:]
    assert folds[0].state_dict() != folds[1].state_dict()


def test_split_by_time_follows_the_dates_and_not_the_sites(tmp_path):
    table = pl.concat([TABLE.with_columns(site=site) for site in (1, 2)])
    data = load_table(tmp_path, table, clip=["site", "date"], split={"method": "time", "test": 0.1}, **HOURLY)
    assert get_clip_keys(data, data.test) == ["1 2024-01-19", "2 2024-01-19"]


def test_named_clips_are_held_out(tmp_path):
    data = load_table(tmp_path, TABLE, split={"test": [DAY]})
    assert get_clip_keys(data, data.test) == [DAY]


OUTLIER_TIME_TABLE = replace_cell(TIMESTAMP_TABLE, "stamp", 8, str(datetime.datetime(2924, 1, 9, 2)))
INVALID_INPUTS = {
    "duplicate times": (replace_cell(TABLE, "hour", 8, "1"), HOURLY, "Duplicate times.*row 10.*row 9"),
    "stray date": (
        OUTLIER_TIME_TABLE,
        {"time": "stamp", "frequency": "1h"},
        "row 10: the time 2924.* huge gap",
    ),
    "bad date": (
        replace_cell(TIMESTAMP_TABLE, "stamp", 8, "2024-13-45"),
        {"time": "stamp"},
        "row 10: .* not a date",
    ),
    "frequency for dates": (TIMESTAMP_TABLE, {"time": "stamp", "frequency": 1}, "must be like 30s"),
    "id": (
        build_hourly_table(100).with_columns(id=pl.format("r{}", pl.int_range(pl.len()))),
        {},
        "'id' .* data.exclude",
    ),
    "id as target": (
        build_hourly_table(200).with_columns(count=pl.format("r{}", pl.int_range(pl.len()))),
        {},
        "1,200 diff",
    ),
    "target as feature": (TABLE, {"features": ["temp", "count"]}, "cannot be a feature.*'count'"),
    "total as feature": (
        add_daily_totals(TABLE),
        {"coarse": TOTAL, "features": ["total"]},
        "cannot be a feature",
    ),
    "total that varies": (
        replace_cell(add_daily_totals(TABLE), "total", 6, "1"),
        {"coarse": TOTAL},
        "row 8: .* differs",
    ),
    "total cut up": (add_daily_totals(TABLE), {"coarse": TOTAL, "clip_length": 4}, "would cut through"),
    "too few clips": (TABLE[:12], {}, "train split is empty"),
    "no test label": (
        TABLE.with_columns(count=pl.when(pl.col("date") != DAY).then("count")),
        {"split": {"test": [DAY]}},
        "test split is empty of labels",
    ),
    "unknown clip": (TABLE, {"split": {"test": ["2024-01-9"]}}, "not a clip. Did you mean"),
    "no order in time": (TABLE, {"clip": "town", "split": {"method": "time"}}, "needs the clips' order"),
    "folds without kfold": (TABLE, {"split": {"folds": 3}}, "need data.split.method=kfold"),
    "misspelt option": (TABLE, {"coarse": {"clip": {"colum": "x"}}}, "Did you mean 'column'"),
    "aggregate overridden": (
        add_daily_totals(TABLE),
        {"coarse": TOTAL, "level_overrides": {"clip": {"aggregate": "mean"}}},
        "Set data.coarse.clip.aggregate",
    ),
    "no labels": (TABLE, {"target": None}, "There are no labels"),
    "no features": (TABLE.select("date", "count"), MINIMAL_FEATURES, "has no feature"),
    "negative count": (replace_cell(TABLE, "count", 0, "-2"), {"task": "count"}, "must not be negative"),
    "three classes": (TABLE, {"target": "town", "task": "binary"}, "needs two classes"),
}


@pytest.mark.parametrize("case", INVALID_INPUTS)
def test_invalid_input_raises_descriptive_error(tmp_path, case):
    table, options, message = INVALID_INPUTS[case]
    with pytest.raises(InputError, match=message):
        load_table(tmp_path, table, **options)


@pytest.mark.parametrize(
    ("totals", "level", "message"),
    [
        (
            replace_cell(compute_daily_totals(TABLE), "date", 2, "2023-01-01"),
            {},
            "row 4: '2023-01-01' .* matches no clip",
        ),
        (
            replace_cell(compute_daily_totals(TABLE), "date", 2, DAY),
            {},
            "row 4: .* repeats an earlier row's key",
        ),
        (compute_daily_totals(TABLE), {"span": 3}, "row 2: .* matches several windows"),
    ],
)
def test_invalid_join_raises_descriptive_error(tmp_path, totals, level, message):
    coarse = {"clip": {"column": "total", "path": write_table(tmp_path, totals, "days.csv"), **level}}
    with pytest.raises(InputError, match=message):
        load_table(tmp_path, TABLE, coarse=coarse)


def test_unmatched_totals_can_be_ignored(tmp_path):
    path = write_table(
        tmp_path, replace_cell(compute_daily_totals(TABLE), "date", 1, "2023-01-01"), "days.csv"
    )
    data = load_table(
        tmp_path, TABLE, coarse={"clip": {"column": "total", "path": path, "unmatched": "ignore"}}
    )
    assert [key for key, clip in get_clips_by_key(data).items() if clip["targets"]["clip"].isnan()] == [DAY]


def test_group_column_constrains_splits_and_is_not_a_feature(tmp_path):
    table = build_hourly_table(40).with_columns(site=pl.format("s{}", pl.col("date").rank("dense") % 8))
    data = load_table(tmp_path, table, group="site", split={"val": 0.25, "test": 0.25})
    assert [len(set(clips % 8)) for clips in data.parts.values()] == [4, 2, 2]
    assert "site" not in [feature["name"] for feature in data.source_state["features"]]
