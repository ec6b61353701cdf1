"""Read the labels of new files with a trained run's levels and classes."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hierloss.data.ambiguity_checks import check_missing_codes
from hierloss.data.class_names import require_class_indices
from hierloss.data.data_frames import parse_tables
from hierloss.data.label_reading import drop_incomplete_windows
from hierloss.data.labels import AggregateLabelConfig, Label, aggregate_frame_labels, harmonize_labels
from hierloss.data.media.recordings import EVENT_TARGET
from hierloss.data.options import Names, check_choice, format_items, parse_options, to_name_list
from hierloss.data.source import LabelledSource
from hierloss.data.stored import StoredData
from hierloss.data.tasks import Task
from hierloss.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelOptions:
    """The `data` options that locate the labels of new files. They have the meanings of training.

    Attributes:
        target: The frame label columns. The default is the run's.
        target_path: The table of frame labels, which the source has opened.
        events: The table of strong labels.
        coarse: The options of `AggregateLabelConfig` by level name. All but `path` default to the run's.
    """

    target: Names = None
    target_path: Any = None
    events: Any = None
    coarse: Mapping[str, Any] | None = None


def read_evaluation_labels(
    source: LabelledSource, stored: StoredData, trained_levels: Mapping[str, Any], options: LabelOptions
) -> dict[str, Label]:
    """Return the labels of `source` by level name. No label file of the training run is read.

    Args:
        source: The new files.
        stored: The fitted state of the run's data.
        trained_levels: The run's `data.coarse`, which tells where each level's labels were.
        options: The location of the new labels.
    """
    task = stored.task
    levels = _resolve_levels(source, stored, trained_levels, options)
    labels = _read_labels(source, stored, levels, options)
    if not labels:
        advice = [_describe_label_options(stored, name) for name in task.targets]
        raise InputError(f"No label was found for the files in data.path. Provide {', or '.join(advice)}.")
    labels = {name: _match_classes(label, task, source) for name, label in labels.items()}
    labels, _ = harmonize_labels(task.kind, labels, [], stored_task=task.state_dict())
    for name, label in labels.items():
        _check_width(name, label, task)
    for name, level in levels.items():
        if name in labels:
            labels[name] = drop_incomplete_windows(labels[name], level, name, source.layout)
        elif level.from_frames and "frame" in labels:
            labels[name] = aggregate_frame_labels(labels["frame"], level, task.kind, source.layout)
    for name in task.targets:
        if name not in labels:
            logger.warning(
                "Level %r is not scored. It needs %s.", name, _describe_label_options(stored, name)
            )
    return labels


def _resolve_levels(
    source: LabelledSource,
    stored: StoredData,
    trained_levels: Mapping[str, Any],
    options: LabelOptions,
) -> dict[str, AggregateLabelConfig]:
    """Return the config of each coarse level for which there are labels to read or to derive."""
    sections = {} if options.coarse is None else options.coarse
    if not isinstance(sections, Mapping) or not all(isinstance(node, Mapping) for node in sections.values()):
        raise InputError(f"data.coarse must map level names to options, such as path, got {sections!r}.")
    overrides = {}
    for name, section in sections.items():
        if given := {key: value for key, value in section.items() if value is not None}:
            if not stored.coarse:
                raise InputError(f"data.coarse.{name} does not apply: the run has no coarse level.")
            check_choice("The level name in data.coarse", name, stored.coarse)
            overrides[name] = given

    levels = {}
    for name, reading_options in stored.coarse.items():
        option = f"data.coarse.{name}"
        given = overrides.get(name, {})
        trained = trained_levels.get(name) or {}
        target = stored.task.targets[name]
        defaults = {"span": target.span, "aggregate": target.aggregate, "holes": reading_options["holes"]}
        is_tag_level = options.events is not None and target.aggregate not in ("sum", "mean")
        if "path" in given:
            defaults |= reading_options
        elif "column" not in given:
            if given.get("from_frames", trained.get("from_frames") or is_tag_level):
                defaults["from_frames"] = True
            elif trained.get("path") is None and source.has_aggregate_label(reading_options["column"]):
                defaults["column"] = reading_options["column"]
            else:
                continue
        level = parse_options(AggregateLabelConfig, option, defaults | given)
        level.validate(option)
        levels[name] = level = source.resolve_span(level, option)
        if (level.span, level.aggregate) != (target.span, target.aggregate):
            raise InputError(
                f"{option} must have the run's span={target.span} and aggregate={target.aggregate}, "
                f"got span={level.span} and aggregate={level.aggregate}."
            )
    return levels


def _read_labels(
    source: LabelledSource,
    stored: StoredData,
    levels: Mapping[str, AggregateLabelConfig],
    options: LabelOptions,
) -> dict[str, Label]:
    """Return the labels as they are in the files, without the levels whose labels are all empty."""
    task = stored.task
    tags = next(iter(task.targets.values())).columns
    recordings = source.get_recordings() if task.kind in ("binary", "multilabel") else None
    file_levels = {name: level for name, level in levels.items() if not level.from_frames}
    if options.events is not None:
        if recordings is None:
            raise InputError("data.events needs a run on audio or video with a binary or multilabel task.")
        if options.target is not None or options.target_path is not None:
            raise InputError("data.events and data.target both give frame labels. Set only one.")
        recordings.read_events(parse_tables("data.events", options.events))
        assert recordings.events is not None
        require_class_indices(recordings.events.get_class_names(), tags, "The labels in data.events")
        recordings.events = recordings.events.rename_classes(tags)
    lists_tags = any(task.targets[name].columns != stored.coarse[name]["column"] for name in file_levels)
    if recordings is not None and (lists_tags or stored.target == [EVENT_TARGET]):
        recordings.tags = tags

    labels = {
        name: source.read_aggregate_label(level, f"data.coarse.{name}") for name, level in file_levels.items()
    }
    columns = to_name_list(options.target) or stored.target
    if recordings is not None and options.events is not None:
        recordings.tags = tags
        labels = {"frame": source.read_frame_label([EVENT_TARGET])} | labels
    elif options.target_path is not None and not columns:
        raise InputError("data.target_path needs data.target, because the run had no frame labels.")
    elif columns and (
        options.target is not None or options.target_path is not None or source.has_frame_label(columns)
    ):
        labels = {"frame": source.read_frame_label(columns)} | labels
    return {name: label for name, label in labels.items() if label.labelled_mask.any()}


def _match_classes(label: Label, task: Task, source: LabelledSource) -> Label:
    """Apply the conversions that `harmonize_labels` would infer only from a larger sample of labels."""
    if task.kind == "multilabel" and len(label.columns) == 1:
        return label.as_tags(next(iter(task.targets.values())).columns)
    is_flag = task.kind in ("binary", "multilabel") and label.aggregate not in ("sum", "mean")
    classes = set(task.classes)
    if is_flag and classes != {"0", "1"} and set(label.as_classes().classes or []) <= classes:
        return label.reindex_classes(task.classes)  # With the classes 1 and 2, a label 1 is negative.
    if not task.classes and source.table_format.missing is None:
        for column, values in zip(label.columns, label.values.T, strict=True):
            check_missing_codes(f"The label {column!r}", values)
    return label


def _check_width(name: str, label: Label, task: Task) -> None:
    is_class_index = task.kind == "multiclass" and (name == "frame" or task.targets[name].form == "class")
    expected_count = 1 if is_class_index else task.width
    if len(label.columns) != expected_count:
        raise InputError(
            f"The labels of level {name!r} must have {expected_count} column(s) for this run, "
            f"got {format_items(label.columns)}."
        )


def _describe_label_options(stored: StoredData, level_name: str) -> str:
    if level_name != "frame":
        columns = format_items(stored.coarse[level_name]["column"])
        return f"the labels {columns} in data.coarse.{level_name}.path"
    if stored.target == [EVENT_TARGET]:
        return "the events in data.events"
    return f"the labels {format_items(stored.target)} in data.path or data.target_path"
