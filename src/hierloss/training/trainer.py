"""Build Lightning's Trainer for a config, and connect to the job's other ranks."""

import logging
import os
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from hierloss.errors import InputError
from hierloss.training.config import Config
from hierloss.training.instantiation import create_factory, instantiate_node, select_accepted_arguments
from hierloss.training.launch_environment import LaunchEnvironment, detect_launch_environment

logger = logging.getLogger(__name__)


def build_trainer(
    config: Config, run_directory: Path, callbacks: list[pl.Callback], *, monitor: str, mode: str
) -> pl.Trainer:
    """Return a Trainer with the config's loggers and callbacks, followed by `callbacks`."""
    configured_callbacks = _instantiate_group(config, "callbacks", monitor=monitor, mode=mode)
    if not config["trainer"].get("enable_progress_bar", True):
        configured_callbacks = [
            callback for callback in configured_callbacks if not isinstance(callback, ProgressBar)
        ]
    return _create_trainer(
        config,
        callbacks=[*configured_callbacks, *callbacks],
        logger=_instantiate_group(config, "logger", save_dir=str(run_directory)) or False,
        default_root_dir=run_directory,
    )


def broadcast_from_global_zero[T](config: Config, value: T) -> T:
    """Initialise the process group, if the job has several ranks, and return rank 0's `value`."""
    if detect_launch_environment().launcher is None:
        return value
    strategy = _create_trainer(config, logger=False, enable_checkpointing=False).strategy
    strategy.setup_environment()
    if strategy.root_device.type == "cpu" and torch.cuda.is_available():
        logger.warning("Running %d ranks on the CPU, not on a GPU.", dist.get_world_size())
    return strategy.broadcast(value)


def _instantiate_group(config: Config, group: str, **arguments: Any) -> list[Any]:
    """Instantiate each node of `config[group]`. An entry that is already an object is not copied."""
    entries = {f"{group}.{name}": entry for name, entry in (config[group] or {}).items() if entry}
    return [
        entry
        if isinstance(entry, pl.Callback | pl.loggers.Logger)
        else instantiate_node(name, entry, **select_accepted_arguments(name, entry, **arguments))
        for name, entry in entries.items()
    ]


def _create_trainer(config: Config, **arguments: Any) -> pl.Trainer:
    settings = dict(config["trainer"])
    device_arguments = _get_device_arguments(config)
    plugins = settings.pop("plugins", None) or []
    plugins = plugins if isinstance(plugins, list) else [plugins]
    device_arguments["plugins"] += instantiate_node("trainer.plugins", plugins)
    return create_factory("trainer", settings)(**device_arguments, **arguments)


def _get_device_arguments(config: Config) -> dict[str, Any]:
    """Return the Trainer's accelerator, devices, strategy and precision. All ranks are already running."""
    settings = config["trainer"]
    environment = detect_launch_environment()
    accelerator = settings.get("accelerator", "auto")
    devices = settings.get("devices", 1)
    if environment.device_count and not isinstance(devices, list):
        devices = environment.device_count
    device_count = (
        len(devices) if isinstance(devices, list) else max(devices, 1) if type(devices) is int else 1
    )
    if accelerator == "auto":
        accelerator = "cuda" if torch.cuda.device_count() >= device_count else "cpu"
    if accelerator in ("cuda", "gpu") and not torch.accelerator.is_available():
        raise InputError(
            f"trainer.accelerator is {accelerator}, but a GPU is not available to torch here. "
            "Add trainer.accelerator=cpu to run without one."
        )

    strategy = config["strategy"]
    if isinstance(strategy, dict):
        strategy = instantiate_node("strategy", strategy)
    elif environment.launcher:
        strategy = "ddp"
    plugins: list[Any] = [_create_cluster_environment(environment)]
    precision = settings.get("precision")
    if precision in (16, "16", "16-mixed") and accelerator == "cpu":  # Lightning would substitute bfloat16.
        plugins.append(MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")))
        precision = None
    return {
        "accelerator": accelerator,
        "devices": device_count if accelerator == "cpu" else devices,
        "num_nodes": environment.node_count or settings.get("num_nodes", 1),
        "strategy": strategy,
        "precision": precision,
        "plugins": plugins,
    }


def _create_cluster_environment(environment: LaunchEnvironment) -> ClusterEnvironment:
    if environment.launcher != "slurm":
        return TorchElasticEnvironment() if environment.launcher == "torchrun" else LightningEnvironment()
    if "SLURM_NTASKS_PER_NODE" not in os.environ:
        raise InputError(
            f"Under srun, pass --ntasks-per-node={environment.device_count}, one task per device."
        )
    return SLURMEnvironment(auto_requeue=False)
