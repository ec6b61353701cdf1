"""Runs a function on several CPU ranks, and collects the return value of each."""

import os
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def run_on_ranks(function, world_size, directory):
    """Return `function(rank, world_size)` for each rank. `directory` stores their files."""
    mp.spawn(_run_worker, (function, world_size, directory), nprocs=world_size)
    return [torch.load(directory / f"{rank}.pt", weights_only=True) for rank in range(world_size)]


def _run_worker(rank, function, world_size, directory):
    try:
        store = f"file://{directory}/store"
        dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=world_size, rank=rank)
        torch.save(function(rank, world_size), directory / f"{rank}.pt")
        dist.barrier()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # Gloo can abort during interpreter shutdown.
