"""Reading video files: frame order, orientation, file discovery and damage."""

import av
import numpy as np
import pytest
import torch

import hierloss as hl
from hierloss.data.media import Jitter
from hierloss.data.media.decoders import VideoFile
from tests.data.media.factories import (
    decode_indices,
    load_video_data,
    make_frames,
    make_indexed_frames,
    write_table,
    write_video,
)

COUNTS = [index * 7 % 11 for index in range(60)]


def count_squares(frames):
    return (np.asarray(frames)[:, 0, 4::8, 4::8] > 0.5).sum((1, 2)).tolist()


def write_counts(directory, name, frame_indices):
    rows = [(name, index, COUNTS[index]) for index in frame_indices]
    write_table(directory / "counts.tsv", [("file", "frame", "count"), *rows])


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a", None),
        ("a.mp4", "libx264"),
        ("a.MKV", "libx264"),
        ("a.avi", "libx264"),
        ("a.avi", "mpeg4"),
        ("a.webm", "libvpx-vp9"),
        ("a.h264", "libx264"),
    ],
)
def test_clips_of_a_recording_can_be_read_in_any_order(tmp_path, name, codec):
    write_video(tmp_path / "clips" / name, make_frames(COUNTS), codec=codec)
    write_counts(tmp_path, "a", range(0, 60, 7))
    data = load_video_data()
    assert [len(clip["frames"]) for clip in data.train] == [15] * 4
    assert count_squares(torch.cat([clip["frames"] for clip in data.train])) == COUNTS
    counts = data.task.unscale(torch.cat([clip["targets"]["frame"] for clip in data.train]))
    assert counts[::7, 0].round().tolist() == COUNTS[::7]
    assert counts.isnan().sum() == 51
    uncut = data.source.get_uncut()
    for start in (50, 13, 12, 30, 0, 59):
        assert count_squares(uncut.read_rows(0, start, start + 1)) == [COUNTS[start]]


