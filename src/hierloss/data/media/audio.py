"""`data=audio`: a directory of audio files, as log-mel frames or raw samples."""

from __future__ import annotations

import logging
import math
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from hierloss.data.data_frames import Tables
from hierloss.data.data_options import PredictionOptions
from hierloss.data.encoders import StatelessEncoder
from hierloss.data.media.audio_decoders import has_audio_stream
from hierloss.data.media.audio_file import MAX_SAMPLE_RATE, AudioFile
from hierloss.data.media.data import MediaData, MediaOptions
from hierloss.data.media.mel import LogMel, SampleFrames
from hierloss.data.media.recordings import (
    READER_VERSION,
    Recordings,
    find_recordings,
    get_reader_version,
    import_optional,
)
from hierloss.data.options import (
    Count,
    PositiveNumber,
    check_option_names,
    extract_options,
    parse_options,
    select_options,
)
from hierloss.data.plan import RunContext
from hierloss.data.table.delimited import Format
from hierloss.errors import InputError

logger = logging.getLogger(__name__)

# A run of reader version 1 averages the channels' waveforms instead of their power, does not pad the FFT,
# and resumes on the files with these suffixes alone.
_VERSION_1_SUFFIXES = {".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff"}
_AUDIO_SUFFIXES = _VERSION_1_SUFFIXES | {
    *(".wave", ".bwf", ".rf64", ".w64", ".aifc", ".au", ".snd", ".caf", ".voc", ".sph", ".dsf"),
    *(".wv", ".tta", ".ape", ".tak", ".shn", ".mka", ".weba", ".spx", ".wma", ".mpc", ".amr", ".awb"),
    *(".mp2", ".mpa", ".mpga", ".aac", ".adts", ".m4a", ".m4b", ".m4r", ".3ga", ".ac3", ".eac3", ".dts"),
}
_VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".ogv", ".wmv", ".asf", ".flv"),
    *(".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob", ".mxf"),
}
_MAX_DEFAULT_SAMPLE_RATE = 16_000
_MAX_HOP_SECONDS = 10
_MAX_CLIP_SECONDS = 600
_RESAMPLING_MARGIN_SECONDS = 0.05  # Read on both sides of a range, to avoid the resampler's edge effects.


@dataclass(frozen=True)
class AudioOptions:
    """The options that convert audio files to frames.

    Attributes:
        rate: The sample rate in Hz that files are resampled to. By default their most common rate, and at
            most 16,000.
        hop: The frame period in seconds.
        features: `log_mel`, or `samples` for frames that each hold one hop of raw samples.
        bands: The number of mel bands.
        clip_seconds: Longer recordings are cut into clips of about this duration.
    """

    rate: Count | None = None
    hop: PositiveNumber = 0.02
    features: Literal["log_mel", "samples"] = "log_mel"
    bands: Count = 48
    clip_seconds: PositiveNumber = 10.0


class AudioData(MediaData):
    """Clips from audio files of any format, sample rate and channel count.

    Args:
        path: A directory, which is searched recursively, or one file.
        run_context: The settings of the run.
        options: The fields of `MediaOptions`, `AudioOptions` and, for label tables, `Format`.
    """

    config_group = "audio"
    supports_stride = True

    def __init__(
        self, path: str | os.PathLike[str], *, run_context: RunContext | None = None, **options: Any
    ) -> None:
        check_option_names(options, MediaOptions, AudioOptions, Format)
        media_options = extract_options(MediaOptions, options)
        reader_version = get_reader_version(run_context)
        source = AudioSource(
            path,
            extract_options(Format, options),
            media_options.target_path,
            stride=run_context.stride if run_context else 1,
            reader_version=reader_version,
            suffixes=_VERSION_1_SUFFIXES if reader_version == 1 else None,
            **select_options(AudioOptions, options),
        )
        super().__init__(source, media_options, run_context)

    @classmethod
    def open_new_source(cls, state: Mapping[str, Any], path: Any, **options: Any) -> AudioSource:
        check_option_names(options, PredictionOptions, Format)
        return AudioSource(
            path,
            extract_options(Format, options),
            extract_options(PredictionOptions, options).target_path,
            stride=state["source"]["stride"],
            reader_version=state["source"]["reader_version"],
            **select_options(AudioOptions, state["source"]),
        )

    @staticmethod
    def create_feature_extractor(state: Mapping[str, Any]) -> LogMel | SampleFrames:
        return AudioEncoder(state["source"]).feature_extractor

    def get_batch_size_and_step_count(self, row_count: float, label_count: int) -> tuple[int, float]:
        seconds = row_count / self.source.mean_row_rates[0]
        return int(np.clip(160 / seconds, 4, 16)), 85 * math.sqrt(label_count)


class AudioSegment(NamedTuple):
    """`samples` `[channels, S]` with a margin of one frame on each side, and each channel's sign."""

    samples: np.ndarray
    polarities: np.ndarray


