"""Measure the speedup of several single-threaded ranks over one process, on the same global batches.

python -m benchmarks.scaling [workload] [world_size]
"""

import argparse
import statistics
import tempfile
from multiprocessing.synchronize import Barrier

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import hierloss as hl
from benchmarks.timing import measure_seconds
from benchmarks.training_speed import BenchmarkCase
from benchmarks.workloads import WORKLOADS


def time_epoch(case: BenchmarkCase, batches: list[hl.Clips]) -> float:
    """Return the seconds that a new `hl.Loop` takes for one pass over `batches`, after a warm-up pass."""
    loop = hl.Loop(**case.create_loop_arguments(case.build_model()))

    def train_epoch() -> None:
        for batch in batches:
            loop.step(batch)

    train_epoch()
    return measure_seconds(train_epoch)


def select_clips(batch: hl.Clips, indices: slice) -> hl.Clips:
    return hl.Clips(batch.frames[indices], {name: target[indices] for name, target in batch.targets.items()})


def run_rank(rank: int, workload_name: str, world_size: int, store_directory: str, barrier: Barrier) -> None:
    torch.set_num_threads(1)
    for policy in ("recompute", "snapshot"):
        case = BenchmarkCase(workload_name, policy, round_count=6)
        speedups = []
        ideal_speedups = []
        for round_index, batches in enumerate(case.generate_rounds()):
            single_process_seconds = time_epoch(case, batches) if rank == 0 else 0
            barrier.wait()
            shards = [select_clips(batch, slice(rank, None, world_size)) for batch in batches]
            ideal_speedups.append(single_process_seconds / time_epoch(case, shards))
            init_method = f"file://{store_directory}/{policy}{round_index}"
            dist.init_process_group("gloo", init_method, world_size=world_size, rank=rank)
            speedups.append(single_process_seconds / time_epoch(case, shards))
            dist.destroy_process_group()
        if rank == 0:
            print(
                f"{workload_name}, {policy}: {statistics.median(speedups):.2f}x on {world_size} ranks, "
                f"or {statistics.median(ideal_speedups):.2f}x without communication"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", choices=WORKLOADS, default="conv")
    parser.add_argument("world_size", nargs="?", type=int, default=2)
    arguments = parser.parse_args()
    world_size = arguments.world_size
    with tempfile.TemporaryDirectory() as store_directory:
        barrier = mp.get_context("spawn").Barrier(world_size)
        mp.spawn(run_rank, (arguments.workload, world_size, store_directory, barrier), nprocs=world_size)


if __name__ == "__main__":
    main()
