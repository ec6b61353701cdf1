"""Frame-exact random access to video files, through PyAV."""

from __future__ import annotations

import math
import zlib
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hierloss.data.media.ffmpeg_log import capture_ffmpeg_log
from hierloss.data.media.frame_reader import FrameReader, Orientation, Size, check_pixel_count
from hierloss.data.media.recordings import import_optional
from hierloss.data.media.timeline import Timeline
from hierloss.data.media.video_integrity import decode_checked, get_format_name
from hierloss.errors import InputError

if TYPE_CHECKING:
    from av import VideoFormat, VideoFrame, VideoStream
    from av.container import InputContainer
    from av.video.reformatter import VideoReformatter

_SUFFIXES_BY_DEMUXER = {
    "mov": ".mp4 .m4v .mov .qt .3gp .3g2 .f4v .mj2 .ismv",
    "avi": ".avi .divx",
    "matroska": ".mkv .webm",
    "mpeg": ".mpg .mpeg .mpe .m2p .vob .mod",
    "mpegts": ".ts .mts .m2ts .m2t .tod",
    "mpegvideo": ".m1v .m2v .mpv",
    "asf": ".wmv .asf",
    "flv": ".flv",
    "ogg": ".ogv .ogm",
    "mxf": ".mxf",
    "dv": ".dv",
    "nut": ".nut",
    "ivf": ".ivf",
    "rm": ".rm .rmvb",
    "wtv": ".wtv",
    "dhav": ".dav",
    "cine": ".cine",
    "yuv4mpegpipe": ".y4m",
    "gif": ".gif",
    "h264": ".h264 .264",
    "hevc": ".h265 .265 .hevc",
    "mjpeg": ".mjpeg .mjpg",
}
VIDEO_SUFFIXES = {suffix for suffixes in _SUFFIXES_BY_DEMUXER.values() for suffix in suffixes.split()}
# The whitelist excludes playlist formats, which would make FFmpeg open other files or URLs.
_CONTAINER_OPTIONS = {"format_whitelist": ",".join([*_SUFFIXES_BY_DEMUXER, "jpeg_pipe"])}
_UNTIMED_FORMATS = {"h264", "hevc", "mjpeg", "jpeg_pipe"}  # FFmpeg guesses the rate of an elementary stream.
_MIN_LOOKBACK_FRAMES = 16
_MAX_AUDIO_PRIMING_SECONDS = 0.1  # Audio encoders prepend silence, which does not count as an earlier start.


