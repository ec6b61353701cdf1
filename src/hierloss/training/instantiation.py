"""Instantiate config nodes with Hydra, and report a failure as an `InputError` that names the node."""

import sys
import traceback
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from hierloss.core.signatures import get_signature
from hierloss.errors import HierLossError, InputError
from hierloss.training.config import Config, iterate_leaves
from hierloss.training.in_memory import (
    Opaque,
    get_import_path,
    is_placeholder,
    is_primitive,
    map_leaves,
    unwrap_value,
)


def add_import_paths(config: Config) -> None:
    """Append the config's `import_paths` to `sys.path`, where they cannot shadow an installed package."""
    sys.path.extend(path for path in config["import_paths"] if path not in sys.path)


def instantiate_node(name: str, node: Any, **arguments: Any) -> Any:
    """Instantiate the config node called `name`, with further keyword `arguments`."""
    if node is None:
        return None
    for key, value in iterate_leaves({name: node}):
        if any(map(is_placeholder, value if isinstance(value, list) else [value])):
            raise InputError(
                f"{key.removesuffix('._target_')} is {value}, which the run directory does not store. "
                f"Pass {name.partition('.')[0]}= to hierloss.load_run or hierloss.train_run, as in training."
            )
    if isinstance(node, dict) and callable(target := node.get("_target_")):  # Only from the Python API.
        keywords = instantiate_node(name, {key: node[key] for key in node.keys() - {"_target_", "_partial_"}})
        factory = partial(target, **keywords | arguments)
        return factory if node.get("_partial_") else factory()
    try:
        return instantiate(_escape_node(node), _convert_="all", **_escape_node(arguments))
    except InstantiationException as error:
        cause = error.__cause__
        if isinstance(cause, HierLossError):
            raise cause from cause.__cause__
        raise InputError(f"Could not build {name}: {_describe_error(cause) if cause else error}") from error


def _escape_node(node: Any) -> Any:
    """Return `node` in a form whose objects and `${...}` strings reach their target unchanged."""
    return map_leaves(node, _escape_value)


def _escape_value(value: Any) -> Any:
    if is_primitive(value) and "${" not in str(value):
        return value
    return {"_target_": get_import_path(unwrap_value), "value": Opaque(value)}


def _describe_error(error: BaseException) -> str:
    """Return the error's type and message, and its location unless the call's arguments were invalid."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    location = "" if "hydra" in Path(frame.filename).parts else f" ({frame.filename}:{frame.lineno})"
    return f"{type(error).__name__}: {error}{location}"


def get_target(name: str, node: Any) -> Any:
    """Return the class or function that a config node names."""
    if not isinstance(node, Mapping) or "_target_" not in node:
        raise InputError(f"{name} must have a _target_, got {node!r}")
    if callable(target := node["_target_"]):
        return target
    return instantiate_node(name, {"_target_": target, "_partial_": True}).func


def select_accepted_arguments(name: str, node: Mapping[str, Any], **arguments: Any) -> dict[str, Any]:
    """Return the non-None `arguments` that the node's target declares and the node does not set."""
    parameters = get_signature(get_target(name, node)).parameters
    return {
        key: value
        for key, value in arguments.items()
        if key in parameters and key not in node and value is not None
    }


def create_factory(name: str, node: Mapping[str, Any], **arguments: Any) -> Any:
    """Return the node's target with its arguments bound. An error in a later call also names the node."""
    get_target(name, node)
    return partial(_call_factory, name, instantiate_node(name, {**node, "_partial_": True}, **arguments))


def _call_factory(name: str, factory: Any, /, *arguments: Any, **keywords: Any) -> Any:
    try:
        return factory(*arguments, **keywords)
    except (TypeError, ValueError, MisconfigurationException) as error:
        raise InputError(f"Could not build {name}: {error}") from error
    except (ArithmeticError, AssertionError, LookupError, RuntimeError) as error:
        raise InputError(f"Could not build {name}: {_describe_error(error)}") from error
