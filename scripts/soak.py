"""Kill training runs at random times, resume them, and compare their weights with an uninterrupted run's.

    python scripts/soak.py --kills 20

Trials alternate between one and two ranks, and between SIGKILL and SIGTERM. The signal is sent either to the
main process or to its process group. Positional arguments are Hydra overrides for every run. POSIX only.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import torch

TRAIN_COMMAND = [sys.executable, str(Path(__file__).with_name("train.py"))]
DEFAULT_OVERRIDES = [
    "model.dropout=0.2",
    "data.clips=256",
    "loader.batch_size=32",
    "trainer.max_epochs=8",
    "scheduler=cosine",
    "checkpoint.every_n_batches=3",
    "plots=false",
    "trainer.enable_progress_bar=false",
]
TIMEOUT_SECONDS = 300
SIGNALS = (signal.SIGKILL, signal.SIGTERM)
# A run writes these files in this order.
CONFIG_FILE = "config.yaml"
LAST_CHECKPOINT_FILE = "checkpoints/last.ckpt"
METRICS_FILE = "metrics.json"


def start_training(*overrides: str) -> subprocess.Popen:
    """Start `hierloss-train` with `overrides` in a new process group."""
    return subprocess.Popen(
        [*TRAIN_COMMAND, *overrides],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def wait_for_exit(process: subprocess.Popen) -> str:
    """Wait until `process`, its ranks and its loader workers have closed stdout, and return their output."""
    try:
        output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    return output


def wait_for_success(process: subprocess.Popen) -> None:
    output = wait_for_exit(process)
    if process.returncode:
        raise SystemExit(f"{process.args} exited with code {process.returncode}:\n{output}")


def wait_for_file(path: Path, process: subprocess.Popen) -> float:
    """Wait until `path` exists, `process` exits or the timeout expires. Return the elapsed seconds."""
    start_time = time.monotonic()
    while not path.exists() and process.poll() is None and time.monotonic() - start_time < TIMEOUT_SECONDS:
        time.sleep(0.005)
    return time.monotonic() - start_time


def has_identical_weights(run_directory: Path, reference_directory: Path) -> bool:
    for name in ("last.ckpt", "best.ckpt"):
        actual = torch.load(run_directory / "checkpoints" / name)["state_dict"]
        expected = torch.load(reference_directory / "checkpoints" / name)["state_dict"]
        if actual.keys() != expected.keys() or not all(
            torch.equal(actual[key], expected[key]) for key in actual
        ):
            return False
    return True


def run_reference(run_directory: Path, world_size: int, overrides: list[str]) -> dict[str, float]:
    """Train without interruption. Return the durations of startup and training, keyed by their first file."""
    process = start_training(*overrides, f"trainer.devices={world_size}", f"hydra.run.dir={run_directory}")
    wait_for_file(run_directory / CONFIG_FILE, process)
    startup_seconds = wait_for_file(run_directory / LAST_CHECKPOINT_FILE, process)
    training_seconds = wait_for_file(run_directory / METRICS_FILE, process)
    wait_for_success(process)
    return {CONFIG_FILE: startup_seconds, LAST_CHECKPOINT_FILE: training_seconds}


def run_trials(
    output_directory: Path, trial_count: int, seed: int, world_sizes: list[int], overrides: list[str]
) -> int:
    """Kill and resume `trial_count` runs, and return the number of failed trials."""
    rng = random.Random(seed)
    reference_directories = {size: output_directory / f"reference_{size}" for size in world_sizes}
    phase_seconds = {
        size: run_reference(reference_directories[size], size, overrides) for size in world_sizes
    }
    failure_count = 0
    trial_index = 0
    for attempt_index in count():
        if trial_index == trial_count:
            break
        world_size = world_sizes[trial_index % len(world_sizes)]
        kill_signal = SIGNALS[trial_index // len(world_sizes) % len(SIGNALS)]
        run_directory = output_directory / f"killed_{attempt_index}"
        worker_count = rng.randrange(2)
        kill_group = rng.random() < 0.5
        trigger_file = CONFIG_FILE if rng.random() < 0.15 else LAST_CHECKPOINT_FILE
        process = start_training(
            *overrides,
            f"trainer.devices={world_size}",
            f"loader.workers={worker_count}",
            f"hydra.run.dir={run_directory}",
        )
        wait_for_file(run_directory / trigger_file, process)
        time.sleep(rng.uniform(0, phase_seconds[world_size][trigger_file]))
        was_complete = (run_directory / METRICS_FILE).exists()
        with suppress(ProcessLookupError):
            (os.killpg if kill_group else os.kill)(process.pid, kill_signal)
        wait_for_exit(process)
        exit_code = process.returncode
        if was_complete or (exit_code == 0 and (run_directory / METRICS_FILE).exists()):
            continue  # The run completed before the signal took effect, so retry the trial.
        checkpoint_path = run_directory / LAST_CHECKPOINT_FILE
        global_step = torch.load(checkpoint_path)["global_step"] if checkpoint_path.exists() else 0
        wait_for_success(
            start_training(f"resume={run_directory}", f"hydra.run.dir={output_directory / 'unused'}")
        )
        passed = exit_code != 0 and has_identical_weights(run_directory, reference_directories[world_size])
        trial_index += 1
        if not passed:
            failure_count += 1
        print(
            f"{trial_index:3}  {world_size} rank(s)  {worker_count} worker(s)  "
            f"{kill_signal.name} to {'group  ' if kill_group else 'process'}  exit {exit_code:4}  "
            f"resumed at batch {global_step:3}  {'identical' if passed else 'FAILED'}",
            flush=True,
        )
    return failure_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", dest="trial_count", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", dest="world_size", type=int, help="test only this world size")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    trial_count = arguments.trial_count
    world_sizes = [arguments.world_size] if arguments.world_size else [1, 2]
    overrides = [*DEFAULT_OVERRIDES, *arguments.overrides]
    with tempfile.TemporaryDirectory() as directory:
        failure_count = run_trials(Path(directory), trial_count, arguments.seed, world_sizes, overrides)
    print(f"{trial_count - failure_count} of {trial_count} resumed runs are bit-identical.")
    sys.exit(bool(failure_count))


if __name__ == "__main__":
    main()
