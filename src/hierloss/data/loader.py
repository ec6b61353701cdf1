"""Resumable data loader: each batch is a function of the seed, the epoch and the batch index."""

from __future__ import annotations

import math
import random
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

from hierloss.core.clips import Clips
from hierloss.core.collation import collate
from hierloss.data.base import ClipSet
from hierloss.data.mixing import MixedBatchSampler
from hierloss.data.options import check_count
from hierloss.data.workers import (
    block_sigterm,
    deserialize_from_parent,
    initialize_worker,
    select_start_method,
    serialize_by_value,
)
from hierloss.errors import InputError

_MAX_PADDED_ELEMENTS = 2**24  # A padded batch of at most this many elements needs no length bucketing.


class ClipLoader:
    """Loader of `hierloss.Clips` batches that yields each clip once per epoch and can resume mid-epoch.

    Under `torch.distributed`, every rank receives a shard of the same global batch, without repeated clips,
    so the world size does not change the training data. A rank with an empty shard receives an empty batch.

    Clips far above the median length are bucketed into smaller batches, to limit padding. Bucketing requires
    `clips` to be a list, or to have a `lengths` attribute with the frame count of each clip.

    Args:
        clips: List or map-style dataset of clip dicts.
        batch_size: Number of clips per batch, summed over all ranks.
        shuffle: Whether to reshuffle every epoch. Outside Lightning, call `set_epoch` before each epoch.
        seed: Seed for shuffling, and for the random number generators of worker processes.
        workers: Number of processes that prefetch batches; 0 loads them in the main process. Workers are
            forked on Linux. On other platforms they are spawned, and each receives a pickled copy of `clips`.
        pin_memory: Whether to return batches in page-locked memory, for faster copies to a GPU.
        mix: Relative weight of each clip kind in every batch, such as `{"strong": 1, "weak": 3}`. Oversamples
            the rare kinds, and disables length bucketing.
        kinds: Kind of each clip, required by `mix`. `label_kinds` derives the kinds from the labels.
    """

    batch_sampler = None  # Lightning reads this attribute, and calls `sampler.set_epoch`.

    def __init__(
        self,
        clips: ClipSet,
        *,
        batch_size: int = 32,
        shuffle: bool = False,
        seed: int = 0,
        workers: int = 0,
        pin_memory: bool = False,
        mix: Mapping[str, float] | None = None,
        kinds: Sequence[str] | None = None,
    ) -> None:
        batch_size = check_count("batch_size", batch_size)
        seed = check_count("seed", seed, minimum=0)
        workers = check_count("workers", workers, minimum=0)
        global_sampler: _BucketBatchSampler | MixedBatchSampler
        if mix is None:
            global_sampler = _BucketBatchSampler(_bucket_by_length(clips, batch_size), shuffle, seed)
        elif kinds is not None and len(kinds) == len(clips):
            global_sampler = MixedBatchSampler(mix, kinds, batch_size, shuffle, seed)
        else:
            kind_count = None if kinds is None else len(kinds)
            raise InputError(
                f"mix requires kinds, with one entry for each of the {len(clips)} clips; got {kind_count}."
            )
        self.sampler = _ShardSampler(global_sampler, seed)
        self.clips = clips
        self.workers = workers
        self.pin_memory = pin_memory

    @cached_property
    def _loader(self) -> DataLoader:
        loader = DataLoader(
            _BatchDataset(self.clips),
            batch_size=None,
            sampler=self.sampler,
            collate_fn=_return_argument,
            num_workers=self.workers,
            persistent_workers=self.workers > 0,
            multiprocessing_context=select_start_method() if self.workers else None,
            worker_init_fn=initialize_worker,
            pin_memory=self.pin_memory,
            generator=torch.Generator(),  # Otherwise `iter(loader)` advances the global generator.
        )
        # Keep `loader` alive until `self` is finalized. If the garbage collector frees it as part of a
        # Trainer's reference cycle, its shutdown blocks for a five-second timeout per worker.
        weakref.finalize(self, _return_argument, loader)
        return loader

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_loader"}

    @property
    def epoch(self) -> int:
        """Index of the current epoch."""
        return self.sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch index for the next iteration."""
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Clips]:
        # This must be a generator: Lightning creates the iterator before it sets the epoch.
        sampler = self.sampler
        if not sampler.is_resuming:
            sampler.yielded_batch_count = 0
        sampler.start_index = sampler.yielded_batch_count
        sampler.is_resuming = False
        with block_sigterm():
            batches = iter(self._loader)
        for batch in batches:
            sampler.yielded_batch_count += 1
            yield batch

    def state_dict(self) -> dict[str, int]:
        """Return the epoch index (`epoch`) and the number of batches yielded in that epoch (`done`)."""
        return {"epoch": self.sampler.epoch, "done": self.sampler.yielded_batch_count}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Make the next iteration of epoch `state["epoch"]` skip its first `state["done"]` batches."""
        self.sampler.epoch = state["epoch"]
        self.sampler.yielded_batch_count = state["done"]
        self.sampler.is_resuming = True


class _Bucket(NamedTuple):
    clip_indices: np.ndarray
    batch_size: int


