import datetime

import numpy as np
import polars as pl
import torch

from hierloss.data.stored import StoredData
from hierloss.data.table import TableData

TRAIN_ONLY = {"val": 0, "test": 0}
TOTAL = {"clip": {"column": "total"}}


def build_hourly_table(days=12, length=6):
    """Build a table of hourly counts that depend on the temperature and the town."""
    rng = np.random.default_rng(0)
    day, hour = np.divmod(np.arange(days * length), length)
    temp = rng.normal(10, 5, len(day)).round(2)
    town = rng.choice(["Bern", "Zürich", "Orléans"], len(day))
    return pl.DataFrame(
        {
            "date": [str(datetime.date(2024, 1, 8) + datetime.timedelta(int(number))) for number in day],
            "hour": hour,
            "temp": temp,
            "town": town,
            "count": rng.poisson(1000 * np.exp(temp / 10 - 1) * np.where(town == "Bern", 2, 1)),
        }
    )


def compute_daily_totals(table):
    return table.group_by("date", maintain_order=True).agg(total=pl.sum("count"))


def add_daily_totals(table):
    return table.with_columns(total=pl.sum("count").over("date"))


def replace_cell(table, column, row, value):
    cells = table[column].cast(pl.String).to_list()
    cells[row] = value
    return table.with_columns(pl.Series(column, cells))


def write_table(directory, content, name="hours.csv"):
    if isinstance(content, pl.DataFrame):
        content = content.write_csv()
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(directory / name)


def load_table(directory, content, **options):
    return TableData(write_table(directory, content), **{"clip": "date", "target": "count", **options})


def get_clip_keys(data, dataset):
    """Return the key of each item of `dataset`, which is a split of `data`."""
    return [data.source.layout.format_key(clip_index) for clip_index in dataset.clips]


def get_clips_by_key(data):
    """Return the clips of all splits by key."""
    datasets = filter(None, (data.train, data.val, data.test))
    return {
        key: dataset[index] for dataset in datasets for index, key in enumerate(get_clip_keys(data, dataset))
    }


def get_unscaled_targets(data, clip, level):
    return data.task.unscale(clip["targets"][level].double()).squeeze(-1)


def get_feature_names(data):
    return [feature["name"] for feature in data.source_state["features"]]


def read_model_input(data, source, clip_index):
    """Encode a clip of `source` with the state that `data` has fitted."""
    return StoredData(type(data), data.state_dict()).create_dataset(source).read_input(clip_index)


def assert_same_clips(first, second):
    assert {name: part.tolist() for name, part in first.parts.items()} == {
        name: part.tolist() for name, part in second.parts.items()
    }
    torch.testing.assert_close(
        list(get_clips_by_key(first).values()), list(get_clips_by_key(second).values()), equal_nan=True
    )
