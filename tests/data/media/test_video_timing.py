"""Property tests: each frame shows its index, so labels and times can be checked against the pixels."""

from fractions import Fraction

import av
import numpy as np
import pytest
import torch

import hierloss as hl
from hierloss.data.media import VideoData
from hierloss.data.media.timeline import Timeline
from tests.data.media.factories import (
    EVENT_HEADER,
    decode_indices,
    load_video_data,
    make_indexed_frames,
    write_table,
    write_video,
)

FRAME_COUNT = 70
EVENT_OPTIONS = {"events": "events.tsv", "target": None, "target_path": None}
RATES = [Fraction(24), Fraction(25), Fraction(30000, 1001), Fraction(30), Fraction(50)]
ENCODINGS = [
    ("mp4", "libx264", {}),
    ("mp4", "libx265", {"x265-params": "log-level=none:pools=none"}),
    ("mov", "prores", {"pixel_format": "yuv422p10le"}),
    ("3gp", "mpeg4", {"bf": "2"}),
    ("mkv", "libx264", {}),
    ("mkv", "ffv1", {}),
    ("webm", "libvpx-vp9", {"deadline": "realtime"}),
    ("ts", "libx264", {}),
    ("MTS", "libx264", {"bf": "0"}),
    ("m2ts", "mpeg2video", {"bf": "2"}),
    ("flv", "libx264", {}),
    ("wmv", "wmv2", {}),
    ("nut", "mpeg4", {}),
    ("avi", "mjpeg", {"pixel_format": "yuvj420p"}),
]
# These encodings store no time for individual frames.
CONSTANT_RATE_ENCODINGS = [
    ("avi", "libx264", {}),
    ("avi", "mpeg4", {"bf": "2"}),
    ("mpg", "mpeg1video", {"bf": "2"}),
    ("vob", "mpeg2video", {"bf": "2"}),
    ("m2v", "mpeg2video", {"bf": "2"}),
    ("y4m", "rawvideo", {}),
]
CASES = [(*encoding, is_variable) for encoding in ENCODINGS for is_variable in (False, True)]
CASES += [(*encoding, False) for encoding in CONSTANT_RATE_ENCODINGS]


def read_in_order(data):
    """Return the index in each training frame's pixels, and that frame's target."""
    frames = torch.cat([clip["frames"] for clip in data.train])
    targets = torch.cat([clip["targets"]["frame"] for clip in data.train])
    return np.array(decode_indices(frames)), data.task.unscale(targets)[:, 0].round().numpy()


@pytest.mark.parametrize("seed", range(len(CASES)), ids=[f"{case[0]}-{case[1]}-{case[3]}" for case in CASES])
def test_labels_and_times_match_the_pixels(tmp_path, seed):
    suffix, codec, options, is_variable = CASES[seed % len(CASES)]
    generator = np.random.default_rng(seed)
    rate = RATES[generator.integers(len(RATES))]
    steps = np.ones(FRAME_COUNT, int)
    if is_variable:
        steps[FRAME_COUNT // 2 :] = generator.integers(1, 6, FRAME_COUNT // 2)
    ticks = np.cumsum(steps) - 1
    times = ticks / float(rate)
    start_tick = 0 if suffix == "avi" else generator.choice([0, 7, 900])
    frames = make_indexed_frames(range(FRAME_COUNT))
    write_video(tmp_path / f"clips/a.{suffix}", frames, rate, codec, ticks=start_tick + ticks, **options)

    labelled = np.sort(generator.choice(FRAME_COUNT, 20, replace=False))
    write_table(tmp_path / "counts.tsv", [("file", "frame", "count"), *(("a", i, i) for i in labelled)])
    data = load_video_data()
    indices, targets = read_in_order(data)
    assert indices.tolist() == list(range(FRAME_COUNT))
    np.testing.assert_array_equal(targets, np.where(np.isin(indices, labelled), indices, np.nan))
    np.testing.assert_allclose(data.source.get_index()["time"], times, atol=1e-3)
    uncut = data.source.get_uncut()
    for index in generator.permutation(FRAME_COUNT - 1)[:12]:
        assert decode_indices(uncut.read_rows(0, index, index + 2)) == [index, index + 1]

    # Each event is long enough to contain a frame that data.fps keeps.
    bounds = np.array([[5, 15], [30, 42], [52, 62]]) + generator.integers(0, 5, (3, 2))
    write_table(tmp_path / "events.tsv", [EVENT_HEADER, *(("a", *times[pair], "door") for pair in bounds)])
    is_active = np.isin(range(FRAME_COUNT), np.concatenate([np.arange(*pair) for pair in bounds]))
    for fps in (None, 7):
        data = load_video_data(fps=fps, **EVENT_OPTIONS)
        indices, targets = read_in_order(data)
        np.testing.assert_array_equal(targets, is_active[indices])
        keys = data.source.get_index()
        assert keys["frame"].to_list() == indices.tolist()
        np.testing.assert_allclose(keys["time"], times[indices], atol=1e-3)
    # A tick within the timestamps' rounding of a frame boundary may select either frame.
    for tick_time in np.arange(0, times[-1], 1 / 7):
        on_display = np.searchsorted(times, [tick_time - 1e-3, tick_time + 1e-3], "right") - 1
        assert np.isin(on_display, indices).any()
    assert len(indices) <= 7 * data.source.durations[0] + 1


def test_time_counts_from_the_audio_if_that_starts_first(tmp_path):
    (tmp_path / "clips").mkdir()
    with av.open("clips/a.mkv", "w") as container:
        video_stream = container.add_stream("ffv1", 10, width=64, height=32)
        audio_stream = container.add_stream("pcm_s16le", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 40_000), np.int16), layout="mono")
        silence.sample_rate = 8000
        silence.pts = 0
        container.mux(audio_stream.encode(silence))
        for index, pixels in enumerate(make_indexed_frames(range(20))):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = 5 + index
            container.mux(video_stream.encode(frame))
    write_table(tmp_path / "events.tsv", [EVENT_HEADER, ("a", 0.1, 0.3, "door"), ("a", 1.0, 1.3, "door")])
    indices, targets = read_in_order(load_video_data(**EVENT_OPTIONS))
    assert indices[targets == 1].tolist() == [5, 6, 7]


