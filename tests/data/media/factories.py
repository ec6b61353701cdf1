"""Factories for small recordings and their label tables."""

from fractions import Fraction

import av
import numpy as np
import soundfile
from PIL import Image

from hierloss.data.media import AudioData, VideoData
from hierloss.data.plan import RunContext

PITCHES = {"high": 2000, "low": 500}
TAGS = {"clip": {"path": "weak.tsv", "column": "event_labels"}}
EVENT_HEADER = ("filename", "onset", "offset", "event_label")
TRAIN_ONLY_SPLIT = {"val": 0, "test": 0}


def write_table(path, rows):
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows), "utf-8")


def write_audio(path, events=(), seconds=2.0, rate=8000, channels=1, seed=0):
    """Write noise with a sine tone for each `(onset, offset, name)` in `events`."""
    times = np.arange(round(seconds * rate)) / rate
    samples = np.random.default_rng(seed).normal(0, 0.003, len(times))
    for onset, offset, name in events:
        samples += 0.2 * np.sin(2 * np.pi * PITCHES[name] * times) * ((onset <= times) & (times < offset))
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.repeat(samples[:, None], channels, 1), rate)


def write_audio_dataset(directory, file_count=40, strong_count=10, weak_count=26, seed=0):
    """Write `wavs/`, `strong.tsv` and `weak.tsv`, and return the rows of an event table of all files.

    The first `strong_count` files are listed in `strong.tsv` and the next `weak_count` in `weak.tsv`.
    """
    generator = np.random.default_rng(seed)
    all_rows = [EVENT_HEADER]
    strong_rows = [EVENT_HEADER]
    weak_rows = [("filename", "event_labels")]
    for index in range(file_count):
        filename = f"{index}.wav"
        onsets = [0.2 + 0.2 * generator.random(), 1.1 + 0.2 * generator.random()]
        events = [
            (round(onset, 2), round(onset + 0.4, 2), str(generator.choice([*PITCHES]))) for onset in onsets
        ]
        write_audio(directory / "wavs" / filename, events, 1.8 + 0.1 * (index % 3), seed=seed + index)
        rows = [(filename, *event) for event in events]
        all_rows += rows
        if index < strong_count:
            strong_rows += rows
        elif index < strong_count + weak_count:
            weak_rows.append((filename, ",".join(sorted({name for _, _, name in events}))))
    write_table(directory / "strong.tsv", strong_rows)
    write_table(directory / "weak.tsv", weak_rows)
    return all_rows


def load_audio_data(**options):
    defaults = {"path": "wavs", "events": "strong.tsv", "coarse": TAGS, "run_context": RunContext(stride=4)}
    return AudioData(**defaults | {"split": TRAIN_ONLY_SPLIT} | options)


def make_frames(counts, size=(32, 48), seed=0):
    """Return uint8 frames `[N, H, W, 3]` in which frame `i` has `counts[i]` bright squares."""
    generator = np.random.default_rng(seed)
    frames = np.full((len(counts), *size, 3), 30, np.uint8)
    for frame, count in zip(frames, counts, strict=True):
        for cell_index in generator.choice(size[0] * size[1] // 64, count, replace=False):
            y, x = divmod(cell_index, size[1] // 8)
            frame[8 * y + 1 : 8 * y + 7, 8 * x + 1 : 8 * x + 7] = 220
    return frames


def make_indexed_frames(indices):
    """Return uint8 frames `[N, 32, 64, 3]` with the 8 bits of each index above a moving gradient."""
    indices = np.asarray(indices)
    gradient = 3 * np.add.outer(np.arange(32), np.arange(64))
    frames = (gradient + 5 * indices[:, None, None]) % 256
    frames[:, :16] = np.repeat(255 * (indices[:, None] >> np.arange(8) & 1), 8, 1)[:, None]
    return np.repeat(frames[..., None], 3, 3).astype(np.uint8)


def decode_indices(frames):
    """Return the indices that `make_indexed_frames` encoded, from frames `[N, 3, 32, 64]` in 0 to 1."""
    bits = np.asarray(frames)[:, 0, 8, 4::8] > 0.5
    return (bits @ 2 ** np.arange(8)).tolist()


def write_video(
    path, frames, rate=10, codec="libx264", *, ticks=None, display_matrix=None, pixel_format=None, **options
):
    """Write a video file, or a directory of images if `path` has no suffix.

    Args:
        ticks: Each frame's timestamp in units of `1 / rate`. Default: 0, 1, 2 and so on.
        options: Encoder options.
    """
    (path.parent if path.suffix else path).mkdir(parents=True, exist_ok=True)
    if not path.suffix:
        for index, pixels in enumerate(frames):
            Image.fromarray(pixels).save(path / f"{index}.png")
        return
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            codec,
            Fraction(rate),
            {"g": "12"} | options,
            height=frames.shape[1],
            width=frames.shape[2],
            pix_fmt=pixel_format or "yuv420p",
        )
        if display_matrix is not None:
            stream.set_display_matrix(display_matrix)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.ndim == 3 else "gray16le")
            frame.pts = index if ticks is None else int(ticks[index])
            frame.time_base = 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def load_video_data(**options):
    defaults = {"path": "clips", "target": "count", "target_path": "counts.tsv", "task": "count"}
    return VideoData(**defaults | {"split": TRAIN_ONLY_SPLIT} | options)
