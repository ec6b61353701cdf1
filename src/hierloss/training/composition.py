"""Convert command-line overrides or the keywords of `train_run` to a run's config."""

import difflib
import numbers
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from hierloss.errors import InputError
from hierloss.training.config import (
    Config,
    check_configs_match,
    get_group_names,
    get_setting_names,
    load_config,
    make_paths_absolute,
    read_packaged_config,
    validate_config,
)
from hierloss.training.in_memory import (
    InstanceTarget,
    Opaque,
    get_import_path,
    is_placeholder,
    is_primitive,
    map_leaves,
    unwrap_value,
)
from hierloss.training.migration import FORMAT

#: The groups whose value is one config node, and whether a function given for it builds the object.
_FUNCTION_IS_FACTORY = {
    **dict.fromkeys(["model", "optimizer", "scheduler"], True),
    **dict.fromkeys(["policy", "combine", "augment"], False),
}


def compose_config(overrides: Sequence[str], settings: Mapping[str, Any]) -> DictConfig:
    """Compose `train.yaml` with command-line `overrides`, and then merge the Python `settings` into it."""
    with _isolate_hydra(), hydra.initialize_config_module("hierloss.configs", version_base="1.3"):
        try:
            composed = hydra.compose("train", list(overrides))
        except HydraException as error:
            raise InputError(str(error).partition("\nConfig search path")[0].strip()) from error
    with flag_override(composed, ["struct", "allow_objects"], [False, True]):
        for key, value in settings.items():
            node = map_leaves(convert_setting(key, value), _wrap_value)
            if isinstance(node, dict) and _can_merge(composed, key, node):
                composed[key].merge_with(OmegaConf.create(node, flags={"allow_objects": True}))
            else:
                composed[key] = node
    return composed


def _can_merge(composed: DictConfig, key: str, node: dict[str, Any]) -> bool:
    """Return whether `node` changes some keys of `composed[key]`, and names no other target."""
    if not OmegaConf.is_dict(composed.get(key)):
        return False
    target = node.get("_target_")
    if key == "data":  # A subclass of a data source takes that source's options.
        return not is_placeholder(target)
    return target is None or target == composed[key].get("_target_")


@contextmanager
def _isolate_hydra() -> Iterator[None]:
    """Temporarily clear the global Hydra instance of the caller, which may be a Hydra application."""
    previous = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = previous


def convert_setting(key: str, value: Any) -> Any:
    """Return the config value for a keyword of `train_run`. A class, function or instance becomes a node."""
    if key not in _FUNCTION_IS_FACTORY or is_primitive(value) or isinstance(value, Mapping):
        return value
    is_instance = hasattr(value, "state_dict") or not (callable(value) and _FUNCTION_IS_FACTORY[key])
    if is_instance and not isinstance(value, type):
        if key in ("optimizer", "scheduler"):
            raise InputError(
                f"{key} must be a name, a dict or a factory such as partial(torch.optim.AdamW, lr=0.001), "
                f"since the run creates one for each timescale; got a {type(value).__name__} instance."
            )
        return {"_target_": InstanceTarget(value)}
    keywords: dict[str, Any] = {}
    if isinstance(value, partial) and not value.args:
        keywords = value.keywords
        value = value.func
    return {"_target_": get_import_path(value) or value, **keywords}


