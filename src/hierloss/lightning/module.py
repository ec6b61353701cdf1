"""A `LightningModule` that delegates training and inference to the engine."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from hierloss.core.clips import Clips, require_clips
from hierloss.core.level import is_positive_integer
from hierloss.diagnosis import check_model
from hierloss.engine import Engine, EngineConfig, EvaluationResult
from hierloss.engine.config import copy_init_signature, declare_option
from hierloss.engine.update import gloo
from hierloss.errors import InputError, NonFiniteError
from hierloss.lightning import checkpoint_file, internals, lr_search
from hierloss.lightning.checkpoints import Checkpoints
from hierloss.lightning.distributed import all_gather_object
from hierloss.lightning.evaluation import EvaluationEpoch
from hierloss.lightning.loader_sharding import install_loader_sharding
from hierloss.lightning.loss_log import LossLogger
from hierloss.lightning.step_hooks import register_step_hooks
from hierloss.lightning.trainer_validation import validate_trainer


@dataclass(eq=False, kw_only=True)
class ModuleConfig(EngineConfig):
    """The arguments of `HierLossModule`."""

    monitor: str = "val/loss"
    compare_gradients_every: int | None = declare_option(
        None, is_positive_integer, "a positive integer or None"
    )


class HierLossModule(pl.LightningModule):
    """Lightning module that trains `model` on labels at several timescales.

    It accepts the arguments of `hierloss.Loop`, and uses the gradient scaler of the Trainer's precision
    plugin. `global_step` counts batches. The logged keys are `train/<level>/loss` and, for the stages `val`
    and `test`, `<stage>/<level>/loss`, `<stage>/<level>/<metric>` and the weighted sum `<stage>/loss`.

    Args:
        monitor: The validation metric that is passed to a `ReduceLROnPlateau` scheduler.
        compare_gradients_every: The interval, in batches, at which to log the norms and cosine similarities
            of the levels' gradients.

    Example:
        ```python
        module = HierLossModule(model, partial(AdamW, lr=1e-3), levels, policy="snapshot")
        Trainer(devices=2, strategy="ddp").fit(module, loader)
        ```
    """

    @copy_init_signature(ModuleConfig)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.automatic_optimization = False
        config = ModuleConfig(*args, **kwargs)
        check_model(config.model)  # Before `Engine`, which reports an unregistered layer with a vaguer error.
        self.engine = Engine(config)
        self.model = self.engine.model
        self.levels = self.engine.levels
        check_model(self.levels)
        if self.engine.teacher is not None:  # The engine switches the teacher to eval mode for each call.
            self.teacher = self.engine.teacher.train()
        self.monitor = config.monitor
        self.compare_gradients_every = config.compare_gradients_every
        self.has_optimizer_instance = isinstance(config.optimizer, Optimizer)
        self.checkpoint_requested = True  # With several ranks, whether any polled True in the last batch.
        self._loss_logger = LossLogger()
        self._evaluation: EvaluationEpoch | None = None
        self._step_hooks: list[RemovableHandle] = []
        self._pending_state: dict[str, Any] | None = None  # Restored once the optimizers exist.
        self._optimizers_configured = False  # Reset by each call of the Trainer.
        self._initial_non_finite_keys = checkpoint_file.find_non_finite_keys(self.state_dict())

    @torch.inference_mode(False)  # See `_evaluate_batch`.
    def forward(self, batch: Clips, *, frames: bool = False) -> dict[str, Tensor]:
        """Return each level's predictions, or its per-frame values before pooling if `frames` is true."""
        return self.engine.predict(batch, frames=frames)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Clips:
        batch = require_clips(batch)
        return batch if batch.device == device else batch.to(device, non_blocking=device.type == "cuda")

    # Setup

    def configure_callbacks(self) -> list[pl.Callback]:
        # This is the only hook that precedes Lightning's validation, whose errors assume one step per batch.
        validate_trainer(self.trainer)
        install_loader_sharding(self.trainer)
        if self.trainer.world_size > 1:
            gloo.register_exit_delay()
        checkpoint_file.install_verified_loading(self.trainer)
        self._pending_state = None
        self._optimizers_configured = False
        return []

    def configure_optimizers(self) -> Any:
        self.engine.setup(scaler=getattr(self.trainer.precision_plugin, "scaler", None))
        for optimizer in self.engine.optimizers:
            _clone_shared_state(optimizer)
        lr_search.validate_optimizer_count(self.trainer, self.engine)
        self._optimizers_configured = True
        return list(self.engine.optimizers), list(self.engine.schedulers)

    def on_fit_start(self) -> None:
        # DDP has broadcast the initial weights, so remove its wrapper. The engine reduces the gradients, and
        # the wrapper's buffer broadcast deadlocks if ranks have unequal numbers of validation batches.
        self.trainer.strategy.model = self
        if self._pending_state is not None:
            self._restore_progress(self._pending_state)
            self._pending_state = None
        self._remove_step_hooks()  # `on_fit_end` is not called if a previous `fit` raised.
        self._step_hooks = register_step_hooks(self, self.engine)

    def on_fit_end(self) -> None:
        self._remove_step_hooks()

    def _remove_step_hooks(self) -> None:
        while self._step_hooks:
            self._step_hooks.pop().remove()

    # Training

    def on_train_start(self) -> None:
        if self.engine.state.optimizer_set.plateau_schedulers and not self.trainer.enable_validation:
            raise InputError(f"The scheduler requires monitor={self.monitor!r}, but fit has no validation.")

    def on_train_epoch_start(self) -> None:
        self._loss_logger = LossLogger()

    def training_step(self, batch: Clips, batch_idx: int) -> dict[str, Tensor]:
        trainer = self.trainer
        engine = self.engine
        if lr_search.is_searching(trainer, engine):
            self._increment_global_step()
            return lr_search.run_search_step(trainer, engine, batch)
        if self.compare_gradients_every and trainer.global_step % self.compare_gradients_every == 0:
            self._loss_logger.log_statistics(engine.compare_gradients(batch), trainer)
        poll = self._poll_checkpoint_request if trainer.world_size > 1 else None
        losses, self.checkpoint_requested = engine.train_batch(batch, poll)
        if trainer.is_last_batch:
            engine.flush()
        self._increment_global_step()
        self._loss_logger.log_losses(losses, trainer)
        return losses

    def _poll_checkpoint_request(self) -> bool:
        """Return whether a `Checkpoints` callback on this rank needs to save."""
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        return any(
            [callback.is_save_requested() for callback in callbacks if isinstance(callback, Checkpoints)]
        )

    def _increment_global_step(self) -> None:
        """Call `LightningOptimizer.step` as a no-op, because `global_step` counts those calls."""
        strategy = self.trainer.strategy
        wrappers = self.optimizers()
        strategy.optimizer_step = lambda *_, **__: None  # type: ignore[method-assign]
        try:
            (wrappers[0] if isinstance(wrappers, list) else wrappers).step()
        finally:
            del strategy.optimizer_step

    def on_train_epoch_end(self) -> None:
        self._log_epoch(self.compute_epoch_metrics())
        is_dry_run = self.trainer.fast_dev_run or lr_search.is_searching(self.trainer, self.engine)  # type: ignore[attr-defined]
        if self.trainer.is_last_batch and not is_dry_run:
            for level in self.engine.levels:
                if level.name not in self._loss_logger.batch_counts and level.weight:
                    warnings.warn(f"Level {level.name!r} had no label in an entire epoch.", stacklevel=1)

    def compute_epoch_metrics(self) -> dict[str, Tensor]:
        """Return the epoch's mean losses and gradient statistics, and the non-constant level weights."""
        values = self._loss_logger.compute_means()
        batch_count = self.engine.batches_done
        for level in self.engine.state.levels:
            if level.learns_weight:
                values[f"train/{level.name}/weight"] = level.log_variance.detach().neg().exp()
            elif callable(level.weight) and batch_count:
                values[f"train/{level.name}/weight"] = torch.tensor(level.get_weight(batch_count - 1))
        return {name: value.to(self.device) for name, value in values.items()}

    # Validation, test and prediction

    def on_validation_epoch_start(self) -> None:
        self._evaluation = EvaluationEpoch(self.levels, self.trainer)

    def validation_step(self, batch: Clips, batch_idx: int, dataloader_idx: int = 0) -> None:
        assert self._evaluation is not None
        self._evaluation.update(self._evaluate_batch(batch), dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        assert self._evaluation is not None
        metrics = self._evaluation.compute()
        self._evaluation = None
        self._log_epoch(metrics)
        is_fitting = self.trainer.state.fn == "fit" and not self.trainer.sanity_checking
        if is_fitting and self.engine.state.optimizer_set.plateau_schedulers:
            if self.monitor not in metrics:
                raise InputError(f"monitor must be one of {', '.join(metrics)}; got {self.monitor!r}.")
            self.engine.step_schedulers(metrics[self.monitor])

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batch: Clips, batch_idx: int = 0, dataloader_idx: int = 0) -> dict[str, Tensor]:
        if len(batch):
            return self(batch)
        self._evaluate_batch(batch)  # A rank with an empty batch must still join FSDP2's collectives.
        return {}

    # Tensors that a model caches in inference mode, such as FSDP2's gathered weights, cannot be trained.
    @torch.inference_mode(False)
    def _evaluate_batch(self, batch: Clips) -> dict[str, EvaluationResult]:
        return self.engine.evaluate(batch)

    def _log_epoch(self, values: Mapping[str, Tensor]) -> None:
        # `values` is equal on all ranks. `sync_dist` only suppresses Lightning's warning.
        self.log_dict(values, batch_size=1, sync_dist=True, add_dataloader_idx=False)

    # Checkpoints. Lightning saves and restores the weights, optimizers, schedulers and gradient scaler.

    @internals.restricted_classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: checkpoint_file.CheckpointSource,
        map_location: Any = None,
        hparams_file: Any = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **arguments: Any,
    ) -> Self:
        """Verify `checkpoint_path`, then build the module from `arguments` and load its weights.

        The parameters are those of `LightningModule.load_from_checkpoint`. Arbitrary objects are unpickled
        only with `weights_only=False`.

        Raises:
            InputError: The checkpoint is truncated, corrupt or not from hierloss.
        """
        with checkpoint_file.open_checkpoint(checkpoint_path) as file:
            # Lightning accepts a file but not a loaded checkpoint, so it deserializes `file` again.
            checkpoint_file.load_verified(file, str(checkpoint_path), weights_only)
            return super().load_from_checkpoint(
                file, map_location, hparams_file, strict, weights_only is not False, **arguments
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        non_finite_keys = checkpoint_file.find_non_finite_keys(checkpoint["state_dict"])
        if diverged_keys := non_finite_keys - self._initial_non_finite_keys:
            raise NonFiniteError(f"{min(diverged_keys)} is no longer finite, so no checkpoint was written.")
        progress = self.engine.state.get_progress(dict(self.named_parameters()))
        rng_states = [state for states in all_gather_object(progress["random"]) for state in states.values()]
        checkpoint["hierloss"] = progress | {"random": rng_states, "losses": self._loss_logger.state_dict()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint_file.validate_format(checkpoint, "The checkpoint")
        if self._optimizers_configured:  # A Tuner is restoring the state from before its search.
            self._restore_progress(checkpoint["hierloss"])
        else:
            self._pending_state = checkpoint["hierloss"]

    def _restore_progress(self, state: Mapping[str, Any]) -> None:
        self.engine.state.load_progress(state, dict(self.named_parameters()))
        self._loss_logger.load_state_dict(state["losses"])


def _clone_shared_state(optimizer: Optimizer) -> None:
    """Clone the state that `ddp_spawn` put in shared memory, where every rank would update it in place."""
    for state in optimizer.state.values():
        for key, value in state.items():
            if isinstance(value, Tensor) and value.is_shared():
                state[key] = value.clone()
