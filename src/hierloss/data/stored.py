"""`StoredData`, which reads new data with the state that a trained run has stored."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from hierloss.data.clip_datasets import ClipDataset
from hierloss.data.encoders import convert_to_float
from hierloss.data.source import LabelledSource
from hierloss.data.source_data import SourceData
from hierloss.data.tasks import Task


@dataclass(frozen=True)
class StoredData:
    """The class of a run's data, and the result of its `state_dict`."""

    data_class: type[SourceData]
    state: Mapping[str, Any]

    @staticmethod
    def from_run(data_class: object, state: Mapping[str, Any]) -> StoredData | None:
        """Return None if ``data_class``, the target of the run's config, does not read a source."""
        if isinstance(data_class, type) and issubclass(data_class, SourceData):
            return StoredData(data_class, state)
        return None

    @cached_property
    def task(self) -> Task:
        return Task.from_state(self.state["task"])

    @property
    def target(self) -> list[str]:
        """The columns of frame labels."""
        return self.state["target"]

    @property
    def coarse(self) -> dict[str, dict[str, Any]]:
        """The result of `AggregateLabelConfig.get_reading_options`, by level name."""
        return self.state["coarse"]

    def build_levels(self) -> dict[str, dict[str, Any]]:
        return self.data_class.levels_from_state(self.state)

    def open_source(self, data: Any, **options: Any) -> LabelledSource:
        """Open ``data``: paths, data frames, arrays or a `Source`, as the data class accepts."""
        return self.data_class.open_new_source(self.state, data, **options)

    def create_dataset(self, source: LabelledSource, *, scaled: bool = False) -> ClipDataset:
        """Return all clips of ``source``, without targets, as the input of a loaded model.

        With ``scaled``, they are the input of a model that does not apply `create_input_scaling` itself.
        """
        clips = np.arange(len(source.layout))
        if not scaled and self.create_input_scaling() is not None:
            return ClipDataset(source.layout, lambda clip: convert_to_float(source.read_frames(clip)), clips)
        encoder = source.create_encoder()
        encoder.load_state_dict(self.state["source"])
        return ClipDataset(source.layout, partial(source.read_input, encoder), clips)

    def create_input_scaling(self) -> Callable[[Tensor], Tensor] | None:
        return self.data_class.create_input_scaling(self.state)

    def create_feature_extractor(self) -> nn.Module | None:
        return self.data_class.create_feature_extractor(self.state)