def _wrap_value(value: Any) -> Any:
    """Convert paths and NumPy numbers, and wrap any value that OmegaConf would interpret or copy."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, numbers.Real) and not is_primitive(value):
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    is_special_string = isinstance(value, str) and ("${" in value or value == "???")
    return value if is_primitive(value) and not is_special_string else Opaque(value)


def resolve_config(composed: DictConfig, import_paths: Sequence[str]) -> Config:
    """Return the validated config of a new run, with resolved interpolations and absolute paths."""
    _check_known_keys(composed)
    config = to_container(composed)
    del config["resume"]
    if missing_keys := [key for key in get_setting_names() if key not in config]:
        raise InputError(f"The config needs {missing_keys[0]}: choose another value instead of removing it.")
    config["format"] = FORMAT
    config["requested_policy"] = config["policy"]  # Training resolves a `policy` of "auto".
    extra_paths = config["import_paths"]
    if not isinstance(extra_paths, list) or not all(isinstance(path, str) for path in extra_paths):
        raise InputError(
            f"import_paths must be a list of directories, such as [src,lib], got {extra_paths!r}"
        )
    config["import_paths"] = [os.path.abspath(path) for path in (*extra_paths, *import_paths)]
    validate_config(config)
    make_paths_absolute(config["data"])
    return config


def resolve_resumed_config(
    run_directory: Path, composed: DictConfig, explicit_keys: Sequence[str], import_paths: Sequence[str]
) -> Config:
    """Return the config stored in `run_directory`, with the values of `composed` at `explicit_keys`."""
    stored = load_config(run_directory)
    keys = list(explicit_keys)
    if "experiment" in keys:
        keys = list(map(str, composed))
    elif "trainer" in keys and OmegaConf.is_dict(composed.get("trainer")):
        # trainer=cpu changes the accelerator, and does not reset the run's other trainer settings.
        defaults = read_packaged_config("trainer/default.yaml")
        changed_names = [
            name for name, value in composed.trainer.items() if (name, value) not in defaults.items()
        ]
        keys.remove("trainer")
        keys += [f"trainer.{name}" for name in ("accelerator", *changed_names)]
    config = map_leaves(stored, lambda value: value)
    for key in keys:
        if key not in ("resume", "import_paths"):
            _copy_setting(composed, config, key)
    if config["policy"] == stored["requested_policy"]:
        config["policy"] = stored["policy"]
    validate_config(config)
    make_paths_absolute(config["data"])
    config["import_paths"] = list(dict.fromkeys([*stored["import_paths"], *import_paths]))
    check_configs_match(config, stored, f"the run in {run_directory}")
    return config


def get_override_keys(overrides: Sequence[str]) -> list[str]:
    return [override.partition("=")[0].lstrip("+~") for override in overrides]


def _copy_setting(source: DictConfig, destination: Config, dotted_key: str) -> None:
    """Copy the value at `dotted_key`. A key inside a list copies the complete list."""
    name, *child_names = re.split(r"[.[]", dotted_key)
    if child_names and isinstance(destination.get(name), dict) and OmegaConf.is_dict(source.get(name)):
        _copy_setting(source[name], destination[name], ".".join(child_names))
        return
    value = OmegaConf.select(source, name)
    destination[name] = to_container(value) if OmegaConf.is_config(value) else unwrap_value(value)


def to_container(composed: Any) -> Any:
    """Return `composed` as dicts and lists. A missing value or a broken interpolation raises `InputError`."""
    try:
        container = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        key = error.full_key
        raise InputError(f"{key} has no default. Add {key}=... to the command.") from error
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    return map_leaves(container, unwrap_value)


def _check_known_keys(composed: DictConfig) -> None:
    """Raise `InputError` for a top-level key that is not a setting, unless an interpolation refers to it."""
    known_keys = [*get_setting_names(), "resume"]
    text = str(OmegaConf.to_container(composed))
    for key in map(str, composed):
        if key not in known_keys and f"${{{key}" not in text:
            matches = difflib.get_close_matches(key, known_keys, 1)
            suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
            raise InputError(f"Unknown config key {key!r}.{suggestion}")


def split_group_choices(settings: Mapping[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """Return the settings that name an option of a config group as overrides, and the other settings."""
    group_names = get_group_names()
    choices = {key: value for key, value in settings.items() if key in group_names and isinstance(value, str)}
    other_settings = {key: value for key, value in settings.items() if key not in choices}
    return [f"{key}={value}" for key, value in choices.items()], other_settings
