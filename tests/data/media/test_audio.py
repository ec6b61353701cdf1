import pickle
import shutil
import sys

import numpy as np
import polars as pl
import pytest
import scipy.signal
import soundfile
import torch
import torch.nn.functional as F

import hierloss as hl
from hierloss.data.media import AudioData, LogMel, SpectrumMasks
from hierloss.data.media.audio_file import AudioFile
from hierloss.data.plan import RunContext
from hierloss.results.events import event_f1, get_reference_events
from hierloss.results.table_export import write_table as write_predictions
from tests.data.media.factories import (
    EVENT_HEADER,
    load_audio_data,
    make_frames,
    write_audio,
    write_audio_dataset,
    write_table,
    write_video,
)


def load_channels(tmp_path, signals, **options):
    """Write each `[samples, channels]` array at 16 kHz, and return the data set of those files."""
    (tmp_path / "wavs").mkdir()
    for index, signal in enumerate(signals):
        soundfile.write(tmp_path / f"wavs/{index}.wav", signal, 16000, "FLOAT")
    write_table(tmp_path / "strong.tsv", [EVENT_HEADER, ("0.wav", 0.1, 0.2, "low")])
    return load_audio_data(coarse=None, **options)


def compute_log_mel(samples, rate, hop, band_count, fft_size):
    """Reference implementation of `LogMel`."""
    padded = np.pad(samples, (hop // 2, 3 * hop // 2 - 1))
    spectrum = scipy.signal.stft(padded, nperseg=2 * hop, nfft=fft_size, boundary=None, padded=False)[2]
    edges = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + rate / 2 / 700), band_count + 2) / 2595) - 1)
    frequencies = np.fft.rfftfreq(fft_size, 1 / rate)
    filters = np.array([np.interp(frequencies, edges[i : i + 3], [0, 1, 0]) for i in range(band_count)])
    return np.log(filters @ np.abs(spectrum) ** 2 * 2 * hop / fft_size + 1e-10).T / 4 + 3


@pytest.mark.parametrize(("rate", "band_count", "fft_size"), [(8000, 20, 320), (16000, 128, 1280)])
def test_log_mel_matches_scipy(rate, band_count, fft_size):
    samples = np.random.default_rng(0).normal(size=1000)
    actual = LogMel(rate, 160, band_count)(torch.tensor(samples).float())
    np.testing.assert_allclose(actual, compute_log_mel(samples, rate, 160, band_count, fft_size), atol=1e-4)


@pytest.mark.parametrize(
    ("rate", "hop", "band_count"), [(16000, 160, 128), (44100, 256, 256), (8000, 40, 40), (96000, 96, 64)]
)
def test_every_mel_band_depends_on_the_signal(rate, hop, band_count):
    samples = torch.randn(50 * hop, generator=torch.Generator().manual_seed(0))
    assert LogMel(rate, hop, band_count)(samples).std(0).min() > 0.02


@pytest.mark.parametrize("features", ["log_mel", "samples"])
def test_inverted_channels_give_the_frames_of_mono(tmp_path, features):
    mono = np.random.default_rng(0).normal(0, 0.1, (8000, 1))
    signals = [mono * polarities for polarities in ([1], [1, 1], [1, -1], [1, -1, -1, 1])]
    expected, *others = (clip["frames"] for clip in load_channels(tmp_path, signals, features=features).train)
    for actual in others:
        torch.testing.assert_close(actual, expected)


def test_out_of_phase_event_in_louder_in_phase_noise_is_not_cancelled(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.05, (16000, 1))
    tone = 0.1 * np.sin(2 * np.pi * 1000 * np.arange(16000) / 16000)[:, None]
    tone[3200:] = 0
    clips = load_channels(tmp_path, [noise + tone * [1, 1], noise + tone * [1, -1]]).train
    in_phase_peak, inverted_peak = (clip["frames"][1:9].mean(0).max().item() for clip in clips)
    assert inverted_peak == pytest.approx(in_phase_peak, abs=0.02)


