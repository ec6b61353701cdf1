"""Load a trained run from its directory.

The directory's `config.yaml` names the classes to instantiate, so load only directories that you trust.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hierloss.data import ClipData
from hierloss.data.stored import StoredData
from hierloss.errors import InputError
from hierloss.training.composition import convert_setting
from hierloss.training.config import Config, check_configs_match, is_double_precision, load_config
from hierloss.training.factories import build_data, build_model, build_module, get_data_class
from hierloss.training.in_memory import restore_objects
from hierloss.training.instantiation import add_import_paths
from hierloss.training.run import Run
from hierloss.training.run_directory import RunFile, get_fold_directory
from hierloss.training.run_record import check_weights, read_run_checkpoint

#: Replacements for the settings that only training uses, so that a run loads without their code.
_INFERENCE_SETTINGS = {
    "optimizer": {"_target_": "torch.optim.SGD"},
    "scheduler": None,
    "policy": "joint",
    "compile": False,
    "combine": None,
    "augment": None,
}


class _StoredRun(NamedTuple):
    config: Config
    checkpoint: dict[str, Any]
    checkpoint_path: Path

    @property
    def data_state(self) -> dict[str, Any]:
        return self.checkpoint["run"]["data"]["state"]


def load_model(run_dir: str | Path, *, checkpoint: str = "best", model: Any = None) -> nn.Module:
    """Return the trained model, on the CPU and in eval mode, without reading the data files.

    After training on arrays, the model takes unscaled frames. With `use_teacher`, it is the teacher.

    Args:
        run_dir: The run directory.
        checkpoint: "best" or "last".
        model: The model as it was passed to `train_run`, if that was an instance or a local class.
    """
    stored = _read_run(run_dir, checkpoint, {"model": convert_setting("model", model)})
    prefix = "teacher." if stored.config["use_teacher"] else "model."
    weights = {
        name.removeprefix(prefix): value
        for name, value in stored.checkpoint["state_dict"].items()
        if name.startswith(prefix)
    }
    with torch.random.fork_rng(devices=[]):
        trained_model = _build_stored_model(stored)
    if is_double_precision(stored.config):
        trained_model.double()
    _register_input_scaling(trained_model, stored)
    _load_weights(trained_model, weights, stored.checkpoint_path)
    return trained_model


def load_run(
    run_dir: str | Path,
    *,
    checkpoint: str = "best",
    data: ClipData | None = None,
    model: Any = None,
    levels: dict[str, Any] | None = None,
) -> Run:
    """Return the trained model with its levels, its config and its data's fitted state.

    Args:
        run_dir: The run directory.
        checkpoint: "best" or "last".
        data: The run's data, whose scaled clips the module then takes. Without it, the levels come from the
            data class's `levels_from_state(state)` or, if there is no such method, from loading the data.
        model: The model as it was passed to `train_run`, if that was an instance or a local class.
        levels: The `levels` that were passed to `train_run`, if they contained Python objects.
    """
    provided = {"model": convert_setting("model", model), "levels": levels}
    return restore_run(run_dir, checkpoint, provided, data)


def restore_run(
    run_dir: str | Path,
    checkpoint: str,
    provided: Config,
    data: ClipData | None = None,
    *,
    keep_precision: bool = False,
) -> Run:
    """Implement `load_run`. `provided` has the objects for which the stored config has placeholders.

    The module is float32, unless `keep_precision` is set and the run was trained in float64.
    """
    stored = _read_run(run_dir, checkpoint, provided)
    with torch.random.fork_rng(devices=[]):
        data_levels = _get_data_levels(stored) if data is None else data.levels()
        module = build_module(
            stored.config | _INFERENCE_SETTINGS,
            _build_stored_model(stored),
            data_levels,
            stored.data_state,
            total_batches=None,
        )
    if keep_precision and is_double_precision(stored.config):
        module.double()
    _load_weights(module, stored.checkpoint["state_dict"], stored.checkpoint_path)
    if data is None:
        for model in (module.model, module.engine.teacher):
            if model is not None:
                _register_input_scaling(model, stored)
    module.engine.batches_done = stored.checkpoint["hierloss"]["batches_done"]
    return Run(module, stored.config, stored.data_state, stored.checkpoint_path, data is not None)


def _read_run(run_dir: str | Path, checkpoint: str, provided: Config) -> _StoredRun:
    if checkpoint not in ("best", "last"):
        raise InputError(f"checkpoint must be 'best' or 'last', got {checkpoint!r}")
    run_directory = Path(run_dir).expanduser()
    config = load_config(run_directory)
    if ((first_fold := get_fold_directory(run_directory, 0)) / RunFile.CONFIG).is_file():
        raise InputError(
            f"{run_directory} is a cross-validation. Choose one of its runs, such as {first_fold}."
        )
    path = RunFile.CHECKPOINTS.get_directory(run_directory) / f"{checkpoint}.ckpt"
    state = read_run_checkpoint(path)
    check_configs_match(config, state["run"]["config"], str(path))
    add_import_paths(config)
    return _StoredRun(restore_objects(config, provided), state, path)


def _get_data_levels(stored: _StoredRun) -> dict[str, dict[str, Any]]:
    data_class = get_data_class(stored.config)
    if hasattr(data_class, "levels_from_state"):
        return data_class.levels_from_state(stored.data_state)
    is_plain_data_set = isinstance(data_class, type) and not issubclass(data_class, ClipData)
    if is_plain_data_set or stored.config["data"].get("is_plain_data_set"):
        return {}
    return build_data(stored.config, resumed=stored.data_state).levels()


def _build_stored_model(stored: _StoredRun) -> nn.Module:
    data = stored.checkpoint["run"]["data"]
    return build_model(stored.config, data["frame_shape"], data["outputs"], data["state"], restored=True)


def _register_input_scaling(model: nn.Module, stored: _StoredRun) -> None:
    """Make `model` scale its input, with a hook that leaves its class and parameter names unchanged."""
    stored_data = StoredData.from_run(get_data_class(stored.config), stored.data_state)
    if scaling := stored_data and stored_data.create_input_scaling():
        model.register_forward_pre_hook(partial(_scale_frames, scaling))


def _scale_frames(
    scaling: Callable[[Tensor], Tensor], model: nn.Module, arguments: tuple[Any, ...]
) -> tuple[Any, ...]:
    frames, *other_arguments = arguments
    return scaling(frames).to(next(model.parameters()).dtype), *other_arguments


def _load_weights(module: nn.Module, weights: dict[str, Any], path: Path) -> None:
    check_weights(module, weights, path)
    module.load_state_dict(weights)
    module.eval()
