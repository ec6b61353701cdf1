"""Small input files, named as in the docs' shell commands. Each is written to the working directory."""

import re
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import soundfile
from PIL import Image

from tests.docs.pages import ROOT, get_code_blocks


def write_tables(rng, day_count=40):
    times = [datetime(2024, 1, 1) + timedelta(hours=hour) for hour in range(24 * day_count)]
    temperatures = rng.normal(10, 3, len(times))
    hours = pl.DataFrame(
        {"time": times, "temperature": temperatures, "count": rng.poisson(np.exp(temperatures / 3))}
    )
    hours = hours.with_columns(date=pl.col("time").dt.date())
    hours.group_by("date").agg(total=pl.sum("count")).sort("date").write_csv("days.csv")
    hours.drop("count").head(48).write_csv("new.csv")
    hours.head(48).write_csv("test.csv")
    hours.with_columns(pl.when(pl.Series(rng.random(len(times)) < 0.2)).then("count")).write_csv("hours.csv")
    bags = {"bag": np.arange(90) // 3, "size": rng.random(90), "label": np.arange(90) // 3 % 2}
    pl.DataFrame(bags).write_csv("bags.csv")


def write_experiment_tables(rng):
    directory = Path("DIRECTORY")
    directory.mkdir()
    times = pl.datetime_range(datetime(2011, 1, 1), datetime(2011, 1, 30, 23), "1h", eager=True)
    hours = pl.DataFrame(
        {"dteday": times.dt.date(), "hr": times.dt.hour(), "cnt": rng.poisson(50, len(times))}
    )
    hours.with_columns(instant=1, casual="cnt", registered=0).write_csv(directory / "hour.csv")
    hours.group_by("dteday").agg(pl.sum("cnt")).write_csv(directory / "day.csv")
    for name in ("a1", "a2", "a3", "c3"):
        recording = pl.DataFrame({"speed": rng.random(150), "Phase": rng.choice([*"DHP"], 150)})
        recording.write_csv(directory / f"{name}_va3.csv")


def write_arrays(rng):
    Path("clips").mkdir()
    for index in range(20):
        active = np.arange(6) < index % 2
        np.savez(f"clips/{index}.npz", frames=rng.normal(size=(6, 3)), active=active, event=active.any())
    pl.DataFrame({"file": range(20), "event": np.arange(20) % 2}).write_csv("labels.csv")
    shutil.copytree("clips", "new_clips")


def write_audio(rng):
    Path("wavs").mkdir()
    names = [f"{index}.wav" for index in range(20)]
    for name in names:
        soundfile.write(f"wavs/{name}", rng.normal(0, 0.1, 4000), 8000)
    labels = ["dog", "cat"] * 5
    events = pl.DataFrame({"filename": names[:10], "onset": 0.1, "offset": 0.3, "event_label": labels})
    for path in ("strong.tsv", "events.tsv", "test.tsv"):
        events.write_csv(path, separator="\t")
    pl.DataFrame({"filename": names[10:], "event_labels": labels}).write_csv("weak.tsv", separator="\t")
    for directory in ("new_wavs", "test"):
        shutil.copytree("wavs", directory)


def write_videos(rng):
    counts = pl.DataFrame(
        {"file": np.arange(24) // 2, "frame": np.arange(24) % 2, "count": rng.poisson(30, 24)}
    )
    for file, frame, _ in counts.iter_rows():
        Path(f"clips/{file}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(f"clips/{file}/{frame}.png")
    counts.write_csv("counts.csv")
    counts.group_by("file").agg(total=pl.sum("count")).write_csv("totals.csv")
    shutil.copytree("clips", "new_clips")


def write_user_configs():
    """Write each block of docs/configs.md whose leading comment names a file in `mine/`."""
    for block in get_code_blocks(ROOT / "docs/configs.md", "(?:python|yaml)"):
        if match := re.search(r"^# (mine/\S+)$", block, re.M):
            path = Path(match[1])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block, "utf-8")


def write_input_files(page, block):
    rng = np.random.default_rng(0)
    write_tables(rng, day_count=24 * 7 if "1mo" in block else 40)
    write_experiment_tables(rng)
    write_audio(rng)
    write_user_configs()
    if page.stem == "video":
        write_videos(rng)
    else:
        write_arrays(rng)
