"""Decoding of audio containers and codecs: label alignment, random access and damage detection."""

from fractions import Fraction

import av
import numpy as np
import pytest
import scipy.signal
import soundfile

import hierloss as hl
from hierloss.data.media.audio_decoders import FfmpegDecoder
from hierloss.data.media.audio_file import AudioFile
from tests.data.media.factories import EVENT_HEADER, load_audio_data, write_table

ROW_SECONDS = 0.08  # The default hop, times the stride of 4.


def encode_audio(path, samples, rate, codec, *, start_seconds=0.0, gap=None, video=False, **muxer_options):
    """Write mono float `samples`.

    Args:
        codec: An FFmpeg encoder, or a libsndfile subtype in upper case.
        start_seconds: The timestamp of the first sample.
        gap: The (start, stop) sample indices to omit, which leaves a gap in the timestamps.
        video: Whether to add a video stream that starts at time 0.
    """
    path.parent.mkdir(exist_ok=True)
    if codec.isupper():
        soundfile.write(path, samples, rate, codec, format="OGG" if codec == "OPUS" else None)
        return
    encoder_options = {"flags": "+qscale", "global_quality": "472"} if codec == "libmp3lame" else {}
    with av.open(str(path), "w", container_options=muxer_options) as container:
        stream = container.add_stream(codec, rate, encoder_options, layout="mono")
        if video:
            video_stream = container.add_stream("mpeg4", 5, width=16, height=16)
            container.mux(video_stream.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
            container.mux(video_stream.encode())
        for start in range(0, len(samples), 1000):
            if gap is None or not gap[0] <= start < gap[1]:
                chunk = samples[None, start : start + 1000].astype(np.float32)
                frame = av.AudioFrame.from_ndarray(chunk, "fltp", "mono")
                frame.sample_rate = rate
                frame.time_base = Fraction(1, rate)
                frame.pts = round(start_seconds * rate) + start
                container.mux(stream.encode(frame))
        container.mux(stream.encode())


def create_noise(sample_count):
    noise = np.random.default_rng(0).normal(0, 0.2, sample_count)
    return scipy.signal.lfilter([0.3], [1, -0.7], noise).astype(np.float32)


def read_all_samples(path):
    file = AudioFile(path)
    return file.read_samples(0, file.sample_count)[0]


@pytest.mark.parametrize(
    ("name", "codec", "rate", "options"),
    [
        ("a.wav", "PCM_U8", 11025, {}),
        ("a.wav", "GSM610", 8000, {}),
        ("a.aiff", "PCM_24", 22050, {}),
        ("a.caf", "PCM_16", 16000, {}),
        ("a.flac", "PCM_16", 44100, {}),
        ("a.ogg", "VORBIS", 22050, {}),
        ("a.opus", "OPUS", 12000, {}),
        ("a.mp3", "libmp3lame", 32000, {}),
        ("a.mp3", "libmp3lame", 48000, {"write_xing": "0"}),
        ("a.m4a", "aac", 16000, {}),
        ("a.m4a", "alac", 22050, {"start_seconds": 2.5}),
        ("a.mka", "aac", 24000, {"start_seconds": 7.3}),
        ("a.webm", "libopus", 48000, {}),
        ("a.MTS", "ac3", 48000, {"start_seconds": 3600}),
        ("a.ts", "mp2", 32000, {"start_seconds": 1.4}),
    ],
)
def test_each_label_matches_its_frame_in_sequential_and_random_reads(tmp_path, name, codec, rate, options):
    generator = np.random.default_rng(rate)
    row_count = 110
    codes = generator.permutation(row_count) % 20
    sample_rows = (np.arange(round(row_count * ROW_SECONDS * rate)) / rate / ROW_SECONDS).astype(int)
    samples = 0.4 * np.sin(2 * np.pi * np.cumsum(400 + 100 * codes[sample_rows]) / rate)
    encode_audio(tmp_path / "wavs" / name, samples, rate, codec, **options)
    events = [
        (name, row * ROW_SECONDS, (row + 1) * ROW_SECONDS, f"c{code:02}") for row, code in enumerate(codes)
    ]
    write_table(tmp_path / "strong.tsv", [EVENT_HEADER, *events])
    data = load_audio_data(coarse=None, features="samples", rate=8000, clip_seconds=2)

    labels = np.concatenate([clip["targets"]["frame"] for clip in data.train])
    frames = np.concatenate([clip["frames"] for clip in data.train])
    assert row_count <= len(labels) <= row_count + 1
    spectra = np.abs(np.fft.rfft(frames[: 4 * row_count].reshape(row_count, -1)))
    decoded_codes = np.rint((spectra.argmax(1) / ROW_SECONDS - 400) / 100)
    np.testing.assert_array_equal(decoded_codes, codes)
    np.testing.assert_array_equal(labels[:row_count].argmax(1), codes)
    for start in [100, *generator.integers(0, row_count - 5, 5), 80]:
        expected = frames[4 * start : 4 * start + 20]
        np.testing.assert_allclose(data.source.decode(0, start, start + 5), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.wav", "pcm_s16le", {}),
        ("a.w64", "pcm_f64le", {}),
        ("a.flac", "flac", {}),
        ("a.aiff", "pcm_s24be", {}),
        ("a.m4a", "alac", {}),
        ("a.mka", "pcm_s16le", {"start_seconds": 11.11}),
        ("a.mov", "pcm_s16be", {"start_seconds": 0.5}),
    ],
)
def test_lossless_random_reads_return_the_encoded_sample_indices(tmp_path, name, codec, options):
    generator = np.random.default_rng(len(name + codec))
    rate = int(generator.choice([8000, 11025, 22050]))
    indices = np.arange(15 * rate + 17) % 32749
    encode_audio(tmp_path / name, indices / 2**15, rate, codec, **options)
    file = AudioFile(tmp_path / name)
    assert (file.sample_rate, file.sample_count) == (rate, len(indices))
    padded = np.pad(indices, 5000)
    for start in [*generator.integers(0, len(indices), 20), -5000, len(indices) - 1]:
        stop = start + generator.integers(1, 5000)
        np.testing.assert_array_equal(
            file.read_samples(start, stop)[0] * 2**15, padded[start + 5000 : stop + 5000]
        )


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [
        ("a.mp3", "libmp3lame", 44100),
        ("a.m4a", "aac", 16000),
        ("a.mka", "aac", 22050),
        ("a.opus", "libopus", 48000),
        ("a.webm", "libopus", 48000),
    ],
)
def test_declared_encoder_delay_is_removed(tmp_path, name, codec, rate):
    samples = create_noise(rate)
    encode_audio(tmp_path / name, samples, rate, codec)
    decoded = read_all_samples(tmp_path / name)
    assert len(decoded) == rate
    assert scipy.signal.correlate(decoded, samples).argmax() == rate - 1


