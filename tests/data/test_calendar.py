"""Calendar periods of unequal length, and dates that are stored as numbers."""

import datetime

import numpy as np
import polars as pl
import pytest

from hierloss.data.table import TableData
from hierloss.errors import InputError
from tests.data.helpers import TRAIN_ONLY, assert_same_clips, load_table, read_model_input, write_table

DATE = pl.col("date").dt
ROW_INDEX = pl.int_range(pl.len())
MEAN_LEVEL = {"clip": {"column": "mean", "aggregate": "mean"}}
SCHEDULES = {
    "weeks in quarters": ("1w", True, "3mo", {"period": "3mo"}),
    "weeks in months": ("1w", True, "1mo", {"period": "1mo"}),
    "weeks in named quarters": ("1w", True, "3mo", {"clip": "name"}),
    "fortnights in quarters": ("2w", True, "3mo", {"period": "3mo"}),
    "business days in months": ("1d", DATE.weekday() < 6, "1mo", {"period": "1mo"}),
    "days in named months": ("1d", True, "1mo", {"clip": "name", "time": "date", "frequency": "1d"}),
    "days in years": ("1d", True, "1y", {"period": "1y"}),
    "months in quarters": ("1mo", True, "3mo", {"period": "3mo"}),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_only_periods_with_a_missing_row_lose_their_label(tmp_path, schedule):
    step, row_filter, period, options = SCHEDULES[schedule]
    dates = pl.date_range(datetime.date(2010, 1, 1), datetime.date(2013, 12, 31), step, eager=True)
    table = pl.DataFrame({"date": dates}).filter(row_filter).with_columns(x=(ROW_INDEX * 1.5).sin())
    table = table.with_columns(
        mean=pl.mean("x").over(DATE.truncate(period)),
        name=DATE.strftime("%Y-%m" if period == "1mo" else "%YQ%q"),
    )
    options = {"target": None, "coarse": MEAN_LEVEL, "split": TRAIN_ONLY, "features": "x", **options}
    data = load_table(tmp_path, table, **options)
    assert data.labels["clip"].labelled_mask.all()

    period_indices = table.select(DATE.truncate(period).rank("dense") - 1).to_series()
    for row in (0, len(table) // 3, len(table) - 1):
        incomplete = table.filter(row != ROW_INDEX)
        label = load_table(tmp_path, incomplete, **options).labels["clip"]
        assert np.flatnonzero(~label.labelled_mask).tolist() == [period_indices[row]]

    first_period = table.filter(period_indices == 0)
    for rows, expected in [(first_period, False), (first_period[:-1], True)]:
        source = TableData.open_new_source(data.state_dict(), write_table(tmp_path, rows))
        assert source.layout.find_incomplete_windows("clip").tolist() == [expected]


def test_yearly_holidays_are_not_missing_rows(tmp_path):
    dates = pl.date_range(datetime.date(2015, 1, 1), datetime.date(2019, 12, 31), eager=True)
    is_fixed_holiday = DATE.strftime("%m-%d").is_in(["01-01", "07-04", "12-25"])
    is_last_monday_in_may = (DATE.month() == 5) & (DATE.weekday() == 1) & (DATE.day() > 24)
    is_thanksgiving = (DATE.month() == 11) & (DATE.weekday() == 4) & DATE.day().is_between(22, 28)
    is_holiday = is_fixed_holiday | is_last_monday_in_may | is_thanksgiving
    is_missing = pl.col("date") == datetime.date(2016, 5, 10)
    table = pl.DataFrame({"date": dates}).filter(DATE.weekday() < 6, ~is_holiday, ~is_missing)
    table = table.with_columns(x=(ROW_INDEX * 1.5).sin(), mean=DATE.month() + 0.5)
    data = load_table(tmp_path, table, period="1mo", target=None, coarse=MEAN_LEVEL, split=TRAIN_ONLY)
    assert np.flatnonzero(~data.labels["clip"].labelled_mask).tolist() == [16]


def test_february_is_complete_if_rows_have_only_a_day_number(tmp_path):
    dates = pl.date_range(datetime.date(2023, 1, 1), datetime.date(2023, 12, 30), eager=True)
    table = pl.DataFrame({"date": dates}).select(
        key=DATE.strftime("%Y-%m"), n=DATE.day(), mean=DATE.month() + 0.5
    )
    data = load_table(tmp_path, table, clip="key", time="n", target=None, coarse=MEAN_LEVEL, split=TRAIN_ONLY)
    assert data.labels["clip"].labelled_mask.tolist() == [True] * 11 + [False]


TIMES = pl.datetime_range(datetime.datetime(2024, 1, 1), datetime.datetime(2024, 2, 9, 23), "1h", eager=True)
HOURS = pl.DataFrame({"date": TIMES, "count": np.random.default_rng(0).poisson(50, len(TIMES))})
SERIAL = 45292 + ROW_INDEX / 24  # Spreadsheets store 2024-01-01 as 45292.


@pytest.mark.parametrize("digits", [3, 5, 10])
@pytest.mark.parametrize("options", [{}, {"time": "date", "frequency": "1h"}])
@pytest.mark.parametrize("csv_options", [{}, {"separator": ";", "decimal_comma": True}])
def test_serial_timestamps_equal_iso_timestamps(tmp_path, digits, options, csv_options):
    content = HOURS.with_columns(date=SERIAL.round(digits)).write_csv(**csv_options)
    actual = load_table(tmp_path, content, period="1d", **options)
    np.testing.assert_array_equal(actual.source.get_timestamps(), TIMES.dt.epoch("us"))
    assert_same_clips(actual, load_table(tmp_path, HOURS, period="1d", **options))


@pytest.mark.parametrize(
    "number", [SERIAL.floor().cast(int), DATE.strftime("%Y%m%d")], ids=["serial", "YYYYMMDD"]
)
def test_numeric_dates_are_interchangeable_with_iso_dates(tmp_path, number):
    iso_rows = HOURS.with_columns(date=DATE.date(), hour=DATE.hour(), total=pl.sum("count").over(DATE.date()))
    numeric_rows = iso_rows.with_columns(date=number)
    expected = load_table(tmp_path, iso_rows, coarse={"clip": {"column": "total"}})
    for rows, totals in [(numeric_rows, iso_rows), (iso_rows, numeric_rows)]:
        level = {
            "column": "total",
            "path": write_table(tmp_path, totals.select("date", "total").unique(), "days.csv"),
        }
        assert_same_clips(load_table(tmp_path, rows.drop("total"), coarse={"clip": level}), expected)
    source = TableData.open_new_source(expected.state_dict(), write_table(tmp_path, numeric_rows))
    np.testing.assert_array_equal(
        read_model_input(expected, source, 3), read_model_input(expected, expected.source, 3)
    )


@pytest.mark.parametrize(
    "number",
    [DATE.epoch("s"), DATE.epoch("ms"), DATE.strftime("%Y%m%d%H"), DATE.strftime("%Y%m%d%H%M%S")],
    ids=["Unix seconds", "Unix milliseconds", "YYYYMMDDHH", "YYYYMMDDHHMMSS"],
)
def test_integer_timestamps_are_dates_only_under_a_date_name(tmp_path, number):
    table = HOURS.with_columns(date=number)
    assert_same_clips(load_table(tmp_path, table, period="1d"), load_table(tmp_path, HOURS, period="1d"))
    table = table.select("count", x=ROW_INDEX.sin(), subject=pl.first("date").over(ROW_INDEX // 24))
    assert load_table(tmp_path, table, clip="subject").source.get_timestamps() is None


def test_serial_numbers_under_another_name_require_the_option(tmp_path):
    table = HOURS.select("count", hour=DATE.hour(), batch=SERIAL.floor())
    with pytest.raises(InputError, match=r"'batch' .* 2024-01-01.*data.numeric_dates=\[batch\]"):
        load_table(tmp_path, table, clip="batch")
    data = load_table(tmp_path, table, clip="batch", numeric_dates="batch")
    np.testing.assert_array_equal(data.source.get_timestamps(), TIMES.dt.epoch("us"))
    assert load_table(tmp_path, table, clip="batch", numeric_dates=[]).source.get_timestamps() is None
    with pytest.raises(InputError, match=r"data.numeric_dates must list .* got 'hour'"):
        load_table(tmp_path, table, clip="batch", numeric_dates="hour")
