"""Ambiguous input raises an error, and the option that the message names resolves it."""

import numpy as np
import polars as pl
import pytest

from hierloss.data.arrays import ArrayData
from hierloss.errors import InputError
from tests.data.helpers import (
    TOTAL,
    TRAIN_ONLY,
    add_daily_totals,
    build_hourly_table,
    get_clips_by_key,
    get_feature_names,
    get_unscaled_targets,
    load_table,
)

TABLE = build_hourly_table(20)
RNG = np.random.default_rng(0)
ROW = pl.int_range(pl.len())


@pytest.mark.parametrize(
    ("column", "code"), [("count", -200), ("count", -1), ("temp", -999), ("temp", 9999.9)]
)
def test_sentinel_value_requires_the_missing_option(tmp_path, column, code):
    table = TABLE.with_columns(pl.when(ROW % 7 == 0).then(code).otherwise(column).alias(column))
    with pytest.raises(InputError, match=rf"'{column}' holds {code} .*data.missing=\[{code}\]"):
        load_table(tmp_path, table)
    emptied = table.with_columns(pl.when(pl.col(column) != code).then(column))
    coded, empty = load_table(tmp_path, table, missing=[code]), load_table(tmp_path, emptied)
    assert coded.task == empty.task and coded.source_state["features"] == empty.source_state["features"]
    assert load_table(tmp_path, table, missing=[]).state_dict() != coded.state_dict()


@pytest.mark.parametrize("values", [np.arange(120) % 12 - 1, np.arange(120) % 50 - 200, np.arange(120) % 100])
def test_ordinary_extreme_is_not_a_sentinel(tmp_path, values):
    assert "temp" in get_feature_names(load_table(tmp_path, TABLE.with_columns(temp=values)))


@pytest.mark.parametrize("codes", [[10, 20, 30], [1, 2], [0, 1, 2], [1, 2, 3, 4, 5, 6], [-1, 0, 1]])
def test_class_codes_require_an_explicit_task(tmp_path, codes):
    table = TABLE.with_columns(count=RNG.choice(codes, 120))
    with pytest.raises(InputError, match=r"data.task=multiclass"):
        load_table(tmp_path, table)
    assert load_table(tmp_path, table, task="multiclass").classes == list(map(str, codes))


def test_small_counts_are_counts(tmp_path):
    assert (
        load_table(tmp_path, TABLE.with_columns(count=np.random.default_rng(0).poisson(3, 120))).kind
        == "count"
    )
    summed = add_daily_totals(TABLE.with_columns(count=RNG.integers(3, size=120)))
    assert load_table(tmp_path, summed, coarse=TOTAL).kind == "count"


@pytest.mark.parametrize("both", ["cat,dog", "dog; cat", "['cat', 'dog']"])
def test_cell_may_list_several_labels(tmp_path, both):
    table = TABLE.with_columns(count=pl.Series(["cat", both, "dog", None, "bird", "cat"] * 20))
    data = load_table(tmp_path, table)
    assert data.kind == "multilabel" and data.labels["frame"].columns == ["bird", "cat", "dog"]
    np.testing.assert_equal(data.labels["frame"].values[:4], [[0, 1, 0], [0, 1, 1], [0, 0, 1], [np.nan] * 3])


def test_comma_may_be_part_of_a_name(tmp_path):
    table = TABLE.with_columns(count=pl.Series(["Paris, France", "Lyon, France", "Bonn, Germany"] * 40))
    with pytest.raises(InputError, match="one class or a list"):
        load_table(tmp_path, table)
    assert len(load_table(tmp_path, table, task="multiclass").classes) == 3


@pytest.mark.parametrize(
    "labels", [RNG.integers(2, size=120), RNG.choice(["walk", "run", "sit"], 120), RNG.poisson(3, 120)]
)
@pytest.mark.parametrize(
    "copy", [pl.col("count"), pl.col("count").rank("dense") * 3, "a" + pl.col("count").cast(str)]
)
def test_recoded_label_copy_is_not_a_feature(tmp_path, labels, copy):
    table = TABLE.with_columns(count=labels).with_columns(copy=copy)
    assert get_feature_names(load_table(tmp_path, table, calendar=False)) == ["hour", "temp", "town"]


def test_bag_label_copy_is_not_a_feature(tmp_path):
    table = build_hourly_table(40).with_columns(label=ROW // 6 % 2).with_columns(name=pl.col("label") == 1)
    data = load_table(tmp_path, table, target=None, coarse={"clip": {"column": "label"}})
    assert "name" not in get_feature_names(data) and "temp" in get_feature_names(data)


TIMESTAMP_TABLE = TABLE.select("temp", "count", date=pl.format("{} 0{}:00", "date", "hour"))


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (TIMESTAMP_TABLE, {"period": "1d"}),
        (TIMESTAMP_TABLE, {"period": "1d", "time": "date"}),
        (TABLE, {}),
        (TABLE, {"time": "hour"}),
    ],
)
def test_duplicate_times_follow_the_duplicates_option(tmp_path, table, options):
    table = pl.concat([table, table[:1].with_columns(pl.col("count") + 10)])
    with pytest.raises(InputError, match=r"row 122 is the same frame as .*row 2.*data.duplicates"):
        load_table(tmp_path, table, **options)
    for rule, added in {"first": 0, "mean": 5}.items():
        data = load_table(tmp_path, table, duplicates=rule, **options)
        expected = TABLE["count"][:6].to_numpy() + added * (np.arange(6) == 0)
        np.testing.assert_allclose(
            get_unscaled_targets(data, get_clips_by_key(data)["2024-01-08"], "frame"), expected, rtol=1e-6
        )
        assert len(data.source.get_index()) == 120


@pytest.mark.parametrize(
    ("labels", "options", "known"),
    [
        ([-99, -100, -101], {}, 3),
        ([5, -100, 7], {"task": "regression"}, 3),
        ([5, -100, 7], {}, 2),
        ([5.5, -7, 7], {"missing": [-7]}, 2),
    ],
)
def test_minus_100_is_unlabelled_only_among_classes_and_counts(tmp_path, labels, options, known):
    np.savez(tmp_path / "0.npz", frames=np.arange(3.0), level=labels)
    assert (
        ArrayData(str(tmp_path), "level", split=TRAIN_ONLY, **options).labels["frame"].labelled_mask.sum()
        == known
    )
