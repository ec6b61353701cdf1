"""Options are validated before any file is read, and `refit` equals construction."""

import pytest
import torch

from hierloss.data.arrays import ArrayData
from hierloss.data.media import AudioData, VideoData
from hierloss.data.plan import RunContext
from hierloss.data.table import TableData
from hierloss.errors import InputError
from tests.data.helpers import TOTAL, add_daily_totals, build_hourly_table


@pytest.mark.parametrize(
    ("data_class", "options", "message"),
    [
        (TableData, {"clp": "date"}, "data has no option 'clp'. Did you mean 'clip'"),
        (TableData, {"clip": "date", "aligned": True}, "data has no option 'aligned'"),
        (TableData, {"clip": {"date": 1}}, "data.clip must be a string"),
        (TableData, {"clip": "date", "header": 0}, "data.header must be true or false, got 0"),
        (TableData, {"clip_length": 0}, "data.clip_length must be an integer of at least 1, got 0"),
        (TableData, {"clip": "date", "coarse": "total"}, "data.coarse must be a mapping"),
        (TableData, {"coarse": {"day": {"colum": "total"}}}, "data.coarse.day has no option 'colum'"),
        (ArrayData, {"standardize": False}, "Did you mean 'standardise'"),
        (ArrayData, {"task": "counts"}, "data.task cannot be 'counts'. Did you mean 'count'"),
        (ArrayData, {"labelled_share": 5}, "data.labelled_share must be from 0 to 1, got 5"),
        (AudioData, {"event": "strong.tsv"}, "Did you mean 'events'"),
        (AudioData, {"hop": "fast"}, "data.hop must be a positive number, got 'fast'"),
        (VideoData, {"rate": 10}, "data has no option 'rate'"),
        (VideoData, {"split": {"val": 15}}, "data.split.val must be a fraction"),
    ],
)
def test_invalid_option_is_named(data_class, options, message):
    with pytest.raises(InputError, match=message):
        data_class("does_not_exist", **options)


def test_refit_equals_construction_and_leaves_the_original_unchanged():
    table = add_daily_totals(build_hourly_table(40))
    options = {"clip": "date", "target": "count", "coarse": TOTAL, "labelled_share": 0.5}
    context = RunContext(takes_hints=True)
    original = TableData(table, **options)
    actual = original.refit({"seed": 3, "level_overrides": {}}, context)
    assert actual.source is original.source
    pairs = [
        (actual, TableData(table, seed=3, run_context=context, **options)),
        (original, TableData(table, **options)),
    ]
    for data, expected in pairs:
        assert data.state_dict() == expected.state_dict()
        for split in ("train", "val", "test"):
            torch.testing.assert_close(
                list(getattr(data, split)), list(getattr(expected, split)), rtol=0, atol=0, equal_nan=True
            )


def test_refit_returns_none_if_the_source_could_differ():
    class UserData(TableData):
        pass

    node = {"seed": 0, "level_overrides": {}}
    data = TableData(build_hourly_table(), "date", "count")
    assert data.refit(node, RunContext(resumed=data.state_dict())) is None
    assert data.refit(node, RunContext(stride=2)) is None
    assert UserData(build_hourly_table(), "date", "count").refit(node, RunContext()) is None
