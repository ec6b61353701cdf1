"""Defaults for the batch size, the number of epochs and the validation schedule."""

import logging
from collections.abc import Sequence
from typing import Any

import lightning.pytorch as pl

from hierloss.core.level import Level
from hierloss.data import ClipData
from hierloss.data.plan import get_default_batch_size
from hierloss.training.config import Config
from hierloss.training.policy_selection import describe_steps

logger = logging.getLogger(__name__)

_DEFAULT_EPOCHS = 30
_MIN_VALIDATION_COUNT = 10


class EarlyValidation(pl.Callback):
    """Validate after epochs 1, 2, 4, ... below `interval`, and then every `interval` epochs.

    A model can overfit few labels within the first interval. The earlier validations make its nearly constant
    initial weights a candidate for the best checkpoint.
    """

    def __init__(self, interval: int) -> None:
        self.interval = interval

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:  # type: ignore[override]
        epoch_number = trainer.current_epoch + 1
        is_early = epoch_number < self.interval and epoch_number.bit_count() == 1
        trainer.check_val_every_n_epoch = 1 if is_early else self.interval


def resolve_training_defaults(config: Config, data: ClipData) -> Config:
    """Return `config` with its null training settings replaced by those of `data.plan` or the defaults."""
    loader = dict(config["loader"])
    trainer = dict(config["trainer"])
    checkpoint = dict(config["checkpoint"])
    if loader.get("batch_size") is None:
        loader["batch_size"] = data.plan.batch_size or get_default_batch_size(len(data.train))
    if loader.get("mix") is None:
        loader["mix"] = data.plan.mix
    if trainer.get("max_epochs") is None:
        has_max_steps = (trainer.get("max_steps") or -1) > 0
        trainer["max_epochs"] = -1 if has_max_steps else data.plan.epochs or _DEFAULT_EPOCHS
    epoch_interval = _get_validation_interval(trainer["max_epochs"])
    if trainer.get("check_val_every_n_epoch") is None:
        batch_interval = trainer.get("val_check_interval")
        if batch_interval is None:
            trainer["check_val_every_n_epoch"] = epoch_interval
        else:  # With None, Lightning counts an integer val_check_interval across epochs.
            trainer["check_val_every_n_epoch"] = 1 if type(batch_interval) is float else None
    if not any(value is not None for key, value in checkpoint.items() if key.startswith("every_n_")):
        checkpoint["every_n_epochs"] = epoch_interval
    return config | {"loader": loader, "trainer": trainer, "checkpoint": checkpoint}


def log_training_settings(config: Config, batch_count: int, levels: Sequence[Level]) -> None:
    """Log the epochs, batches and steps of a `config` from `resolve_training_defaults`."""
    epochs = config["trainer"]["max_epochs"]
    logger.info(
        "Training: %s of %d batches of %d clips. %s",
        f"{epochs} epochs" if epochs > 0 else "epochs",
        batch_count,
        config["loader"]["batch_size"],
        describe_steps(config, levels),
    )


def _get_validation_interval(epochs: int) -> int:
    """Return the epochs between validations: a divisor of `epochs`, so that the last epoch is validated."""
    if epochs <= _DEFAULT_EPOCHS:
        return 1
    return max(
        interval for interval in range(1, epochs // _MIN_VALIDATION_COUNT + 1) if epochs % interval == 0
    )