class AudioEncoder(StatelessEncoder):
    """Converts an `AudioSegment` to log-mel or sample frames, with the `settings` of an `AudioSource`."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        hop_length = round(settings["hop"] * settings["rate"])
        self._is_version_1 = settings["reader_version"] == 1
        self.feature_extractor = (
            SampleFrames(hop_length)
            if settings["features"] == "samples"
            else LogMel(settings["rate"], hop_length, settings["bands"], pad_fft=not self._is_version_1)
        )

    def transform(self, frames: AudioSegment) -> np.ndarray:
        if isinstance(self.feature_extractor, LogMel) and not self._is_version_1:
            features = self.feature_extractor.transform_channels(torch.from_numpy(frames.samples))
        else:
            mono = (frames.polarities[:, None] * frames.samples).mean(0)
            features = self.feature_extractor(torch.from_numpy(mono))
        return features.numpy()[1:-1]


class AudioSource(Recordings):
    """Opened audio files. A row is `stride` frames. `options` are the fields of `AudioOptions`.

    Attributes:
        counts: The number of frames in each file.
    """

    caches_encoded_frames = True

    def __init__(
        self,
        path: object,
        table_format: Format,
        target_path: Tables | None,
        *,
        stride: int,
        reader_version: int = READER_VERSION,
        suffixes: set[str] | None = None,
        **options: Any,
    ) -> None:
        audio = parse_options(AudioOptions, "data", options)
        root, paths = find_recordings(path, suffixes or _AUDIO_SUFFIXES | _VIDEO_SUFFIXES, "audio files")
        super().__init__(root, _exclude_unused_videos(paths), table_format, target_path)
        self._audio_files = [AudioFile(file_path) for file_path in self.files]
        file_rates = np.array([file.sample_rate for file in self._audio_files])
        sample_counts = np.array([file.sample_count for file in self._audio_files])
        rate = audio.rate or min(Counter(file_rates.tolist()).most_common(1)[0][0], _MAX_DEFAULT_SAMPLE_RATE)
        self._sample_rate = rate
        self._hop_length = round(audio.hop * rate)
        min_hop_length = audio.bands if audio.features == "log_mel" else 1
        if rate > MAX_SAMPLE_RATE or audio.hop > _MAX_HOP_SECONDS or self._hop_length < min_hop_length:
            raise InputError(
                f"data.rate must be at most {MAX_SAMPLE_RATE:,}, data.hop at most {_MAX_HOP_SECONDS} s, and "
                f"hop * rate at least {min_hop_length}; "
                f"got rate={rate}, hop={audio.hop} and bands={audio.bands}."
            )
        self.settings = asdict(audio) | {"rate": rate, "stride": stride, "reader_version": reader_version}
        self.encoder = AudioEncoder(self.settings)
        self.counts = -(-sample_counts * rate // (file_rates * self._hop_length))
        rows_per_second = rate / self._hop_length / stride
        self.max_row_count = round(_MAX_CLIP_SECONDS * rows_per_second)
        self.clip_row_count = int(np.clip(round(audio.clip_seconds * rows_per_second), 1, self.max_row_count))
        row_counts = -(-self.counts // stride)
        self.set_row_counts(
            row_counts, np.full(len(self.files), rows_per_second), sample_counts / file_rates, stride
        )

    def read_range(self, file: int, start: int, stop: int) -> AudioSegment:
        audio_file = self._audio_files[file]
        # One more frame is read on each side, because a frame's window overlaps its neighbours.
        first_frame = start * self.stride - 1
        stop_frame = min(stop * self.stride, self.counts[file]) + 1
        samples = self._read_resampled(
            audio_file, first_frame * self._hop_length, stop_frame * self._hop_length
        )
        return AudioSegment(samples, audio_file.polarities)

    def _read_resampled(self, file: AudioFile, start: int, stop: int) -> np.ndarray:
        """Return samples `start:stop` at `data.rate` as `[channels, S]`, with zeros outside the file."""
        if file.sample_rate == self._sample_rate:
            return file.read_samples(start, stop)
        # Both rates have a sample at the start of each period.
        periods_per_second = math.gcd(file.sample_rate, self._sample_rate)
        input_period = file.sample_rate // periods_per_second
        output_period = self._sample_rate // periods_per_second
        margin = round(_RESAMPLING_MARGIN_SECONDS * self._sample_rate)
        first_period = max(start - margin, 0) // output_period
        input_stop = min(-(-(stop + margin) * input_period // output_period), file.sample_count)
        samples = file.read_samples(first_period * input_period, input_stop)
        resampled = import_optional("soxr", "soxr").resample(samples.T, file.sample_rate, self._sample_rate).T
        offset = first_period * output_period - start
        overlap = resampled[:, max(-offset, 0) : stop - start - offset]
        left_padding = max(offset, 0)
        return np.pad(overlap, [(0, 0), (left_padding, stop - start - left_padding - overlap.shape[1])])


def _exclude_unused_videos(paths: list[Path]) -> list[Path]:
    """Return `paths` without the videos that have no audio stream, or an audio file of the same stem."""
    audio_stems = {path.with_suffix("") for path in paths if path.suffix.lower() in _AUDIO_SUFFIXES}
    included = []
    for path in paths:
        if path.suffix.lower() in _AUDIO_SUFFIXES:
            included.append(path)
        elif path.with_suffix("") in audio_stems:
            logger.warning("%s is skipped, because an audio file has the same stem.", path)
        elif has_audio_stream(path):
            included.append(path)
        else:
            logger.warning("%s is skipped, because it has no audio stream.", path)
    if not included:
        raise InputError(f"data.path must contain audio, but {paths[0]} has no audio stream.")
    return included
