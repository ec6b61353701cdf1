"""A callback that writes `last.ckpt` and `best.ckpt`, and saves on SIGTERM and SIGINT."""

from __future__ import annotations

import math
import signal
import sys
import time
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from hierloss.errors import InputError
from hierloss.lightning import internals
from hierloss.lightning.checkpoint_file import AtomicCheckpointIO, install_verified_loading
from hierloss.system.stop_request import StopRequest


class Checkpoints(Checkpoint):
    """Callback that writes `last.ckpt` and `best.ckpt` atomically between batches, for exact resumption.

    `last.ckpt` is also written when training ends. On SIGTERM or SIGINT every rank completes its batch,
    `last.ckpt` is written, and the process exits with status 128 plus the signal number.

    Args:
        directory: The output directory. It must not contain the checkpoints of another run.
        monitor: The validation metric that selects `best.ckpt`. Before the first validation, `best.ckpt`
            equals `last.ckpt`.
        mode: "min" if lower values of `monitor` are better, otherwise "max".
        every_n_epochs: The interval between writes of `last.ckpt`, in epochs.
        every_n_batches: The interval between writes of `last.ckpt`, in batches.
        every_n_seconds: The interval between writes of `last.ckpt`, in seconds.
    """

    def __init__(
        self,
        directory: str | Path,
        *,
        monitor: str = "val/loss",
        mode: str = "min",
        every_n_epochs: int | None = 1,
        every_n_batches: int | None = None,
        every_n_seconds: float | None = None,
    ) -> None:
        if mode not in ("min", "max"):
            raise InputError(f"mode must be 'min' or 'max', got {mode!r}")
        if "://" in str(directory):
            raise InputError(f"The checkpoint directory must be on a mounted file system, got {directory}")
        intervals = {"epochs": every_n_epochs, "batches": every_n_batches, "seconds": every_n_seconds}
        for unit, interval in intervals.items():
            if interval is not None and not (isinstance(interval, int | float) and interval > 0):
                raise InputError(f"every_n_{unit} must be a positive number or None, got {interval!r}")
        directory = Path(directory).absolute()
        self.last_model_path = str(directory / "last.ckpt")
        self.best_model_path = str(directory / "best.ckpt")
        self.monitor = monitor
        self.mode = mode
        self.every_n_epochs = every_n_epochs
        self.every_n_batches = every_n_batches
        self.every_n_seconds = every_n_seconds
        self.best_model_score: float | None = None
        self._stop_request = StopRequest()
        self._save_pending = False
        self._stopped_early = False
        self._is_saving = False
        self._lightning_handlers_disabled = False
        self._last_save_time = 0.0
        self._loaded_step = 0

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_model_score, "stopped_early": self._stopped_early}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_model_score = state_dict["best_score"]
        self._stopped_early = state_dict["stopped_early"]

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        install_verified_loading(trainer)
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        self._loaded_step = 0
        self._lightning_handlers_disabled = internals.disable_signal_handlers(trainer)
        if stage == "fit" and self._lightning_handlers_disabled:
            self._stop_request.install_handlers()

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # `trainer.ckpt_path` does not identify a resumed run, because a Tuner also sets it.
        is_new_run = not (self._loaded_step or trainer.global_step)
        if trainer.strategy.broadcast(is_new_run and Path(self.last_model_path).exists()):
            raise InputError(
                f"{self.last_model_path} is from an earlier run. Pass it as ckpt_path to resume, "
                "or use another directory."
            )
        if not trainer.strategy.broadcast(Path(self.best_model_path).exists()):
            self.best_model_score = None  # A stale score would prevent `best.ckpt` from being rewritten.
        trainer.should_stop |= self._stopped_early
        self._last_save_time = time.monotonic()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self._lightning_handlers_disabled:  # Override the handlers that Lightning has now installed.
            self._stop_request.install_handlers()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self._lightning_handlers_disabled:
            self._stop_request.close()

    def is_save_requested(self) -> bool:
        """Return whether this rank has received a stop signal, or its save interval has elapsed."""
        return any(self._poll_save_triggers())

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self.every_n_batches and trainer.global_step % self.every_n_batches == 0:
            self._save_pending = True
        # `HierLossModule` has polled all ranks in the batch's last all-reduce, which saves a collective here.
        is_requested = self._save_pending or getattr(pl_module, "checkpoint_requested", True)
        if trainer.world_size > 1 and not is_requested:
            return
        # Defer the save until after validation and the epoch-end hooks, which a resumed run would skip.
        if not trainer.is_last_batch and not _is_validation_due(trainer, batch_idx):
            self._save_if_requested(trainer)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        if self.monitor not in trainer.callback_metrics:
            available = ", ".join(key for key in trainer.callback_metrics if key.startswith("val")) or "none"
            raise InputError(f"monitor must be a validation metric ({available}), got {self.monitor!r}")
        score = float(trainer.callback_metrics[self.monitor])
        if math.isfinite(score) and self._is_improvement(score):
            self.best_model_score = score
            self._save_checkpoint(trainer, self.best_model_path)
        if not trainer.is_last_batch:
            self._save_if_requested(trainer)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        epoch_count = trainer.current_epoch + 1
        is_last_epoch = (
            trainer.should_stop
            or epoch_count == trainer.max_epochs
            or trainer.global_step == trainer.max_steps
        )
        if is_last_epoch or (self.every_n_epochs and epoch_count % self.every_n_epochs == 0):
            self._save_pending = True
        self._save_if_requested(trainer)

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._is_saving:
            internals.normalize_loop_progress(checkpoint, trainer)

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._loaded_step = checkpoint["global_step"]

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._stop_request.close()

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._stop_request.close()
        if stage == "fit" and self._stop_request.signal_number:  # The signal arrived after the final save.
            raise SystemExit(128 + self._stop_request.signal_number)

    def _is_improvement(self, score: float) -> bool:
        if self.best_model_score is None:
            return True
        return score < self.best_model_score if self.mode == "min" else score > self.best_model_score

    def _poll_save_triggers(self) -> tuple[int, bool]:
        """Return the signal number that this rank received (or 0), and whether `every_n_seconds` elapsed."""
        elapsed_seconds = time.monotonic() - self._last_save_time
        interval_elapsed = self.every_n_seconds is not None and elapsed_seconds >= self.every_n_seconds
        return self._stop_request.signal_number, interval_elapsed

    def _save_if_requested(self, trainer: pl.Trainer) -> None:
        """Write `last.ckpt` if any rank requests it, and exit if any rank received a signal."""
        signal_number, interval_elapsed = self._poll_save_triggers()
        if trainer.world_size > 1:
            triggers = torch.tensor([signal_number, interval_elapsed], device=trainer.strategy.root_device)
            torch.distributed.all_reduce(triggers, torch.distributed.ReduceOp.MAX)
            signal_number, interval_elapsed = triggers.tolist()
        if not (signal_number or interval_elapsed or self._save_pending):
            return
        reasons = {callback.stopping_reason.name for callback in trainer.early_stopping_callbacks}
        self._stopped_early = trainer.should_stop and bool(reasons - {"NOT_STOPPED"})
        if self.best_model_score is None:
            self._save_checkpoint(trainer, self.best_model_path)
        self._save_checkpoint(trainer, self.last_model_path)
        self._save_pending = False
        self._last_save_time = time.monotonic()
        if signal_number:
            if trainer.is_global_zero:
                message = f"stopped after {trainer.global_step} batches, saved {self.last_model_path}"
                print(f"\n{signal.Signals(signal_number).name}: {message}", file=sys.stderr, flush=True)
            raise SystemExit(128 + signal_number)

    def _save_checkpoint(self, trainer: pl.Trainer, path: str) -> None:
        self._is_saving = True
        try:
            trainer.save_checkpoint(path, weights_only=False)
        finally:
            self._is_saving = False


def _is_validation_due(trainer: pl.Trainer, batch_idx: int) -> bool:
    """Return whether `val_check_interval` schedules a validation directly after batch `batch_idx`."""
    batch_interval = trainer.val_check_batch
    epoch_interval = trainer.check_val_every_n_epoch
    if not (trainer.enable_validation and batch_interval):
        return False
    if epoch_interval is None:
        return trainer.global_step % batch_interval == 0
    return (trainer.current_epoch + 1) % epoch_interval == 0 and (batch_idx + 1) % batch_interval == 0
