"""Sample-accurate random access to an audio file."""

from __future__ import annotations

import itertools
import os
import threading
import zlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hierloss.data.media.audio_decoders import Block, create_damage_error, create_decoder
from hierloss.errors import InputError

MAX_SAMPLE_RATE = 768_000
_MAX_AMPLITUDE = 1e9
_MAX_TIMESTAMP_JITTER_SECONDS = 0.02
_PREROLL_SECONDS = 1  # Decoded after a seek and discarded, so that the decoder's state converges.
_MIN_SEEK_SECONDS = 5  # A shorter distance is decoded instead of skipped.
_CANCELLATION_POWER_RATIO = 0.25


@dataclass
class _Cursor:
    """An open decoder, and the blocks of its last read, which the next read may overlap.

    Attributes:
        owner: The process ID and the file that opened the decoder.
        blocks: The samples of the blocks that follow `buffer`.
        first_index: The index of the first block in `buffer`.
    """

    owner: tuple[int, AudioFile]
    blocks: Iterator[np.ndarray]
    first_index: int
    buffer: list[np.ndarray] = field(default_factory=list)


class AudioFile:
    """An audio file, which is decoded once on construction to validate and index it.

    Sample 0 is the start of playback: declared encoder delay is removed, and timestamp gaps are silence.

    Attributes:
        sample_rate: Samples per second.
        sample_count: Samples per channel.
        polarities: For each channel, -1 if it must be inverted so that averaging does not cancel it, else 1.

    Raises:
        InputError: If the file is empty, truncated or corrupt.
    """

    _thread_state = threading.local()

    def __init__(self, path: Path) -> None:
        self.path = path
        self._decoder = create_decoder(path)
        blocks = self._decoder.decode_blocks()
        if (first_block := next(blocks, None)) is None:
            raise create_damage_error(path, "it contains no samples")
        self.sample_rate = first_block.sample_rate
        if self.sample_rate > MAX_SAMPLE_RATE:
            raise create_damage_error(path, f"its sample rate is {self.sample_rate:,} Hz")
        self._index_blocks(itertools.chain([first_block], blocks), len(first_block.samples))
        self._decoder.validate_file(self.sample_count / self.sample_rate)

    def read_samples(self, start: int, stop: int) -> np.ndarray:
        """Return samples `start:stop` as float32 `[channels, stop - start]`, with zeros outside the file."""
        first_index = self._find_block(start)
        stop_index = int(np.searchsorted(self._offsets, stop))
        samples = np.zeros((len(self.polarities), stop - start), np.float32)
        blocks = self._read_blocks(first_index, stop_index)
        for offset, block in zip(self._offsets[first_index:stop_index] - start, blocks, strict=True):
            overlap = block[:, max(-offset, 0) : stop - start - offset]
            samples[:, max(offset, 0) :][:, : overlap.shape[1]] = overlap
        return samples

    def _index_blocks(self, blocks: Iterable[Block], channel_count: int) -> None:
        """Record each block's sample offset, timestamp and checksum."""
        offsets = array("q")
        self._timestamps = array("q")
        self._checksums = array("I")
        covariance = np.zeros((channel_count, channel_count))
        position = 0
        for block in blocks:
            seconds = position / self.sample_rate
            if (block.sample_rate, len(block.samples)) != (self.sample_rate, channel_count):
                raise create_damage_error(self.path, f"its rate or channel count changes at {seconds:.2f} s")
            if not np.abs(block.samples).max() < _MAX_AMPLITUDE:
                raise create_damage_error(self.path, f"a sample is NaN or exceeds {_MAX_AMPLITUDE:g}")
            if block.seconds is not None and (
                not offsets or abs(block.seconds - seconds) > _MAX_TIMESTAMP_JITTER_SECONDS
            ):
                position = round(block.seconds * self.sample_rate)
            if offsets and position < offsets[-1]:
                raise create_damage_error(self.path, f"its timestamps decrease at {seconds:.2f} s")
            offsets.append(position)
            self._timestamps.append(block.timestamp)
            self._checksums.append(zlib.crc32(block.samples.data))
            if channel_count > 1:
                centered = block.samples - block.samples.mean(1, keepdims=True)
                covariance += centered @ centered.T
            position += block.samples.shape[1]
        self.sample_count = position
        self.polarities = _estimate_polarities(covariance)
        self._offsets = np.array(offsets)

    def _find_block(self, sample_index: int) -> int:
        """Return the index of the last block that starts at or before `sample_index`, or else 0."""
        return max(int(np.searchsorted(self._offsets, sample_index, "right")) - 1, 0)

    def _rewind_index(self, index: int, seconds: int) -> int:
        """Return the index of the block that starts `seconds` before block `index`."""
        return self._find_block(self._offsets[index] - seconds * self.sample_rate)

    def _read_blocks(self, first_index: int, stop_index: int) -> list[np.ndarray]:
        """Return the samples of these blocks. Consecutive reads share one decoder, and take linear time."""
        owner = (os.getpid(), self)
        cursor: _Cursor | None = vars(self._thread_state).pop("cursor", None)
        if (
            cursor is None
            or cursor.owner != owner
            or first_index < cursor.first_index
            or self._rewind_index(first_index, _MIN_SEEK_SECONDS) > cursor.first_index + len(cursor.buffer)
        ):
            cursor = _Cursor(owner, self._decode_from(first_index), first_index)
        missing_count = max(stop_index - cursor.first_index - len(cursor.buffer), 0)
        cursor.buffer += itertools.islice(cursor.blocks, missing_count)
        del cursor.buffer[: first_index - cursor.first_index]
        cursor.first_index = first_index
        if stop_index < len(self._offsets):
            self._thread_state.cursor = cursor
        return cursor.buffer[: stop_index - first_index]

    def _decode_from(self, index: int) -> Iterator[np.ndarray]:
        """Yield the samples of the blocks from `index` on, bit for bit as decoding from the start does.

        Seeking is inexact in some containers and codecs. Each block is therefore compared with its checksum,
        and decoding restarts from the beginning of the file at the first mismatch.
        """
        for use_seek in (True, False):
            for block in self._iterate_blocks(index, use_seek=use_seek):
                if zlib.crc32(block.samples.data) != self._checksums[index]:
                    break
                yield block.samples
                index += 1
        raise InputError(f"{self.path} was modified after it was opened.")

    def _iterate_blocks(self, index: int, *, use_seek: bool) -> Iterator[Block]:
        if not use_seek or self._rewind_index(index, _MIN_SEEK_SECONDS) == 0:
            return itertools.islice(self._decoder.decode_blocks(), index, None)
        preroll_index = self._rewind_index(index, _PREROLL_SECONDS)
        blocks = self._decoder.decode_after_seek(self._timestamps[preroll_index])
        return itertools.dropwhile(lambda block: block.timestamp < self._timestamps[index], blocks)


def _estimate_polarities(covariance: np.ndarray) -> np.ndarray:
    """Return the signs that align the channels if their plain mean cancels, and otherwise all ones."""
    signs = np.where(covariance[covariance.diagonal().argmax()] < 0, -1, 1).astype(np.float32)
    is_cancelling = covariance.sum() < _CANCELLATION_POWER_RATIO * (signs @ covariance @ signs)
    return signs if is_cancelling else np.ones_like(signs)
