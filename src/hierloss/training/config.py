"""A run's config as a plain dict: validation, storage, and the compatibility check for a resume."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from hierloss.errors import InputError
from hierloss.system.files import write_text_atomically
from hierloss.training.in_memory import replace_objects
from hierloss.training.migration import migrate_config
from hierloss.training.run_directory import RunFile

type Config = dict[str, Any]

CONFIG_DIRECTORY = files("hierloss.configs")
#: The keys that a resume may change, because they do not affect the completed training steps.
_RESUME_MUTABLE_KEYS = (
    *("trainer.max_epochs", "trainer.max_steps", "trainer.max_time"),
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "strategy", "loader.workers"),
    *("trainer.enable_progress_bar", "trainer.log_every_n_steps", "logger", "callbacks", "checkpoint"),
    *("plots", "compare_gradients_every", "compile", "memory_budget", "import_paths", "data.encoding"),
)
_PATH_SUFFIXES = ("path", "dir", "events")
_REQUIRED_MAPPINGS = ("trainer", "loader", "checkpoint", "split")
_OPTIONAL_MAPPINGS = ("levels", "logger", "callbacks", "combine")
#: Trainer arguments whose invalid values Lightning accepts, and then fails late or trains nothing.
_TRAINER_LIMITS = ("max_epochs", "max_steps")
_TRAINER_COUNTS = (*_TRAINER_LIMITS, "check_val_every_n_epoch", "log_every_n_steps", "num_nodes")


def read_packaged_config(name: str = "train.yaml") -> Config:
    """Return a file of `hierloss.configs` as parsed YAML, without composition."""
    return yaml.safe_load(CONFIG_DIRECTORY.joinpath(name).read_text(encoding="utf-8"))


def get_group_names() -> list[str]:
    defaults = read_packaged_config()["defaults"]
    return [name for entry in defaults if isinstance(entry, dict) for name in entry if "/" not in name]


def get_setting_names() -> list[str]:
    """Return the top-level keys that every composed config has."""
    composition_keys = ("defaults", "hydra", "experiment", "search", "resume")
    return [key for key in (*read_packaged_config(), *get_group_names()) if key not in composition_keys]


def validate_config(config: Config) -> None:
    """Raise `InputError` for an invalid setting that no constructor would reject."""
    seed = config["seed"]
    if type(seed) is not int or not 0 <= seed < 2**31:
        raise InputError(f"seed must be an integer from 0 to 2**31 - 1, got {seed!r}")
    for key in (*_REQUIRED_MAPPINGS, *_OPTIONAL_MAPPINGS):
        if not isinstance(config[key], dict) and (config[key] or key in _REQUIRED_MAPPINGS):
            raise InputError(f"{key} must be a mapping, as in {key}.NAME=VALUE, got {config[key]!r}")
    for key in ("plots", "temporal"):
        if not isinstance(config[key], bool | None):
            raise InputError(f"{key} must be true or false, got {config[key]!r}")
    weight = config["consistency"]
    if not (isinstance(weight, int | float | None) and 0 <= (weight or 0) < math.inf):
        raise InputError(f"consistency must be a weight of 0 or more, such as 1, got {weight!r}")
    strategy = config["strategy"]
    if not isinstance(strategy, dict) and strategy not in ("auto", "ddp", "ddp_spawn"):
        raise InputError(f"strategy must be auto, ddp, ddp_spawn or fsdp2, got {strategy!r}")
    _validate_trainer(config["trainer"])


def _validate_trainer(trainer: Config) -> None:
    for key in _TRAINER_COUNTS:
        count = trainer.get(key)
        is_limit = key in _TRAINER_LIMITS
        if count is not None and not (type(count) is int and (count > 0 or (is_limit and count == -1))):
            rule = "a positive integer, or -1 for no limit" if is_limit else "a positive integer"
            raise InputError(f"trainer.{key} must be {rule}, got {count!r}")
    if (max_time := trainer.get("max_time")) is not None and not _is_positive_duration(max_time):
        raise InputError(
            "trainer.max_time must be DD:HH:MM:SS and above zero, such as 00:01:30:00 for 90 minutes, "
            f"or null for no limit, got {max_time!r}"
        )
    if "strategy" in trainer:
        raise InputError(f"The strategy is a config group: write strategy={trainer['strategy']}.")


def _is_positive_duration(value: Any) -> bool:
    """Return whether Lightning's timer accepts `value` and would let the first batch start."""
    if isinstance(value, dict):
        try:
            return "_target_" in value or timedelta(**value) > timedelta(0)
        except TypeError:
            return False
    return isinstance(value, str) and bool(re.fullmatch(r"(?=.*[1-9])\d+(:\d\d){3}", value.strip()))


