"""A data frame gives the same clips as the same table in a file, and arrays the same as their files."""

import datetime
import tempfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from hierloss.data.arrays import ArrayData
from hierloss.data.stored import StoredData
from hierloss.data.table import TableData
from hierloss.errors import InputError
from tests.data.helpers import assert_same_clips, build_hourly_table, compute_daily_totals
from tests.data.media.factories import load_audio_data, write_audio_dataset


@pytest.fixture(autouse=True)
def _change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def to_pandas(table):
    return pd.DataFrame(table.to_dict(as_series=False))


def build_pandas_table():
    """Return hourly rows with a missing value in each of a float, a text and the label column."""
    table = to_pandas(build_hourly_table(40)).assign(is_wet=lambda rows: rows["temp"] < 8)
    table["count"] = table["count"].where(table.index % 3 > 0)
    table.loc[5, "temp"] = np.nan
    table.loc[7, "town"] = None
    return table


def add_timestamps(table, time_zone=None):
    stamps = pd.to_datetime(table["date"]) + pd.to_timedelta(table["hour"], "h")
    return table.assign(stamp=stamps.dt.tz_localize(time_zone)).drop(columns="hour")


CONVERSIONS = {
    "plain": lambda table: table,
    "filtered index": lambda table: table.iloc[6:].iloc[::-1],
    "named index": lambda table: table.set_index("date"),
    "index that is also a column": lambda table: table.set_index("date", drop=False),
    "multi-index": lambda table: table.set_index(["date", "hour"]),
    "datetime index": lambda table: table.assign(date=pd.to_datetime(table["date"])).set_index("date"),
    "date objects": lambda table: table.assign(date=pd.to_datetime(table["date"]).dt.date),
    "periods": lambda table: table.assign(date=pd.to_datetime(table["date"]).dt.to_period("D")),
    "timestamps": add_timestamps,
    "time zone": lambda table: add_timestamps(table, "Asia/Tokyo"),
    "fixed offset": lambda table: add_timestamps(table, datetime.timezone(datetime.timedelta(hours=5.5))),
    "categoricals": lambda table: table.astype({"town": "category", "date": "category", "hour": "category"}),
    "intervals": lambda table: table.assign(temp=pd.cut(table["temp"], 3)),
    "nullable types": lambda table: table.convert_dtypes(),
    "objects": lambda table: table.astype(object),
    "missing Boolean": lambda table: table.assign(
        is_wet=table["is_wet"].astype(object).where(table.index > 3)
    ),
    "mixed types": lambda table: table.assign(
        town=table["town"].astype(object).where(table.index % 9 > 0, 7)
    ),
    "empty column": lambda table: table.assign(note=None),
    "integer names": lambda table: table.rename(columns={"temp": 3}),
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_pandas_frame_equals_its_csv_file(conversion):
    table = CONVERSIONS[conversion](build_pandas_table())
    table.to_csv("hours.csv", index=table.index.names[0] not in (None, *table.columns))
    options = {"clip": "date", "target": "count", "split": {"test": ["2024-01-20", "2024-01-21"]}}
    expected = TableData("hours.csv", **options)
    actual = TableData(table, **options)
    assert actual.state_dict() == expected.state_dict()
    for split in ("train", "val", "test"):
        torch.testing.assert_close(
            list(getattr(actual, split)), list(getattr(expected, split)), rtol=0, atol=0, equal_nan=True
        )


def test_polars_frame_equals_its_files():
    table = build_hourly_table(40).with_columns(
        pl.col("date").str.to_date(),
        pl.col("town").cast(pl.Categorical),
        pl.when(pl.col("hour") > 0).then("count"),
        pl.when(pl.col("temp") > 0).then("temp").otherwise(np.nan),
    )
    table.write_csv("hours.csv")
    table.write_parquet("hours.parquet")
    for path in ("hours.csv", "hours.parquet", [table.head(60), table.tail(-60)]):
        assert_same_clips(TableData(table, "date", "count"), TableData(path, "date", "count"))


@pytest.mark.parametrize("convert", [to_pandas, pl.DataFrame])
def test_every_label_table_may_be_a_data_frame(convert, monkeypatch):
    hours = build_hourly_table(20)
    days = compute_daily_totals(hours).with_columns(site=pl.int_range(pl.len()) // 2)
    tables = {
        "hours": hours.drop("count"),
        "counts": hours.gather_every(4).drop("temp", "town"),
        "days": days,
    }

    def load_data(hours, counts, days):
        coarse = {"clip": {"path": days, "column": "total"}}
        options = {"time": "hour", "target_path": counts, "group": "site", "group_path": days, "dir": "."}
        return TableData(hours, "date", "count", coarse=coarse, **options)

    for name, table in tables.items():
        table.write_csv(f"{name}.csv")
    expected = load_data(*(f"{name}.csv" for name in tables))
    monkeypatch.setattr(tempfile, "tempdir", "does_not_exist")
    assert_same_clips(load_data(*map(convert, tables.values())), expected)


def test_events_and_tags_may_be_data_frames(tmp_path):
    write_audio_dataset(tmp_path, 4, 2, 2)
    coarse = {"clip": {"path": pl.read_csv("weak.tsv", separator="\t"), "column": "event_labels"}}
    actual = load_audio_data(events=pd.read_csv("strong.tsv", sep="\t"), coarse=coarse)
    assert_same_clips(actual, load_audio_data())


def test_file_keys_may_be_integers():
    for index in range(4):
        np.savez(f"{index}.npz", frames=np.arange(3.0) + index)
    coarse = {"clip": {"path": pd.DataFrame({"file": [3, 0], "total": [1.5, 2.5]}), "column": "total"}}
    data = ArrayData(".", coarse=coarse, split={"val": 0, "test": 0})
    np.testing.assert_array_equal(data.labels["clip"].values[:, 0], [2.5, np.nan, np.nan, 1.5])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (build_hourly_table().lazy(), "data.path must be a path, or .* data frame, got LazyFrame"),
        (build_hourly_table().head(0), "The data frame in data.path has no rows"),
        (build_pandas_table().rename(columns={"town": "temp"}), "several columns named 'temp'"),
        (build_pandas_table().assign(temp=np.inf), "data frame in data.path, row 1: 'inf' in column 'temp'"),
    ],
)
def test_invalid_data_frame_raises_input_error(table, message):
    with pytest.raises(InputError, match=message):
        TableData(table, "date", "count")


@pytest.mark.parametrize("scaled", [False, True])
def test_arrays_in_memory_equal_their_files(scaled):
    clips = list(np.random.default_rng(0).normal(5, 2, (4, 6, 3)))
    mask = np.arange(6) != 2
    for index, frames in enumerate(clips):
        np.savez(f"{index}.npz", frames=frames, level=frames[:, 0], mask=mask | (index > 0))
    stored = StoredData(ArrayData, ArrayData(".", "level").state_dict())
    expected = stored.open_source(".")
    actual = stored.open_source(
        [{"frames": clips[0], "mask": mask}, torch.tensor(clips[1], requires_grad=True), *clips[2:]]
    )
    assert actual.get_index().equals(expected.get_index())
    actual_clips, expected_clips = (
        list(stored.create_dataset(source, scaled=scaled)) for source in (actual, expected)
    )
    torch.testing.assert_close(actual_clips, expected_clips, rtol=0, atol=0)
    assert (actual_clips[1]["frames"].numpy() == clips[1]).all() != scaled