def test_reader_version_1_keeps_its_features_and_its_file_list(tmp_path):
    stereo = np.random.default_rng(0).normal(0, 0.1, (4000, 2))
    options = {"hop": 0.01, "bands": 128}
    state = load_channels(tmp_path, [stereo], **options).state_dict()
    state["source"]["reader_version"] = 1
    soundfile.write("wavs/1.caf", stereo, 16000)
    resumed = load_audio_data(coarse=None, run_context=RunContext(stride=4, resumed=state), **options)
    reopened = AudioData.open_new_source(state, "wavs")
    assert resumed.state_dict()["source"] == state["source"]
    assert reopened.filenames == ["0.wav", "1.caf"]
    expected = compute_log_mel(stereo.mean(1), 16000, 160, 128, 320)
    for actual in (resumed.train[0]["frames"], reopened.decode(0, 0, 7)):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_strong_weak_and_missing_labels(tmp_path):
    for name in "abcde":
        write_audio(tmp_path / f"wavs/{name}.wav", seconds=0.81)
    events = [("a.wav", 0.16, 0.4, "low"), ("a", 0.7, 0.71, "high"), ("b", "", "", "")]
    write_table(tmp_path / "strong.tsv", [EVENT_HEADER, *events])
    write_table(tmp_path / "weak.tsv", [("filename", "event_labels"), ("c.wav", "high"), ("d.wav", "")])
    clips = [*load_audio_data().train]
    assert clips[0]["frames"].shape == (41, 48)
    assert clips[0]["targets"]["frame"].nonzero().tolist() == [[2, 1], [3, 1], [4, 1], [8, 0]]
    assert clips[1]["targets"]["frame"].eq(0).all()
    assert clips[2]["targets"]["frame"].isnan().all()
    tags = torch.stack([clip["targets"]["clip"] for clip in clips])
    assert tags.nan_to_num(-1).tolist() == [[1, 1], [0, 0], [1, 0], [0, 0], [-1, -1]]


@pytest.mark.parametrize(
    ("name", "rate", "channel_count"),
    [("b.flac", 44100, 2), ("b.OGG", 22050, 1), ("b.mp3", 48000, 2), ("sub/b.wav", 11025, 6)],
)
def test_frames_do_not_depend_on_format_or_clip_length(tmp_path, name, rate, channel_count):
    events = [(0.5, 1.0, "low"), (2.2, 2.9, "high")]
    write_audio(tmp_path / "wavs/a.wav", events, 4)
    write_audio(tmp_path / "wavs" / name, events, 4, rate, channel_count)
    rows = [(filename, *event) for filename in ("a", name) for event in events]
    write_table(tmp_path / "strong.tsv", [EVENT_HEADER, *rows])
    expected, actual = load_audio_data(coarse=None, rate=8000).train
    is_tone = expected["frames"] > 1
    torch.testing.assert_close(actual["frames"][:200][is_tone], expected["frames"][is_tone], atol=0.1, rtol=0)
    clips = [*load_audio_data(coarse=None, rate=8000, clip_seconds=1).train][4:]
    assert len(clips) == 4
    torch.testing.assert_close(
        torch.cat([clip["frames"] for clip in clips]), actual["frames"], atol=0.02, rtol=0
    )
    assert torch.equal(torch.cat([clip["targets"]["frame"] for clip in clips]), actual["targets"]["frame"])


def test_sample_features_equal_the_file_samples(tmp_path):
    write_audio_dataset(tmp_path, 2, 1, 1)
    frames = load_audio_data(features="samples").train[0]["frames"]
    np.testing.assert_array_equal(frames.flatten(), soundfile.read("wavs/0.wav", dtype="float32")[0])


