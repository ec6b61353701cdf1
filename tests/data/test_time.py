"""Timestamps determine calendar features, windows, missing rows and label positions."""

import datetime

import numpy as np
import polars as pl
import pytest
import torch

from hierloss.data.arrays import ArrayData
from hierloss.data.table import TableData
from hierloss.data.table.context import append_context
from hierloss.errors import InputError
from tests.data.helpers import TRAIN_ONLY, assert_same_clips, get_feature_names, load_table, write_table

TIMES = pl.datetime_range(datetime.datetime(2024, 1, 1), datetime.datetime(2024, 3, 31, 23), "1h", eager=True)
RNG = np.random.default_rng(0)
TABLE = pl.DataFrame({"time": TIMES, "x": RNG.normal(size=len(TIMES)), "count": RNG.poisson(50, len(TIMES))})
WHEN, ROW = pl.col("time").dt, pl.int_range(pl.len())
DAYS = TABLE.group_by(WHEN.date(), maintain_order=True).agg(total=pl.sum("count"))
DAILY = {"clip": "time", "period": "1d"}
TIMESTAMP_FORMATS = {
    "timestamps": ({"time": "time"}, DAILY),
    "ordered timestamps": ({"time": "time"}, DAILY | {"time": "time"}),
    "timestamps at a frequency": ({"time": "time"}, DAILY | {"time": "time", "frequency": "1h"}),
    "date and hour": ({"date": WHEN.date(), "hour": WHEN.hour()}, {}),
    "date and clock": ({"date": WHEN.date(), "at": WHEN.strftime("%H:%M")}, {"time": "at"}),
    "date and timestamp": ({"date": WHEN.date(), "at": "time"}, {}),
    "year, month and day": (
        {"Year": WHEN.year(), "Month": WHEN.month(), "Day": WHEN.day(), "Hour": WHEN.hour()},
        {"clip": ["Year", "Month", "Day"], "time": "Hour"},
    ),
}


@pytest.mark.parametrize("timestamp_format", TIMESTAMP_FORMATS)
def test_every_timestamp_format_gives_calendar_features(tmp_path, timestamp_format):
    columns, options = TIMESTAMP_FORMATS[timestamp_format]
    data = load_table(tmp_path, TABLE.select("x", "count", **columns), split=TRAIN_ONLY, **options)
    np.testing.assert_array_equal(data.source.get_timestamps(), TIMES.dt.epoch("us"))
    frames = torch.cat([data.train[index]["frames"] for index in range(91)])
    np.testing.assert_allclose(frames[:, 0], np.sin(TIMES.dt.hour().to_numpy() / 12 * np.pi), atol=1e-5)
    trend = data.hints["trend"]["column"]
    assert (frames[:, trend - 1] > 0).tolist() == (TIMES.dt.weekday() > 5).to_list()
    assert (frames[:, trend].diff() > 0).all()


def test_trend_is_constant_beyond_the_training_margin(tmp_path):
    data = load_table(tmp_path, TABLE, split={"method": "time", "val": 0, "test": 0.5}, **DAILY)
    assert data.test[-1]["frames"][:, data.hints["trend"]["column"]].tolist() == [2] * 24


def test_site_in_a_composite_date_key_is_a_feature(tmp_path):
    table = pl.concat([TABLE[:240].with_columns(site=site) for site in (1, 2)])
    assert get_feature_names(load_table(tmp_path, table, clip=["site", "time"], period="1d")) == [
        "time",
        "x",
        "site",
    ]


@pytest.mark.parametrize("timestamp_format", TIMESTAMP_FORMATS)
@pytest.mark.parametrize("missing_rows", [[24], [30, 31], [47]], ids=["first", "middle", "last"])
def test_total_of_an_incomplete_day_is_masked(tmp_path, caplog, timestamp_format, missing_rows):
    columns, options = TIMESTAMP_FORMATS[timestamp_format]
    table = TABLE[:240].with_columns(total=pl.sum("count").over(WHEN.date())).filter(~ROW.is_in(missing_rows))
    table = table.select("x", "count", "total", **columns)
    data = load_table(tmp_path, table, coarse={"clip": {"column": "total"}}, **options)
    assert np.flatnonzero(~data.labels["clip"].labelled_mask).tolist() == [1] and "holes=zero" in caplog.text
    data = load_table(tmp_path, table, coarse={"clip": {"column": "total", "holes": "zero"}}, **options)
    assert data.labels["clip"].labelled_mask.all()


