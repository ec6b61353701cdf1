"""Prediction tables for a user-defined data set, with each level's outputs unscaled."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
import torch
from torch import Tensor

from hierloss.core.level import Span
from hierloss.data.base import ClipSet
from hierloss.results.inference import BatchOutputs, get_predicted_levels, infer_batches

if TYPE_CHECKING:
    from hierloss.lightning import HierLossModule


def predict_dataset(module: HierLossModule, clips: ClipSet, batch_size: int) -> dict[str, pl.DataFrame]:
    """Return a table for each level with labels, and a table `frame` if none of them is per frame."""
    levels = get_predicted_levels(module)
    adds_frame_table = not any(level.per_frame or level.name == "frame" for level in levels)
    batch_tables = defaultdict(list)
    clip_names = list(map(str, range(len(clips))))
    for batch in infer_batches(module, clips, batch_size):
        for index, name in zip(batch.indices, batch.clips.names or (), strict=False):
            if name is not None:
                clip_names[index] = str(name)
        predictions = batch.pool_levels()
        for level in levels:
            span = 1 if level.per_frame else level.span
            batch_tables[level.name].append(_build_table(batch, predictions[level.name], span))
        if adds_frame_table:
            batch_tables["frame"].append(_build_table(batch, batch.get_frame_values(levels[0].name), 1))
    name_by_index = pl.lit(pl.Series(clip_names)).gather(pl.col("clip"))
    return {
        name: pl.concat(tables).sort("clip", maintain_order=True).with_columns(clip=name_by_index)
        for name, tables in batch_tables.items()
    }


def _build_table(batch: BatchOutputs, values: Tensor, span: Span) -> pl.DataFrame:
    """Return a row of `values` for each window of `span` that has an unmasked frame."""
    frame_count = batch.mask.shape[1]
    window_starts = np.arange(0, frame_count, frame_count if span == "clip" else span)
    rows, windows = np.nonzero(np.logical_or.reduceat(batch.mask, window_starts, axis=1))
    keys = {"clip": batch.indices[rows]}
    if span == "clip":
        values = values[:, None]
    else:
        keys["frame" if span == 1 else "window"] = windows
    values = values.cpu()[rows, windows].reshape(len(rows), -1)
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    names = (
        [f"predicted_{index}" for index in range(values.shape[1])] if values.shape[1] > 1 else ["predicted"]
    )
    return pl.DataFrame(keys).hstack(pl.DataFrame(values.numpy(), names, orient="row"))
