"""Logging of training losses without `LightningModule.log`, whose overhead exceeds a small batch's cost."""

from collections.abc import Mapping

import lightning.pytorch as pl
import torch
from torch import Tensor


class LossLogger:
    """Sends each batch's losses to callbacks, loggers and the progress bar, and accumulates epoch means.

    A loss is copied to the host only every `Trainer.log_every_n_steps` batches.
    """

    def __init__(self) -> None:
        self.loss_sums: dict[str, Tensor] = {}
        self.batch_counts: dict[str, int] = {}
        self.statistics: dict[str, list[float]] = {}

    def log_losses(self, losses: Mapping[str, Tensor], trainer: pl.Trainer) -> None:
        """Log `losses`, keyed by level name. Call this after `global_step` is incremented."""
        callback_metrics = trainer.callback_metrics
        for name, loss in losses.items():
            callback_metrics[f"train/{name}/loss"] = loss
            if name in self.loss_sums:
                self.loss_sums[name] = self.loss_sums[name] + loss
                self.batch_counts[name] += 1
            else:
                self.loss_sums[name] = loss.to(torch.promote_types(loss.dtype, torch.float32))
                self.batch_counts[name] = 1
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        step = trainer.global_step
        if interval and losses and step % interval == 0:
            values = {f"train/{name}/loss_step": float(loss) for name, loss in losses.items()}
            trainer.logged_metrics.update(zip(values, losses.values(), strict=True))
            trainer.progress_bar_metrics.update(zip(losses, values.values(), strict=True))
            for logger in trainer.loggers:
                logger.log_metrics({**values, "epoch": trainer.current_epoch}, step=step - 1)

    def log_statistics(self, statistics: Mapping[str, float], trainer: pl.Trainer) -> None:
        """Log `statistics`, such as gradient norms. Call this before `global_step` is incremented."""
        for name, value in statistics.items():
            self.statistics.setdefault(name, []).append(value)
        values = {f"train/{name}_step": value for name, value in statistics.items()}
        for logger in trainer.loggers:
            logger.log_metrics(values, trainer.global_step)

    def compute_means(self) -> dict[str, Tensor]:
        """Return the mean of each loss and statistic by its logging key."""
        means = {}
        for name, loss_sum in self.loss_sums.items():
            means[f"train/{name}/loss"] = loss_sum / self.batch_counts[name]
        for name, values in self.statistics.items():
            means[f"train/{name}"] = torch.tensor(values).mean()
        return means

    def state_dict(self) -> dict[str, dict]:
        return {
            "sums": {name: loss_sum.cpu() for name, loss_sum in self.loss_sums.items()},
            "batches": dict(self.batch_counts),
            "noted": {name: list(values) for name, values in self.statistics.items()},
        }

    def load_state_dict(self, state: Mapping[str, dict]) -> None:
        self.loss_sums = dict(state["sums"])
        self.batch_counts = dict(state["batches"])
        self.statistics = {name: list(values) for name, values in state.get("noted", {}).items()}
