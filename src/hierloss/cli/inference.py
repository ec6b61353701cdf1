"""The options and output handling that `hierloss-predict` and `hierloss-evaluate` share."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from hierloss.cli.errors import exit_on_error
from hierloss.errors import HierLossError, InputError
from hierloss.system import imports
from hierloss.training.composition import to_container

if TYPE_CHECKING:
    from hierloss.training.run import Run

_SHARED_OPTIONS = ["run", "checkpoint", "data", "output", "batch_size", "device"]


def run_command(hydra_main: Callable[[], None]) -> None:
    """Call `hydra_main`, allowing `data.NAME=VALUE` for keys that depend on the run, such as level names."""
    arguments = sys.argv
    sys.argv = [f"++{argument}" if argument.startswith("data.") else argument for argument in arguments]
    try:
        hydra_main()
    finally:
        sys.argv = arguments


@contextmanager
def open_run(
    composed: DictConfig, command_options: Collection[str] = ()
) -> Iterator[tuple[Run, dict[str, Any]]]:
    """Yield the loaded run and the validated config. An expected error exits with its message."""
    with imports.freeze_gc_after_import():  # Deferred imports keep --help fast.
        from hierloss.data.options import check_choice
        from hierloss.training.loading import load_run
        from hierloss.training.progress import configure_logging

    with exit_on_error(), configure_logging():
        config = to_container(composed)
        for key in config:
            check_choice("An option of this command", key, [*_SHARED_OPTIONS, *command_options])
        yield load_run(str(config["run"]), checkpoint=config["checkpoint"]), config


def get_inference_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of `Run.predict` and `Run.evaluate` for the shared options."""
    options = drop_null_options(config["data"])
    data = options.pop("path", None)
    return options | {"data": data, "batch_size": config["batch_size"], "device": config["device"]}


def drop_null_options(section: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value is not None}


def check_output_files(output: Any, filenames: Collection[str]) -> None:
    """Raise `InputError` if the directory `output` contains one of `filenames`."""
    if output is None:
        return
    for filename in filenames:
        if (path := Path(str(output), filename).expanduser()).exists(follow_symlinks=False):
            raise InputError(f"{path} exists already. Remove it, or set output to another directory.")


def resolve_output_directory(output: Any, default_directory: Path, filenames: Collection[str]) -> Path:
    """Return the directory `output`, in which `filenames` must not exist.

    If `output` is None, create `default_directory`, with the first free suffix `_2`, `_3`, ... if it exists.
    """
    check_output_files(output, filenames)
    if output is not None:
        return Path(str(output)).expanduser()
    for number in itertools.count(1):
        directory = default_directory if number == 1 else Path(f"{default_directory}_{number}")
        try:
            directory.mkdir()
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise HierLossError(
                f"Could not create {directory}: {error.strerror}. Set output=DIRECTORY."
            ) from error
    return directory
