"""A training job: lock its run directory, store its config, and run it on every rank."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hierloss.system import imports
from hierloss.training.config import Config, save_config
from hierloss.training.launch import launch_job, needs_new_processes
from hierloss.training.launch_environment import detect_launch_environment
from hierloss.training.run_directory import lock_directory, write_overrides


@dataclass(frozen=True)
class Job:
    """The inputs of one run or cross-validation.

    Attributes:
        config: The resolved config.
        run_directory: The output directory. Training continues from its last checkpoint, if it has one.
        data: The `ClipData` or data set that `train_run` received, or None to instantiate `config["data"]`.
        search_direction: "minimize" or "maximize", if a sweeper optimises the monitored metric.
    """

    config: Config
    run_directory: Path
    data: Any = None
    search_direction: str | None = None


@dataclass(frozen=True)
class JobResult:
    """The scores of a finished job.

    Attributes:
        fold_metrics: The metrics of each fold, or of the only run.
        monitored_score: The mean of the monitored metric, or None without validation clips.
    """

    fold_metrics: list[dict[str, float]]
    monitored_score: float | None


def run_job(job: Job, overrides: Sequence[str], *, is_new: bool) -> JobResult:
    """Run `job` in its locked directory. A new job first stores its config and its `overrides` there."""
    run_rank = partial(_fit_job, job)
    if job.data is not None and needs_new_processes(job.config):
        from hierloss.data.workers import serialize_by_value

        run_rank = partial(_fit_serialized_job, serialize_by_value(job, "start the script with torchrun"))
    with ExitStack() as stack:
        if detect_launch_environment().is_global_zero:
            stack.enter_context(lock_directory(job.run_directory, is_new=is_new))
            if is_new:
                write_overrides(job.run_directory, overrides)
                save_config(job.config, job.run_directory)
        return launch_job(job.config, run_rank)


def _fit_serialized_job(serialized: bytes) -> JobResult:
    from hierloss.data.workers import deserialize_from_parent

    return _fit_job(deserialize_from_parent(serialized))


def _fit_job(job: Job) -> JobResult:
    with imports.freeze_gc_after_import():
        from hierloss.training.fit import fit_job  # It imports torch, which a supervisor does not need.

    return fit_job(job)
