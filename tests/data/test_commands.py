"""End-to-end training and prediction on tables and arrays, through the command line."""

import json
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from hydra import compose, initialize_config_module
from matplotlib.image import imread
from polars.testing import assert_frame_equal

import hierloss as hl
from hierloss.cli import predict, train
from hierloss.training.composition import resolve_config
from hierloss.training.factories import build_data
from tests.data.helpers import build_hourly_table, compute_daily_totals, replace_cell, write_table
from tests.data.test_arrays import write_clips

TABLE = build_hourly_table(30)
SHORT_RUN = ["trainer.max_epochs=2", "trainer.enable_progress_bar=false"]


def run_command(command, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["hierloss", *map(str, arguments)])
        patch.setattr(sys, "path", list(sys.path))
        command.main()


def run_training(directory, *arguments):
    run_command(train, f"hydra.run.dir={directory / 'run'}", *SHORT_RUN, *arguments)
    return directory / "run"


def run_prediction(run_directory, directory, content, *arguments):
    path = write_table(directory, content, "new.csv") if isinstance(content, pl.DataFrame) else content
    run_command(
        predict, f"run={run_directory}", f"data.path={path}", f"output={directory / 'out'}", *arguments
    )
    return {file.stem: pl.read_csv(file) for file in (directory / "out").iterdir()}


def read_metrics(run_directory):
    return json.loads((run_directory / "metrics.json").read_text())


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hours")
    files = write_table(directory, TABLE), write_table(directory, compute_daily_totals(TABLE), "days.csv")
    run_directory = run_training(
        directory,
        *("data=table", f"data.path={files[0]}", "data.clip=date", "data.target=count"),
        *("data.time=hour", "data.frequency=1", "data.split.method=time"),
        *(f"data.coarse.clip.path={files[1]}", "data.coarse.clip.column=total"),
    )
    for file in files:
        Path(file).unlink()  # Prediction must not need the training files.
    return run_directory


def test_run_writes_plots(run_directory):
    for name in ("curves", "clips", "totals"):
        assert imread(run_directory / "plots" / f"{name}.png").std() > 0.01


def test_predictions_keep_the_input_order_and_reproduce_the_test_metrics(run_directory, tmp_path):
    new_rows = TABLE[-24:].sample(fraction=1, shuffle=True, seed=0)
    tables = run_prediction(run_directory, tmp_path, new_rows.drop("count"))
    assert tables["frame"].select("date", "hour").equals(new_rows.select("date", "hour"))
    error = (tables["frame"]["predicted_count"] - new_rows["count"]).abs().mean()
    assert error == pytest.approx(read_metrics(run_directory)["test/frame/mae"], rel=1e-4)
    days = tables["clip"].join(compute_daily_totals(new_rows), on="date")
    error = (days["predicted_total"] - days["total"]).abs().mean()
    assert error == pytest.approx(read_metrics(run_directory)["test/clip/mae"], rel=1e-4)


def test_unknown_category_and_missing_value_give_finite_predictions(run_directory, tmp_path, capsys):
    frames = run_prediction(
        run_directory, tmp_path, replace_cell(replace_cell(TABLE[:3], "town", 0, "Oslo"), "temp", 1, "")
    )["frame"]
    assert frames["predicted_count"].is_finite().all() and "'Oslo'" in capsys.readouterr().err


def test_sentinel_in_a_short_file_is_detected_against_the_training_range(run_directory):
    hl.load_run(run_directory).predict(
        TABLE[:24].with_columns(temp=pl.Series([-1.0] * 3 + [5 + n / 9 for n in range(21)]))
    )
    with pytest.raises(hl.InputError, match=r"data.missing=\[-200\]"):
        hl.load_run(run_directory).predict(TABLE[:6].with_columns(temp=-200))


def test_out_of_range_input_gives_bounded_prediction(run_directory):
    for temp in (-9e9, 9e9):
        predicted = hl.load_run(run_directory).predict(TABLE[:6].with_columns(temp=temp))["frame"][
            "predicted_count"
        ]
        assert 0 <= predicted.min() <= predicted.max() < 2 * TABLE["count"].max()


