"""`ClipData`, the interface between a data set and a training run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, Self

from hierloss.core.signatures import get_signature
from hierloss.data.plan import Plan, RunContext
from hierloss.errors import InputError

if TYPE_CHECKING:
    import polars as pl

    from hierloss.data.source_data import SourceData

FrameShape = tuple[int, ...] | dict[str, tuple[int, ...]]


class ClipSet(Protocol):
    """A list or a map-style data set of clips, each a dict that `hierloss.collate` takes."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class ClipData:
    """Training, validation and test clips, with the metadata that a run needs.

    Instantiate it with existing data sets, or subclass it and call `__init__` after building the clips.

    Args:
        train: The training clips.
        val: The clips that select the best checkpoint. Without them, the last checkpoint is the best.
        test: The clips for the final metrics.
        outputs: The number of model outputs per frame. A model with an `outputs` argument receives it.
        frame_shape: The shape of one frame, by default that of the first training clip.
            A model with a `frame_shape` argument receives it.
        levels: The arguments of `hierloss.Level` by level name. The config's `levels` override them.
    """

    #: The metric that selects the best checkpoint and that a sweep optimizes, and "min" or "max".
    #: The config's `monitor` and `mode` override them. `val/loss` is the weighted sum of the levels' losses.
    monitor: str = "val/loss"
    mode: str = "min"

    #: The number of cross-validation runs (folds times repeats). Above 1, each trains on `fold(index)`.
    folds: int = 1

    #: The default batch size and number of epochs.
    plan: Plan = Plan()

    #: The option of the `data` config group whose defaults a run uses. If it is set, a run constructs the
    #: data again for its own seed and model. With None, the run uses the clips unchanged.
    config_group: str | None = None

    _constructor_arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        instance = super().__new__(cls)
        instance._constructor_arguments = arguments, keywords
        return instance

    def __init__(
        self,
        train: ClipSet,
        val: ClipSet | None = None,
        test: ClipSet | None = None,
        *,
        outputs: int | None = None,
        frame_shape: FrameShape | None = None,
        levels: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        for name, clips in {"train": train, "val": val, "test": test}.items():
            if clips is not None or name == "train":
                _check_clips(name, clips)
        self.train = train
        self.val = val
        self.test = test
        self.outputs = outputs
        self.frame_shape = _get_frame_shape(train[0]["frames"]) if frame_shape is None else frame_shape
        self._levels = levels or {}

    def levels(self) -> dict[str, dict[str, Any]]:
        """Return the default arguments of `hierloss.Level` by level name."""
        return {name: dict(arguments) for name, arguments in self._levels.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the parameters fitted on the training clips, such as scaling, as primitives and tensors.

        Every checkpoint stores them for prediction. A resumed run must fit equal values.
        """
        return {}

    def split_table(self) -> pl.DataFrame | None:
        """Return a table of each clip's key and split, which the run saves, or None."""
        return None

    def fold(self, index: int) -> ClipData:
        """Return the data of cross-validation run `index`, fitted only on that run's training clips."""
        raise NotImplementedError(f"{type(self).__name__} sets folds={self.folds}, so it must define fold()")

    def get_source_data(self) -> SourceData | None:
        """Return this data if it has a source and a fitted task, or None if it only has data sets."""
        return None

    def get_config(self) -> dict[str, Any] | None:
        """Return the config node that constructs this data, or None if `config_group` is None."""
        if self.config_group is None:
            return None
        arguments, keywords = self._constructor_arguments
        names = list(get_signature(self.__init__).parameters)  # type: ignore[misc]
        options = dict(zip(names, arguments, strict=False)) | keywords
        options.pop("run_context", None)
        return {"_target_": type(self), **options}

    def refit(self, node: Mapping[str, Any], run_context: RunContext) -> Self | None:
        """Return the data that the config `node` would construct, without reading its files again.

        `node` must be the result of `get_config` with a run's defaults. None means that this is not possible.
        """
        return None


def _check_clips(name: str, clips: Any) -> None:
    if not (hasattr(clips, "__len__") and hasattr(clips, "__getitem__")):
        raise InputError(
            f"{name} must be a list or a map-style data set of clips, got {type(clips).__name__}"
        )
    if len(clips) == 0:
        raise InputError(f"{name} must hold at least one clip, got none")
    if not isinstance(first_item := clips[0], Mapping) or "frames" not in first_item:
        actual = (
            f"the keys {list(first_item)}" if isinstance(first_item, Mapping) else type(first_item).__name__
        )
        raise InputError(f"each item of {name} must be a dict with 'frames' and 'targets', got {actual}")


def _get_frame_shape(frames: Any) -> FrameShape:
    if isinstance(frames, Mapping):
        return {key: tuple(value.shape[1:]) for key, value in frames.items()}
    return tuple(frames.shape[1:])
