"""Validation of the Trainer settings that are incompatible with several optimizer steps per batch."""

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint, StochasticWeightAveraging
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    SingleDeviceStrategy,
    SingleDeviceXLAStrategy,
    Strategy,
)

from hierloss.errors import InputError
from hierloss.lightning.internals import get_constructor_argument

_CHECKPOINT_ADVICE = (
    "Use hierloss.lightning.Checkpoints, which saves between batches, at a time interval and on a signal."
)


def validate_trainer(trainer: pl.Trainer) -> None:
    """Raise `InputError` for the first setting of `trainer` that `HierLossModule` does not support."""
    strategy = trainer.strategy
    is_supported = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
    if not is_supported or isinstance(strategy, DeepSpeedStrategy | SingleDeviceXLAStrategy):
        raise InputError(
            "strategy must be 'auto', 'ddp', 'ddp_spawn', another DDPStrategy or "
            f"hierloss.lightning.FSDP2Strategy, got {type(strategy).__name__}."
        )
    if trainer.state.fn != "fit":
        return
    if trainer.gradient_clip_val:
        raise InputError(
            f"gradient_clip_val={trainer.gradient_clip_val} does not apply to the optimizer steps within a "
            "batch. Set max_grad_norm instead."
        )
    if trainer.accumulate_grad_batches != 1:
        raise InputError(
            f"accumulate_grad_batches={trainer.accumulate_grad_batches} assumes one step per batch. "
            "Set accumulate instead, with policy='joint'."
        )
    _validate_ddp_options(strategy)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        _validate_callback(callback)


def _validate_ddp_options(strategy: Strategy) -> None:
    if get_constructor_argument(strategy, "sync_batchnorm"):
        raise InputError(
            "sync_batchnorm=True deadlocks if a rank has no frames in a step. "
            "Use plain BatchNorm, whose statistics hierloss synchronizes, or GroupNorm."
        )
    if (get_constructor_argument(strategy, "ddp_options") or {}).get("static_graph"):
        raise InputError(
            "static_graph=True requires the same autograd graph in every step, but the graph depends on the "
            "level. Remove static_graph."
        )
    for name in ("ddp_comm_hook", "model_averaging_period"):
        if get_constructor_argument(strategy, name):
            raise InputError(f"{name} would be ignored, because hierloss reduces the gradients. Remove it.")


def _validate_callback(callback: pl.Callback) -> None:
    if isinstance(callback, ModelCheckpoint):
        if get_constructor_argument(callback, "train_time_interval") is not None:
            raise InputError(
                "ModelCheckpoint(train_time_interval=...) never saves under manual optimization. "
                + _CHECKPOINT_ADVICE
            )
        saves_on_exception = callback.save_on_exception
    else:
        saves_on_exception = isinstance(callback, OnExceptionCheckpoint)
    if saves_on_exception:
        raise InputError(
            f"On an exception, {type(callback).__name__} would save weights from the middle of a clip. "
            + _CHECKPOINT_ADVICE
        )
    if isinstance(callback, StochasticWeightAveraging):
        raise InputError(
            "The scheduler of StochasticWeightAveraging would never be stepped. Use WeightAveraging instead."
        )