def test_predictions_for_data_frames_equal_those_of_the_command(run_directory, tmp_path):
    new_rows = TABLE[:18].drop("count")
    totals = compute_daily_totals(TABLE[:18])
    options = f"totals.path={write_table(tmp_path, totals, 'days.csv')}", "interval=0.8"
    command_tables = run_prediction(run_directory, tmp_path, new_rows, *options)
    for name, table in hl.load_run(run_directory).predict(new_rows, totals=totals, interval=0.8).items():
        assert_frame_equal(table, command_tables[name], check_dtypes=False)
    assert {"lower_count", "upper_count", "lower_split_count"} < set(command_tables["frame"].columns)


def test_total_of_an_incomplete_day_is_split_only_with_holes_zero(run_directory, caplog):
    loaded_run = hl.load_run(run_directory)
    new_rows = TABLE[:9].drop("count")
    totals = compute_daily_totals(TABLE[:12])
    frames = loaded_run.predict(new_rows, totals=totals)["frame"]
    np.testing.assert_allclose(frames["split_count"][6:], frames["predicted_count"][6:], rtol=1e-6)
    assert frames["split_count"][:6].sum() == pytest.approx(totals["total"][0]) and "holes" in caplog.text
    frames = loaded_run.predict(new_rows, totals={"path": totals, "holes": "zero"})["frame"]
    assert frames["split_count"][6:].sum() == pytest.approx(totals["total"][1])


def test_run_writes_its_split_and_baseline_scores(run_directory):
    splits = pl.read_csv(run_directory / "splits.csv")
    assert splits.filter(split="test")["date"].to_list() == compute_daily_totals(TABLE)["date"][-4:].to_list()
    test_rows = TABLE[-24:]["count"].to_numpy().reshape(4, 6)
    assert read_metrics(run_directory)["test/frame/even_mae"] == pytest.approx(
        np.abs(test_rows - test_rows.mean(1)[:, None]).mean()
    )
    split = hl.load_run(run_directory).predict(
        TABLE[-24:].drop("count"), totals=compute_daily_totals(TABLE[-24:])
    )["frame"]
    error = np.abs(split["split_count"].to_numpy() - test_rows.ravel()).mean()
    assert read_metrics(run_directory)["test/frame/split_mae"] == pytest.approx(error, rel=1e-4)
    assert (
        0
        < read_metrics(run_directory)["test/frame/trees_split_mae"]
        < read_metrics(run_directory)["test/frame/even_mae"]
    )


def test_run_on_means_warns_about_missing_frame_labels_and_preserves_means(tmp_path, capsys):
    table = TABLE.select("hour", "temp", key="=" + pl.col("date"), mean=pl.mean("count").over("date") - 999.5)
    level = "data.coarse.clip.column=mean", "data.coarse.clip.aggregate=mean"
    run_directory = run_training(
        tmp_path, "data=table", f"data.path={write_table(tmp_path, table)}", "data.clip=key", *level
    )
    assert "No frame was ever labelled" in capsys.readouterr().err
    frames = run_prediction(run_directory, tmp_path, table, "totals.column=mean")["frame"]
    np.testing.assert_allclose(frames["split_mean"].to_numpy().reshape(-1, 6).mean(1), table["mean"][::6])
    escaped_key = "'=2024-01-08"
    assert frames["key"][0] == pl.read_csv(run_directory / "splits.csv")["key"][0] == escaped_key


def test_defaults_outperform_trees_on_sparse_labels_with_calibrated_intervals(tmp_path):
    generator = np.random.default_rng(0)
    day, hour = np.divmod(np.arange(150 * 24), 24)
    rain = generator.exponential(0.3, len(day))
    level = np.exp(generator.normal(0, 0.05, 150).cumsum())[day]
    rate = 200 * level * np.exp(np.sin(hour * np.pi / 12) * np.where(day % 7 < 5, 1, 0.3) - rain / 2)
    dates = (np.datetime64("2024-01-01") + day.astype("m8[D]")).astype(str)
    table = pl.DataFrame({"date": dates, "hour": hour, "rain": rain, "count": generator.poisson(rate)})
    options = (
        "data.clip=date",
        "data.target=count",
        "data.labelled_share=0.06",
        "data.coarse.clip.from_frames=true",
    )
    run_directory = run_training(
        tmp_path,
        "data=table",
        f"data.path={write_table(tmp_path, table)}",
        *options,
        "trainer.max_epochs=60",
        "plots=false",
    )
    assert (
        read_metrics(run_directory)["test/frame/mae"]
        < 0.8 * read_metrics(run_directory)["test/frame/trees_mae"]
    )
    test_rows = table.join(
        pl.read_csv(run_directory / "splits.csv").filter(split="test"), on="date", maintain_order="left"
    )
    frames = hl.load_run(run_directory).predict(test_rows.drop("count"), interval=0.9)["frame"]
    assert 0.85 < test_rows["count"].is_between(frames["lower_count"], frames["upper_count"]).mean() < 0.96


