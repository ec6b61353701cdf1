"""Sequential audio decoders, and the checks that detect truncated and corrupt files.

libsndfile decodes uncompressed files and Ogg, for which FFmpeg's length can be off by a few hundred samples.
FFmpeg decodes all other formats, including MP3, whose length libsndfile only estimates.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from hierloss.data.media.ffmpeg_log import capture_ffmpeg_log
from hierloss.data.media.recordings import import_optional
from hierloss.errors import InputError

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

# These demuxers store a timestamp with each packet. In the others, time is the number of preceding samples.
_TIMESTAMPED_DEMUXERS = ("mov", "matroska", "mpegts", "mpeg", "flv", "asf")
# Playlist demuxers are excluded, because they would open other files or URLs.
_ALLOWED_DEMUXERS = (
    "wav,w64,aiff,au,caf,voc,nistsphere,flac,wv,tta,ape,tak,shn,dsf,mp3,aac,loas,ogg,ac3,eac3,dts,amr,mpc,"
    "mpc8,avi,mxf," + ",".join(_TIMESTAMPED_DEMUXERS)
)
_BLOCK_SAMPLE_COUNT = 2**14
_MAX_CODEC_PADDING_SECONDS = 0.25
_MAX_ROUNDING_SECONDS = 0.01
_MAX_MP3_FRAME_BYTES = 2881
_MP3_FRAME_COUNT_PATTERN = re.compile(rb"(?:(?:Xing|Info)\0{3}[\x01\x03\x07\x0f]|\0VBRI\0.{9})(.{4})", re.S)
_CAF_HEADER_BYTES = 8
_CAF_CHUNK_HEADER = struct.Struct(">4sq")
_MAX_OGG_PAGE_BYTES = 65_307
_OGG_PAGE_PREFIX = b"OggS\0"
_OGG_SERIAL_NUMBER = slice(14, 18)
#: The `struct` format of the size field, by the file signature: WAV (three variants), Wave64, AIFF and AU.
_SIZE_FIELD_FORMATS = {
    b"RIFF": "<4xI",
    b"RIFX": ">4xI",
    b"RF64": "<20xQ",
    b"riff": "<16xQ",
    b"FORM": ">4xI",
    b".snd": ">8xI",
}
_MAX_HEADER_BYTES = 64  # Writers disagree on whether the size field includes the header.


@dataclass(frozen=True)
class Block:
    """Consecutive decoded samples.

    Attributes:
        samples: Contiguous float32 `[channels, samples]`, with full scale at 1.
        sample_rate: Samples per second.
        timestamp: The value that the decoder's `decode_after_seek` takes to locate this block.
        seconds: The time from the start of playback, or None if the block directly follows the previous one.
    """

    samples: np.ndarray
    sample_rate: int
    timestamp: int
    seconds: float | None = None


class SndfileDecoder:
    """Decodes `path` with libsndfile."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def decode_blocks(self, timestamp: int = 0) -> Iterator[Block]:
        """Yield the blocks from sample index `timestamp` to the end of the file."""
        soundfile = import_optional("soundfile", "soundfile")
        try:
            with soundfile.SoundFile(self.path) as file:
                if timestamp:
                    file.seek(timestamp)
                while len(samples := file.read(_BLOCK_SAMPLE_COUNT, "float32", always_2d=True)):
                    yield Block(np.ascontiguousarray(samples.T), file.samplerate, timestamp)
                    timestamp += len(samples)
        except soundfile.SoundFileError as error:
            raise create_damage_error(self.path, f"libsndfile reports {error}") from None

    def decode_after_seek(self, timestamp: int) -> Iterator[Block]:
        """Yield the blocks from `timestamp` on, or nothing if the codec cannot seek."""
        with suppress(InputError):
            yield from self.decode_blocks(timestamp)

    def validate_file(self, seconds: float) -> None:
        """Raise InputError if the file is incomplete. `seconds` is its decoded duration."""
        info = import_optional("soundfile", "soundfile").info(self.path)
        if info.format == "OGG":
            _check_last_ogg_page(self.path)
            _check_demuxer_errors(self.path)
        else:  # libsndfile silently reduces the declared length to the file size.
            _check_declared_size(self.path)
        _check_duration(self.path, seconds, info.duration, _MAX_ROUNDING_SECONDS)


