"""The options that all data sources share."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from hierloss.data.data_frames import Tables
from hierloss.data.labels import AggregateLabelConfig, TaskKind
from hierloss.data.options import Fraction, NameList, Seed, parse_options
from hierloss.data.splits import Split
from hierloss.errors import InputError

_Levels = Annotated[dict[str, AggregateLabelConfig], lambda _, value: AggregateLabelConfig.parse(value)]
_Split = Annotated[Split, lambda option, value: parse_options(Split, option, value or {})]


@dataclass(frozen=True)
class DataOptions:
    """The options for labels, the split and the training defaults.

    Attributes:
        target: The column or columns of frame labels.
        target_path: A table that contains the frame labels, if the source does not.
        coarse: The aggregate levels by name, each with the options of `AggregateLabelConfig`.
        task: The type of the labels. ``auto`` infers it.
        classes: The classes in order. Of two, the second is the positive one.
        robust: Whether numbers are learned with the Huber loss, and not with a squared or Poisson loss.
        auto_plan: Whether the label counts determine the frame span, weights, batch size and epochs.
        split: The options of `Split`.
        group: A label of each clip, such as its speaker or camera. A split keeps each group together.
        group_path: A table that contains ``group``, if the source does not.
        labelled_share: The random fraction of the frame labels outside the test clips that is kept.
        seed: The seed of the split and of that sample.
        level_overrides: The config's ``levels``, which must not contradict ``coarse``.
    """

    target: NameList = field(default_factory=list)
    target_path: Tables | None = None
    coarse: _Levels = field(default_factory=dict)
    task: Literal["auto", TaskKind] = "auto"
    classes: NameList = field(default_factory=list)
    robust: bool = True
    auto_plan: bool = True
    split: _Split = field(default_factory=Split)
    group: NameList = field(default_factory=list)
    group_path: Tables | None = None
    labelled_share: Fraction = 1.0
    seed: Seed = 0
    level_overrides: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.group_path is not None and not self.group:
            raise InputError("data.group_path needs data.group, the name of its column of groups.")
        for name, key in itertools.product(self.coarse, ["aggregate", "span"]):
            override = (self.level_overrides or {}).get(name)
            if isinstance(override, Mapping) and override.get(key) is not None:
                raise InputError(
                    f"Set data.coarse.{name}.{key} in place of levels.{name}.{key}, "
                    "because the level's loss and scaling depend on it."
                )


@dataclass(frozen=True)
class PredictionOptions:
    """The options for new data that all sources share. `DataOptions` describes them."""

    target_path: Tables | None = None