def test_splitting_totals_preserves_labelled_frames(run_directory, tmp_path):
    new_rows = TABLE[:18].with_columns(count=pl.when(pl.col("hour") == 2).then("count"))
    totals = write_table(tmp_path, compute_daily_totals(TABLE[:12]), "days.csv")
    frames = run_prediction(run_directory, tmp_path, new_rows, f"totals.path={totals}")["frame"]
    split = frames["split_count"].to_numpy().reshape(3, 6)
    np.testing.assert_allclose(split[:2].sum(1), compute_daily_totals(TABLE[:12])["total"], rtol=1e-12)
    assert split[:, 2].tolist() == new_rows["count"].drop_nulls().to_list()
    # The third day has no total.
    np.testing.assert_allclose(split[2, 3:], frames["predicted_count"][15:], rtol=1e-6)


def test_predictions_never_overwrite(run_directory, tmp_path, capsys):
    path = write_table(tmp_path, TABLE[:6])
    for _ in range(2):
        run_command(predict, f"run={run_directory}", f"data.path={path}", "format=parquet")
    assert all((run_directory / name / "frame.parquet").exists() for name in ("predictions", "predictions_2"))
    run_prediction(run_directory, tmp_path, TABLE[:6])
    with pytest.raises(SystemExit):
        run_prediction(run_directory, tmp_path, TABLE[:12])
    assert "exists already" in capsys.readouterr().err and len(pl.read_csv(tmp_path / "out/frame.csv")) == 6


@pytest.mark.parametrize(
    ("new_rows", "arguments", "message"),
    [
        (TABLE.rename({"temp": "tmp"}), [], "no column 'temp'. Did you mean 'tmp'"),
        (TABLE.with_columns(total=1), ["totals.column=total"], "total of clip 2024-01-08 is 1, but"),
        (TABLE.with_columns(town=pl.lit("Berne")), [], "column 'town' holds 'Berne', but"),
        (
            TABLE.with_columns(temp=pl.when(pl.col("hour") > 0).then("temp").otherwise(-999)),
            [],
            "data.missing",
        ),
        (TABLE, ["interval=90"], "interval must be between 0 and 1"),
        (TABLE, ["interval=0.999"], "needs 999 held-out labels"),
        (TABLE, ["format=xlsx"], "format cannot be 'xlsx'"),
    ],
)
def test_invalid_input_exits_with_a_message(run_directory, tmp_path, capsys, new_rows, arguments, message):
    with pytest.raises(SystemExit):
        run_prediction(run_directory, tmp_path, new_rows, *arguments)
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("group", ["table", "arrays"])
def test_split_depends_on_the_run_seed(tmp_path, group):
    if group == "table":
        options = [f"data.path={write_table(tmp_path, TABLE)}", "data.clip=date", "data.target=count"]
    else:
        options = [f"data.path={write_clips(tmp_path)}", "data.coarse.clip.column=counts"]
    with initialize_config_module("hierloss.configs", version_base="1.3"):
        configs = [compose("train", [f"data={group}", f"seed={seed}", *options]) for seed in (0, 1)]
    first, second = (build_data(resolve_config(config, [])).parts["train"].tolist() for config in configs)
    assert first != second


def test_array_run_predicts_from_files_and_from_raw_frames(tmp_path):
    path = write_clips(tmp_path / "clips", (1, 4, 4))
    labels = ["data.target=classes", "data.coarse.clip.column=counts", "data.coarse.clip.aggregate=sum"]
    run_directory = run_training(
        tmp_path, "data=arrays", f"data.path={path}", "model=conv", "plots=false", *labels
    )
    tables = run_prediction(run_directory, tmp_path, path)
    summed = tables["frame"].group_by("file", maintain_order=True).agg(pl.sum("p_0", "p_1", "p_2"))
    np.testing.assert_allclose(summed.drop("file"), tables["clip"].drop("file"), rtol=1e-5)

    raw_frames = np.load(f"{path}/clip0.npz")["frames"]
    expected = tables["frame"][:3].select("p_0", "p_1", "p_2")
    np.testing.assert_allclose(
        hl.load_run(run_directory).predict(raw_frames)["frame"].select(expected.columns), expected, rtol=1e-5
    )
    logits = hl.load_model(run_directory)(torch.from_numpy(raw_frames)).detach()
    np.testing.assert_allclose(logits.softmax(1), expected, rtol=1e-5)


