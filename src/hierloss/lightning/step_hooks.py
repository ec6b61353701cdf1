"""Dispatch of `on_before_optimizer_step` for the engine's optimizer steps, which bypass Lightning."""

from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from hierloss.engine import Engine

_HOOK_NAME = "on_before_optimizer_step"


def register_step_hooks(module: pl.LightningModule, engine: Engine) -> list[RemovableHandle]:
    """Call `on_before_optimizer_step` before each optimizer step of `engine`, except for replayed steps.

    No hook is registered unless `module` or a callback overrides that method.
    """
    trainer: Any = module.trainer
    callbacks = [callback for callback in trainer.callbacks if is_overridden(_HOOK_NAME, callback)]
    if not (callbacks or is_overridden(_HOOK_NAME, module)):
        return []

    def dispatch_hook(optimizer: Optimizer, *_: Any) -> None:
        if not engine.state.is_replaying:
            for callback in callbacks:
                callback.on_before_optimizer_step(trainer, module, optimizer)
            module.on_before_optimizer_step(optimizer)

    return [optimizer.register_step_pre_hook(dispatch_hook) for optimizer in engine.optimizers]
