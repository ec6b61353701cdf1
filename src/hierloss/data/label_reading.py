"""Reading of a source's labels on all levels, and their conversion to one task."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hierloss.data.ambiguity_checks import check_class_codes, check_missing_codes
from hierloss.data.data_options import DataOptions
from hierloss.data.labels import (
    AggregateLabelConfig,
    Label,
    aggregate_frame_labels,
    harmonize_labels,
    infer_task,
)
from hierloss.data.layout import Layout
from hierloss.data.options import format_items
from hierloss.data.source import LabelledSource
from hierloss.errors import InputError

logger = logging.getLogger(__name__)

_MAX_CLASS_CODE = 19  # Counts up to this value may be class codes.


@dataclass(frozen=True)
class TaskLabels:
    """The labels of a source by level name, finest level first, with their task ``kind`` and ``classes``."""

    kind: str
    classes: list[str]
    labels: dict[str, Label]


def read_labels(
    source: LabelledSource, options: DataOptions, stored_task: Mapping[str, Any] | None = None
) -> TaskLabels:
    """Join the labels that ``options`` names to the index of ``source``.

    The spans in ``options`` must be resolved. A resumed run passes its ``stored_task``, which is reused.
    """
    labels = _read_levels(source, options)
    kind = stored_task["kind"] if stored_task else _resolve_task(source, options, labels)
    labels, classes = harmonize_labels(kind, labels, options.classes, stored_task)
    for name, level in options.coarse.items():
        if not level.from_frames:
            labels[name] = drop_incomplete_windows(labels[name], level, name, source.layout)
        elif "frame" in labels:
            labels[name] = aggregate_frame_labels(labels["frame"], level, kind, source.layout)
        else:
            raise InputError(f"data.coarse.{name}.from_frames needs frame labels in data.target.")
    return TaskLabels(kind, classes, labels)


def read_groups(source: LabelledSource, options: DataOptions) -> Layout:
    """Return the layout of ``source`` with its clips grouped by the label ``options.group``."""
    if not options.group:
        return source.layout
    level = AggregateLabelConfig(options.group, options.group_path, unmatched="ignore")
    label = source.read_aggregate_label(level, "data.group")
    if not label.labelled_mask.all():
        key = source.layout.format_key(label.labelled_mask.argmin())
        raise InputError(f"data.group={options.group[0]} gives no group for clip {key}.")
    return source.layout.group_clips(np.nan_to_num(label.values, nan=np.inf))


def _read_levels(source: LabelledSource, options: DataOptions) -> dict[str, Label]:
    labels = {"frame": source.read_frame_label(options.target)} if options.target else {}
    for name, level in options.coarse.items():
        if not level.from_frames:
            labels[name] = source.read_aggregate_label(level, f"data.coarse.{name}")
    if not labels:
        raise InputError("There are no labels: set data.target, data.coarse.clip.column or both.")
    for name, label in list(labels.items()):
        if not label.labelled_mask.any():
            if name != "frame" or len(labels) == 1:
                raise InputError(
                    f"Level {name!r} has no label: {format_items(label.columns)} is empty throughout."
                )
            del labels[name]
    return labels


def _resolve_task(source: LabelledSource, options: DataOptions, labels: dict[str, Label]) -> str:
    finest_first = list(labels.values())
    if source.table_format.missing is None:
        for label in finest_first:
            for index, column in enumerate(label.columns):
                check_missing_codes(f"The label {column!r}", label.values[:, index])
    if options.task != "auto":
        return options.task
    kind = infer_task(finest_first)
    if kind in ("count", "regression"):
        check_class_codes(finest_first, any(level.aggregate for level in options.coarse.values()))
    if kind == "count" and finest_first[0].known_values.max() <= _MAX_CLASS_CODE:
        logger.info("If the labels are class codes, set data.task=multiclass.")
    return kind


def drop_incomplete_windows(label: Label, level: AggregateLabelConfig, name: str, layout: Layout) -> Label:
    """Mask the sums and means of windows with missing rows, which do not match the rows that are present."""
    if level.holes == "zero" or label.aggregate not in ("sum", "mean") or label.classes is not None:
        return label
    is_incomplete = layout.find_incomplete_windows(level.span) & label.labelled_mask
    if is_incomplete.any():
        example = layout.format_key(layout.get_window_clips(level.span)[is_incomplete.argmax()])
        message = (
            f"{is_incomplete.sum():,} of the {label.labelled_mask.sum():,} labels of level {name!r} "
            f"cannot be used, because their windows lack rows, as in clip {example}. "
            f"If a missing row contributes zero, set data.coarse.{name}.holes=zero."
        )
        if is_incomplete.sum() == label.labelled_mask.sum():
            raise InputError(message)
        logger.warning("%s", message)
    return label.mask_windows(is_incomplete)