def test_multiple_instance_run_ranks_instances_and_has_a_tree_baseline(tmp_path):
    generator = np.random.default_rng(0)
    table = pl.DataFrame(
        {"bag": np.arange(600) // 5, "x": generator.normal(size=600), "y": generator.normal(size=600)}
    )
    table = table.with_columns(label=(pl.col("x") > 1.2).any().over("bag"))
    options = "data.clip=bag", "data.coarse.clip.column=label", "trainer.max_epochs=30", "data.split.test=0.3"
    run_directory = run_training(
        tmp_path, "data=table", f"data.path={write_table(tmp_path, table)}", *options
    )
    assert min(read_metrics(run_directory)[f"test/clip/{name}accuracy"] for name in ("", "trees_")) > 0.85
    assert set(pl.read_csv(run_directory / "splits.csv")["split"]) == {"train", "test"}
    tables = hl.load_run(run_directory).predict(table)
    scores = tables["frame"]["p_label"].to_numpy()
    np.testing.assert_allclose(scores.reshape(-1, 5).max(1), tables["clip"]["p_label"], rtol=1e-5)
    assert scores[table["x"] > 1.5].mean() > scores[table["x"] < 0.5].mean() + 0.3


def test_bike_sharing_experiment(tmp_path):
    table = (
        build_hourly_table(30, 24)
        .rename({"hour": "hr"})
        .with_columns(instant=1, casual="count", registered=0)
    )
    write_table(tmp_path, table.rename({"date": "dteday", "count": "cnt"}), "hour.csv")
    write_table(tmp_path, compute_daily_totals(table).rename({"date": "dteday", "total": "cnt"}), "day.csv")
    run_directory = run_training(tmp_path, "experiment=bike_sharing", f"data.dir={tmp_path}", "plots=false")
    assert 0 < read_metrics(run_directory)["test/frame/mae"] < table["count"].mean()


def test_musk_experiment_cross_validates_and_scores_instances(tmp_path):
    generator = np.random.default_rng(0)
    rows = [
        [f"M{row // 3}", f"c{row}", *generator.integers(99, size=166), f"{row // 3 % 2}."]
        for row in range(36)
    ]
    path = write_table(tmp_path, "\n".join(",".join(map(str, row)) for row in rows), "clean1.data")
    folds = ["data.split.folds=2", "data.split.repeats=1"]
    run_directory = run_training(tmp_path, "experiment=musk", f"data.dir={tmp_path}", *folds)
    accuracies = [read_metrics(run_directory / f"fold_0{index}")["test/clip/accuracy"] for index in range(2)]
    assert read_metrics(run_directory)["test/clip/accuracy"] == pytest.approx(np.mean(accuracies))
    tables = run_prediction(run_directory / "fold_00", tmp_path, path)
    assert tables["frame"]["frame"].to_list() == [0, 1, 2] * 12 and tables["frame"]["p_169"].n_unique() == 36
    assert tables["clip"].columns == ["1", "p_169", "predicted_169"]


def test_gesture_phase_experiment_predicts_windows(tmp_path):
    generator = np.random.default_rng(0)
    for name in ("a1", "a2", "a3", "c3"):
        table = pl.DataFrame(
            {"1": generator.random(150), "2": generator.random(150), "Phase": generator.choice([*"DHP"], 150)}
        )
        path = write_table(tmp_path, table, f"{name}_va3.csv")
    run_directory = run_training(
        tmp_path, "experiment=gesture_phase", f"data.dir={tmp_path}", "model.hidden=4"
    )
    tables = run_prediction(run_directory, tmp_path, path)
    assert tables["window"]["first_frame"].to_list() == [0, 64, 128]
    assert tables["window"]["predicted_H"][1] == pytest.approx(tables["frame"]["p_H"][64:128].mean())
    assert set(tables["frame"]["predicted"]) <= set("DHP")