class VideoFile(FrameReader["VideoFrame"]):
    """A video file, decoded once at construction to record each frame's timestamp and checksum.

    After a seek, some formats give wrong timestamps and some codecs give wrong pixels. Every frame is
    therefore verified by its checksum, and a mismatch restarts decoding from an earlier frame.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        timestamps = array("d")
        checksums = array("I")
        with capture_ffmpeg_log("INFO") as log_records, self._open_stream() as (container, stream):
            check_pixel_count(path, stream.cctx.height, stream.cctx.width)
            reformatter = _create_reformatter()
            for frame in decode_checked(path, container, stream, log_records):
                if not timestamps:
                    self._orientation = _get_orientation(frame)
                    self.size = self._orientation.transform_size((frame.height, frame.width))
                    self.has_high_depth = _is_high_depth(frame.format)
                timestamps.append(math.nan if frame.pts is None else frame.pts)
                checksums.append(_compute_checksum(frame, reformatter))
            self.count = len(timestamps)
            self._timestamps = np.array(timestamps)
            self._checksums = np.array(checksums)
            self.timeline = _build_timeline(container, stream, self._timestamps, frame.duration)

    def _iterate_frames(self, start: int) -> Iterator[tuple[int, VideoFrame]]:
        next_index = start
        lookback = 0
        while True:
            seek_index = max(next_index - lookback, 0) if self.timeline else 0
            # A failed seek is retried like a checksum mismatch.
            with suppress(InputError):
                for frame in self._decode_verified(seek_index, next_index):
                    yield next_index, frame
                    next_index += 1
            if seek_index == 0:
                raise InputError(f"{self.path} has changed: its frame {next_index} no longer decodes alike.")
            lookback = 4 * lookback + _MIN_LOOKBACK_FRAMES

    def _decode_verified(self, seek_index: int, start: int) -> Iterator[VideoFrame]:
        """Seek to frame `seek_index`, and yield the frames from index `start` until a checksum differs."""
        if seek_index and np.isnan(self._timestamps[seek_index]):
            return
        reformatter = _create_reformatter()
        with self._open_stream() as (container, stream):
            if seek_index:
                container.seek(int(self._timestamps[seek_index]), stream=stream)
            index = None if seek_index else 0
            for frame in container.decode(stream):
                if index is None:
                    index = self._find_index(frame, _compute_checksum(frame, reformatter), start)
                if index is None:
                    if frame.pts is None or not frame.pts < self._timestamps[start]:
                        return
                    continue
                if index >= start:
                    if index == self.count or _compute_checksum(frame, reformatter) != self._checksums[index]:
                        return
                    yield frame
                index += 1

    def _find_index(self, frame: VideoFrame, checksum: int, max_index: int) -> int | None:
        """Return the index up to `max_index` that has `checksum`. Of several, the timestamp decides."""
        indices = np.flatnonzero(self._checksums[: max_index + 1] == checksum)
        if not len(indices):
            return None
        return int(indices[np.abs(self._timestamps[indices] - (frame.pts or 0)).argmin()])

    def _convert_frame(self, frame: VideoFrame, size: Size, keep_depth: bool) -> np.ndarray:
        height, width = self._orientation.transform_size(size)
        if keep_depth and self.has_high_depth:
            pixel_format = "gray16le" if len(frame.format.components) == 1 else "rgb48le"
            resized = frame.reformat(width, height, pixel_format, interpolation="AREA", threads=1)
            samples = np.atleast_3d(resized.to_ndarray()) >> max(16 - frame.format.components[0].bits, 0)
            pixels = np.broadcast_to(samples.astype(np.float32), (height, width, 3))
        else:
            pixels = frame.reformat(width, height, "rgb24", interpolation="AREA", threads=1).to_ndarray()
        return self._orientation.transform_pixels(pixels)

    @contextmanager
    def _open_stream(self) -> Iterator[tuple[InputContainer, VideoStream]]:
        av = import_optional("av", "av")
        try:
            with av.open(str(self.path), container_options=_CONTAINER_OPTIONS) as container:
                cover_art = av.stream.Disposition.attached_pic
                streams = [
                    stream for stream in container.streams.video if cover_art not in stream.disposition
                ]
                if not streams or streams[0].cctx is None:
                    raise InputError(f"{self.path} has no video stream that FFmpeg can decode.")
                # Decoder threads would deadlock a forked worker that closes the open file.
                streams[0].cctx.thread_count = 1
                yield container, streams[0]
        except (av.FFmpegError, OSError) as error:
            raise InputError(
                f"{self.path} cannot be read as a video: {error}. Replace or remove the file."
            ) from None


def _build_timeline(
    container: InputContainer, stream: VideoStream, timestamps: np.ndarray, last_duration: int
) -> Timeline | None:
    """Convert `timestamps` and `last_duration` from the stream's time base to a timeline in seconds."""
    if get_format_name(container) in _UNTIMED_FORMATS or np.isnan(timestamps).all():
        return None
    time_base = float(stream.time_base)
    nominal_rate = float(stream.guessed_rate) if stream.guessed_rate else None
    origin = None
    if container.start_time is not None and stream.start_time is not None:
        # Players count time from the earliest stream, which may be the audio.
        container_start = container.start_time / 1e6
        if stream.start_time * time_base - container_start > _MAX_AUDIO_PRIMING_SECONDS:
            origin = container_start
    return Timeline.from_timestamps(
        timestamps * time_base,
        origin=origin,
        last_duration=last_duration * time_base or (1 / nominal_rate if nominal_rate else time_base),
        nominal_rate=nominal_rate,
    )


def _get_orientation(frame: VideoFrame) -> Orientation:
    """Read the display matrix, which maps stored `(x, y)` to displayed `(a x + c y, b x + d y)`."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    (a, b), (c, d) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2].tolist()
    if abs(b) > abs(a):
        return Orientation(transpose=True, flip_rows=b < 0, flip_columns=c < 0)
    return Orientation(flip_rows=d < 0, flip_columns=a < 0)


def _is_high_depth(pixel_format: VideoFormat) -> bool:
    """Return whether frames hold sensor values. 10-bit and 12-bit YUV is already mapped for display."""
    is_yuv = not pixel_format.is_rgb and len(pixel_format.components) > 2
    return pixel_format.components[0].bits > (12 if is_yuv else 8)


def _create_reformatter() -> VideoReformatter:
    return import_optional("av.video.reformatter", "av").VideoReformatter()


def _compute_checksum(frame: VideoFrame, reformatter: VideoReformatter) -> int:
    """Return the CRC-32 of the pixels of `frame`, without the uninitialized padding of its rows."""
    pixel_format, sample_bytes = ("yuv420p16le", 2) if _is_high_depth(frame.format) else ("yuv420p", 1)
    checksum = 0
    for plane in reformatter.reformat(frame, format=pixel_format, threads=1).planes:
        rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)
        checksum = zlib.crc32(rows[:, : plane.width * sample_bytes].tobytes(), checksum)
    return checksum
