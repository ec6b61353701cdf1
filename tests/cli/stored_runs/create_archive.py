"""Create `format_N.zip`: small stored runs, with their release's predictions and its weights after a resume.

Usage, in an empty directory: `python create_archive.py N`, with commit 683eb40 installed for format 1 and
a436dc1 for format 2. Each run is stored after one epoch, and resumed to two.
"""

import shutil
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import torch

TABLE = ["data=table", "data.path=hours.csv", "data.time=time", "data.clip=day", "model.hidden=[3]"]
COUNTS = [*TABLE, "data.target=cars", "data.exclude=[busy,flow]", "data.coarse.clip.column=total"]
CLASSES = [*TABLE, "data.target=busy", "data.exclude=[cars,total]", "data.coarse.clip.from_frames=true"]
ARRAYS = ["data=arrays", "data.path=clips", "data.target=level", "data.coarse.clip.column=total"]
DIGITS = ["data.clips=24", "model.hidden=[3]"]
JOBS = {
    "1": {
        "counts": [*COUNTS, "data.labelled_share=0.5"],
        "classes": [*CLASSES, "policy=snapshot", "optimizer=sgd", "scheduler=step"],
        "arrays": [*ARRAYS, "model.hidden=[3]"],
        "digits": [*DIGITS, "policy=joint", "callbacks=early_stopping"],
    },
    "2": {
        "counts": [*COUNTS, "data.labelled_share=0.3"],
        "classes": [*CLASSES, "policy=joint"],
        "arrays": [*ARRAYS, "model.hidden=[3]", "data.labelled_share=0.3", "policy=snapshot"],
        "digits": DIGITS,
        "audio": [
            *("data=audio", "data.path=wavs", "data.events=strong.tsv", "model.channels=2", "model.hidden=3"),
            *("data.coarse.clip.path=weak.tsv", "data.coarse.clip.column=event_labels"),
        ],
        "video": [
            *("data=video", "data.path=videos", "data.target=count", "data.target_path=counts.csv"),
            *("data.task=count", "model.channels=[2]"),
        ],
    },
}
SHORT_RUN = ["trainer.max_epochs=1", "plots=false", "logger=none", "trainer.accelerator=cpu"]


def write_lines(path, lines):
    Path(path).write_text("\n".join(lines) + "\n")


def write_tables_and_arrays():
    rng = np.random.default_rng(0)
    rows = ["day,time,weather,heat,cars,total,busy,flow"]
    Path("clips").mkdir()
    for day in range(20):
        heat = rng.normal(15, 5, 6).round(1)
        cars = rng.poisson(heat.clip(1) * 3)
        for hour in range(6):
            time = datetime(2024, 3, 1) + timedelta(days=day, hours=4 * hour)
            busy = "yes" if cars[hour] > 62 else "no"
            weather = rng.choice(["sun", "rain", "fog"])
            cells = [time.date(), time, weather, heat[hour], cars[hour], cars.sum(), busy, rng.random()]
            rows.append(",".join(map(str, cells)))
        frames = rng.normal(size=(3 + day % 3, 2)).astype("float32")
        np.savez(f"clips/{day:02d}.npz", frames=frames, level=frames.sum(1), total=frames.sum())
    write_lines("hours.csv", rows)


def write_recordings():
    import av
    import soundfile

    rng = np.random.default_rng(0)
    strong = ["filename\tonset\toffset\tevent_label"]
    weak = ["filename\tevent_labels"]
    counts = ["file,frame,count"]
    Path("wavs").mkdir()
    Path("videos").mkdir()
    for index in range(16):
        label, frequency = [("high", 900), ("low", 300)][index % 2]
        time = np.arange(2400) / 4000
        tone = 0.2 * np.sin(2 * np.pi * frequency * time) * ((time > 0.2) & (time < 0.45))
        soundfile.write(f"wavs/{index}.wav", tone + rng.normal(0, 0.003, len(time)), 4000)
        if index < 8:
            strong.append(f"{index}.wav\t0.2\t0.45\t{label}")
        else:
            weak.append(f"{index}.wav\t{label}")
        with av.open(f"videos/{index}.mkv", "w") as container:
            stream = container.add_stream("ffv1", 10, width=16, height=16)
            for frame_index, count in enumerate(rng.integers(0, 8, 5)):
                pixels = np.full((16, 16, 3), 30 * count, np.uint8)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
                counts.append(f"{index}.mkv,{frame_index},{count}")
            container.mux(stream.encode())
    write_lines("strong.tsv", strong)
    write_lines("weak.tsv", weak)
    write_lines("counts.csv", counts)


def run_command(name, *arguments):
    subprocess.run([sys.executable, "-m", f"hierloss.cli.{name}", *arguments], check=True)


if __name__ == "__main__":
    stored_format = sys.argv[1]
    write_tables_and_arrays()
    if stored_format != "1":
        write_recordings()
    for name, overrides in JOBS[stored_format].items():
        run_command("train", *overrides, *SHORT_RUN, f"hydra.run.dir={name}")
        if path := [override for override in overrides if override.startswith("data.path=")]:
            run_command("predict", f"run={name}", *path, f"output={name}_predicted")
        shutil.copytree(name, "resumed")
        run_command("train", "resume=resumed", "trainer.max_epochs=2")
        torch.save(torch.load("resumed/checkpoints/last.ckpt")["state_dict"], f"{name}_resumed.pt")
        shutil.rmtree("resumed")
    shutil.make_archive(str(Path(__file__).with_name(f"format_{stored_format}")), "zip")
