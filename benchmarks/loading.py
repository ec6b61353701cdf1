"""Measure peak memory and data-loading time for audio and video, at 1x and 10x dataset size. Linux only.

python -m benchmarks.loading
"""

import json
import os
import tempfile
import time
from pathlib import Path

import lightning as L
import numpy as np

from benchmarks.commands import DISABLE_REPORTS, REPOSITORY_ROOT, run_python
from tests.data.media.factories import make_frames, write_audio, write_table, write_video

IDLE_FRACTION_FILE = "idle_fraction.json"
WARMUP_BATCH_COUNT = 2


class IdleTimer(L.Callback):
    """Callback that writes the fraction of training time spent between batches to `IDLE_FRACTION_FILE`."""

    def __init__(self) -> None:
        self.timestamps: list[float] = []

    def on_train_batch_start(self, *_: object) -> None:
        self.timestamps.append(time.perf_counter())

    def on_train_batch_end(self, *_: object) -> None:
        self.timestamps.append(time.perf_counter())

    def on_train_end(self, *_: object) -> None:
        durations = np.diff(self.timestamps[2 * WARMUP_BATCH_COUNT :])
        batch_seconds = durations[::2].mean()
        idle_seconds = durations[1::2].mean()
        Path(IDLE_FRACTION_FILE).write_text(json.dumps(idle_seconds / (idle_seconds + batch_seconds)))


def measure_peak_mib(directory: Path, command: str, *arguments: str) -> float:
    """Run `hierloss-<command>` with `arguments` in `directory`, and return its peak resident memory."""
    code = f"from hierloss.cli.{command} import main; main(); print(open('/proc/self/status').read())"
    output = run_python("-c", code, *arguments, cwd=directory)
    return int(output.partition("VmHWM:")[2].split()[0]) / 1024


def benchmark_loading(modality: str, scale: int, directory: Path) -> None:
    """Write a dataset of relative size `scale` to `directory`, train and predict, and print a table row."""
    suffix = ".flac" if modality == "audio" else ".mp4"
    short_path = directory / f"short{suffix}"
    long_path = directory / f"long{suffix}"
    if modality == "audio":
        file_count = 100 * scale
        write_audio(short_path, [(1, 2, "low")], 10, 16000)
        write_audio(long_path, [], 600 * scale, 16000)
    else:
        file_count = 24 * scale
        write_video(short_path, make_frames(range(8), (120, 160)))
        write_video(long_path, make_frames(np.arange(500 * scale) % 9, (120, 160)))
    (directory / "files").mkdir()
    for index in range(file_count):
        os.link(short_path, directory / f"files/{index}{suffix}")
    events = [(index, 0, 0.5, "ab"[index % 2]) for index in range(file_count)]
    write_table(directory / "events.tsv", [("filename", "onset", "offset", "event_label"), *events])
    training_mib = measure_peak_mib(
        directory,
        "train",
        f"data={modality}",
        "data.path=files",
        "data.events=events.tsv",
        "hydra.run.dir=run",
        "trainer.max_epochs=1",
        "trainer.limit_train_batches=10",
        "trainer.enable_progress_bar=false",
        "+callbacks.idle_timer._target_=benchmarks.loading.IdleTimer",
        f"import_paths=[{REPOSITORY_ROOT}]",
        *DISABLE_REPORTS,
    )
    prediction_mib = measure_peak_mib(directory, "predict", "run=run", f"data.path={long_path.name}")
    idle_fraction = json.loads((directory / IDLE_FRACTION_FILE).read_text())
    print(
        f"| {modality} x {scale} | {training_mib:.0f} MiB | {prediction_mib:.0f} MiB | {idle_fraction:.0%} |",
        flush=True,
    )


def main() -> None:
    print("| Data | Training | Predicting one long file | Time between batches |\n|---|---|---|---|")
    for modality in ("audio", "video"):
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as directory:
                benchmark_loading(modality, scale, Path(directory))


if __name__ == "__main__":
    main()
