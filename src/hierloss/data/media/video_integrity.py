"""Detection of truncated and corrupt video files, which FFmpeg decodes without raising an error."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from hierloss.data.media.recordings import import_optional
from hierloss.errors import InputError

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

type LogRecord = tuple[int, str, str]
"""An FFmpeg log record: the level, the name of the demuxer or codec, and the message."""

_RESYNCHRONIZING_FORMATS = {"matroska", "asf", "ogg", "flv", "nut"}  # They log and skip unreadable bytes.
_FORMATS_WITH_DURATION = {"avi", "asf", "flv", "ivf"}  # Their header states where the packets end.
_DURATION_TOLERANCE_SECONDS = 0.25
_DATA_LOSS_PHRASES = ("CRC mismatch", "freeing incomplete packet")
_TRANSPORT_SYNC_BYTE = 0x47
_TRANSPORT_SYNC_DISTANCES = {188: 188, 192: 188, 204: 204}  # from the end of a packet, by packet size
_ASF_DATA_HEADER_BYTES = 50
_MAX_OGG_PAGE_BYTES = 65_307
_ASF_FILE_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")


def get_format_name(container: InputContainer) -> str:
    return container.format.name.partition(",")[0]


def decode_checked(
    path: Path, container: InputContainer, stream: VideoStream, log_records: list[LogRecord]
) -> Iterator[VideoFrame]:
    """Yield all frames of `stream`, and raise `InputError` if the file shows that data is missing.

    `log_records` is the result of `capture_log`, entered before `container` was opened.
    """
    format_name = get_format_name(container)
    frame_count = 0
    packet_count = 0
    end_offset = 0
    end_time = 0.0
    max_gap = 0.0
    for packet in container.demux():
        timestamp = packet.dts if packet.pts is None else packet.pts
        if timestamp is not None:
            packet_end = float((timestamp + (packet.duration or 0)) * packet.time_base)
            max_gap = max(max_gap, packet_end - end_time)
            end_time = max(end_time, packet_end)
        if packet.stream is not stream:
            continue
        packet_count += packet.size > 0
        end_offset = max(end_offset, (packet.pos or 0) + packet.size)
        if packet.is_corrupt:
            _raise_damaged(path, f"the packet after frame {frame_count} is incomplete")
        for frame in stream.decode(packet):
            if frame.is_corrupt or frame.decode_error_flags:
                _raise_damaged(path, f"frame {frame_count} has decoding errors")
            frame_count += 1
            yield frame

    if not frame_count:
        _raise_damaged(path, "no frame decodes")
    declared_count = _get_declared_packet_count(stream, format_name)
    if packet_count < declared_count:
        _raise_damaged(path, f"{packet_count} of its {declared_count} frames can be read")
    error_level = import_optional("av", "av").logging.ERROR
    for level, logger_name, message in log_records:
        is_demuxer_error = logger_name == container.format.name and level <= error_level
        is_skip = is_demuxer_error and format_name in _RESYNCHRONIZING_FORMATS
        if is_skip or any(phrase in message for phrase in _DATA_LOSS_PHRASES):
            _raise_damaged(path, f"FFmpeg reports {message.strip()!r}")
    if format_name in _FORMATS_WITH_DURATION:
        # FFmpeg shortens the duration of a truncated AVI file, but keeps its frame count.
        duration = (
            stream.frames * stream.time_base if format_name == "avi" else (container.duration or 0) / 1e6
        )
        if float(duration) - end_time > max_gap + _DURATION_TOLERANCE_SECONDS:
            _raise_damaged(path, f"it ends at {end_time:.2f} s, and declares {float(duration):.2f} s")
    if not _has_valid_framing(path, format_name, end_offset):
        _raise_damaged(path, "it is truncated, or contains unreadable bytes")


def _get_declared_packet_count(stream: VideoStream, format_name: str) -> int:
    """Return the number of packets that the index or the header lists, or 0 if the format has neither."""
    if format_name in ("avi", "mov"):
        return sum(entry.size > 0 for entry in stream.index_entries)
    return (stream.duration or 0) if format_name == "mxf" else 0


def _has_valid_framing(path: Path, format_name: str, end_offset: int) -> bool:
    """Check the markers and sizes of formats whose demuxer stops or skips without an error.

    `end_offset` is the position in bytes at which the last video packet ends.
    """
    content = np.memmap(path, np.uint8, "r")
    tail = content[-_MAX_OGG_PAGE_BYTES:].tobytes()
    match format_name:
        case "mpegts":
            # Counted from the end, because a capture may start within a packet.
            return any(
                (content[-sync_distance::-packet_size] == _TRANSPORT_SYNC_BYTE).all()
                for packet_size, sync_distance in _TRANSPORT_SYNC_DISTANCES.items()
            )
        case "gif":
            return tail.rstrip(b"\0").endswith(b"\0;")
        case "yuv4mpegpipe":
            return end_offset >= len(content)
        case "mjpeg" | "jpeg_pipe":
            return tail.rfind(b"\xff\xd9") > tail.rfind(b"\xff\xd8")  # end and start of image
        case "ogg":
            page_flags = tail.rpartition(b"OggS\0")[2][:1]
            return bool(int.from_bytes(page_flags) & 4)  # end of stream
        case "asf":
            return _has_all_asf_packets(content)
    return True


def _has_all_asf_packets(content: np.ndarray) -> bool:
    """Check that each of the fixed-size packets that the header declares starts with its flags."""
    header_size = int.from_bytes(content[16:24].tobytes(), "little")
    properties = content[:header_size].tobytes().partition(_ASF_FILE_PROPERTIES_GUID)[2]
    packet_count = int.from_bytes(properties[40:48], "little")  # 0 for a live stream
    packet_size = int.from_bytes(properties[76:80], "little")
    start = header_size + _ASF_DATA_HEADER_BYTES
    stop = start + packet_count * packet_size
    return stop <= len(content) and bool(content[start : stop : packet_size or 1].all())


def _raise_damaged(path: Path, reason: str) -> NoReturn:
    raise InputError(
        f"{path} is damaged: {reason}. Replace or remove the file, or re-encode it and check its labels."
    )
