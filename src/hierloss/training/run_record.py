"""The `run` entry of a checkpoint, and the checks that a checkpoint is compatible with a run."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from torch import nn

from hierloss.data import ClipData
from hierloss.errors import InputError
from hierloss.lightning import read_checkpoint
from hierloss.results.table_export import write_table
from hierloss.training.config import Config, can_change_on_resume, check_configs_match, save_config
from hierloss.training.in_memory import replace_objects
from hierloss.training.migration import migrate_run
from hierloss.training.run_directory import RunFile
from hierloss.training.split_check import check_fingerprint, check_split_file, fingerprint_split


class RunRecord(pl.Callback):
    """Add the config, the data's fitted state and split, and per-epoch metrics to each checkpoint.

    Args:
        data: The data of this run.
        configs_by_directory: The config of each enclosing directory, with the run directory last. They are
            written when training starts, so that a rejected resume modifies no file.
    """

    def __init__(self, data: ClipData, configs_by_directory: Mapping[Path, Config]) -> None:
        self.configs_by_directory = configs_by_directory
        self.run_directory, self.config = list(configs_by_directory.items())[-1]
        self.clip_data = data
        self.split_fingerprint = fingerprint_split(data)
        self.data = {
            "state": data.state_dict(),
            "frame_shape": data.frame_shape,
            "outputs": data.outputs,
            "train_clips": len(data.train),
        }
        self.history: list[dict[str, float]] = []

    def check_checkpoint(self, path: Path, module: nn.Module, max_epochs: int | None) -> None:
        """Raise `InputError` unless this run can resume from the checkpoint at `path`."""
        checkpoint = read_run_checkpoint(path)
        saved = checkpoint["run"]
        check_configs_match(self.config, saved["config"], str(path))
        ignored_keys = {key for key in self.config["data"] if can_change_on_resume(f"data.{key}")}
        for key, value in self.data.items():
            if not is_same_state(value, saved["data"][key], ignored_keys):
                raise InputError(f"The data has changed since {path} was saved: its {key} differs.")
        if "split" in saved:
            check_fingerprint(self.split_fingerprint, saved["split"], path)
        else:
            check_split_file(self.clip_data, self.run_directory, path)
        check_weights(module, checkpoint["state_dict"], path)
        if max_epochs is not None and 0 <= max_epochs <= checkpoint["epoch"]:
            epoch_count = checkpoint["epoch"] + 1
            raise InputError(
                f"trainer.max_epochs must be at least the {epoch_count} already begun, got {max_epochs}"
            )

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.is_global_zero:
            for directory, config in self.configs_by_directory.items():
                save_config(config, directory)

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.write_split(trainer)

    def write_split(self, trainer: pl.Trainer) -> None:
        """Write `splits.csv` once a checkpoint exists, so that an earlier failure leaves no result files."""
        path = self.run_directory / RunFile.SPLITS
        if (
            not trainer.is_global_zero
            or path.exists()
            or not any(self.run_directory.glob(RunFile.CHECKPOINTS))
        ):
            return
        if (table := self.clip_data.split_table()) is not None:
            write_table(path, table)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._update_history(
                trainer,
                {key: value for key, value in trainer.callback_metrics.items() if key.startswith("val/")},
            )

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        self._update_history(trainer, pl_module.compute_epoch_metrics())

    def _update_history(self, trainer: pl.Trainer, values: Mapping[str, torch.Tensor]) -> None:
        if not self.history or self.history[-1]["epoch"] != trainer.current_epoch:
            self.history.append({"epoch": trainer.current_epoch})
        self.history[-1] |= {
            "step": trainer.global_step,
            **{key: float(value) for key, value in values.items()},
        }

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict
    ) -> None:
        checkpoint["run"] = {
            "config": replace_objects(self.config),
            "data": self.data,
            "split": self.split_fingerprint,
            "history": self.history,
        }

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict
    ) -> None:
        self.history = checkpoint["run"]["history"]


def read_run_checkpoint(path: Path) -> dict[str, Any]:
    checkpoint = read_checkpoint(path)
    if "run" not in checkpoint:
        raise InputError(
            f"{path} was not saved by hierloss-train, so it has no config to build a model from."
        )
    return checkpoint | {"run": migrate_run(checkpoint["run"])}


def check_weights(module: nn.Module, saved: Mapping[str, Any], path: Path) -> None:
    """Raise `InputError` unless `saved` has exactly the module's tensors, in their shapes."""
    current = module.state_dict()
    for name in {**current, **saved}:
        shape, saved_shape = (
            list(getattr(state[name], "shape", ())) if name in state else "absent"
            for state in (current, saved)
        )
        if shape != saved_shape:
            raise InputError(
                f"The model does not match {path}: {name} is {saved_shape} there and {shape} in the model."
            )


def is_same_state(first: Any, second: Any, ignored_keys: set[str]) -> bool:
    """Return whether two nested structures of primitives and tensors are equal up to rounding.

    Mapping entries in `ignored_keys` are not compared.
    """
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        keys = first.keys() - ignored_keys
        return keys == second.keys() - ignored_keys and all(
            is_same_state(first[key], second[key], ignored_keys) for key in keys
        )
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(
            map(partial(is_same_state, ignored_keys=ignored_keys), first, second)
        )
    if isinstance(first, float | torch.Tensor) and isinstance(second, float | torch.Tensor):
        actual, expected = (torch.as_tensor(value, dtype=torch.float64) for value in (first, second))
        return actual.shape == expected.shape and torch.allclose(
            actual, expected, rtol=1e-6, atol=1e-9, equal_nan=True
        )
    return bool(first == second)
