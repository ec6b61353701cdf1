"""Build a run's levels from the data's default arguments and the config's `levels`."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from hydra.utils import get_object

from hierloss.core.level import Level
from hierloss.errors import InputError
from hierloss.training.config import Config
from hierloss.training.consistency import CONSISTENCY_LEVEL, get_consistency_arguments
from hierloss.training.instantiation import instantiate_node
from hierloss.training.policy_selection import AUTO_POLICY, separate_frame_steps

#: The arguments of `Level`, by level name.
type LevelArguments = Mapping[str, Mapping[str, Any]]


def build_levels(
    config: Config,
    data_levels: LevelArguments,
    *,
    temporal: bool,
    data_state: Mapping[str, Any] | None = None,
    total_batches: int | None = None,
) -> list[Level]:
    """Return the data's levels and the consistency level, with the overrides in the config's `levels`."""
    if config["consistency"] and CONSISTENCY_LEVEL in data_levels:
        raise InputError(
            f"consistency adds a level {CONSISTENCY_LEVEL!r}, but the data already defines it. "
            "Rename the data's level."
        )
    overrides = dict(config["levels"] or {})
    consistency_overrides = overrides.pop(CONSISTENCY_LEVEL, {}) if config["consistency"] else {}
    temporal_span = config["temporal_span"] if temporal else None
    levels = _merge_levels(data_levels, overrides, temporal_span)
    if config["requested_policy"] not in (AUTO_POLICY, "joint"):
        planned_levels = (data_state or {}).get("plan", {}).get("levels", {})
        adjustable_names = [
            level.name
            for level in levels
            if overrides.get(level.name, {}).get("span") is None
            and (level.name in planned_levels or data_levels.get(level.name, {}).get("span") is None)
        ]
        separate_frame_steps(levels, adjustable_names)
    if config["consistency"]:
        arguments = get_consistency_arguments(levels, config["consistency"], total_batches)
        levels += _merge_levels(
            {CONSISTENCY_LEVEL: arguments}, {CONSISTENCY_LEVEL: consistency_overrides}, temporal_span
        )
    return levels


def _merge_levels(defaults: LevelArguments, overrides: Mapping[str, Any], temporal_span: Any) -> list[Level]:
    """Build the levels. A null in `overrides` keeps the default. `temporal_span` is None for other models."""
    merged = {name: dict(arguments) for name, arguments in defaults.items()}
    for arguments in merged.values():
        if arguments.get("aggregate") is None and _is_shorter_span(arguments.get("span"), temporal_span):
            arguments["span"] = None
    for name, node in overrides.items():
        if not isinstance(node, Mapping):
            raise InputError(f"levels.{name} must be a mapping of arguments, such as weight, got {node!r}")
        explicit = {key: value for key, value in node.items() if value is not None}
        if explicit and name not in merged and "loss" not in explicit:
            known_names = ", ".join(defaults) or "none"
            raise InputError(
                f"Unknown level {name!r}. The data's levels are: {known_names}. A new level needs a loss."
            )
        if explicit:
            merged.setdefault(name, {}).update(instantiate_node(f"levels.{name}", explicit))
    if not merged:
        raise InputError("The data defines no levels. Add one, such as +levels.frame.loss=mse_loss.")
    return [_build_level(name, arguments, temporal_span) for name, arguments in merged.items()]


def _is_shorter_span(span: Any, other_span: Any) -> bool:
    return isinstance(span, int) and (
        other_span == "clip" or (isinstance(other_span, int) and span < other_span)
    )


def _build_level(name: str, arguments: dict[str, Any], default_frame_span: Any) -> Level:
    try:
        inspect.signature(Level).bind(name, **arguments)
    except TypeError as error:
        raise InputError(f"levels.{name}: {error}") from error
    if isinstance(loss := arguments["loss"], str):
        try:
            arguments["loss"] = get_object(loss) if "." in loss else getattr(F, loss)
        except (ImportError, AttributeError) as error:
            rule = "must name a function of torch.nn.functional, or be a dotted path"
            raise InputError(f"levels.{name}.loss {rule}, got {loss!r}") from error
    if arguments.get("aggregate") is None and arguments.get("span") is None:
        arguments["span"] = default_frame_span
    return Level(name, **arguments)
