"""Select the clips to predict or evaluate, for a run on a user-defined data set."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from hierloss.data import ClipData
from hierloss.data.base import ClipSet
from hierloss.data.splits import SplitData
from hierloss.errors import InputError
from hierloss.training.config import Config
from hierloss.training.in_memory import is_placeholder
from hierloss.training.instantiation import instantiate_node, select_accepted_arguments
from hierloss.training.run_record import is_same_state

logger = logging.getLogger(__name__)


def resolve_user_clips(
    config: Config,
    data_state: Mapping[str, Any],
    data: Any,
    options: Mapping[str, Any],
    *,
    is_evaluation: bool = False,
) -> ClipSet:
    """Return `data` if it is a data set, or else construct the run's data set with new arguments.

    Args:
        config: The run's config.
        data_state: The state that a `ClipData` must have. Its test clips are returned.
        data: A data set, a `ClipData`, the value of the argument `path`, or None.
        options: The other arguments to replace.
        is_evaluation: Whether to return only the run's test split if no argument is replaced.
    """
    is_unchanged = data is None and not options
    if (path := _convert_to_path(data)) is not None:
        data = _construct_data(config, {**options, "path": path}, is_evaluation)
    elif data is None:
        data = _construct_data(config, options, is_evaluation)
    elif options:
        raise InputError(f"data.{min(options)} does not apply when data is a data set of clips.")

    if not isinstance(data, ClipData):
        if not (is_evaluation and is_unchanged):
            return ClipData(data).train
        data = SplitData(data, config["split"], config["seed"])
    if data.folds > 1 and config["fold"] is not None:
        data = data.fold(config["fold"])
    state = {key: value for key, value in data.state_dict().items() if key != "plan"}
    if not is_same_state(state, {key: data_state.get(key) for key in state}, set()):
        raise InputError(
            f"With these options, {type(data).__name__} fits another state than the run's, such as another "
            "scaling. Change only its test clips, or pass clips to Run.predict or Run.evaluate."
        )
    if is_evaluation and is_unchanged and data.test is None:
        raise InputError("The run has no test clips. Set data.path or another argument of its data set.")
    return data.test or data.val or data.train


def _construct_data(config: Config, options: Mapping[str, Any], is_evaluation: bool) -> Any:
    if is_placeholder(config["data"].get("_target_")):
        raise InputError("The run's data existed only in memory, so data must be a data set of clips.")
    if is_evaluation and options:
        for key, value in config["data"].items():
            if key not in options and isinstance(value, str) and os.path.exists(value):
                logger.warning("data.%s=%s is the training run's. If it has labels, set it too.", key, value)
    node = config["data"] | dict(options)
    return instantiate_node("data", node, **select_accepted_arguments("data", node, seed=config["seed"]))


def _convert_to_path(data: Any) -> list[str] | str | None:
    """Return `data` as a path or a list of paths, or None if it is neither."""
    if isinstance(data, list | tuple) and data and all(isinstance(item, str | os.PathLike) for item in data):
        return list(map(str, data))
    return str(data) if isinstance(data, str | int | os.PathLike) else None