class FfmpegDecoder:
    """Decodes the first audio stream of `path` with FFmpeg."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._origin_seconds = 0.0

    def decode_blocks(self) -> Iterator[Block]:
        """Yield every block, and raise InputError where FFmpeg would skip or conceal an error."""
        with _open_container(self.path) as container:
            has_timestamps = _get_demuxer_name(container) in _TIMESTAMPED_DEMUXERS
            for index, frame in enumerate(self._decode_frames(container)):
                seconds = None
                if has_timestamps and frame.time is not None:
                    if index == 0:
                        self._origin_seconds = _get_origin_seconds(container, frame.time)
                    seconds = frame.time - self._origin_seconds
                yield Block(_convert_to_float(frame), frame.sample_rate, frame.pts or 0, seconds)

    def decode_after_seek(self, timestamp: int) -> Iterator[Block]:
        """Yield the blocks from about `timestamp` on, until the end of the file or an error."""
        with suppress(InputError), _open_container(self.path) as container:
            stream = container.streams.audio[0]
            container.seek(timestamp, stream=stream)
            for frame in container.decode(stream):
                yield Block(_convert_to_float(frame), frame.sample_rate, frame.pts or 0)

    def validate_file(self, seconds: float) -> None:
        """Raise InputError if the file is incomplete or corrupt. `seconds` is its decoded duration."""
        with _open_container(self.path) as container:
            demuxer = _get_demuxer_name(container)
            is_lossy = container.streams.audio[0].codec_context.codec.lossy
            declared_seconds = _read_mp3_header_seconds(container, self.path) if demuxer == "mp3" else None
        if demuxer in ("matroska", "asf", "ogg"):
            _check_demuxer_errors(self.path)
        if demuxer == "ogg":
            _check_last_ogg_page(self.path)
        elif demuxer == "mpegts":
            _check_transport_stream(self.path)
        elif demuxer == "caf":
            _check_caf_chunks(self.path)
        if declared_seconds is None:  # Some containers declare the end time instead of the duration.
            declared_seconds = _read_declared_seconds(self.path) - max(self._origin_seconds, 0)
        tolerance = _MAX_CODEC_PADDING_SECONDS if is_lossy else _MAX_ROUNDING_SECONDS
        _check_duration(self.path, seconds, declared_seconds, tolerance)

    def _decode_frames(self, container: InputContainer) -> Iterator[AudioFrame]:
        if not container.streams.audio:
            raise InputError(f"{self.path} has no audio stream. Remove the file from data.path.")
        stream = container.streams.audio[0]
        is_mp3_file = _get_demuxer_name(container) == "mp3"
        if not stream.codec_context.name.startswith("mp3"):  # Many MP3 encoders write incorrect checksums.
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
        has_invalid_packet = False
        for packet in container.demux(stream):
            try:
                frames = packet.decode()
            except import_optional("av", "av").FFmpegError:
                if not is_mp3_file:
                    raise
                has_invalid_packet = True  # Tags and padding may follow the last frame of an MP3 file.
                continue
            if frames and (has_invalid_packet or packet.is_corrupt):
                raise create_damage_error(self.path, f"its data is corrupt or ends near byte {packet.pos}")
            has_invalid_packet |= is_mp3_file and packet.size > _MAX_MP3_FRAME_BYTES
            yield from (frame for frame in frames if frame.samples)


def create_decoder(path: Path) -> SndfileDecoder | FfmpegDecoder:
    """Return the decoder for the content of `path`, whatever its suffix."""
    soundfile = import_optional("soundfile", "soundfile")
    try:
        with path.open("rb") as file:
            header = file.read(_OGG_SERIAL_NUMBER.stop)
        # Only these signatures reach libsndfile, whose MP3 decoder prints warnings to stderr.
        if header[:4] in _SIZE_FIELD_FORMATS or header.startswith(_OGG_PAGE_PREFIX):
            info = soundfile.info(path)
            is_chained_ogg = (  # libsndfile stops after the first of several Ogg streams.
                info.format == "OGG"
                and header[_OGG_SERIAL_NUMBER] != _read_last_ogg_page(path)[_OGG_SERIAL_NUMBER]
            )
            if info.frames and not is_chained_ogg and not info.subtype.startswith("MPEG"):
                return SndfileDecoder(path)
    except (soundfile.SoundFileError, OSError):
        pass  # FFmpeg either decodes the file or reports the error.
    return FfmpegDecoder(path)


def has_audio_stream(path: Path) -> bool:
    with _open_container(path) as container:
        return bool(container.streams.audio)


def create_damage_error(path: Path, reason: str) -> InputError:
    return InputError(f"{path} is damaged: {reason}. Re-encode or remove the file.")


@contextmanager
def _open_container(path: Path, file: Any = None) -> Iterator[InputContainer]:
    """Open `path`, through the file object `file` if given, and convert FFmpeg's errors to InputError."""
    av = import_optional("av", "av")
    try:
        with av.open(
            file or str(path), container_options={"format_whitelist": _ALLOWED_DEMUXERS}
        ) as container:
            if container.streams.audio:
                if (codec_context := container.streams.audio[0].codec_context) is None:
                    raise InputError(f"{path} uses an audio codec that FFmpeg cannot decode. Re-encode it.")
                codec_context.thread_count = 1  # Decoder threads do not survive a fork.
            yield container
    except (av.FFmpegError, OSError) as error:
        raise InputError(
            f"{path} cannot be read as audio: {error.strerror}. Re-encode or remove the file."
        ) from None


def _get_demuxer_name(container: InputContainer) -> str:
    return container.format.name.split(",")[0]


def _convert_to_float(frame: AudioFrame) -> np.ndarray:
    samples = frame.to_ndarray()
    if not frame.format.is_planar:
        samples = samples.reshape(frame.samples, -1).T
    converted = np.ascontiguousarray(samples, np.float32)
    if samples.dtype.kind == "f":
        return converted
    return converted / 2 ** (8 * samples.itemsize - 1) - (samples.dtype.kind == "u")