def test_timestamp_gaps_and_late_audio_streams_are_filled_with_silence(tmp_path):
    samples = np.arange(1, 16001) / 2**15
    encode_audio(
        tmp_path / "a.mkv", samples, 8000, "pcm_s16le", start_seconds=0.5, gap=(5000, 9000), video=True
    )
    samples[5000:9000] = 0
    np.testing.assert_array_equal(read_all_samples(tmp_path / "a.mkv"), np.r_[np.zeros(4000), samples])


def test_long_file_is_decoded_from_the_start_only_once_per_pass(tmp_path, monkeypatch):
    encode_audio(tmp_path / "a.flac", create_noise(60 * 8000), 8000, "flac")
    file = AudioFile(tmp_path / "a.flac")
    calls = []
    for name in ("decode_blocks", "decode_after_seek"):
        method = getattr(FfmpegDecoder, name)
        monkeypatch.setattr(
            FfmpegDecoder, name, lambda *args, method=method: calls.append(method.__name__) or method(*args)
        )
    for second in [*range(0, 58, 2), 30, 10]:
        file.read_samples(8000 * second, 8000 * (second + 3))
    assert calls == ["decode_blocks", "decode_after_seek", "decode_after_seek"]


@pytest.mark.parametrize("silence", [slice(0, 44100), slice(44100, None)])
def test_variable_bitrate_mp3_without_header_has_its_full_length(tmp_path, silence):
    samples = create_noise(3 * 44100)
    samples[silence] = 0
    encode_audio(tmp_path / "a.mp3", samples, 44100, "libmp3lame", write_xing="0")
    assert 0 <= AudioFile(tmp_path / "a.mp3").sample_count - len(samples) <= 2 * 1152


