"""All access to Lightning's private attributes. Each use has a fallback in case the attribute is renamed."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import model_helpers

if TYPE_CHECKING:
    from builtins import classmethod as restricted_classmethod
else:
    #: A `classmethod` that raises `TypeError` when it is called on an instance.
    restricted_classmethod = getattr(model_helpers, "_restricted_classmethod", classmethod)

#: The private attribute for each constructor argument that `validate_trainer` reads.
_ARGUMENT_ATTRIBUTES = {
    "sync_batchnorm": "_layer_sync",
    "ddp_options": "_ddp_kwargs",
    "ddp_comm_hook": "_ddp_comm_hook",
    "model_averaging_period": "_model_averaging_period",
    "train_time_interval": "_train_time_interval",
}


def get_constructor_argument(instance: object, name: str) -> Any:
    """Return the argument `name` of a strategy or callback, or `None` if its attribute does not exist."""
    return getattr(instance, _ARGUMENT_ATTRIBUTES[name], None)


def disable_signal_handlers(trainer: pl.Trainer) -> bool:
    """Prevent `trainer` from installing its SIGTERM handler, which can deadlock a distributed run.

    Returns:
        Whether this succeeded. If not, `Checkpoints` overrides the handler in `on_train_start`.
    """
    connector: Any = getattr(trainer, "_signal_connector", None)
    if not hasattr(connector, "register_signal_handlers"):
        return False
    connector.register_signal_handlers = _do_nothing
    return True


def _do_nothing() -> None:
    """Replace a method with a no-op. Unlike a lambda, this can be pickled for `ddp_spawn`."""


def register_loader_transform(trainer: pl.Trainer, transform: Callable[[Any], Any]) -> None:
    """Apply `transform` to each loader before Lightning injects a distributed sampler.

    Lightning has no public hook at that stage.
    """
    connector: Any = getattr(trainer, "_data_connector", None)
    if hasattr(connector, "_prepare_dataloader"):
        connector._prepare_dataloader = partial(_prepare_loader, connector, transform)
    else:
        warnings.warn("In a distributed run, pass sampler, not batch_sampler, to DataLoader.", stacklevel=1)


def _prepare_loader(
    connector: Any, transform: Callable[[Any], Any], loader: Any, *args: Any, **kwargs: Any
) -> Any:
    return type(connector)._prepare_dataloader(connector, transform(loader), *args, **kwargs)


def is_sampler_wrapper(sampler: Any) -> bool:
    """Return whether `sampler` is Lightning's wrapper, whose `dataset` lists the user's sampled indices."""
    return all(type(instance).__module__.startswith("lightning.") for instance in (sampler, sampler.dataset))


def normalize_loop_progress(checkpoint: dict[str, Any], trainer: pl.Trainer) -> None:
    """Set the fit loop's counters in `checkpoint` to a batch boundary or an epoch boundary.

    Lightning saves partially incremented counters and infers the remaining work on load. If `max_steps` or a
    timer interrupted an epoch, it then counts that epoch twice.
    """
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    if not {"epoch_progress", "epoch_loop.batch_progress", "epoch_loop.state_dict"} <= loop.keys():
        return
    epochs = loop["epoch_progress"]
    started = epochs["current"]["started"]
    completed = started if trainer.is_last_batch else started - 1
    for scope in ("total", "current"):
        epochs[scope] = {"ready": started, "started": started, "processed": completed, "completed": completed}
    batches = loop["epoch_loop.batch_progress"]
    total_batch_count = batches["total"]["processed"]
    epoch_batch_count = 0 if trainer.is_last_batch else batches["current"]["processed"]
    batches["total"] = dict.fromkeys(batches["total"], total_batch_count)
    batches["current"] = dict.fromkeys(batches["current"], epoch_batch_count)
    batches["is_last_batch"] = False
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = total_batch_count
