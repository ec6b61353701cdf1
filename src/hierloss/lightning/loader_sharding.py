"""Sharding of arbitrary loaders, so that each clip is used once and all ranks run equally many batches.

Lightning pads the shards with duplicate clips, and evaluates a random sampler independently on each rank.
This module removes the duplicates, broadcasts the indices from rank 0, and pads with empty batches.
"""

import copy
import math
from collections.abc import Iterator, Sized
from contextlib import suppress
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import Strategy
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from hierloss.core.clips import require_clips
from hierloss.data.loader import ClipLoader, make_empty_batch
from hierloss.errors import InputError
from hierloss.lightning import internals
from hierloss.lightning.distributed import all_gather_object
from hierloss.lightning.fsdp import FSDP2Strategy

_EXHAUSTED = object()
_STATE_METHODS = ("state_dict", "load_state_dict")


def install_loader_sharding(trainer: pl.Trainer) -> None:
    """Make a distributed `trainer` shard every loader that it sets up after this call."""
    if trainer.world_size > 1:
        internals.register_loader_transform(trainer, _expose_inner_sampler)
        trainer.strategy.process_dataloader = partial(_shard_loader, trainer)  # type: ignore[method-assign]


def _expose_inner_sampler(loader: Any) -> Any:
    """Return a copy of `loader` whose `sampler` is that of its `batch_sampler`, if the two differ.

    Lightning reads only `loader.sampler`, and would otherwise shard the entire dataset.
    """
    if not isinstance(loader, DataLoader) or _get_sampler(loader) is loader.sampler:
        return loader
    loader = copy.copy(loader)
    batch_sampler = loader.batch_sampler
    if type(batch_sampler) is BatchSampler:
        batch_sampler = _PreservedBatchSampler(
            batch_sampler.sampler, batch_sampler.batch_size, batch_sampler.drop_last
        )
    vars(loader).update(sampler=_get_sampler(loader), batch_sampler=batch_sampler)
    return loader


class _PreservedBatchSampler(BatchSampler):
    """Lightning injects its sampler into a subclass of `BatchSampler`, but discards the base class."""


def _get_sampler(loader: Any) -> Any:
    inner_sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    return getattr(loader, "sampler", None) if inner_sampler is None else inner_sampler


def _shard_loader(trainer: pl.Trainer, loader: Any) -> Any:
    strategy = trainer.strategy
    loader = type(strategy).process_dataloader(strategy, loader)
    if isinstance(loader, ClipLoader | _PaddedLoader):
        return loader
    sampler: Any = _get_sampler(loader)
    if isinstance(sampler, DistributedSampler):
        _disable_sampler_padding(sampler)
        if internals.is_sampler_wrapper(sampler):
            sampler.dataset = _BroadcastIndices(sampler.dataset, strategy)  # type: ignore[assignment]
    if trainer.predicting and not isinstance(strategy, FSDP2Strategy):  # Prediction runs no collectives.
        return loader
    return _PaddedLoader(loader, strategy)


def _disable_sampler_padding(sampler: Any) -> None:
    dataset_size = len(sampler.dataset)
    world_size = sampler.num_replicas
    if sampler.total_size == math.ceil(dataset_size / world_size) * world_size:
        sampler.total_size = dataset_size
        sampler.num_samples = len(range(sampler.rank, dataset_size, world_size))


class _BroadcastIndices:
    """Proxy for Lightning's list of sampled indices that returns the indices of rank 0 on every rank."""

    def __init__(self, local_indices: Any, strategy: Strategy) -> None:
        lengths = all_gather_object(len(local_indices))
        if len(set(lengths)) > 1:
            raise InputError(
                f"Lightning shards the sampler, so it must have the same length on all ranks, got {lengths}. "
                "If the data is already sharded, set Trainer(use_distributed_sampler=False)."
            )
        self.local_indices = local_indices
        self.indices = local_indices
        self.strategy = strategy

    def __getattr__(self, name: str) -> Any:
        if "local_indices" not in vars(self):  # Unpickling reads attributes before it restores `__dict__`.
            raise AttributeError(name)
        return getattr(self.local_indices, name)

    def __len__(self) -> int:
        return len(self.local_indices)

    def __getitem__(self, index: int) -> Any:
        return self.indices[index]

    def reset(self) -> None:
        """Resample and broadcast the indices. Lightning calls this at the start of each epoch."""
        self.local_indices.reset()
        self.indices = self.strategy.broadcast([self.local_indices[index] for index in range(len(self))])


class _PaddedLoader:
    """Proxy for a loader that yields empty batches until the loaders of all ranks are exhausted."""

    def __init__(self, loader: Sized, strategy: Strategy) -> None:
        length = None
        with suppress(TypeError, NotImplementedError):
            length = len(loader)
        # Lightning detects a stateful loader by a protocol check, which bypasses `__getattr__`.
        state_methods = {name: getattr(loader, name) for name in _STATE_METHODS if hasattr(loader, name)}
        vars(self).update(state_methods, loader=loader, strategy=strategy, lengths=all_gather_object(length))

    def __getattr__(self, name: str) -> Any:
        if "loader" not in vars(self):  # Unpickling reads attributes before it restores `__dict__`.
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.loader, name, value)

    def __len__(self) -> int:
        if None in self.lengths:
            raise TypeError("The loader has no length.")
        return max(self.lengths)

    def __iter__(self) -> Iterator[Any]:
        iterator = iter(self.loader)
        empty_batch = None
        while True:
            batch = next(iterator, _EXHAUSTED)
            is_exhausted = batch is _EXHAUSTED
            active_rank_count = torch.tensor(int(not is_exhausted), device=self.strategy.root_device)
            torch.distributed.all_reduce(active_rank_count)
            if not active_rank_count:
                return
            if empty_batch is None and active_rank_count < len(self.lengths):
                # A rank with an empty shard has no batch from which to copy the shapes and dtypes.
                local_template = None if is_exhausted else make_empty_batch(require_clips(batch)).to("cpu")
                templates = all_gather_object(local_template)
                empty_batch = next(template for template in templates if template is not None)
            yield empty_batch if is_exhausted else batch