def test_videos_without_audio_or_with_extracted_audio_are_skipped_with_a_warning(tmp_path, caplog):
    write_audio_dataset(tmp_path, 2, 1, 1)
    write_video(tmp_path / "wavs/mute.mp4", make_frames([1, 2]))
    shutil.copy("wavs/0.wav", "wavs/0.avi")
    assert load_audio_data().source.filenames == ["0.wav", "1.wav"]
    assert "mute.mp4 is skipped" in caplog.text
    assert "0.avi is skipped" in caplog.text


@pytest.mark.parametrize("name", ["A.WAV", "a", "./a.wav", "wavs\\x\\a.wav", "x/a"])
def test_filename_spellings_match_the_file(tmp_path, name):
    write_audio(tmp_path / "wavs/x/a.wav")
    write_audio(tmp_path / "wavs/x/b.wav")
    (tmp_path / "strong.csv").write_text(f"Events\n\nFilename;Onset;Offset;Event_Label\n{name};0,4;0,8;low\n")
    assert load_audio_data(events="strong.csv", coarse=None).train[0]["targets"]["frame"].sum() == 5


def test_written_events_are_escaped_and_read_back_unchanged(tmp_path):
    names = ["-0a", "=1+1", "+x", "@y", "'-z", "'tis", "a b,c"]
    for name in names:
        write_audio(tmp_path / f"wavs/{name}.wav", seconds=0.5)
    rows = [(f"{name}.wav", 0.125, 0.25, name) for name in names]
    expected = pl.DataFrame(rows, EVENT_HEADER, orient="row")
    write_predictions(tmp_path / "strong.tsv", expected)
    written = pl.read_csv("strong.tsv", separator="\t")
    assert not any(text[0] in "=+-@" for text in [*written["filename"], *written["event_label"]])
    assert event_f1(expected, written) == 1
    assert get_reference_events(load_audio_data(coarse=None).source).rows() == rows


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("1.wav", 1, 0.5, "low"), "row 2: '1.wav'.*does not end after it starts"),
        (("1.wav", 1, 3, "low"), "row 2: '1.wav'.*past the file's end at 1.900 s"),
        (("1.wav", -1, 1, "low"), "row 2: '1.wav'.*starts before"),
        (("1.wav", 1, "", "low"), "row 2.*'offset' is empty"),
        (("9.wav", 0, 1, "low"), "row 2: '9.wav'.*matches no clip"),
    ],
)
def test_invalid_event_raises_with_its_row(tmp_path, row, message):
    write_audio_dataset(tmp_path, 4, 2, 2)
    write_table(tmp_path / "strong.tsv", [EVENT_HEADER, row, ("0.wav", 0, 1, "low")])
    with pytest.raises(hl.InputError, match=message):
        load_audio_data()


@pytest.mark.parametrize("damage", ["no bytes", "no samples", "text", "nan", "truncated"])
def test_invalid_unlabelled_file_raises_before_training(tmp_path, damage):
    write_audio_dataset(tmp_path, 4, 2, 2)
    path = tmp_path / "wavs" / ("bad.flac" if damage == "truncated" else "bad.wav")
    soundfile.write(path, np.random.default_rng(0).random(0 if damage == "no samples" else 30000), 8000)
    if damage == "nan":
        soundfile.write(path, [0, np.nan], 8000, "FLOAT")
    elif damage != "no samples":
        path.write_bytes({"no bytes": b"", "text": b"<html>"}.get(damage, path.read_bytes()[:20000]))
    with pytest.raises(hl.InputError, match=path.name):
        load_audio_data()


def test_silence_gives_finite_frames(tmp_path):
    write_audio_dataset(tmp_path, 4, 2, 2)
    soundfile.write("wavs/3.wav", np.zeros(5), 8000)
    assert load_audio_data().train[3]["frames"].isfinite().all()


def test_weakly_labelled_file_above_the_length_limit_raises(tmp_path):
    write_audio_dataset(tmp_path, 4, 2, 2)
    soundfile.write("wavs/3.wav", np.zeros(700 * 100), 100)
    with pytest.raises(hl.InputError, match=r"3.wav has one label for all"):
        load_audio_data()