def test_short_months_and_daylight_saving_days_are_complete(tmp_path):
    table = TABLE.with_columns(total=pl.sum("count").over(WHEN.month()))
    months = load_table(
        tmp_path, table, clip="time", period="1mo", coarse={"clip": {"column": "total"}}, split=TRAIN_ONLY
    )
    assert months.labels["clip"].labelled_mask.all()
    table = TABLE[:-2].with_columns(WHEN.replace_time_zone("UTC").dt.convert_time_zone("Europe/Paris"))[23:]
    table = table.with_columns(WHEN.strftime("%Y-%m-%dT%H:%M%:z"), total=pl.sum("count").over(WHEN.date()))
    days = load_table(tmp_path, table, time="time", coarse={"clip": {"column": "total"}}, **DAILY)
    assert days.source.layout.lengths[-1] == 23 and days.labels["clip"].labelled_mask.all()


@pytest.mark.parametrize("options", [{}, {"time": "time"}, {"time": "time", "frequency": "1h"}])
def test_span_may_be_a_duration(tmp_path, options):
    day = {"path": write_table(tmp_path, DAYS.reverse(), "days.csv"), "column": "total", "span": "1d"}
    data = load_table(
        tmp_path, TABLE[5:], clip="time", period="1mo", coarse={"day": day}, split=TRAIN_ONLY, **options
    )
    assert data.levels()["day"]["span"] == 24
    np.testing.assert_equal(data.labels["day"].values[:, 0], [np.nan, *DAYS["total"][1:]])


@pytest.mark.parametrize(
    ("span", "message"), [("90min", "multiple of the frequency"), ("1w", "cross the ends")]
)
def test_incompatible_duration_raises(tmp_path, span, message):
    with pytest.raises(InputError, match=message):
        load_table(
            tmp_path, TABLE, clip="time", period="1mo", coarse={"part": {"from_frames": True, "span": span}}
        )


@pytest.mark.parametrize(
    "timestamp_format", ["timestamps", "timestamps at a frequency", "date and clock", "year, month and day"]
)
def test_frame_labels_load_from_a_separate_file(tmp_path, timestamp_format):
    columns, options = TIMESTAMP_FORMATS[timestamp_format]
    table = TABLE[:480].select("x", count=pl.when(ROW % 7 == 0).then("count"), **columns)
    label_path = write_table(tmp_path, table.drop("x").drop_nulls().reverse(), "label_path.csv")
    separate = load_table(tmp_path, table.drop("count"), target_path=label_path, **options)
    assert_same_clips(load_table(tmp_path, table, **options), separate)


@pytest.mark.parametrize(
    ("row", "message"), [("b,3,1.5", "row 3: .* matches no frame"), ("a,1,2.5", "the same frame")]
)
def test_frame_labels_are_joined_by_file_and_frame(tmp_path, row, message):
    for name in "ab":
        np.savez(tmp_path / f"{name}.npz", frames=np.arange(3.0))
        write_table(tmp_path, "x\n1\n2\n4\n", f"{name}.txt")
    good = write_table(tmp_path, "file,frame,y\nb,2,0.5\na,1,1.5\n", "good.csv")
    bad = write_table(tmp_path, f"file,frame,y\na,1,1.5\n{row}\n", "bad.csv")
    options = {"target": "y", "split": TRAIN_ONLY}
    for data in (
        ArrayData(str(tmp_path), target_path=good, **options),
        TableData(f"{tmp_path}/*.txt", "file", target_path=good, **options),
    ):
        np.testing.assert_equal(data.labels["frame"].values[:, 0], [np.nan, 1.5, np.nan, np.nan, np.nan, 0.5])
    with pytest.raises(InputError, match=message):
        ArrayData(str(tmp_path), target_path=bad, **options)


def test_context_is_the_mean_and_the_moving_averages():
    frames = RNG.normal(size=(300, 2)).astype(np.float32)
    actual, column = append_context(frames, [1], ordered=True), pl.Series(frames[:, 1])
    averages = [column.ewm_mean(alpha=1 - np.exp(-1 / memory)) for memory in (1, 5)]
    ahead = column.reverse().ewm_mean(alpha=1 - np.exp(-1 / 3)).reverse()
    np.testing.assert_allclose(
        actual, np.column_stack([frames, [column.mean()] * 300, *averages, ahead]), atol=3e-3
    )
