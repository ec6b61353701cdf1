"""Each kind of label gets a task that learns it, and metrics in the data's own units."""

from functools import partial

import numpy as np
import polars as pl
import pytest
import torch

import hierloss as hl
from hierloss.errors import InputError
from hierloss.pooling import POOLING_REGISTRY
from tests.data.helpers import TOTAL, add_daily_totals, build_hourly_table, load_table

RNG = np.random.default_rng(0)
BASE = pl.DataFrame({"date": np.arange(1000) // 5, "x": RNG.normal(size=1000), "y": RNG.normal(size=1000)})
X, Y = pl.col("x"), pl.col("y")
KIND = pl.when(X > 0.4).then(pl.lit("run")).when(X < -0.4).then(pl.lit("sit")).otherwise(pl.lit("walk"))


def train_small_model(data, policy="joint", epochs=60):
    """Train a small network, and return the engine with its test metrics."""
    levels = [hl.Level(name, **arguments) for name, arguments in data.levels().items()]
    model = torch.nn.Sequential(
        torch.nn.Linear(*data.frame_shape, 16), torch.nn.Tanh(), torch.nn.Linear(16, data.outputs)
    )
    loop = hl.Loop(model, partial(torch.optim.Adam, lr=0.05), levels, policy)
    train, test = (
        hl.collate([part[index] for index in range(len(part))]) for part in (data.train, data.test)
    )
    for _ in range(epochs):
        loop.step(train)
    results = {}
    scores = loop.evaluate(test)
    for level in levels:
        for name, metric in level.metrics.items():
            metric.update(scores[level.name].prediction, scores[level.name].target)
            results[f"{level.name}/{name}"] = float(metric.compute())
    return loop, test, results


@pytest.mark.parametrize(
    ("columns", "task", "metric", "low", "high"),
    [
        ({"t": 1e6 + 50 * X}, "regression", "frame/mae", 0.01, 6),
        ({"t": (20 * (X / 2).exp()).round()}, "count", "frame/mae", 0.01, 2),
        ({"t": X > 0}, "binary", "frame/accuracy", 0.95, 1),
        ({"t": X.sign()}, "binary", "frame/auroc", 0.99, 1),
        ({"t": KIND}, "multiclass", "frame/f1", 0.9, 1),
        (
            {"t": (X > 0).cast(int), "u": pl.when(X < 1).then((Y > 0).cast(int))},
            "multilabel",
            "frame/f1",
            0.95,
            1,
        ),
    ],
)
def test_frame_tasks(tmp_path, columns, task, metric, low, high):
    data = load_table(tmp_path, BASE.with_columns(**columns), target=list(columns))
    assert data.kind == task
    assert low <= train_small_model(data)[2][metric] <= high


@pytest.mark.parametrize("aggregate", [None, *POOLING_REGISTRY])
def test_bag_labels_train_frame_scores(tmp_path, aggregate):
    table = BASE.with_columns(
        bag=pl.when((X > 1.2).any().over("date")).then(pl.lit("yes")).otherwise(pl.lit("no"))
    )
    data = load_table(
        tmp_path, table, target=None, coarse={"clip": {"column": "bag", "aggregate": aggregate}}
    )
    loop, test, results = train_small_model(data)
    assert results["clip/auroc"] >= 0.9
    scores = data.task.decode("clip", loop.predict(test, frames=True)["clip"]).squeeze(-1)
    assert ((scores >= 0) & (scores <= 1)).all()
    assert scores[test.frames[..., 0] > 1.5].mean() > scores[test.frames[..., 0] < 0.5].mean() + 0.3


@pytest.mark.parametrize("aggregate", ["mean", "sum"])
def test_class_columns_are_matched_by_name(tmp_path, aggregate):
    counts = {f"n_{name}": (pl.lit(name) == KIND).sum().over("date") for name in ("walk", "run", "sit")}
    coarse = {"clip": {"column": list(counts), "aggregate": aggregate}}
    data = load_table(
        tmp_path, BASE.with_columns(t=KIND, **counts), target="t", coarse=coarse, labelled_share=0
    )
    assert train_small_model(data)[2]["frame/accuracy"] > 0.85


@pytest.mark.parametrize("policy", ["recompute", "snapshot", "joint"])
def test_totals_alone_train_frames_of_variable_length_clips(tmp_path, policy):
    """A centred total would be wrong for every clip whose length is not the mean."""
    table = (
        BASE.filter(Y < 0.5)
        .with_columns(count=100.5 + 10 * X)
        .with_columns(total=pl.sum("count").over("date"))
    )
    data = load_table(tmp_path, table, coarse=TOTAL, labelled_share=0)
    assert data.task.centre == [0]
    assert train_small_model(data, policy, epochs=100)[2]["frame/mae"] < 1.5


@pytest.mark.parametrize("task", ["count", "regression"])
def test_metrics_are_in_the_datas_units(tmp_path, task):
    table = add_daily_totals(build_hourly_table(20))
    data = load_table(tmp_path, table, coarse=TOTAL, task=task, split={"method": "time"})
    loop, test, results = train_small_model(data, epochs=2)
    frames = data.task.decode("frame", loop.predict(test)["frame"]).numpy().reshape(3, 6)
    errors = frames - table["count"].to_numpy()[-18:].reshape(3, 6)
    assert results["frame/mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-4)
    assert results["clip/rmse"] == pytest.approx(np.sqrt(np.square(errors.sum(1)).mean()), rel=1e-4)


@pytest.mark.parametrize("level", ["frame", "clip"])
def test_proportions_have_bounded_predictions(tmp_path, level):
    if level == "frame":
        table = BASE.with_columns(t=(0.5 + X / 2).clip(0, 1))
        options = {"target": "t"}
    else:
        table = BASE.with_columns(t=(X > 0.5).mean().over("date"))
        options = {"target": None, "coarse": {"clip": {"column": "t", "aggregate": "mean"}}}
    data = load_table(tmp_path, table, **options)
    assert data.kind == "proportion"
    assert data.task.decode_frames(torch.tensor([[-1e4], [1e4]])).flatten().tolist() == pytest.approx([0, 1])
    assert train_small_model(data, epochs=150)[2][f"{level}/mae"] < 0.05
    assert load_table(tmp_path, table, task="regression", **options).kind == "regression"


def test_ambiguous_positive_class_requires_the_classes_option(tmp_path):
    def infer_classes(first, second, **options):
        table = BASE.with_columns(
            bag=pl.when(pl.col("date") < 99).then(pl.lit(first)).otherwise(pl.lit(second))
        )
        return load_table(tmp_path, table, target=None, coarse={"clip": {"column": "bag"}}, **options).classes

    assert infer_classes("musk", "non-musk") == ["non-musk", "musk"]
    assert infer_classes("cat", "dog", classes=["dog", "cat"]) == ["dog", "cat"]
    with pytest.raises(InputError, match=r"data.classes=\[NEGATIVE,POSITIVE\]"):
        infer_classes("cat", "dog")