def test_missing_library_raises_with_its_install_command(tmp_path, monkeypatch):
    write_audio_dataset(tmp_path, 4, 2, 2)
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(hl.InputError, match="pip install soundfile"):
        load_audio_data()


def test_plan_oversamples_strong_labels_and_uses_unlabelled_clips_only_with_a_teacher(tmp_path):
    write_audio_dataset(tmp_path, 30, 2, 20)
    assert load_audio_data().plan.mix == {"strong": 0.25, "weak": 0.75, "unlabelled": 0}
    assert load_audio_data(run_context=RunContext(stride=4, has_teacher=True)).plan.mix["unlabelled"] > 0


def test_each_speaker_is_in_one_split(tmp_path):
    write_audio_dataset(tmp_path, 24, 12, 12)
    speakers = [(index, f"s{index % 6}") for index in range(24)]
    write_table(tmp_path / "speakers.tsv", [("file", "speaker"), *speakers])
    data = load_audio_data(group="speaker", group_path="speakers.tsv", split={"val": 0.2, "test": 0.3})
    assert sorted(len(set(clips % 6)) for clips in data.parts.values()) == [1, 2, 3]


@pytest.mark.parametrize("worker_count", [0, 2])
def test_workers_and_pickled_copies_read_equal_frames(tmp_path, worker_count):
    write_audio_dataset(tmp_path, 6, 3, 3)
    clips = load_audio_data().train
    expected = hl.collate([*pickle.loads(pickle.dumps(clips))]).frames
    loader = hl.ClipLoader(clips, batch_size=3, workers=worker_count)
    for _ in range(2):
        torch.testing.assert_close(torch.cat([batch.frames for batch in loader]), expected)


def test_forked_workers_read_the_cache_of_the_main_process(tmp_path, monkeypatch):
    write_audio_dataset(tmp_path, 4, 2, 2)
    clips = load_audio_data().train
    expected = hl.collate([*clips]).frames
    monkeypatch.delattr(AudioFile, "read_samples")
    (batch,) = hl.ClipLoader(clips, batch_size=4, workers=1)
    torch.testing.assert_close(batch.frames, expected)


def test_frequency_masks_ignore_padding_and_are_constant_within_a_clip():
    batch = hl.collate([{"frames": torch.randn(2, 16).repeat(count, 1)} for count in (2, 4)])
    results = []
    for padding_value in (0, torch.nan):
        torch.manual_seed(0)
        batch.frames[~batch.mask] = padding_value
        results.append(SpectrumMasks()(batch).frames[batch.mask])
    torch.testing.assert_close(*results)
    torch.testing.assert_close(results[0][:2], results[0][2:4])
    assert not torch.allclose(results[0], batch.frames[batch.mask])
    assert SpectrumMasks(features="samples")(batch) is batch


@pytest.mark.parametrize(("aggregate", "is_warped"), [("max", True), ("sum", False)])
def test_time_warping_moves_frame_labels_and_is_skipped_for_sums(aggregate, is_warped):
    torch.manual_seed(0)
    ramps = [torch.arange(float(length)) for length in (304, 180)]
    batch = hl.collate(
        [{"frames": ramp[:, None].repeat(1, 8), "targets": {"frame": ramp[::4]}} for ramp in ramps]
    )
    levels = [hl.Level("frame", F.mse_loss), hl.Level("clip", F.mse_loss, aggregate=aggregate)]
    augmented = SpectrumMasks(0, 0, levels=levels, stride=4)(batch)
    mask = batch.mask[:, ::4]
    assert torch.equal(augmented.frames[:, 2::4, 0].round()[mask] // 4 * 4, augmented.targets["frame"][mask])
    assert ((augmented.targets["frame"] - batch.targets["frame"])[mask].abs().max() > 4) == is_warped
