"""The interface of a data source, and its extension that the rest of the package reads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np

from hierloss.data.encoders import Encoder, Standardizer

if TYPE_CHECKING:
    import polars as pl

    from hierloss.data.labels import AggregateLabelConfig, Label
    from hierloss.data.layout import Layout
    from hierloss.data.media.recordings import Recordings
    from hierloss.data.table.delimited import Format


class Source(ABC):
    """A collection of clips in one storage format. Train on it with `hierloss.data.custom.CustomData`."""

    @abstractmethod
    def get_index(self) -> pl.DataFrame:
        """Return a table with one row per frame, in which the rows of each clip are consecutive."""

    @abstractmethod
    def read_frames(self, clip_index: int) -> Any:
        """Return the frames of a clip in the form that the encoder takes, by default ``[T, ...]`` numbers.

        ``clip_index`` counts the clips of `get_index` from 0.
        """

    def create_encoder(self) -> Encoder:
        """Return a new encoder that converts the result of `read_frames` to the model's input."""
        return Standardizer()


class LabelledSource(Source):
    """A source that joins labels to its index.

    The index has only key columns, and the last one is the frame's time or number.

    Attributes:
        layout: The clip and the position of each row of the index.
        table_format: The parsing options of its tables.
        lazy: Whether frames are read on demand, and must not be cached in memory.
    """

    layout: Layout
    table_format: Format
    lazy = True

    @abstractmethod
    def has_frame_label(self, columns: list[str]) -> bool:
        """Return whether `read_frame_label` has data for ``columns``."""

    @abstractmethod
    def read_frame_label(self, columns: list[str]) -> Label:
        """Return the labels in ``columns`` for each row of the index."""

    @abstractmethod
    def read_aggregate_label(self, level: AggregateLabelConfig, option: str) -> Label:
        """Return one label for each window of ``level``. ``option`` is the level's config path."""

    @abstractmethod
    def resolve_span(self, level: AggregateLabelConfig, option: str) -> AggregateLabelConfig:
        """Return ``level`` with a span that is a duration converted to a frame count."""

    def has_aggregate_label(self, columns: list[str]) -> bool:
        """Return whether the clips' own files contain ``columns``."""
        return False

    def read_input(self, encoder: Encoder, clip_index: int) -> np.ndarray:
        """Return the model's input for a clip."""
        return encoder.transform(self.read_frames(clip_index))

    def state_dict(self) -> dict[str, Any]:
        """Return the settings with which prediction opens new data."""
        return {}

    def contains_bags(self, labels: dict[str, Label]) -> bool:
        """Return whether each clip is an unordered set of rows whose only label is a class."""
        return False

    def get_input_order(self) -> np.ndarray:
        """Return the row numbers of the index in the order of the input files."""
        return np.arange(len(self.layout.position))

    def get_timestamps(self) -> np.ndarray | None:
        """Return each row's time in microseconds since 1970, or None if the rows have no dates."""
        return None

    def get_recordings(self) -> Recordings | None:
        """Return the audio or video recordings that the clips are cut from, or None."""
        return None
