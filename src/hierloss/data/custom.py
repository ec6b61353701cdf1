"""``data=custom``: training on a `Source` that the user implements."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from hierloss.data.data_frames import Tables
from hierloss.data.data_options import DataOptions, PredictionOptions
from hierloss.data.encoders import Encoder
from hierloss.data.layout import Layout, compute_bounds
from hierloss.data.options import Names, check_option_names, extract_options
from hierloss.data.plan import RunContext
from hierloss.data.source import Source
from hierloss.data.source_data import SourceData
from hierloss.data.table.arrange import ArrangedRows, ClipOptions
from hierloss.data.table.columns import Table
from hierloss.data.table.delimited import Format
from hierloss.data.table.joins import FRAME, JoinedSource
from hierloss.errors import InputError

_CLIP = "clip"


class CustomData(SourceData):
    """Clips from ``source``, whose index has the column ``clip``, and may have label columns.

    `DataOptions` and `Format` declare the ``options``.
    """

    config_group = "custom"

    def __init__(
        self, source: Source, target: Names = None, *, run_context: RunContext | None = None, **options: Any
    ) -> None:
        check_option_names(options, DataOptions, Format)
        data_options = extract_options(DataOptions, options | {"target": target})
        adapter = _SourceAdapter(source, extract_options(Format, options), data_options.target_path)
        super().__init__(adapter, data_options, run_context)

    @classmethod
    def open_new_source(cls, state: Mapping[str, Any], path: Any, **options: Any) -> _SourceAdapter:
        check_option_names(options, PredictionOptions, Format)
        table_format = extract_options(Format, {"missing": state["source"]["missing_labels"]} | options)
        adapter = _SourceAdapter(path, table_format, extract_options(PredictionOptions, options).target_path)
        expected = state["source"]["encoder_class"]
        if (actual := adapter.state_dict()["encoder_class"]) != expected:
            raise InputError(
                f"The run has the encoder {expected}, but {type(path).__name__} creates {actual}."
            )
        return adapter


class _SourceAdapter(JoinedSource):
    """Joins labels to the index of a user's ``source``, and checks its frames against that index."""

    def __init__(self, source: object, table_format: Format, target_path: Tables | None) -> None:
        if not isinstance(source, Source):
            raise InputError(f"data=custom needs an instance of a hierloss.data.Source, got {source!r}.")
        self.source = source
        self._name = type(source).__name__
        table = Table(source.get_index(), table_format, option=f"{self._name}.get_index()")
        layout = _build_layout(table)
        arranged = ArrangedRows(layout, np.arange(len(table)), None, None, None, None)
        super().__init__(table, ClipOptions([_CLIP]), arranged, target_path)

    def get_index(self) -> pl.DataFrame:
        return self.layout.build_index()

    def read_frames(self, clip_index: int) -> Any:
        return self.source.read_frames(int(clip_index))

    def create_encoder(self) -> Encoder:
        return self.source.create_encoder()

    def read_input(self, encoder: Encoder, clip_index: int) -> np.ndarray:
        frames = np.asarray(super().read_input(encoder, clip_index))
        problem = None
        if len(frames) != (row_count := self.layout.lengths[clip_index]):
            problem = f"{len(frames)} frames, but get_index() has {row_count} rows for it"
        elif frames.dtype.kind == "f" and not np.isfinite(frames).all():
            problem = "a value that is not finite after encoding"
        if problem:
            raise InputError(f"{self._name}: clip {self.layout.format_key(clip_index)} has {problem}.")
        return frames.astype(np.float32) if frames.dtype == np.float64 else frames

    def state_dict(self) -> dict[str, Any]:
        return {
            "missing_labels": self.table_format.missing,
            "encoder_class": type(self.create_encoder()).__name__,
        }


def _build_layout(table: Table) -> Layout:
    codes = table.get_categories(_CLIP, key=True)[1]
    table.check_rows(_CLIP, codes < 0, "is empty", "Every row needs its clip's key.")
    is_first_row = np.r_[True, np.diff(codes) != 0]
    is_repeated = is_first_row & ~pl.Series(codes).is_first_distinct().to_numpy()
    table.check_rows(_CLIP, is_repeated, "continues an earlier clip", "A clip's rows must be consecutive.")
    first_rows = np.flatnonzero(is_first_row)
    row_counts = np.diff(first_rows, append=len(codes))
    positions = np.arange(len(codes)) - np.repeat(first_rows, row_counts)
    if table.has_column(FRAME):
        is_misnumbered = table.get_numbers(FRAME, key=True) != positions
        table.check_rows(FRAME, is_misnumbered, "is out of sequence", "Number each clip's frames from 0.")
    keys = table[_CLIP].gather(first_rows).to_frame()
    return Layout(keys, compute_bounds(row_counts), positions, np.arange(len(keys)))
