"""Runs stored by earlier releases load, predict and resume as they did in those releases."""

import shutil
from pathlib import Path

import polars as pl
import pytest
import torch
import yaml
from polars.testing import assert_frame_equal

from hierloss.cli.loading import load_model, load_run
from hierloss.cli.predict import main as predict
from hierloss.errors import InputError
from hierloss.training import migration
from tests.cli.helpers import load_saved_weights, read_file_contents, read_metrics

#: The options that name each stored run's files, with the input's option first.
DATA_PATHS = {
    "counts": ["data.path=hours.csv"],
    "classes": ["data.path=hours.csv"],
    "arrays": ["data.path=clips"],
    "digits": [],
    "audio": ["data.path=wavs", "data.events=strong.tsv", "data.coarse.clip.path=weak.tsv"],
    "video": ["data.path=videos", "data.target_path=counts.csv"],
}
STORED_RUNS = [(1, name) for name in list(DATA_PATHS)[:4]] + [(2, name) for name in DATA_PATHS]


@pytest.fixture
def unpack_runs(train, tmp_path):
    directory = Path(__file__).with_name("stored_runs")
    return lambda stored_format: shutil.unpack_archive(directory / f"format_{stored_format}.zip", tmp_path)


def resume_run(train, name, *overrides):
    return train(f"resume={name}", *(f"++{option}" for option in DATA_PATHS[name]), *overrides)


@pytest.mark.parametrize(("stored_format", "name"), STORED_RUNS)
def test_stored_run_loads_and_resumes(train, unpack_runs, stored_format, name):
    unpack_runs(stored_format)
    stored_files = read_file_contents(name)
    stored_metrics = read_metrics(name)
    loaded = {f"model.{key}": value for key, value in load_model(name).state_dict().items()}
    torch.testing.assert_close(loaded, load_saved_weights(name, "best"), rtol=0, atol=0)
    assert load_run(name).config["format"] == migration.FORMAT
    assert read_file_contents(name) == stored_files

    resume_run(train, name)
    assert {key: read_metrics(name)[key] for key in stored_metrics} == pytest.approx(stored_metrics, rel=1e-4)
    resume_run(train, name, "trainer.max_epochs=2")
    torch.testing.assert_close(
        load_saved_weights(name), torch.load(f"{name}_resumed.pt"), rtol=1e-4, atol=1e-5
    )
    for checkpoint in ("best", "last"):
        assert load_run(name, checkpoint=checkpoint).config["trainer"]["max_epochs"] == 2


@pytest.mark.parametrize(("stored_format", "name"), [run for run in STORED_RUNS if DATA_PATHS[run[1]]])
def test_stored_run_gives_stored_predictions(monkeypatch, unpack_runs, stored_format, name):
    unpack_runs(stored_format)
    monkeypatch.setattr("sys.argv", ["predict", f"run={name}", DATA_PATHS[name][0], "output=actual"])
    predict()
    expected_files = list(Path(f"{name}_predicted").glob("*.csv"))
    assert expected_files
    for file in expected_files:
        expected = pl.read_csv(file)
        assert_frame_equal(pl.read_csv(Path("actual", file.name)).select(expected.columns), expected)


def test_boolean_stored_as_string_keeps_its_effect(train, unpack_runs):
    unpack_runs(1)
    config = Path("digits/config.yaml")
    config.write_text(config.read_text().replace("fused: true", "fused: 'no'"))
    resume_run(train, "digits")
    assert load_run("digits").config["optimizer"]["fused"] is True


def test_only_later_migrations_apply(monkeypatch):
    first = migration.Migration(
        config_keys={"": {"teacher": None}, "my.Data": {"size": 0, "coarse": {"*": {"holes": "zero"}}}},
        data_state={"my.Data": {"task": {"link": "log"}}},
    )
    second = migration.Migration(config_keys={"my.Data": {"gaps": []}})
    monkeypatch.setattr(migration, "MIGRATIONS", {1: first, 2: second})
    config = {"data": {"_target_": "my.Data", "size": 3, "coarse": {"day": {"span": 2}, "clip": None}}}
    run = migration.migrate_run({"config": config, "data": {"state": {"task": {"kind": "count"}}}})
    coarse = {"day": {"span": 2, "holes": "zero"}, "clip": None}
    assert run["config"] == {
        "format": migration.FORMAT,
        "teacher": None,
        "data": {"_target_": "my.Data", "size": 3, "gaps": [], "coarse": coarse},
    }
    assert run["data"]["state"] == {"task": {"kind": "count", "link": "log"}}
    for stored_format, added in [(2, {"gaps": []}), (migration.FORMAT, {})]:
        actual = migration.migrate_config({"format": stored_format, "data": {"_target_": "my.Data"}})
        assert actual == {"format": migration.FORMAT, "data": {"_target_": "my.Data", **added}}


def test_run_from_later_release_raises(unpack_runs):
    unpack_runs(1)
    config = Path("digits/config.yaml")
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"format": migration.FORMAT + 1}))
    with pytest.raises(InputError, match="Upgrade hierloss"):
        load_model("digits")
