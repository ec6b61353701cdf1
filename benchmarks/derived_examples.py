"""Run each fixed example for 10,000 steps, and report its loss and its growth in memory (Linux)."""

import gc
import resource
import runpy
from pathlib import Path

import torch

EXAMPLE_NAMES = ["exponential", "repeated_projection", "positive_coefficient", "matrix_entry", "clip_loss"]


def measure_resident_kib():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() // 1024


def main():
    torch.set_num_threads(1)
    print(f"{'example':22} {'first loss':>10} {'last loss':>10}  growth from step 1,000 to 10,000")
    for name in EXAMPLE_NAMES:
        example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))
        _, _, run_step = example["build_training"](fixed=True)
        first_loss = run_step()
        for index in range(1, 10_000):
            last_loss = run_step()
            if index == 1_000:
                initial_kib = measure_resident_kib()
        print(f"{name:22} {first_loss:10.1e} {last_loss:10.1e}  {measure_resident_kib() - initial_kib} KiB")


if __name__ == "__main__":
    main()
