"""Convert a stored run to the current format as it is loaded, so that no other module handles older formats.

A run stores its config in `config.yaml`, and again in the `run` entry of each checkpoint, beside the data's
fitted state. The config's `format` key gives the format of both. Nothing on disk is modified.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hierloss.errors import InputError

#: The format of new runs. A config without a `format` key is in format 1.
FORMAT = 3

_TABLE = "hierloss.data.table.TableData"
_ARRAYS = "hierloss.data.arrays.ArrayData"
_AUDIO = "hierloss.data.media.AudioData"
_VIDEO = "hierloss.data.media.VideoData"
_DIGITS = "hierloss.data.digits.Digits"


@dataclass(frozen=True)
class Migration:
    """The conversion from one format to the next.

    Added entries hold the values that reproduce the old behaviour. Mappings are merged recursively, and the
    key "*" matches every entry of a mapping.

    Attributes:
        config_keys: Added config keys, by the `_target_` of their node, or by "" for the root.
        data_state: Added entries of `ClipData.state_dict()`, by the data's `_target_`.
        moved_targets: The new dotted path of each class or function that has moved.
        convert_config: Makes any other change to the config, in place.
    """

    config_keys: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    data_state: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    moved_targets: Mapping[str, str] = field(default_factory=dict)
    convert_config: Callable[[dict[str, Any]], None] = lambda config: None


def _convert_boolean_strings(config: dict[str, Any]) -> None:
    """Format 1 passed these strings to Boolean arguments, where any non-empty string is true."""
    strings = ("", "yes", "no", "on", "off")
    for node in _iterate_target_nodes(config):
        if node["_target_"].startswith("torch.optim.") or node is config.get("trainer"):
            node.update({key: bool(value) for key, value in node.items() if value in strings})


def _add_requested_policy(config: dict[str, Any]) -> None:
    """Format 2 planned the steps of every policy but `joint` as `auto` does."""
    config["requested_policy"] = "joint" if config.get("policy") == "joint" else "auto"


_FORMAT_2_LABEL_KEYS = {
    "robust": False,
    "auto_plan": False,
    "limit_inputs": False,
    "target_path": None,
    "group": None,
    "group_path": None,
    "coarse": {"*": {"holes": "zero"}},
}
_EMPTY_PLAN: dict[str, Any] = {"plan": {"batch_size": None, "epochs": None, "levels": {}, "mix": None}}
_FORMAT_2_LABEL_STATE = {
    **_EMPTY_PLAN,
    "model": {},
    "validated": None,
    "coarse": {"*": {"holes": "zero"}},
    "task": {"positive": False, "ceiling": 10.0, "spread": None, "smoothing": 0.0},
}

#: The migration out of each old format.
MIGRATIONS = {
    1: Migration(
        config_keys={
            "": {
                **dict.fromkeys(["stride", "combine", "ema", "compare_gradients_every"]),
                **{"baselines": False, "use_teacher": False, "consistency": 0, "augment": "auto"},
            },
            _TABLE: {
                **_FORMAT_2_LABEL_KEYS,
                "missing": [],
                "duplicates": "keep",
                "calendar": False,
                "context": False,
            },
            _ARRAYS: {**_FORMAT_2_LABEL_KEYS, "missing": [-100]},
            _DIGITS: {"auto_plan": False},
        },
        data_state={
            _TABLE: {
                **_FORMAT_2_LABEL_STATE,
                "source": {
                    "format": {"missing": []},
                    "arrangement": {"duplicates": "keep", "aligned": False},
                    "parts": {},
                    "usual_rows": None,
                },
            },
            _ARRAYS: {**_FORMAT_2_LABEL_STATE, "source": {"range": None, "missing": [-100]}},
            _DIGITS: _EMPTY_PLAN,
        },
        convert_config=_convert_boolean_strings,
    ),
    2: Migration(
        config_keys={
            _DIGITS: {"label_smoothing": 0.0},
            _VIDEO: {"frame_numbers": "index", "value_range": None},
        },
        data_state={
            _VIDEO: {
                "source": {
                    "reader_version": 1,
                    "frame_numbers": "index",
                    "value_range": None,
                    "keep_depth": False,
                }
            },
            _AUDIO: {"source": {"reader_version": 1}},
            _DIGITS: {"label_smoothing": 0.0},
        },
        moved_targets={
            "hierloss.cli.console.ProgressBar": "hierloss.training.progress.ProgressBar",
            "hierloss.cli.schedules.cosine": "hierloss.training.schedulers.create_cosine_scheduler",
        },
        convert_config=_add_requested_policy,
    ),
}


def migrate_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the `stored` config in the current format."""
    config = copy.deepcopy(stored) | {"format": FORMAT}
    for migration in _get_pending_migrations(stored):
        _add_missing(config, migration.config_keys.get("", {}))
        for node in list(_iterate_target_nodes(config)):
            node["_target_"] = migration.moved_targets.get(node["_target_"], node["_target_"])
            _add_missing(node, migration.config_keys.get(node["_target_"], {}))
        migration.convert_config(config)
    return config


def migrate_run(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's `run` entry in the current format."""
    migrations = _get_pending_migrations(stored["config"])
    if not migrations:
        return stored
    run = copy.deepcopy(stored) | {"config": migrate_config(stored["config"])}
    for migration in migrations:
        _add_missing(run["data"]["state"], migration.data_state.get(run["config"]["data"]["_target_"], {}))
    return run


def migrate_calibration(calibration: dict[str, Any], data_state: Mapping[str, Any]) -> dict[str, Any]:
    """Add `training_days` to a format 2 calibration, from the trend's domain, which has 16-day margins."""
    for feature in data_state["source"].get("features", []):
        if isinstance(feature, Mapping) and "days" in feature:
            first_day, last_day = feature["days"]
            return {"training_days": (first_day + 16, last_day - 16)} | calibration
    return calibration


def _get_pending_migrations(config: Mapping[str, Any]) -> list[Migration]:
    stored_format = config.get("format", 1)
    if stored_format not in range(1, FORMAT + 1):
        raise InputError(
            f"The run is in format {stored_format!r}, and this release reads up to {FORMAT}. "
            "Upgrade hierloss."
        )
    return [migration for old_format, migration in MIGRATIONS.items() if old_format >= stored_format]


def _iterate_target_nodes(value: Any) -> Iterator[dict[str, Any]]:
    """Yield every mapping within `value` that has a `_target_`."""
    if isinstance(value, dict) and isinstance(value.get("_target_"), str):
        yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _iterate_target_nodes(child)


def _add_missing(node: Any, added: Any) -> None:
    if not (isinstance(node, dict) and isinstance(added, dict)):
        return
    for pattern, value in added.items():
        for key in node if pattern == "*" else [pattern]:
            if key in node:
                _add_missing(node[key], value)
            elif not (isinstance(value, dict) and "*" in value):
                node[key] = copy.deepcopy(value)