@pytest.mark.parametrize(
    ("name", "patches"),
    [
        ("a.flac", {22: bytes(4)}),
        ("a.wav", {4: b"\xff\xff\xff\xff", 40: b"\xff\xff\xff\xff"}),
        ("a.wav", {4: b"\x24\xf0\xff\x7f", 40: b"\x00\xf0\xff\x7f"}),
    ],
)
def test_file_with_placeholder_length_is_read_completely(tmp_path, name, patches):
    path = tmp_path / name
    soundfile.write(path, create_noise(9000), 8000)
    expected = soundfile.read(path)[0]
    content = bytearray(path.read_bytes())
    for offset, patch in patches.items():
        content[offset : offset + len(patch)] = patch
    path.write_bytes(content)
    np.testing.assert_array_equal(read_all_samples(path), expected)


def test_chained_ogg_streams_are_all_read(tmp_path):
    parts = []
    for _ in range(2):
        soundfile.write(tmp_path / "a.ogg", create_noise(16000), 8000)
        parts.append((tmp_path / "a.ogg").read_bytes())
    (tmp_path / "a.ogg").write_bytes(b"".join(parts))
    assert AudioFile(tmp_path / "a.ogg").sample_count == pytest.approx(32000, abs=512)


def test_trailing_bytes_after_the_last_mp3_frame_are_ignored(tmp_path):
    path = tmp_path / "a.mp3"
    encode_audio(path, create_noise(44100), 44100, "libmp3lame")
    expected = read_all_samples(path)
    path.write_bytes(path.read_bytes() + bytes(5000) + b"TAG" + bytes(125))
    np.testing.assert_array_equal(read_all_samples(path)[: len(expected)], expected)


COMPRESSED_FORMATS = [
    ("a.flac", "PCM_16"),
    ("a.ogg", "VORBIS"),
    ("a.opus", "OPUS"),
    ("a.mp3", "libmp3lame"),
    ("a.m4a", "aac"),
    ("a.aac", "aac"),
    ("a.webm", "libopus"),
    ("a.ts", "aac"),
]
UNCOMPRESSED_FORMATS = [(f"a.{suffix}", "PCM_16") for suffix in ("wav", "rf64", "w64", "aiff", "au", "caf")]


@pytest.mark.parametrize(
    ("name", "codec", "damage"),
    [(*file_format, "truncated") for file_format in COMPRESSED_FORMATS + UNCOMPRESSED_FORMATS]
    + [(*file_format, "zeroed") for file_format in COMPRESSED_FORMATS],
)
def test_damaged_file_raises(tmp_path, name, codec, damage):
    path = tmp_path / name
    encode_audio(path, create_noise(4 * 16000), 16000, codec)
    assert len(read_all_samples(path)) > 0
    content = path.read_bytes()
    start = len(content) // 2 + 1
    gap_size = len(content) // 20
    remainder = bytes(gap_size) + content[start + gap_size :] if damage == "zeroed" else b""
    path.write_bytes(content[:start] + remainder)
    with pytest.raises(hl.InputError, match=name):
        AudioFile(path)


def test_caf_file_truncated_at_a_packet_boundary_raises(tmp_path):
    path = tmp_path / "a.caf"
    soundfile.write(path, create_noise(16000), 8000)
    assert len(read_all_samples(path)) > 0
    path.write_bytes(path.read_bytes()[: 4 * 4096])
    with pytest.raises(hl.InputError, match=r"a.caf is damaged"):
        AudioFile(path)


def test_file_modified_after_opening_raises(tmp_path):
    soundfile.write(tmp_path / "a.wav", create_noise(8000), 8000)
    file = AudioFile(tmp_path / "a.wav")
    soundfile.write(tmp_path / "a.wav", np.zeros(8000), 8000)
    with pytest.raises(hl.InputError, match=r"a\.wav was modified"):
        file.read_samples(0, 100)


def test_playlist_with_audio_suffix_is_not_followed(tmp_path):
    soundfile.write(tmp_path / "a.wav", create_noise(8000), 8000)
    (tmp_path / "list.m4a").write_text("ffconcat version 1.0\nfile a.wav\n")
    with pytest.raises(hl.InputError, match=r"list\.m4a cannot be read"):
        AudioFile(tmp_path / "list.m4a")