@pytest.mark.parametrize(
    ("timestamps", "expected"),
    [
        ([1, 3, 2, 4], [0, 1, 2, 3]),
        ([np.nan, 5, np.nan, 9, np.nan], [0, 1, 3, 5, 6]),
        ([0, 1, 1, 4], [0, 1, 2.5, 4]),
        ([*range(20), 0, 2], [*range(21), 22]),
    ],
    ids=["reordered", "missing", "repeated", "restarted"],
)
def test_invalid_timestamps_are_repaired(timestamps, expected):
    timeline = Timeline.from_timestamps(
        np.array(timestamps, float), origin=None, last_duration=1, nominal_rate=1
    )
    assert timeline.edges[:-1].tolist() == expected


def test_event_between_kept_frames_labels_the_nearest_one(tmp_path):
    write_video(tmp_path / "clips/a.mp4", make_indexed_frames(range(40)))
    write_table(tmp_path / "events.tsv", [EVENT_HEADER, ("a", 1.7, 1.9, "door")])
    indices, targets = read_in_order(load_video_data(fps=1, **EVENT_OPTIONS))
    assert indices[targets == 1].tolist() == [20]


@pytest.mark.parametrize("name", ["a", "a.h264"])
def test_frames_without_timestamps_need_fps(tmp_path, name):
    write_video(tmp_path / "clips" / name, make_indexed_frames(range(20)))
    write_table(tmp_path / "events.tsv", [EVENT_HEADER, ("a", 0.4, 1.0, "door")])
    indices, targets = read_in_order(load_video_data(fps=5, **EVENT_OPTIONS))
    assert indices[targets == 1].tolist() == [2, 3, 4]
    with pytest.raises(hl.InputError, match=r"need data.fps"):
        load_video_data(**EVENT_OPTIONS)


def test_span_in_seconds_needs_a_constant_rate(tmp_path):
    for frame_count in (50, 131):  # Matroska rounds their last timestamps in opposite directions.
        write_video(tmp_path / f"clips/{frame_count}.mkv", make_indexed_frames(range(frame_count)), 30)
    write_table(tmp_path / "counts.tsv", [("file", "frame", "count"), *((50, i, i) for i in range(50))])
    coarse = {"window": {"from_frames": True, "aggregate": "mean", "span": "5min"}}
    assert load_video_data(coarse=coarse).labels["window"].span == 9000

    ticks = [*range(30), *range(30, 120, 3)]
    write_video(tmp_path / "clips/variable.mkv", make_indexed_frames(range(60)), 30, ticks=ticks)
    with pytest.raises(hl.InputError, match=r"variable.mkv varies. Set data.fps to at most 10"):
        load_video_data(coarse=coarse)
    data = load_video_data(coarse=coarse, fps=10)
    assert data.labels["window"].span == 3000
    assert VideoData.open_new_source(
        data.state_dict(), "clips/variable.mkv"
    ).file_layout.lengths.tolist() == [40]
