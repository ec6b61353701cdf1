"""Measure peak memory and CPU time per batch, by policy and clip length, against `BaselineLoop`. Linux only.

    python -m benchmarks.memory

Each measurement runs in a new process, so that it starts with an empty heap.
"""

import argparse
import multiprocessing
import time
from dataclasses import replace
from pathlib import Path

import torch

import hierloss as hl
from benchmarks.baselines import BaselineLoop, create_optimizer
from benchmarks.workloads import Workload, build_mlp

MIB = 2**20
MAX_BASELINE_LENGTH = {"recompute": 6400, "snapshot": 640, "joint": 6400}


def read_memory_mib(field: str) -> float:
    """Return the memory counter `field` of /proc/self/status."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def measure_step(policy: str, clip_length: int, use_baseline: bool) -> tuple[float, float]:
    """Return the increase in peak resident memory (MiB) and the CPU time (seconds) of one batch."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    workload = Workload(lambda: build_mlp(64, 1024, 1024, 1), (64,), 32, clip_length, batches_per_round=1)
    model = workload.build_model()
    if use_baseline:
        loop = BaselineLoop(model, policy, span=1)
    else:
        loop = hl.Loop(
            model, create_optimizer(model), workload.create_levels(), policy, memory_budget=32 * MIB
        )
    loop.step(replace(workload, clip_length=2).generate_batch())  # Allocates the optimizer state.
    batch = workload.generate_batch()
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM, the peak resident memory.
    initial_mib = read_memory_mib("VmRSS")
    start_time = time.process_time()
    loop.step(batch)
    return read_memory_mib("VmHWM") - initial_mib, time.process_time() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[64, 640, 6400])
    parser.add_argument("--policies", nargs="+", default=list(MAX_BASELINE_LENGTH))
    arguments = parser.parse_args()
    print("| Policy | T | hierloss | Baseline | Time ratio |\n|---|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for policy in arguments.policies:
            for length in arguments.lengths:
                peak_mib, seconds = pool.apply(measure_step, (policy, length, False))
                baseline_cells = "not run | "
                if length <= MAX_BASELINE_LENGTH[policy]:
                    baseline_mib, baseline_seconds = pool.apply(measure_step, (policy, length, True))
                    time_ratio = seconds / baseline_seconds
                    baseline_cells = f"{baseline_mib:,.0f} MiB, {baseline_seconds:.2f} s | {time_ratio:.2f}"
                print(
                    f"| `{policy}` | {length:,} | {peak_mib:.0f} MiB, {seconds:.2f} s | {baseline_cells} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
