"""Evaluate sound event detection and crowd counting on public data. Results: docs/audio.md, docs/video.md.

    python benchmarks/recordings.py digits DIRECTORY --speakers george jackson lucas --seed 70
    python benchmarks/recordings.py crowd DIRECTORY --seed 70

For `digits`, DIRECTORY must contain the Free Spoken Digit Dataset, with file names such as 0_george_0.wav.
For `crowd`, it must contain the Mall dataset as frames/0001.jpg, frames/0002.jpg, ..., and counts.csv with
the columns `frame` (1-based) and `count`.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import soundfile

sys.path.insert(0, str(Path(__file__).parents[1]))

import hierloss as hl
from benchmarks.commands import run_training
from benchmarks.timing import measure_seconds
from hierloss.results.events import event_f1

SAMPLE_RATE = 8000
MIN_GAP_SAMPLES = SAMPLE_RATE * 15 // 100
SPEAKERS = ["george", "jackson", "lucas", "nicolas"]
WEAK_LABELS = ["data.coarse.clip.path=tags.csv", "data.coarse.clip.column=event_label"]
STRONG_LABELS = ["data.events=events.csv"]
AUDIO_SETTINGS = {
    "both": [*WEAK_LABELS, *STRONG_LABELS],
    "tags": WEAK_LABELS,
    "timed": STRONG_LABELS,
    "teacher": [*WEAK_LABELS, *STRONG_LABELS, "consistency=1"],
}

FRAMES_PER_CLIP = 8
TRAIN_FRAME_COUNT = 800
FRAME_COUNTS = ["data.target=count", "data.target_path=counts.csv", "data.frame_numbers=index"]
CLIP_TOTALS = ["data.coarse.clip.path=totals.csv", "data.coarse.clip.column=count"]
VIDEO_SETTINGS = {
    "both": [*FRAME_COUNTS, *CLIP_TOTALS, "model=timm"],
    "frames": [*FRAME_COUNTS, "model=timm"],
    "small": [*FRAME_COUNTS, *CLIP_TOTALS],
}


def train_and_predict(directory: Path, *overrides: str) -> tuple[dict[str, pl.DataFrame], float]:
    """Train on `directory/train`. Return the predictions for `directory/test` and the training seconds."""
    shutil.rmtree(directory / "run", ignore_errors=True)
    arguments = ["data.path=train", "data.split.test=0", *overrides, "hydra.run.dir=run"]
    seconds = measure_seconds(lambda: run_training(*arguments, cwd=directory))
    return hl.load_run(directory / "run").predict(directory / "test"), seconds


def load_utterance(path: Path) -> np.ndarray:
    """Read `path`, trim the ends below -25 dB of peak power, truncate to 1 s and normalize to unit RMS."""
    samples = soundfile.read(path)[0]
    power = np.convolve(np.square(samples), np.ones(SAMPLE_RATE // 50), "same")
    first_index, last_index = np.flatnonzero(10 * np.log10(power / power.max() + 1e-12) > -25)[[0, -1]]
    samples = samples[first_index : min(last_index + 1, first_index + SAMPLE_RATE)]
    return samples / np.square(samples).mean() ** 0.5


def write_mixtures(
    directory: Path, clip_count: int, utterance_paths: list[Path], rng: np.random.Generator
) -> pl.DataFrame:
    """Write `clip_count` clips of 5 to 8 s, each with 2 to 4 utterances in noise, and return their events."""
    directory.mkdir()
    events = []
    for clip_index in range(clip_count):
        filename = f"{clip_index}.wav"
        mixture = rng.normal(0, rng.uniform(0.002, 0.008), rng.integers(5 * SAMPLE_RATE, 8 * SAMPLE_RATE))
        paths = rng.choice(utterance_paths, rng.integers(2, 5))
        utterances = [load_utterance(path) for path in paths]
        offsets = np.cumsum([0, *(len(samples) + MIN_GAP_SAMPLES for samples in utterances)])
        starts = np.sort(rng.integers(0, len(mixture) - offsets[-1], len(utterances))) + offsets[:-1]
        for path, samples, start in zip(paths, utterances, starts, strict=True):
            stop = start + len(samples)
            mixture[start:stop] += rng.uniform(0.03, 0.1) * samples
            events.append((filename, start / SAMPLE_RATE, stop / SAMPLE_RATE, f"d{path.name[0]}"))
        soundfile.write(directory / filename, mixture.clip(-1, 1), SAMPLE_RATE)
    return pl.DataFrame(events, ["filename", "onset", "offset", "event_label"], orient="row")


def evaluate_spoken_digits(
    data_directory: Path, output_directory: Path, test_speaker: str, seed: int, setting_names: list[str]
) -> None:
    """Train on every speaker except `test_speaker`, and print the event F1 for each of `setting_names`."""
    rng = np.random.default_rng(seed)
    paths = sorted(data_directory.glob("*.wav"))
    train_paths = [path for path in paths if path.stem.split("_")[1] in set(SPEAKERS) - {test_speaker}]
    test_paths = [path for path in paths if f"_{test_speaker}_" in path.name]
    train_events = write_mixtures(output_directory / "train", 620, train_paths, rng)
    test_events = write_mixtures(output_directory / "test", 120, test_paths, rng)
    clip_index = pl.col("filename").str.strip_suffix(".wav").cast(int)
    train_events.filter(clip_index < 20).write_csv(output_directory / "events.csv")
    weak_clips = train_events.filter(clip_index.is_between(20, 419)).group_by("filename", maintain_order=True)
    tags = weak_clips.agg(pl.col("event_label").unique().sort().str.join(","))
    tags.write_csv(output_directory / "tags.csv")
    for name in setting_names:
        predictions, seconds = train_and_predict(
            output_directory, "data=audio", f"seed={seed}", *AUDIO_SETTINGS[name]
        )
        score = event_f1(test_events, predictions["events"])
        print(f"{test_speaker}, {name}: event F1 {score:.3f}, {seconds:.0f} s", flush=True)


def evaluate_crowd_counting(
    data_directory: Path, output_directory: Path, seed: int, setting_names: list[str]
) -> None:
    """Train on the first `TRAIN_FRAME_COUNT` frames, and print the test MAE for each of `setting_names`."""
    counts = pl.read_csv(data_directory / "counts.csv").sort("frame").with_row_index()
    counts = counts.with_columns(
        file=pl.format("clip{}", pl.col("index") // FRAMES_PER_CLIP), frame=pl.col("index") % FRAMES_PER_CLIP
    )
    for index, clip_name in counts.select("index", "file").iter_rows():
        clip_directory = output_directory / ("train" if index < TRAIN_FRAME_COUNT else "test") / clip_name
        clip_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(data_directory / f"frames/{index + 1:04}.jpg", clip_directory)
    train_counts = counts[:TRAIN_FRAME_COUNT]
    train_counts.sample(40, seed=seed).write_csv(output_directory / "counts.csv")
    train_counts.group_by("file").agg(pl.sum("count")).write_csv(output_directory / "totals.csv")
    for name in setting_names:
        predictions, seconds = train_and_predict(
            output_directory, "data=video", f"seed={seed}", *VIDEO_SETTINGS[name]
        )
        mae = (predictions["frame"]["predicted_count"] - counts["count"][TRAIN_FRAME_COUNT:]).abs().mean()
        print(f"{name}: MAE {mae:.2f} people, {seconds:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", choices=["digits", "crowd"])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--speakers", nargs="+", default=SPEAKERS[:3], help="test speakers, one per run")
    parser.add_argument("--seed", type=int, default=70, help="incremented by 1 for each test speaker")
    parser.add_argument(
        "--settings",
        nargs="+",
        help=f"digits: {', '.join(AUDIO_SETTINGS)}; crowd: {', '.join(VIDEO_SETTINGS)} (default: all)",
    )
    arguments = parser.parse_args()
    if arguments.dataset == "crowd":
        setting_names = arguments.settings or list(VIDEO_SETTINGS)
        with tempfile.TemporaryDirectory() as directory:
            evaluate_crowd_counting(arguments.data_directory, Path(directory), arguments.seed, setting_names)
        return
    setting_names = arguments.settings or list(AUDIO_SETTINGS)
    for seed, speaker in enumerate(arguments.speakers, arguments.seed):
        with tempfile.TemporaryDirectory() as directory:
            evaluate_spoken_digits(arguments.data_directory, Path(directory), speaker, seed, setting_names)


if __name__ == "__main__":
    main()
