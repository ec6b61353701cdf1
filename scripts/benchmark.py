"""Print the training speedup of hierloss over an optimized plain-PyTorch loop or LightningModule.

Runs every combination of the options. hierloss and the baseline alternate on the same batches, on one thread,
and must reach the same weights. A speedup is the median, over rounds, of baseline time / hierloss time.
"""

import argparse
import os
import statistics
import sys
import tempfile
from itertools import product
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1]))

import torch.distributed as dist
import torch.multiprocessing as mp

from benchmarks.training_speed import BenchmarkCase, time_command, time_jax_scan, time_loop, time_module
from benchmarks.workloads import WORKLOADS

TIMING_FUNCTIONS = {"loop": time_loop, "module": time_module, "command": time_command}
DATA_OPTIONS = {
    "dense": {"label_fraction": 1.0, "ragged": False},
    "sparse": {"label_fraction": 0.05, "ragged": False},
    "ragged": {"label_fraction": 1.0, "ragged": True},
    "ragged-sparse": {"label_fraction": 0.05, "ragged": True},
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, destination, choices, default in (
        ("--workloads", "workloads", WORKLOADS, ["tiny", "mlp", "conv"]),
        ("--policies", "policies", ["recompute", "snapshot", "joint"], ["recompute", "snapshot"]),
        ("--fronts", "apis", TIMING_FUNCTIONS, ["loop"]),
        ("--data", "data_names", DATA_OPTIONS, ["dense"]),
        ("--modes", "modes", ["eager", "compiled"], ["eager", "compiled"]),
    ):
        parser.add_argument(
            flag, dest=destination, nargs="+", choices=choices, default=default, help=f"default: {default}"
        )
    parser.add_argument("--ranks", dest="world_size", type=int, default=1, help="number of processes")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--autocast", choices=["bfloat16", "float16"], help="requires --fronts loop")
    parser.add_argument("--jax", action="store_true", help="also time lax.scan; requires jax and optax")
    parser.add_argument("--rounds", dest="round_count", type=int, default=9)
    arguments = parser.parse_args()
    if arguments.world_size > 1 and (arguments.apis != ["loop"] or arguments.data_names != ["dense"]):
        parser.error(
            "--ranks above 1 requires --fronts loop and --data dense; other baselines would deadlock"
        )
    if arguments.autocast and arguments.apis != ["loop"]:
        parser.error("--autocast requires --fronts loop")
    return arguments


def run_benchmarks(rank: int, arguments: argparse.Namespace, init_method: str | None = None) -> None:
    """Time every combination in `arguments`. Rank 0 prints the results as a Markdown table."""

    def print_row(*cells: str) -> None:
        if rank == 0:
            print("| " + " | ".join(cells) + " |", flush=True)

    if init_method:
        dist.init_process_group("gloo", init_method, world_size=arguments.world_size, rank=rank)
    speedup_columns = [*arguments.modes, "JAX"] if arguments.jax else arguments.modes
    header = ["Workload", "Policy", "API", "Data", "Baseline, ms per batch", *speedup_columns, "Warm-up, s"]
    print_row(*header)
    print_row(*["---"] * len(header))
    for workload_name, policy, api, data_name in product(
        arguments.workloads, arguments.policies, arguments.apis, arguments.data_names
    ):
        cases = [
            BenchmarkCase(
                workload_name,
                policy,
                arguments.round_count,
                compile=mode == "compiled",
                device=arguments.device,
                autocast_dtype=arguments.autocast,
                **DATA_OPTIONS[data_name],
            )
            for mode in arguments.modes
        ]
        results = [TIMING_FUNCTIONS[api](case) for case in cases]
        baseline_round_seconds = statistics.median(results[0].baseline_seconds[1:])
        baseline_ms = 1000 * baseline_round_seconds / WORKLOADS[workload_name].batches_per_round
        warmup_seconds = results[-1].candidate_seconds[0]
        speedups = [f"{timings.speedup:.2f}x" for timings in results]
        if arguments.jax:
            jax_timings = time_jax_scan(cases[0])
            speedups.append(f"{jax_timings.speedup:.2f}x" if jax_timings else "")
        print_row(
            workload_name, policy, api, data_name, f"{baseline_ms:.1f}", *speedups, f"{warmup_seconds:.0f}"
        )
    if init_method:
        dist.barrier()
        os._exit(0)  # Gloo can abort during interpreter shutdown.


def main() -> None:
    arguments = parse_arguments()
    if arguments.world_size == 1:
        run_benchmarks(0, arguments)
    else:
        with tempfile.TemporaryDirectory() as directory:
            mp.spawn(run_benchmarks, (arguments, f"file://{directory}/store"), nprocs=arguments.world_size)


if __name__ == "__main__":
    main()
