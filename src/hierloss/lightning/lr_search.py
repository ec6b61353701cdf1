"""Support for Lightning's `Tuner.lr_find` under manual optimization."""

import warnings
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import LearningRateFinder

from hierloss.core.clips import Clips
from hierloss.engine import Engine
from hierloss.errors import InputError, NonFiniteError


def validate_optimizer_count(trainer: Any, engine: Engine) -> None:
    """Raise `InputError` if `trainer` has a `LearningRateFinder` and `engine` has several optimizers."""
    count = len(engine.optimizers)
    if count > 1 and any(isinstance(callback, LearningRateFinder) for callback in trainer.callbacks):
        raise InputError(
            f"lr_find requires one optimizer, but the factory created {count}, one per timescale. "
            "For the search, pass an optimizer instance or use policy='joint'."
        )


def is_searching(trainer: pl.Trainer, engine: Engine) -> bool:
    """Return whether `lr_find` is running, which replaces the engine's schedulers in `trainer`."""
    return any(config.scheduler not in engine.schedulers for config in trainer.lr_scheduler_configs)


def run_search_step(trainer: Any, engine: Engine, batch: Clips) -> dict[str, Any]:
    """Train on `batch` and increase the learning rate. Stop the search if training diverges.

    Returns:
        The weighted sum of the losses as `loss`, or an empty dict if there is no finite loss.
    """
    levels: Any = engine.levels
    weights = {level.name: level.get_weight(engine.batches_done) for level in levels}
    try:
        losses = engine.step(batch)
    except NonFiniteError:
        trainer.should_stop = True
        losses = {}
    with warnings.catch_warnings():  # No optimizer step occurs during accumulation or without labels.
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        trainer.lr_scheduler_configs[0].scheduler.step()
    return {"loss": sum(weights[name] * loss for name, loss in losses.items())} if losses else {}