def test_fps_keeps_the_original_frame_numbers(tmp_path):
    write_video(tmp_path / "clips/a.mp4", make_frames(COUNTS), rate=30)
    write_counts(tmp_path, "a.mp4", [2, 3, 4, 31, 59])
    data = load_video_data(fps=10, clip_length=100)
    assert count_squares(data.train[0]["frames"]) == COUNTS[::3]
    label = data.labels["frame"]
    assert np.flatnonzero(label.labelled_mask).tolist() == [1, 10, 19]
    assert label.known_values.tolist() == [10, 8, 6]
    assert data.source.get_index().row(2) == ("a", 0.2, 6)
    write_table(tmp_path / "totals.tsv", [("file", "total"), ("a", sum(COUNTS))])
    with pytest.raises(hl.InputError, match=r"data.fps drops some of .*a.mp4"):
        load_video_data(fps=10, coarse={"clip": {"path": "totals.tsv", "column": "total"}})


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mpg", "mpeg1video", {"bf": "2"}),
        ("a.mp4", "libx264", {"x264-params": "keyint=12:intra-refresh=1"}),
        ("a.mkv", "libx264", {"x264-params": "keyint=12:open-gop=1"}),
        ("a.ts", "mpeg2video", {"bf": "2"}),
    ],
)
def test_seeking_returns_the_pixels_of_sequential_decoding(tmp_path, name, codec, options):
    indices = np.r_[0:30, [30] * 20, 0:30]  # Repeated pictures may have equal checksums.
    write_video(tmp_path / name, make_indexed_frames(indices), 25, codec, **options)
    with av.open(name) as container:
        expected = [frame.to_ndarray(format="rgb24", interpolation="AREA") for frame in container.decode()]
    video = VideoFile(tmp_path / name)
    for index in reversed(range(len(indices))):
        np.testing.assert_array_equal(next(video.read([index], video.size)), expected[index])


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_display_matrix_is_applied(tmp_path, degrees, mirrored, suffix):
    stored = make_frames([9])
    # Counterclockwise rotation with the y axis pointing down, then a horizontal flip of the result.
    cosine, sine = np.round([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]).astype(int)
    matrix = np.diag([0, 0, 2**30])
    matrix[:2, :2] = 2**16 * np.array([[cosine, -sine], [sine, cosine]]) * [-1 if mirrored else 1, 1]
    write_video(tmp_path / f"a{suffix}", stored, display_matrix=matrix.ravel().tolist())
    expected = np.rot90(stored[0], degrees // 90)
    expected = np.fliplr(expected) if mirrored else expected
    video = VideoFile(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(next(video.read([0], video.size)) > 128, expected > 128)


def test_frames_hidden_by_an_edit_list_are_not_counted(tmp_path):
    write_video(tmp_path / "a.mp4", make_indexed_frames(range(40)), ticks=range(-5, 35))
    video = VideoFile(tmp_path / "a.mp4")
    frames = np.stack(list(video.read(range(video.count), video.size))).transpose(0, 3, 1, 2) / 255
    assert decode_indices(frames) == list(range(5, 40))


def test_transport_stream_may_start_between_keyframes(tmp_path):
    write_video(path := tmp_path / "a.ts", make_indexed_frames(range(60)), 25, sc_threshold="0")
    path.write_bytes(path.read_bytes()[188 * 10 :])
    video = VideoFile(path)
    frames = np.stack(list(video.read(range(video.count), video.size))).transpose(0, 3, 1, 2) / 255
    assert decode_indices(frames) == list(range(12, 60))


@pytest.mark.parametrize(
    ("name", "fraction"), [("b.mp4", 0), ("b.mp4", 0.5), ("b.avi", 0.8), ("b/3.png", 0), ("b/3.png", 0.5)]
)
def test_damaged_file_is_reported_before_training(tmp_path, name, fraction):
    for recording in ("a", name.split("/")[0]):
        write_video(tmp_path / "clips" / recording, make_frames(COUNTS))
    write_counts(tmp_path, "a", [1, 2])
    path = tmp_path / "clips" / name
    content = path.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(hl.InputError, match=name):
        load_video_data()


@pytest.mark.parametrize("damage", ["truncated", "zeroed"])
@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a.mp4", "libx264", None),
        ("a.mkv", "libx264", None),
        ("a.mkv", "mjpeg", "yuvj420p"),
        ("a.webm", "libvpx", None),
        ("a.avi", "mjpeg", "yuvj420p"),
        ("a.avi", "mpeg4", None),
        ("a.flv", "flv", None),
        ("a.wmv", "wmv2", None),
        ("a.ogv", "libvpx", None),
        ("a.ts", "libx264", None),
        ("a.mxf", "mpeg2video", None),
    ],
)
def test_missing_data_is_detected(tmp_path, name, codec, pixel_format, damage):
    generator = np.random.default_rng(0)
    frames = generator.integers(0, 255, (50, 32, 64, 3), np.uint8)
    write_video(path := tmp_path / name, frames, 25, codec, pixel_format=pixel_format)
    assert VideoFile(path).count == 50
    content = path.read_bytes()
    for offset in generator.integers(len(content) // 4, len(content) * 3 // 4, 4):
        gap_size = len(content) // 12
        remainder = bytes(gap_size) + content[offset + gap_size :] if damage == "zeroed" else b""
        path.write_bytes(content[:offset] + remainder)
        with pytest.raises(hl.InputError, match=name):
            VideoFile(path)


def test_file_that_changes_after_opening_is_reported(tmp_path):
    write_video(tmp_path / "a.mp4", make_indexed_frames(range(30)))
    video = VideoFile(tmp_path / "a.mp4")
    write_video(tmp_path / "a.mp4", make_indexed_frames(range(100, 130)))
    with pytest.raises(hl.InputError, match=r"a.mp4 has changed: its frame 20"):
        next(video.read([20], video.size))


def test_playlist_is_not_opened_as_a_video(tmp_path):
    write_video(tmp_path / "clips/a.mp4", make_frames(COUNTS))
    (tmp_path / "clips/b.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with pytest.raises(hl.InputError, match=r"b.mp4 cannot be read"):
        load_video_data()


def test_skipped_files_are_reported(tmp_path, caplog):
    write_video(tmp_path / "clips/a.MTS", make_frames(COUNTS))
    write_video(tmp_path / "clips", make_frames([1]))
    for name in ("b.braw", "notes.txt"):
        (tmp_path / "clips" / name).touch()
    write_counts(tmp_path, "a", [1, 2])
    assert load_video_data().source.filenames == ["a.MTS"]
    assert "b.braw" in caplog.text
    assert "0.png" in caplog.text
    assert "notes.txt" not in caplog.text


def test_label_for_a_missing_frame_is_rejected(tmp_path):
    write_video(tmp_path / "clips/a", make_frames(COUNTS[:5]))
    write_counts(tmp_path, "a", [1, 5])
    with pytest.raises(hl.InputError, match=r"row 3.*matches no frame"):
        load_video_data()


def test_jitter_is_constant_within_a_clip():
    torch.manual_seed(0)
    frames = Jitter(shift=0.2, flip=True)(hl.Clips(torch.rand(3, 16, 16).repeat(4, 2, 1, 1, 1))).frames
    assert torch.equal(frames[:, 0], frames[:, 1])
    assert not torch.allclose(frames[0], frames[1])
