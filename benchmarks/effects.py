"""Measure the effect of each multi-loss option on the frame error. Results: docs/several_losses.md.

    python benchmarks/effects.py digits --seeds 30 31 32 33 34
    python benchmarks/effects.py bikes --seeds 30 31 32 33 34 --folder DIRECTORY

DIRECTORY must contain hour.csv and day.csv of the Bike Sharing dataset.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.commands import DISABLE_REPORTS, read_metric, run_training

DEFAULT_SETTINGS = [
    "combine=upgrad",
    "combine=pcgrad",
    "combine=mgda",
    "levels.frame.weight=learned levels.clip.weight=learned",
    "use_teacher=true",
    "augment=noise",
    "consistency=1 augment=noise",
    "consistency=1 augment=none",
    "loader.mix={strong:1,weak:1}",
    "scheduler=plateau",
]
#: The digits job in one shared step, so that all settings, combiners included, have the same baseline.
SHARED_STEP_DIGITS = [
    "optimizer=adamw",
    "data.label_smoothing=0",
    "levels.frame.span=clip",
    "levels.frame.weight=1",
]
DISABLE_OUTPUT = [*DISABLE_REPORTS, "logger=none", "trainer.enable_progress_bar=false"]


def measure_errors(overrides: list[str], seeds: list[int], metric_name: str) -> np.ndarray:
    """Train once per seed with `overrides`, and return the metric `metric_name` of each run."""
    with tempfile.TemporaryDirectory() as directory:
        seed_sweep = "seed=" + ",".join(map(str, seeds))
        run_training("--multirun", seed_sweep, f"hydra.sweep.dir={directory}", *DISABLE_OUTPUT, *overrides)
        return np.array(
            [read_metric(Path(directory, str(index)), metric_name) for index in range(len(seeds))]
        )


def format_errors(errors: np.ndarray) -> str:
    return f"{errors.mean():.4g} ± {errors.std(ddof=1):.2g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", choices=["digits", "bikes"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[30, 31, 32, 33, 34])
    parser.add_argument("--folder", dest="data_directory")
    parser.add_argument("--settings", nargs="+", default=DEFAULT_SETTINGS)
    arguments = parser.parse_args()
    if arguments.dataset == "bikes":
        overrides = ["experiment=bike_sharing", f"data.dir={arguments.data_directory}"]
        metric_name = "test/frame/mae"
    else:
        overrides = SHARED_STEP_DIGITS
        metric_name = "test/frame/error"
    default_errors = measure_errors(overrides, arguments.seeds, metric_name)
    print(f"| Setting | {metric_name} | Seeds improved |\n|---|---|---|")
    print(f"| default | {format_errors(default_errors)} | |", flush=True)
    for setting in arguments.settings:
        errors = measure_errors([*overrides, *setting.split()], arguments.seeds, metric_name)
        print(f"| `{setting}` | {format_errors(errors)} | {(errors < default_errors).sum()} |", flush=True)


if __name__ == "__main__":
    main()