def make_paths_absolute(node: Any) -> None:
    """Make the existing paths in the data's config absolute, so that a run resumes from any directory."""
    if not isinstance(node, dict):
        return
    for key in ["dir"] if node.get("dir") else node:  # Other paths are relative to `dir`.
        if isinstance(node[key], str) and _is_path_key(str(key)) and os.path.exists(node[key]):
            node[key] = os.path.abspath(node[key])
        make_paths_absolute(node[key])


def save_config(config: Config, run_directory: Path) -> None:
    text = yaml.safe_dump(replace_objects(config), sort_keys=False, allow_unicode=True)
    write_text_atomically(run_directory / RunFile.CONFIG, text)


def load_config(run_directory: Path) -> Config:
    """Return the config stored in `run_directory`. It is resolved, so `${...}` in it is plain text."""
    path = run_directory / RunFile.CONFIG
    if not path.is_file():
        candidates = [
            parent for parent in run_directory.parents[:2] if (parent / RunFile.OVERRIDES).is_file()
        ]
        candidates += sorted(file.parent for file in run_directory.glob(f"*/{RunFile.OVERRIDES}"))
        hint = f" Name one run, such as {candidates[0]}." if candidates else ""
        raise InputError(f"{run_directory} is not a run directory: it has no config.yaml.{hint}")
    try:
        stored = yaml.safe_load(path.read_text(encoding="utf-8"))
    except (yaml.YAMLError, OSError, UnicodeDecodeError) as error:
        raise InputError(f"Could not read {path}: {error}") from error
    config = migrate_config(stored if isinstance(stored, dict) else {})
    if missing_keys := [key for key in get_setting_names() if key not in config]:
        raise InputError(f"{path} is not the config of a hierloss run: it has no {missing_keys[0]!r}.")
    return config


def check_configs_match(config: Config, stored: Config, stored_name: str) -> None:
    """Raise `InputError` if `config` differs from `stored` in a key that a resume may not change."""
    new_values = dict(iterate_leaves(replace_objects(config)))
    old_values = dict(iterate_leaves(stored))
    changes = [
        f"  {key}: {old_values.get(key, '(not set)')} -> {new_values.get(key, '(not set)')}"
        for key in old_values | new_values
        if new_values.get(key) != old_values.get(key) and not can_change_on_resume(key)
    ]
    if changes:
        raise InputError(
            "\n".join([f"The config does not match {stored_name}:", *changes])
            + f"\nA resume may change the data's paths, and: {', '.join(_RESUME_MUTABLE_KEYS)}."
        )


def is_double_precision(config: Config) -> bool:
    return str(config["trainer"].get("precision")).startswith("64")


def can_change_on_resume(dotted_key: str) -> bool:
    is_data_path = dotted_key.startswith("data.") and _is_path_key(dotted_key)
    return is_data_path or any(f"{dotted_key}.".startswith(f"{key}.") for key in _RESUME_MUTABLE_KEYS)


def iterate_leaves(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of every entry in `node` that is not a mapping."""
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from iterate_leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _is_path_key(key: str) -> bool:
    return key.replace(".", "_").rpartition("_")[2] in _PATH_SUFFIXES