class _BatchRequest(NamedTuple):
    seed_entropy: list[int]
    clip_indices: list[int]


class _BucketBatchSampler:
    """Sampler of global batches, without replacement, that never mixes clips from different buckets."""

    def __init__(self, buckets: list[_Bucket], shuffle: bool, seed: int) -> None:
        self.buckets = buckets
        self.shuffle = shuffle
        self.seed = seed

    def __len__(self) -> int:
        return sum(math.ceil(len(indices) / batch_size) for indices, batch_size in self.buckets)

    def sample_batches(self, epoch: int) -> list[np.ndarray]:
        """Return the clip indices of each global batch of `epoch`."""
        generator = np.random.default_rng([self.seed, epoch])
        batches = []
        for indices, batch_size in self.buckets:
            indices = generator.permutation(indices) if self.shuffle else indices
            batches += np.split(indices, range(batch_size, len(indices), batch_size))
        if self.shuffle and len(self.buckets) > 1:
            return [batches[index] for index in generator.permutation(len(batches))]
        return batches


class _ShardSampler:
    """Sampler of the current rank's shard of each global batch, beginning at batch `start_index`."""

    def __init__(self, global_sampler: _BucketBatchSampler | MixedBatchSampler, seed: int) -> None:
        self.global_sampler = global_sampler
        self.seed = seed
        self.epoch = 0
        self.start_index = 0
        self.yielded_batch_count = 0
        self.is_resuming = False

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch = epoch
            self.yielded_batch_count = 0

    def __len__(self) -> int:
        return len(self.global_sampler)

    def __iter__(self) -> Iterator[_BatchRequest]:
        is_distributed = dist.is_available() and dist.is_initialized()
        rank = dist.get_rank() if is_distributed else 0
        world_size = dist.get_world_size() if is_distributed else 1
        remaining_batches = self.global_sampler.sample_batches(self.epoch)[self.start_index :]
        for index, batch in enumerate(remaining_batches, self.start_index):
            yield _BatchRequest([self.seed, self.epoch, index, rank], batch[rank::world_size].tolist())


def _bucket_by_length(clips: ClipSet, batch_size: int) -> list[_Bucket]:
    """Group `clips` by length. Above a threshold, each doubling of the length halves `batch_size`."""
    if not len(clips):
        return []
    lengths = getattr(clips, "lengths", None)
    if isinstance(clips, list):
        lengths = [len(_get_frame_arrays(clip)[0]) for clip in clips]
    if not isinstance(lengths, list | np.ndarray) or len(lengths) != len(clips):
        return [_Bucket(np.arange(len(clips)), batch_size)]
    length_threshold = 4 * max(float(np.median(lengths)), 1.0)
    if np.max(lengths) > length_threshold:
        shortest_clip = clips[int(np.argmin(lengths))]
        frame_size = sum(math.prod(np.shape(array)[1:]) for array in _get_frame_arrays(shortest_clip))
        length_threshold = max(length_threshold, _MAX_PADDED_ELEMENTS / (batch_size * max(frame_size, 1)))
    exponents = np.ceil(np.log2(np.maximum(np.divide(lengths, length_threshold), 1))).astype(int)
    return [
        _Bucket(np.flatnonzero(exponents == exponent), max(batch_size >> int(exponent), 1))
        for exponent in np.unique(exponents)
    ]


def _get_frame_arrays(clip: object) -> list[Any]:
    """Return the arrays in `clip["frames"]`, or `[[]]` for a malformed clip, which `collate` rejects."""
    frames = clip.get("frames") if isinstance(clip, Mapping) else None
    arrays = list(frames.values()) if isinstance(frames, Mapping) else [frames]
    return [array for array in arrays if isinstance(array, list) or len(getattr(array, "shape", ()))] or [[]]


class _BatchDataset(Dataset):
    """Dataset that maps a `_BatchRequest` to a collated batch."""

    def __init__(self, clips: ClipSet) -> None:
        self.clips = clips

    def __getstate__(self) -> bytes:
        return serialize_by_value(self.clips, "set workers=0")

    def __setstate__(self, state: bytes) -> None:
        self.clips = deserialize_from_parent(state)

    def __getitem__(self, request: _BatchRequest) -> Clips:
        # Checkpoints do not store the generator states of workers, so workers reseed for every batch.
        if torch.utils.data.get_worker_info() is not None:
            seed = int(np.random.SeedSequence(request.seed_entropy).generate_state(1)[0])
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
        if not request.clip_indices:
            return make_empty_batch(collate([self.clips[0]]))
        return collate([self.clips[index] for index in request.clip_indices])


def make_empty_batch(batch: Clips) -> Clips:
    """Return a batch of zero clips with the fields, dtypes and trailing dimensions of `batch`."""
    fields = (batch.frames, batch.targets, batch.mask, batch.labelled)
    return Clips(*map(_slice_to_empty, fields))


def _slice_to_empty(field: Any) -> Any:
    if isinstance(field, Mapping):
        return {name: tensor[:0] for name, tensor in field.items()}
    return None if field is None else field[:0]


def _return_argument[T](value: T) -> T:
    return value
