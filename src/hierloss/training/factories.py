"""Build the data, the model and the LightningModule that a config describes."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hierloss.core.level import Level
from hierloss.data import ClipData, Noise
from hierloss.data.options import check_count
from hierloss.data.plan import RunContext
from hierloss.data.splits import SplitData
from hierloss.errors import InputError
from hierloss.lightning import HierLossModule
from hierloss.models.penalties import with_penalties
from hierloss.training.config import Config, read_packaged_config
from hierloss.training.consistency import get_default_ema
from hierloss.training.in_memory import InstanceTarget, is_placeholder
from hierloss.training.instantiation import (
    create_factory,
    get_target,
    instantiate_node,
    select_accepted_arguments,
)
from hierloss.training.levels import LevelArguments, build_levels
from hierloss.training.policy_selection import select_policy

_MODULE_OPTIONS = (
    "max_grad_norm",
    "accumulate",
    "compile",
    "memory_budget",
    "use_teacher",
    "compare_gradients_every",
)


def build_data(
    config: Config,
    data: Any = None,
    *,
    needs_validation: bool = False,
    resumed: Mapping[str, Any] | None = None,
) -> ClipData:
    """Return the run's `ClipData`, split and fitted for the config's seed and model.

    Args:
        config: The run's config.
        data: The `ClipData` or plain data set that `train_run` received. None instantiates `config["data"]`.
        needs_validation: Whether a callback, scheduler or sweeper reads a validation metric.
        resumed: The data's stored state, if the run has been trained before.
    """
    takes_hints = bool(select_accepted_arguments("model", config["model"], hints=True))
    context = RunContext(
        batch_size=config["loader"].get("batch_size"),
        joint=config["requested_policy"] == "joint",
        takes_hints=takes_hints,
        members=config["model"].get("members") if takes_hints else None,
        needs_validation=needs_validation,
        stride=_get_stride(config),
        has_teacher=bool(config["consistency"]),
        resumed=resumed,
    )
    if isinstance(data, ClipData) and data.get_config() is not None:
        data = data.refit(config["data"], context)
    if data is None:
        arguments = select_accepted_arguments(
            "data", config["data"], seed=config["seed"], run_context=context
        )
        data = instantiate_node("data", config["data"], **arguments)
    if not isinstance(data, ClipData):
        return SplitData(data, config["split"], config["seed"])
    if config["split"] != read_packaged_config()["split"]:
        remedy = "Set data.split instead." if "split" in config["data"] else "Leave it at its default."
        raise InputError(f"split has no effect on {type(data).__name__}, which defines its split. {remedy}")
    return data


def get_data_class(config: Config) -> Any:
    """Return the target of the config's data, or None if the data existed only in memory."""
    return None if is_placeholder(config["data"].get("_target_")) else get_target("data", config["data"])


def build_model(
    config: Config,
    frame_shape: Any,
    outputs: int | None,
    data_state: Mapping[str, Any],
    *,
    restored: bool = False,
) -> nn.Module:
    """Return the config's model. `restored` indicates that a checkpoint will overwrite its weights."""
    arguments = select_accepted_arguments(
        "model",
        config["model"],
        frame_shape=frame_shape,
        outputs=outputs,
        hints=data_state.get("model"),
        restored=restored,
    )
    model = instantiate_node("model", config["model"], **arguments)
    if not isinstance(model, nn.Module):
        raise InputError(f"model._target_ must return a torch.nn.Module, got {type(model).__name__}")
    return model


def build_module(
    config: Config,
    model: nn.Module,
    data_levels: LevelArguments,
    data_state: Mapping[str, Any],
    *,
    total_batches: int | None,
    monitor: str = "val/loss",
    mode: str = "min",
) -> HierLossModule:
    temporal = _is_temporal(model) if config["temporal"] is None else config["temporal"]
    levels = build_levels(
        config, data_levels, temporal=temporal, data_state=data_state, total_batches=total_batches
    )
    policy = select_policy(config, levels)
    ema = config["ema"]
    if ema is None and (config["use_teacher"] or any(level.target == "teacher" for level in levels)):
        ema = get_default_ema(total_batches)
    return HierLossModule(
        model,
        with_penalties(create_factory("optimizer", config["optimizer"]), model),
        levels,
        instantiate_node("policy", policy) if isinstance(policy, dict) else policy,
        scheduler=_build_scheduler_factory(config, total_batches, mode),
        temporal=temporal,
        stride=_get_stride(config),
        chunk_rows=getattr(model, "chunk_rows", None),
        combine=_build_combiner(config["combine"]),
        augment=_build_augmentation(config, levels),
        ema=ema,
        monitor=monitor,
        **{key: config[key] for key in _MODULE_OPTIONS},
    )


def has_plateau_scheduler(config: Config) -> bool:
    """Return whether the config's scheduler reads a validation metric."""
    target = config["scheduler"] and get_target("scheduler", config["scheduler"])
    return isinstance(target, type) and issubclass(target, ReduceLROnPlateau)


def _is_temporal(model: Any) -> bool:
    return getattr(model, "temporal", False) is True


def _get_stride(config: Config) -> int:
    """Return the model's stride, from its class because the data needs it before the model exists."""
    stride = config["stride"]
    if stride is None:
        target = get_target("model", config["model"])
        model = target.instance if isinstance(target, InstanceTarget) else target
        stride = getattr(model, "stride", 1) if _is_temporal(model) else 1
    check_count("stride", stride)
    return stride


def _build_scheduler_factory(config: Config, total_batches: int | None, mode: str) -> Any:
    if not (node := config["scheduler"]):
        return None
    arguments = select_accepted_arguments(
        "scheduler", node, total_batches=total_batches, mode=mode if has_plateau_scheduler(config) else None
    )
    return create_factory("scheduler", node, **arguments)


def _build_combiner(node: Any) -> Any:
    if node and str(node.get("_target_")).startswith("torchjd.") and not find_spec("torchjd"):
        raise InputError("This combine needs TorchJD: pip install 'torchjd[quadprog-projector]'")
    return instantiate_node("combine", node)


def _build_augmentation(config: Config, levels: list[Level]) -> Any:
    if config["augment"] == "auto":
        return Noise() if config["consistency"] else None
    if not (node := config["augment"]):
        return None
    arguments = select_accepted_arguments(
        "augment", node, levels=levels, stride=_get_stride(config), features=config["data"].get("features")
    )
    return instantiate_node("augment", node, **arguments)
