"""`Run.evaluate` and `hierloss-evaluate`, against the metrics of the run and scores from `predict`."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score

import hierloss as hl
from hierloss.cli import evaluate, train
from hierloss.data.arrays import ArrayData
from hierloss.data.table import TableData
from hierloss.results.events import event_f1, segment_f1
from tests.cli.helpers import DIGITS, SUMS
from tests.data.helpers import add_daily_totals, build_hourly_table, compute_daily_totals
from tests.data.media.factories import EVENT_HEADER, write_audio, write_audio_dataset, write_table
from tests.data.test_arrays import write_clips
from tests.data.test_commands import read_metrics, run_command

HOURS = build_hourly_table(30)
DAYS = compute_daily_totals(HOURS)
SHORT_RUN = {"trainer": {"max_epochs": 1, "enable_progress_bar": False}, "plots": False}
STORED_RUNS = Path(__file__).parents[1] / "cli/stored_runs"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train_table_run(table, output_directory="run", *, baselines=False, **options):
    data = TableData(table, "date", time="hour", frequency=1, **options)
    return hl.train_run(
        data, output_directory=output_directory, model="mlp", baselines=baselines, **SHORT_RUN
    )


def get_test_keys(run_directory):
    splits = pl.read_csv(Path(run_directory, "splits.csv"), infer_schema=False)
    return splits.filter(split="test").to_series(0).to_list()


def assert_reproduces_test_metrics(actual, run_directory):
    """Compare with all test scores of the run but those of the trees, which evaluation does not fit."""
    metrics = read_metrics(Path(run_directory))
    expected = {
        key: value for key, value in metrics.items() if key.startswith("test/") and "trees" not in key
    }
    assert any("constant_" in key for key in expected)
    assert {key: actual.get(key) for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.fixture(scope="module")
def table_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("table")
    HOURS.write_csv(directory / "hours.csv")
    DAYS.write_csv(directory / "days.csv")
    coarse = {
        "clip": {"path": str(directory / "days.csv"), "column": "total"},
        "half": {"from_frames": True, "span": 3, "aggregate": "mean"},
    }
    path = str(directory / "hours.csv")
    return train_table_run(path, directory / "run", baselines=True, target="count", coarse=coarse)


def test_command_reproduces_the_test_metrics_of_a_table_run(table_run, capsys):
    is_test = pl.col("date").is_in(get_test_keys(table_run.directory))
    HOURS.filter(is_test).write_csv("test.csv")
    DAYS.filter(is_test).write_csv("test_days.csv")
    arguments = [f"run={table_run.directory}", "data.path=test.csv", "data.coarse.clip.path=test_days.csv"]
    run_command(evaluate, *arguments, "output=out")
    assert_reproduces_test_metrics(read_metrics(Path("out")), table_run.directory)
    assert "test/frame/mae" in capsys.readouterr().out

    Path("out/metrics.json").write_text("user data")
    with pytest.raises(SystemExit):
        run_command(evaluate, *arguments, "output=out")
    assert "exists already" in capsys.readouterr().err
    assert Path("out/metrics.json").read_text() == "user data"
    for name in ("evaluation", "evaluation_2"):
        run_command(evaluate, *arguments)
        assert (table_run.directory / name / "metrics.json").exists()


def test_scores_of_data_frames_equal_those_computed_from_predictions(table_run):
    hours = HOURS.with_columns(count=pl.when(pl.col("hour") != 1).then(3 * pl.col("count")))
    days = DAYS[::2]
    metrics = table_run.evaluate(hours, coarse={"clip": {"path": days}}, batch_size=7, device="cpu")
    tables = table_run.predict(hours)
    frame_errors = (tables["frame"]["predicted_count"] - hours["count"]).drop_nulls()
    assert metrics["test/frame/label_count"] == len(frame_errors) == 150
    assert metrics["test/frame/mae"] == pytest.approx(frame_errors.abs().mean(), rel=1e-5)
    assert metrics["test/frame/rmse"] == pytest.approx((frame_errors**2).mean() ** 0.5, rel=1e-5)
    clip_errors = tables["clip"]["predicted_total"][::2] - days["total"]
    assert metrics["test/clip/mae"] == pytest.approx(clip_errors.abs().mean(), rel=1e-5)
    assert metrics["test/half/label_count"] == 30

    labels = hours.select("date", "hour", "count")
    joined = table_run.evaluate(hours.drop("count"), target_path=labels)
    assert joined["test/frame/mae"] == pytest.approx(metrics["test/frame/mae"], rel=1e-5)


def test_pandas_data_frames_give_the_scores_of_polars_data_frames(table_run):
    hours, days = (pd.DataFrame(table.to_dict(as_series=False)) for table in (HOURS, DAYS))
    expected = table_run.evaluate(HOURS, coarse={"clip": {"path": DAYS}})
    assert table_run.evaluate(hours, coarse={"clip": {"path": days}}) == pytest.approx(expected)


def test_training_label_table_is_not_read(table_run, caplog):
    metrics = table_run.evaluate(add_daily_totals(HOURS))
    assert not any(key.startswith("test/clip/") for key in metrics)
    assert "data.coarse.clip.path" in caplog.text
    with pytest.raises(hl.InputError, match=r"No label was found.*data.coarse.clip.path"):
        table_run.evaluate(HOURS.drop("count"))


def test_totals_alone_are_scored(table_run):
    metrics = table_run.evaluate(HOURS.drop("count"), coarse={"clip": {"path": DAYS}})
    assert {key.split("/")[1] for key in metrics} == {"clip", "loss"}


def test_total_of_an_incomplete_day_is_not_scored(table_run):
    metrics = table_run.evaluate(HOURS[:9], coarse={"clip": {"path": DAYS[:2]}})
    assert metrics["test/clip/label_count"] == 1


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (HOURS, {"coarse": {"day": {"path": DAYS}}}, "cannot be 'day'"),
        (HOURS, {"coarse": {"clip": {"path": DAYS, "aggregate": "mean"}}}, "aggregate=sum"),
        (HOURS, {"events": "test.tsv"}, "data.events needs a run on audio or video"),
        (HOURS, {"target": ["count", "hour"]}, "must have 1 column"),
        (HOURS, {"device": "abacus"}, "device=abacus cannot be used"),
        (HOURS.with_columns(count=None), {}, "No label was found"),
        (
            HOURS.with_columns(count=pl.when(pl.col("hour") > 0).then("count").otherwise(-99999)),
            {},
            "missing",
        ),
    ],
)
def test_invalid_input_raises(table_run, table, options, message):
    with pytest.raises(hl.InputError, match=message):
        table_run.evaluate(table, **options)


def test_run_on_totals_is_scored_on_frame_labels():
    run = train_table_run(add_daily_totals(HOURS).drop("count"), coarse={"clip": {"column": "total"}})
    metrics = run.evaluate(add_daily_totals(HOURS), target="count")
    frames = run.predict(add_daily_totals(HOURS), totals={"column": "total"})["frame"]
    for key, column in {"test/frame/mae": "predicted_total", "test/frame/split_mae": "split_total"}.items():
        assert metrics[key] == pytest.approx((frames[column] - HOURS["count"]).abs().mean(), rel=1e-5)
    assert metrics["test/loss"] == metrics["test/clip/loss"]


@pytest.mark.parametrize("classes", [["cat", "dog", "owl"], ["1", "2"]])
def test_labels_are_matched_to_the_classes_of_the_run(classes):
    table = HOURS.drop("count").with_columns(label=pl.Series(classes * (len(HOURS) // len(classes))))
    table.write_csv("train.csv")
    run = train_table_run("train.csv", target="label", task="multiclass" if len(classes) > 2 else "binary")
    predicted = run.predict(table)["frame"].to_series(-1)
    for name in classes:
        table.with_columns(label=pl.lit(name)).write_csv("test.csv")
        assert run.evaluate("test.csv")["test/frame/accuracy"] == pytest.approx((predicted == name).mean())
    with pytest.raises(hl.InputError, match="'fox'"):
        run.evaluate(table.with_columns(label=pl.lit("fox")))


def test_single_tags_are_scored_against_all_tags_of_the_run():
    table = HOURS.drop("count").with_columns(tags=pl.Series(["a", "a,b", "b,c"] * 60))
    run = train_table_run(table, target="tags")
    predicted = run.predict(table)["frame"].select("p_a", "p_b", "p_c").to_numpy() > 0.5
    assert run.evaluate(table)["test/frame/label_count"] == len(table)
    metrics = run.evaluate(table.with_columns(tags=pl.lit("b")))
    assert metrics["test/frame/accuracy"] == pytest.approx((predicted == [False, True, False]).mean())


def test_array_run_reproduces_its_test_metrics_from_files_and_from_memory():
    coarse = {"clip": {"column": "counts", "aggregate": "sum"}}
    data = ArrayData(write_clips(Path("clips")), "classes", coarse=coarse, split={"test": 0.4})
    run = hl.train_run(data, output_directory="run", baselines=False, **SHORT_RUN)
    Path("test").mkdir()
    clips = []
    for key in get_test_keys("run"):
        with np.load(shutil.copy(f"clips/{key}.npz", "test")) as arrays:
            clips.append(dict(arrays))
    assert_reproduces_test_metrics(run.evaluate("test"), "run")
    assert_reproduces_test_metrics(run.evaluate(clips), "run")
    assert_reproduces_test_metrics(hl.load_run("run", data=data).evaluate("test"), "run")


def train_audio_run(*arguments):
    write_audio_dataset(Path(), 20, 10, 10)
    weak_labels = ["data.coarse.clip.path=weak.tsv", "data.coarse.clip.column=event_labels"]
    model = ["model.channels=4", "model.hidden=8", "optimizer.lr=0.01", "trainer.max_epochs=20"]
    options = ["data=audio", "data.path=wavs", "data.split.test=0.3", "plots=false", "hydra.run.dir=run"]
    run_command(train, *options, *weak_labels, *model, "trainer.enable_progress_bar=false", *arguments)
    return hl.load_run("run")


def test_command_reproduces_the_test_metrics_of_an_audio_run():
    run = train_audio_run("data.events=strong.tsv")
    filenames = [f"{key}.wav" for key in get_test_keys("run")]
    Path("test").mkdir()
    for filename in filenames:
        shutil.copy(f"wavs/{filename}", "test")
    for name in ("strong", "weak"):
        table = pl.read_csv(f"{name}.tsv", separator="\t").filter(pl.col("filename").is_in(filenames))
        table.write_csv(f"test_{name}.tsv", separator="\t")
    labels = ["data.events=test_strong.tsv", "data.coarse.clip.path=test_weak.tsv"]
    run_command(evaluate, "run=run", "data.path=test", *labels, "output=out")
    assert run.metrics["test/events/reference_count"] > 0
    assert_reproduces_test_metrics(read_metrics(Path("out")), "run")

    with pytest.raises(hl.InputError, match=r"No label was found.*data.events"):
        run.evaluate("wavs")
    write_table(Path("unknown.tsv"), [EVENT_HEADER, ("0.wav", 0.1, 0.5, "dog")])
    with pytest.raises(hl.InputError, match="'dog'"):
        run.evaluate("wavs", events="unknown.tsv")
    with pytest.raises(hl.InputError, match="'dog'"):
        run.evaluate(
            "wavs", coarse={"clip": {"path": pl.DataFrame({"file": ["0"], "event_labels": ["dog"]})}}
        )


def test_weakly_supervised_run_is_scored_on_the_events_of_a_long_recording():
    run = train_audio_run()
    events = [(float(onset), onset + 0.4, "low") for onset in range(2, 38, 2)]
    write_audio(Path("test/long.wav"), events, 40)
    reference = pl.DataFrame([("long.wav", *event) for event in events], EVENT_HEADER, orient="row")
    metrics = run.evaluate("test", events=reference)
    tables = run.predict("test")
    assert metrics["test/events/reference_count"] == len(events)
    assert metrics["test/events/f1"] == event_f1(reference, tables["events"])
    assert metrics["test/events/segment_f1"] == segment_f1(reference, tables["events"]) > 0

    times = tables["frame"]["time"].to_numpy()
    midpoints = times + (times[1] - times[0]) / 2
    is_low = np.any([(onset < midpoints) & (midpoints < offset) for onset, offset, _ in events], axis=0)
    expected = np.r_[np.zeros_like(is_low), is_low]
    predicted = np.r_[tables["frame"]["p_high"], tables["frame"]["p_low"]] > 0.5
    assert metrics["test/frame/accuracy"] == pytest.approx(accuracy_score(expected, predicted))
    assert metrics["test/frame/f1"] == pytest.approx(f1_score(expected, predicted))
    predicted_tags = np.array(tables["clip"].select("p_high", "p_low").row(0)) > 0.5
    assert metrics["test/clip/accuracy"] == accuracy_score([False, True], predicted_tags)


@pytest.mark.parametrize(
    "arguments", [DIGITS, [*SUMS, "split.test=0.3"], [*SUMS, "split.test=0.3", "trainer.precision=64-true"]]
)
def test_run_on_a_user_data_set_reproduces_its_test_metrics(arguments):
    run_command(train, *arguments, "hydra.run.dir=run")
    run_command(evaluate, "run=run", "output=out")
    assert_reproduces_test_metrics(read_metrics(Path("out")), "run")


def test_user_clips_are_scored_with_the_loss_of_the_run():
    run_command(train, *SUMS, "hydra.run.dir=run")
    run = hl.load_run("run")
    frames = torch.arange(15.0).reshape(5, 3)
    clips = [{"frames": frames, "targets": {"frame": torch.ones(5)}}, {"frames": frames[:2]}]
    metrics = run.evaluate(clips)
    expected_loss = (hl.load_model("run")(frames) - 1).square().mean().item()
    assert metrics["test/frame/loss"] == pytest.approx(expected_loss, rel=1e-5)
    assert metrics["test/frame/label_count"] == 5
    masked_clip = clips[0] | {"mask": torch.zeros(5, dtype=torch.bool)}
    assert run.evaluate([masked_clip, *clips], batch_size=1) == pytest.approx(metrics)
    assert run.evaluate(size=3)["test/clip/label_count"] == 3
    with pytest.raises(hl.InputError, match="No label was found"):
        run.evaluate(clips[1:])


@pytest.mark.parametrize(
    ("stored_format", "name", "path", "options"),
    [
        (1, "counts", "hours.csv", {}),
        (1, "classes", "hours.csv", {}),
        (1, "arrays", "clips", {}),
        (2, "counts", "hours.csv", {}),
        (2, "arrays", "clips", {}),
        (2, "audio", "wavs", {"events": "strong.tsv", "coarse": {"clip": {"path": "weak.tsv"}}}),
        (2, "video", "videos", {"target_path": "counts.csv"}),
    ],
)
def test_stored_run_gives_the_keys_of_its_metrics(stored_format, name, path, options):
    shutil.unpack_archive(STORED_RUNS / f"format_{stored_format}.zip")
    run = hl.load_run(name)
    metrics = run.evaluate(path, **options)
    assert {key.replace("val/", "test/") for key in run.metrics if "trees" not in key} <= metrics.keys()
    if name == "video":
        labels = pl.read_csv("counts.csv").with_columns(pl.col("file").str.strip_suffix(".mkv"))
        frames = run.predict(path)["frame"].join(labels, ["file", "frame"])
        expected_mae = (frames["predicted_count"] - frames["count"]).abs().mean()
        assert metrics["test/frame/mae"] == pytest.approx(expected_mae, rel=1e-5)
        assert metrics["test/frame/label_count"] == len(labels)
