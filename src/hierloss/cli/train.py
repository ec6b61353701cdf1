"""`hierloss-train`: compose a config with Hydra, train, and print the scores."""

import math
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from hierloss.cli.errors import exit_on_error
from hierloss.cli.printing import print_scores
from hierloss.cli.sweep import Sweep
from hierloss.errors import HierLossError, InputError, NonFiniteError
from hierloss.training.composition import get_override_keys, resolve_config, resolve_resumed_config
from hierloss.training.config import CONFIG_DIRECTORY, get_group_names
from hierloss.training.job import Job, run_job
from hierloss.training.launch import exit_rank
from hierloss.training.launch_environment import detect_launch_environment
from hierloss.training.run_directory import remove_if_empty


def main() -> None:
    """Run the command line in `sys.argv`."""
    with exit_on_error():
        _check_group_choices(sys.argv[1:])
    try:
        train()
    finally:
        with exit_on_error():
            Sweep.write_pending_summary()
    if detect_launch_environment().launcher:
        exit_rank(0)


@hydra.main(config_path="pkg://hierloss.configs", config_name="train", version_base="1.3")
def train(composed: DictConfig) -> float | None:
    """Train one job, and return its monitored validation metric for a sweeper to optimise."""
    if HydraConfig.get().mode != RunMode.MULTIRUN:
        with exit_on_error():
            return _train_and_print(composed, None)
    setting = OmegaConf.select(HydraConfig.get(), "sweeper.direction")  # type: ignore[arg-type]
    direction = setting and str(setting).rpartition(".")[2]  # It is a string or an Enum.
    try:
        score = _train_and_print(composed, direction)
    except HierLossError as error:
        if not (direction and isinstance(error, NonFiniteError)):  # A grid continues, and raises at its end.
            raise CompactHydraException(f"Error: {error}") from error
        print(f"This trial diverged: {error}", file=sys.stderr)
        score = math.nan
    if direction and score is not None and math.isnan(score):  # The sampler avoids the worst score.
        return math.inf if direction == "minimize" else -math.inf
    return score


def _train_and_print(composed: DictConfig, search_direction: str | None) -> float | None:
    hydra_config: Any = HydraConfig.get()
    runtime = hydra_config.runtime
    overrides = list(hydra_config.overrides.task)
    import_paths = [
        runtime.cwd,
        *(source.path for source in runtime.config_sources if source.schema == "file"),
    ]
    run_directory = Path(runtime.output_dir)
    try:
        if composed.resume is None:
            config = resolve_config(composed, import_paths)
        else:
            remove_if_empty(run_directory)
            run_directory = Path(runtime.cwd, os.path.expanduser(str(composed.resume)))
            config = resolve_resumed_config(
                run_directory, composed, get_override_keys(overrides), import_paths
            )
        job = Job(config, run_directory, search_direction=search_direction)
        result = run_job(job, overrides, is_new=composed.resume is None)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        remove_if_empty(Path(runtime.output_dir))
    if detect_launch_environment().is_global_zero:
        # A search hides the test metrics, which must not influence the choice of a trial.
        prefix = "val/" if search_direction else ""
        print_scores(
            [{key: run[key] for key in run if key.startswith(prefix)} for run in result.fold_metrics]
        )
        print(f"Run directory: {run_directory}")
    return result.monitored_score


def _check_group_choices(arguments: Sequence[str]) -> None:
    """Raise `InputError` for a value such as `scheduler=null`, on which Hydra fails with a traceback."""
    for group, _, values in (argument.partition("=") for argument in arguments):
        if (
            re.search(r"(^|,)(null|true|false|[-.\d]+)(,|$)", values, re.IGNORECASE)
            and group in get_group_names()
        ):
            files = [file for file in CONFIG_DIRECTORY.joinpath(group).iterdir() if file.is_file()]
            options = ", ".join(sorted(file.name.removesuffix(".yaml") for file in files))
            raise InputError(f"{group} must name an option, such as {options}, got {values!r}")


if __name__ == "__main__":
    main()
