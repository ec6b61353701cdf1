"""Training defaults, the validation method and batching, as functions of the data's statistics."""

import numpy as np
import pytest
import torch

from hierloss.data import ClipLoader
from hierloss.data.plan import DatasetStatistics, RunContext, plan_training
from hierloss.data.splits import SplitData
from tests.data.helpers import TOTAL, add_daily_totals, build_hourly_table, get_clip_keys, load_table


@pytest.mark.parametrize("fraction", [0.001, 0.02, 0.1, 0.3])
@pytest.mark.parametrize(("length", "spans"), [(24, ["clip"]), (720, [24]), (720, [24, "clip"]), (5000, [])])
def test_frame_step_has_enough_labels_or_uses_an_aggregate_span(fraction, length, spans):
    statistics = DatasetStatistics(500, 500 * length, round(fraction * 500 * length), 500 * len(spans), spans)
    plan = plan_training(statistics, RunContext())
    span = plan.levels["frame"]["span"]
    assert span in spans or plan.batch_size * fraction * (length if span == "clip" else span) >= 16
    assert span == "clip" or all(other == "clip" or other % span == 0 for other in spans)


def test_dense_labels_keep_a_step_per_frame():
    assert plan_training(DatasetStatistics(500, 12_000, 12_000, 500, ["clip"]), RunContext()).levels == {}


def test_few_labels_are_cross_fitted(tmp_path):
    data = load_table(
        tmp_path,
        add_daily_totals(build_hourly_table(40)),
        coarse=TOTAL,
        run_context=RunContext(takes_hints=True),
    )
    trained, validated = (
        {
            (key, int(split[index]["frames"]["member"][0]))
            for index, key in enumerate(get_clip_keys(data, split))
        }
        for split in (data.train, data.val)
    )
    days = {day for day, _ in validated}
    assert len(days) == len(validated) == 34 and not trained & validated
    assert trained | validated == {(day, member) for day in days for member in range(5)}
    assert not days & set(get_clip_keys(data, data.test))


def test_many_labels_get_one_network_and_a_validation_split(tmp_path):
    data = load_table(tmp_path, build_hourly_table(200, 24), run_context=RunContext(takes_hints=True))
    assert (data.hints["members"], len(data.train), len(data.val)) == (1, 140, 30)


def test_long_clips_are_not_batched_with_short_clips():
    lengths = [200_000, 30_000, *[10] * 200]
    clips = [
        {"frames": torch.full((1, 50), float(index)).expand(length, 50)}
        for index, length in enumerate(lengths)
    ]
    loader = ClipLoader(clips, batch_size=32, shuffle=True)
    for epoch in range(2):
        loader.set_epoch(epoch)
        batches = [(batch.frames.numel(), batch.frames[:, 0, 0].tolist()) for batch in loader]
        assert len(batches) == len(loader) and max(size for size, _ in batches) == 200_000 * 50
        assert sorted(clip for _, indices in batches for clip in indices) == list(range(202))


def test_plain_data_set_is_split_in_randperm_order():
    data = SplitData([{"frames": torch.zeros(1, 1)}] * 20, {"val": 0.15, "test": 0.25}, seed=3)
    order = torch.randperm(20, generator=torch.Generator().manual_seed(3)).tolist()
    assert (data.val.indices, data.test.indices, data.train.indices) == (order[:3], order[3:8], order[8:])
    assert np.flatnonzero(data.split_table()["split"] == "val").tolist() == sorted(order[:3])
