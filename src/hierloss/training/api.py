"""`train_run`: the training command as a Python function."""

import os
import random
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
from hydra.utils import get_object
from torch import nn

from hierloss.data import ClipData
from hierloss.errors import InputError
from hierloss.training.composition import (
    compose_config,
    get_override_keys,
    resolve_config,
    resolve_resumed_config,
    split_group_choices,
)
from hierloss.training.config import Config, iterate_leaves, read_packaged_config
from hierloss.training.in_memory import get_import_path, get_placeholder
from hierloss.training.job import Job, run_job
from hierloss.training.launch_environment import detect_launch_environment
from hierloss.training.loading import restore_run
from hierloss.training.run import Run
from hierloss.training.run_directory import create_directory, get_fold_directory, read_metrics


@dataclass(frozen=True)
class CrossValidation:
    """The result of `train_run` on data with several folds.

    Attributes:
        runs: The run of each fold.
        metrics: The mean of each metric over the folds.
    """

    runs: list[Run]
    metrics: dict[str, float]


def train_run(
    data: Any,
    *,
    output_directory: str | os.PathLike[str] | None = None,
    resume: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> Any:
    """Train on `data` as `hierloss-train` does, and return the `Run` of the best checkpoint.

    Example:
        run = train_run(TableData(hours, clip="date", target="count"), seed=1, trainer={"max_epochs": 5})

    Args:
        data: A `ClipData`, or a plain data set of clips, which is split at random.
        output_directory: The run directory. The default is a new one in `runs/`.
        resume: The directory of a run to continue, instead of `output_directory`.
        overrides: Arguments in the command's syntax, such as `["model=gru", "model.hidden=32"]`.
        settings: The command's top-level settings. A string names an option of a config group, and a dict
            changes some of its keys. `model`, `optimizer`, `scheduler`, `policy`, `combine` and `augment`
            also take Python objects. A `model` instance receives the trained weights.

    Returns:
        A `Run`, or a `CrossValidation` if the data has several folds. Under torchrun or srun, ranks other
        than 0 return None.
    """
    if resume is not None and output_directory is not None:
        raise InputError(
            f"Pass output_directory or resume, not both; got {output_directory!r} and {resume!r}."
        )
    if isinstance(overrides, str):
        raise InputError(f"overrides must be a list of strings, got the string {overrides!r}.")
    default_directory = f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"
    run_directory = Path(resume or output_directory or default_directory).expanduser().absolute()
    with _preserve_process_state():
        overrides, config = _create_config(data, overrides, settings, run_directory if resume else None)
        is_global_zero = detect_launch_environment().is_global_zero
        if is_global_zero:
            create_directory(run_directory)
        try:
            result = run_job(Job(config, run_directory, data), overrides, is_new=resume is None)
        except SystemExit as error:
            if error.code == 128 + signal.SIGINT:
                raise KeyboardInterrupt from None
            raise
        if not is_global_zero:
            return None
        runs = _restore_runs(config, run_directory, data, len(result.fold_metrics))
    if len(runs) > 1:
        return CrossValidation(runs, read_metrics(run_directory))
    if isinstance(model := settings.get("model"), nn.Module):
        model.load_state_dict(runs[0].module.model.state_dict())
    return runs[0]


def _create_config(
    data: Any, overrides: Sequence[str], settings: Mapping[str, Any], resumed_directory: Path | None
) -> tuple[list[str], Config]:
    """Return the overrides that are equivalent to `settings`, and the resolved config."""
    if isinstance(data, str | os.PathLike) or hasattr(data, "columns") or not _is_data(data):
        raise InputError(
            "data must be a ClipData, such as TableData(table, ...), or a data set of clips; "
            f"got {type(data).__name__}."
        )
    for key in [*settings, *get_override_keys(overrides)]:
        if key.partition(".")[0] in ("data", "experiment", "search"):
            raise InputError(
                f"train_run cannot set {key}. Pass the data's options to the data's constructor, and use "
                "hierloss-train for experiments and searches."
            )
    data_group, data_node = _describe_data(data)
    group_choices, other_settings = split_group_choices(settings)
    overrides = [f"data={data_group}", *group_choices, *overrides]
    other_settings["data"] = data_node
    composed = compose_config(overrides, other_settings)
    if resumed_directory is None:
        return overrides, resolve_config(composed, [os.getcwd()])
    explicit_keys = get_override_keys(overrides[1:])
    for key, value in other_settings.items():
        is_partial_node = isinstance(value, Mapping) and (key == "data" or "_target_" not in value)
        explicit_keys += dict(iterate_leaves({key: value})) if is_partial_node else [key]
    return overrides, resolve_resumed_config(resumed_directory, composed, explicit_keys, [os.getcwd()])


def _describe_data(data: Any) -> tuple[str, dict[str, Any]]:
    """Return the option of the `data` config group whose defaults apply, and the config node of `data`."""
    if not isinstance(data, ClipData) or (node := data.get_config()) is None:
        # The option `arrays` changes none of the root config's defaults.
        return "arrays", {
            "_target_": get_placeholder(data),
            "is_plain_data_set": not isinstance(data, ClipData),
        }
    target = read_packaged_config(f"data/{data.config_group}.yaml")["data"]["_target_"]
    if get_object(target) is not type(data):
        target = get_import_path(type(data)) or type(data)
    return str(data.config_group), node | {"_target_": target}


def _is_data(data: Any) -> bool:
    return isinstance(data, ClipData) or (hasattr(data, "__len__") and hasattr(data, "__getitem__"))


def _restore_runs(config: Config, run_directory: Path, data: Any, fold_count: int) -> list[Run]:
    directories = {index: get_fold_directory(run_directory, index) for index in range(fold_count)}
    if fold_count == 1:
        directories = {config["fold"] or 0: run_directory}
    if not isinstance(data, ClipData) or data.get_config() is not None:
        return [restore_run(directory, "best", config) for directory in directories.values()]
    return [
        restore_run(directory, "best", config, data.fold(index) if data.folds > 1 else data)
        for index, directory in directories.items()
    ]


@contextmanager
def _preserve_process_state() -> Iterator[None]:
    """Restore the random generators, signal handlers, environment, import path and torch's global flags."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=range(torch.cuda.device_count())))
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        stack.callback(sys.path.__setitem__, slice(None), list(sys.path))
        stack.callback(_restore_environment, dict(os.environ))
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        for number in (signal.SIGINT, signal.SIGTERM):
            handler = signal.getsignal(number)
            if handler is not None and threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, number, handler)
        stack.enter_context(torch.enable_grad())
        yield


def _restore_environment(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