def _get_origin_seconds(container: InputContainer, audio_start_seconds: float) -> float:
    """Return the time at which playback starts: that of the first audio frame or the first video frame."""
    video_starts = [
        float(stream.start_time * stream.time_base)
        for stream in container.streams.video
        if stream.start_time is not None and not stream.disposition & stream.disposition.attached_pic
    ]
    origin = min([audio_start_seconds, *video_starts])
    return 0.0 if -_MAX_CODEC_PADDING_SECONDS < origin < 0 else origin  # Encoder delay precedes time 0.


def _check_duration(path: Path, seconds: float, declared_seconds: float, tolerance: float) -> None:
    if declared_seconds - seconds > tolerance:
        raise create_damage_error(path, f"it declares {declared_seconds:.2f} s but contains {seconds:.2f} s")


def _read_declared_seconds(path: Path) -> float:
    """Return the duration that the header of `path` declares, or 0 if FFmpeg finds none.

    FFmpeg estimates a missing or implausible duration from the file size. It cannot do so for an unseekable
    stream, so the file is opened as one.
    """
    with (
        suppress(InputError),
        path.open("rb") as file,
        _open_container(path, SimpleNamespace(read=file.read)) as container,
    ):
        stream = container.streams.audio[0]
        if stream.duration:
            return float(stream.duration * stream.time_base)
        if container.duration and len(container.streams) == 1:  # Otherwise it may be another stream's.
            return container.duration / 1e6
    return 0.0


def _check_declared_size(path: Path) -> None:
    with path.open("rb") as file:
        header = file.read(_MAX_HEADER_BYTES)
    (declared_size,) = struct.unpack_from(_SIZE_FIELD_FORMATS[header[:4]], header)
    # A program that writes to a pipe declares a size of about 2 GiB or 4 GiB, or the field's maximum.
    is_placeholder = any(abs(declared_size - 2**bits) <= 2**24 for bits in (31, 32, 63, 64))
    size = path.stat().st_size
    if not is_placeholder and declared_size - size > _MAX_HEADER_BYTES:
        raise create_damage_error(path, f"it declares {declared_size:,} bytes but contains {size:,}")


def _check_caf_chunks(path: Path) -> None:
    """Raise InputError if the audio chunk extends past the end of the file. Its size is -1 if unknown."""
    file_size = path.stat().st_size
    offset = _CAF_HEADER_BYTES
    with path.open("rb") as file:
        while offset + _CAF_CHUNK_HEADER.size <= file_size:
            file.seek(offset)
            chunk_type, chunk_size = _CAF_CHUNK_HEADER.unpack(file.read(_CAF_CHUNK_HEADER.size))
            offset += _CAF_CHUNK_HEADER.size + chunk_size
            if chunk_size < 0 or chunk_type == b"data":
                break
    if offset > file_size:
        raise create_damage_error(path, f"it declares {offset:,} bytes but contains {file_size:,}")


def _check_demuxer_errors(path: Path) -> None:
    """Raise InputError if the demuxer skips corrupt data, which FFmpeg reports only in its log."""
    with capture_ffmpeg_log("ERROR") as messages, _open_container(path) as container:
        for _ in container.demux(container.streams.audio[0]):
            pass
        if errors := [text for _, component, text in messages if component == container.format.name]:
            raise create_damage_error(path, f"FFmpeg reports {errors[0].strip()!r}")


def _read_mp3_header_seconds(container: InputContainer, path: Path) -> float:
    """Return the duration from the Xing, Info or VBRI frame that precedes the first packet, or else 0."""
    packet = next(container.demux(container.streams.audio[0]))
    packet_offset = packet.pos or 0
    with path.open("rb") as file:
        file.seek(max(packet_offset - _MAX_MP3_FRAME_BYTES, 0))
        match = _MP3_FRAME_COUNT_PATTERN.search(file.read(packet_offset - file.tell()))
    if match is None:
        return 0.0
    frame_count = int.from_bytes(match[1]) - 2  # Encoder delay and padding take about two frames.
    return float(frame_count * (packet.duration or 0) * packet.time_base)


def _read_last_ogg_page(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _MAX_OGG_PAGE_BYTES, 0))
        tail = file.read()
    return tail[tail.rfind(_OGG_PAGE_PREFIX) :]


def _check_last_ogg_page(path: Path) -> None:
    """Require a complete end-of-stream page, since Ogg declares no duration."""
    page = _read_last_ogg_page(path)
    # Byte 5 holds the flags, and byte 26 the number of segment sizes that follow it.
    if len(page) < 27 or not page[5] & 4 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
        raise create_damage_error(path, "its last Ogg page is missing or incomplete")


def _check_transport_stream(path: Path) -> None:
    """Require complete packets that each have their sync byte, since MPEG-TS declares no duration."""
    content = np.memmap(path, np.uint8, "r")
    for packet_size, sync_offset in ((188, 0), (192, 4), (204, 0)):
        if len(content) % packet_size == 0 and (content[sync_offset::packet_size] == 0x47).all():
            return
    raise create_damage_error(path, "an MPEG-TS packet is incomplete or corrupt")
