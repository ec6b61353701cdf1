"""Label containers, task inference, and conversion of all levels' labels to one task."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import numpy as np

from hierloss import pooling
from hierloss.data.class_names import (
    fold_name,
    merge_class_names,
    require_class_indices,
    split_tags,
)
from hierloss.data.data_frames import Tables
from hierloss.data.layout import Layout, Span
from hierloss.data.options import (
    Names,
    Text,
    check_choice,
    check_count,
    format_items,
    normalize_unicode,
    parse_options,
    to_name_list,
)
from hierloss.errors import InputError

NUMERIC_TASKS = ("regression", "count", "proportion")
TaskKind = Literal["regression", "count", "proportion", "binary", "multiclass", "multilabel"]
_NEGATIVE_CLASS = re.compile(
    r"(no|not|non|neg|negative|n|f|false|off|absent|normal|none)([\W_].*)?|-?0|-1", re.IGNORECASE
)
_POSITIVE_CLASS = re.compile(r"yes|y|t|true|on|pos|positive|present", re.IGNORECASE)
_MIN_PROPORTION_LABELS = 20


def _is_duration(span: object) -> bool:
    return bool(re.fullmatch(r"[1-9]\d*(s|min|h|d|w)", str(span)))


def _parse_span(option: str, value: object) -> Span:
    if value == "clip" or _is_duration(value):
        return str(value)
    return check_count(f"{option}, if not 'clip' or a duration such as 6h or 1d,", value)


def _parse_aggregate(option: str, value: object) -> str:
    check_choice(option, value, ["sum", "mean", "max", *pooling.POOLING_REGISTRY])
    return str(value)


@dataclass(frozen=True)
class AggregateLabelConfig:
    """One entry of ``data.coarse``: the location of a level's labels, and their relation to its frames.

    Attributes:
        column: The label column or columns. For arrays, the key in each file.
        path: The table that contains the labels, if not the main table.
        key: The columns that join that table to the main table, as names or as ``{main: other}``.
            The default is ``data.clip``.
        time: The column of that table that identifies a window within a clip.
        unmatched: How to handle rows of that table that match no clip: ``error`` or ``ignore``.
        from_frames: Whether to aggregate the frame labels, in windows where all frames are labelled.
        aggregate: The function from frame values to the label. The default depends on the task.
        span: The number of frames per label, a duration such as ``"1d"``, or ``"clip"``.
        holes: How to interpret a sum or mean over a window with missing rows: ``unknown`` discards the
            label, and ``zero`` applies it to the rows that are present.
    """

    column: Names = None
    path: Tables | None = None
    key: Names | Mapping[str, str] = None
    time: Text | None = None
    unmatched: Literal["error", "ignore"] = "error"
    from_frames: bool = False
    aggregate: Annotated[str, _parse_aggregate] | None = None
    span: Annotated[Span, _parse_span] = "clip"
    holes: Literal["unknown", "zero"] = "unknown"

    @staticmethod
    def parse(section: Mapping[str, Any] | None) -> dict[str, AggregateLabelConfig]:
        """Validate the config ``section`` and return its non-default entries by level name."""
        if not isinstance(section, Mapping | None):
            raise InputError(f"data.coarse must be a mapping from level names to options, got {section!r}.")
        levels = {}
        for name, level_options in (section or {}).items():
            option = f"data.coarse.{name}"
            level = parse_options(AggregateLabelConfig, option, level_options or {})
            if level != AggregateLabelConfig(holes=level.holes):
                if name == "frame" or not re.fullmatch(r"\w[\w-]*", str(name)):
                    raise InputError(f"{option}: a coarse level's name must be one word, and not 'frame'.")
                level.validate(option)
                levels[str(name)] = level
        return levels

    @property
    def has_duration_span(self) -> bool:
        """Whether ``span`` is a duration, which the source must convert to a frame count."""
        return _is_duration(self.span)

    def get_reading_options(self, target: list[str]) -> dict[str, Any]:
        """Return the options that prediction needs to read this level's labels from new files."""
        key = (
            {str(main): str(other) for main, other in self.key.items()}
            if isinstance(self.key, Mapping)
            else to_name_list(self.key)
        )
        return {
            "column": to_name_list(self.column) or target,
            "key": key or None,
            "time": self.time,
            "span": self.span,
            "holes": self.holes,
        }

    def validate(self, option: str) -> None:
        """Raise `InputError` for contradictory fields. ``option`` is this entry's config path."""
        if (self.column is None) != self.from_frames:
            raise InputError(f"{option} needs either column=NAME or from_frames=true.")
        if self.path is None and (self.key is not None or self.time is not None):
            raise InputError(f"{option}.key and .time describe another table, so they need {option}.path.")


@dataclass(frozen=True)
class NumericReading:
    """The alternative interpretation as numbers of text labels such as ``1,2``, which can list class IDs.

    Attributes:
        example: The location and value of an ambiguous cell, for error messages.
        values: The number that each of the label's classes denotes.
        error: The error message if not all classes are valid numbers.
    """

    example: str
    values: list[float] = field(default_factory=list)
    error: str | None = None


@dataclass(frozen=True)
class Label:
    """The labels of one level.

    Attributes:
        columns: The names of the label columns.
        values: A float array ``[rows or windows, columns]``, with NaN where there is no label.
        classes: For categorical labels, the names that ``values`` indexes.
        span: The level's span, or None for frame labels.
        aggregate: The level's aggregation function.
        numeric_reading: Set if the task decides whether ``classes`` are tag lists or numbers.
    """

    columns: list[str]
    values: np.ndarray
    classes: list[str] | None = None
    span: Span | None = None
    aggregate: str | None = None
    numeric_reading: NumericReading | None = None

    @property
    def known_values(self) -> np.ndarray:
        """The non-NaN values, flattened."""
        return self.values[~np.isnan(self.values)]

    @property
    def labelled_mask(self) -> np.ndarray:
        """A mask of the rows with at least one value."""
        return ~np.isnan(self.values).all(1)

    def as_numbers(self) -> Label:
        """Apply ``numeric_reading``, if there is one."""
        if self.numeric_reading is None:
            return self
        if self.numeric_reading.error is not None:
            raise InputError(self.numeric_reading.error)
        values = self._map_classes(self.numeric_reading.values)
        return replace(self, values=values, classes=None, numeric_reading=None)

    def as_classes(self) -> Label:
        """Convert numeric labels to categorical labels, with one class for each distinct number."""
        if self.classes is not None:
            return self
        numbers = np.unique(self.known_values)
        codes = np.where(np.isnan(self.values), np.nan, np.searchsorted(numbers, self.values))
        return replace(self, values=codes, classes=[f"{number:.15g}" for number in numbers])

    def reindex_classes(self, classes: list[str]) -> Label:
        """Convert the labels to indices into ``classes``."""
        label = self.as_classes()
        indices = require_class_indices(
            label.classes or [], classes, f"The labels in {format_items(self.columns)}"
        )
        return replace(label, values=label._map_classes(indices), classes=classes, numeric_reading=None)

    def order_by_class(self, classes: list[str]) -> Label:
        """Reorder per-class columns, such as ``walk`` or ``share_walk``, to match ``classes``."""
        order = []
        for name in classes:
            pattern = re.compile(rf"(.*[\W_])?{re.escape(name)}([\W_].*)?", re.IGNORECASE)
            exact_matches = [index for index, column in enumerate(self.columns) if column == name]
            order += exact_matches or [
                index for index, column in enumerate(self.columns) if pattern.fullmatch(column)
            ]
        if not order and all(column.endswith(f"_{index}") for index, column in enumerate(self.columns)):
            order = list(range(len(self.columns)))  # The columns of an array are named by index.
        if len(order) != len(classes) or sorted(order) != list(range(len(self.columns))):
            raise InputError(
                f"A multiclass label is one column of classes, or one column named after each of "
                f"{format_items(classes)}, got {format_items(self.columns)}."
            )
        values = self.values[:, order]
        if self.aggregate == "mean":  # Normalize counts and percentages to fractions.
            total = values.sum(1, keepdims=True)
            values = values / np.where(total > 0, total, np.where(total == 0, np.nan, 1))
        return replace(self, columns=classes, values=values)

    def as_tags(self, tags: list[str]) -> Label:
        """Convert one column of tag lists, such as ``cat,dog``, to a multi-hot encoding of ``tags``."""
        label = self.as_classes()
        tag_lists = [split_tags(name, tags) for name in label.classes or []]
        used_tags = sorted({tag for tag_list in tag_lists for tag in tag_list})
        indices = require_class_indices(used_tags, tags, f"The labels in {format_items(self.columns)}")
        index_by_tag = dict(zip(used_tags, indices, strict=True))
        multi_hot = np.zeros((len(tag_lists) + 1, len(tags)))
        multi_hot[-1] = np.nan
        for row, tag_list in enumerate(tag_lists):
            multi_hot[row, [index_by_tag[tag] for tag in tag_list]] = 1
        values = multi_hot[np.nan_to_num(label.values[:, 0], nan=-1).astype(int)]
        return replace(self, columns=tags, values=values, classes=None, numeric_reading=None)

    def select_clips(self, clips: np.ndarray, layout: Layout) -> Label:
        """Return a copy in which the labels of all clips except ``clips`` are NaN."""
        is_selected = np.zeros(len(layout), bool)
        is_selected[clips] = True
        return self.mask_windows(~np.repeat(is_selected, np.diff(layout.get_window_bounds(self.span))))

    def mask_windows(self, windows: np.ndarray) -> Label:
        """Return a copy in which the labels are NaN where the mask ``windows`` is true."""
        return replace(self, values=np.where(windows[:, None], np.nan, self.values))

    def encode_one_hot(self, class_count: int) -> np.ndarray:
        return np.where(np.isnan(self.values), np.nan, self.values == np.arange(class_count))

    def _map_classes(self, class_values: list[int] | list[float]) -> np.ndarray:
        return np.array([*class_values, np.nan])[np.nan_to_num(self.values, nan=-1).astype(int)]


def infer_task(labels: list[Label]) -> str:
    """Infer the task from ``labels``, which are ordered from the finest level to the coarsest."""
    if any(label.aggregate == "sum" for label in labels):
        labels = [label.as_numbers() for label in labels]
    for label in labels:
        if label.numeric_reading is not None:
            raise InputError(
                f"{label.numeric_reading.example} may be a list of class IDs or a number. For lists, set "
                "data.task=multilabel. For numbers, set data.task=regression, or data.decimal=comma."
            )
    finest = labels[0]
    binary_task = "binary" if len(finest.columns) == 1 else "multilabel"
    if finest.classes is not None:
        if _contains_tag_lists(labels):
            return "multilabel"
        return binary_task if len(set(map(fold_name, finest.classes))) <= 2 else "multiclass"
    values = finest.known_values
    if binary_task == "binary" and any(len(label.columns) > 1 for label in labels):
        return "multiclass"  # Frames have class indices, and a coarser level has one column per class.
    if finest.aggregate == "mean" and binary_task == "multilabel" and values.min() >= 0:
        totals = finest.values[finest.labelled_mask].sum(1)
        if np.allclose(totals, 1, atol=0.02):
            return "multiclass"
    if finest.aggregate != "sum" and (np.isin(values, [0, 1]).all() or np.isin(values, [-1, 1]).all()):
        return binary_task
    if any((label.known_values < 0).any() for label in labels):
        return "regression"
    if (values == values.round()).all():
        return "count"
    return "proportion" if _are_proportions(labels) else "regression"


def _are_proportions(labels: list[Label]) -> bool:
    """Return whether non-negative ``labels`` imply that frame values are at most 1."""
    unsummed = [label for label in labels if label.span is None or label.aggregate not in (None, "sum")]
    # A few small frame labels are insufficient evidence if sums may come from larger values.
    min_count = 1 if len(unsummed) == len(labels) else _MIN_PROPORTION_LABELS
    label_count = sum(label.known_values.size for label in unsummed)
    return label_count >= min_count and all((label.known_values <= 1).all() for label in unsummed)


def _contains_tag_lists(labels: list[Label]) -> bool:
    """Return whether cells are tag lists, which is certain if a tag occurs alone or at several indices."""
    cells = [name for label in labels for name in label.classes or []]
    tag_lists = {tuple(split_tags(cell)) for cell in cells}
    occurrences = {(tag, index, len(tags) > 1) for tags in tag_lists for index, tag in enumerate(tags)}
    if len({tag for tag, _, _ in occurrences}) < len(occurrences):
        return True
    if len(occurrences) < sum(map(len, tag_lists)):
        example = next(cell for cell in cells if len(split_tags(cell)) > 1)
        raise InputError(
            f"{example!r} in {format_items(labels[0].columns)} may be one class or a list of several. "
            "Set data.task=multiclass or data.task=multilabel."
        )
    return False


def harmonize_labels(
    task: str, labels: dict[str, Label], classes: list[str], stored_task: Mapping[str, Any] | None = None
) -> tuple[dict[str, Label], list[str]]:
    """Assign each level its default aggregate, and index all levels by one list of classes.

    Args:
        task: A `TaskKind`.
        labels: The labels by level name.
        classes: The value of ``data.classes``.
        stored_task: For a resumed run, the `Task.state_dict` whose classes are reused.

    Returns:
        The converted labels, and the classes.
    """
    stored_columns = next(iter(stored_task["targets"].values()))["columns"] if stored_task else []
    if task != "multilabel":
        labels = {
            name: label.as_numbers() if task != "multiclass" or _has_numeric_classes(label) else label
            for name, label in labels.items()
        }
    single_columns = {name: label for name, label in labels.items() if len(label.columns) == 1}
    tag_lists = [split_tags(cell) for label in single_columns.values() for cell in label.classes or []]
    if task == "multilabel" and any(len(tag_list) > 1 for tag_list in tag_lists):
        if not all(tag.isdigit() for tag_list in tag_lists for tag in tag_list):
            # A numeric column contains tags only if the other tags are class IDs too.
            single_columns = {name: label for name, label in single_columns.items() if label.classes}
        tags = [*map(normalize_unicode, classes)] or stored_columns
        tag_names = [
            [tag for cell in label.as_classes().classes or [] for tag in split_tags(cell, tags)]
            for label in single_columns.values()
        ]
        tags = merge_class_names(tag_names, tags)
        labels = labels | {name: label.as_tags(tags) for name, label in single_columns.items()}
        classes = []
    labels = {
        name: replace(label, aggregate=label.aggregate or _get_default_aggregate(task, label))
        for name, label in labels.items()
    }
    categorical_levels = [name for name, label in labels.items() if _is_categorical(task, label)]
    if not classes:
        classes = (
            list(stored_task["classes"]) if stored_task else _infer_classes(task, labels, categorical_levels)
        )
    width = len(classes) if task == "multiclass" else len(next(iter(labels.values())).columns)
    for name, label in labels.items():
        if name in categorical_levels:
            labels[name] = label.reindex_classes(classes)
        elif task == "multiclass":
            labels[name] = label.order_by_class(classes)
        _validate_label(task, name, labels[name], width, classes)
    return labels, classes


def aggregate_frame_labels(frames: Label, level: AggregateLabelConfig, task: str, layout: Layout) -> Label:
    """Aggregate frame labels over the windows of ``level``. A window with an unlabelled frame gets NaN."""
    columns = frames.columns
    values = frames.values
    if task == "multiclass":
        columns = frames.classes or []
        values = frames.encode_one_hot(len(columns))
    aggregate = level.aggregate or _get_default_aggregate(task, replace(frames, span=level.span))
    sizes = layout.get_window_sizes(level.span)
    has_rows = sizes > 0
    reduction = np.add if aggregate in ("sum", "mean") else np.maximum  # Both propagate NaN.
    pooled = np.full((len(sizes), len(columns)), np.nan)
    pooled[has_rows] = reduction.reduceat(values, (np.cumsum(sizes) - sizes)[has_rows])
    if aggregate == "mean":
        pooled[has_rows] /= sizes[has_rows, None]
    return Label(columns, pooled, None, level.span, aggregate)


def _has_numeric_classes(label: Label) -> bool:
    return label.numeric_reading is not None and label.numeric_reading.error is None


def _get_default_aggregate(task: str, label: Label) -> str | None:
    if label.span is None:
        return None
    if task == "multiclass":
        return "mean"
    if task in NUMERIC_TASKS or (label.classes is None and (label.known_values > 1).any()):
        return "sum"
    return "max" if (label.known_values == label.known_values.round()).all() else "mean"


def _is_categorical(task: str, label: Label) -> bool:
    if task == "multiclass":
        return len(label.columns) == 1
    if task in NUMERIC_TASKS:
        return False
    is_in_unit_interval = ((label.known_values >= 0) & (label.known_values <= 1)).all()
    return label.classes is not None or not (is_in_unit_interval or label.aggregate in ("sum", "mean"))


def _infer_classes(task: str, labels: dict[str, Label], categorical_levels: list[str]) -> list[str]:
    if task in NUMERIC_TASKS:
        return []
    if not categorical_levels:
        return next(iter(labels.values())).columns if task == "multiclass" else ["0", "1"]
    classes = merge_class_names(
        (labels[name].as_classes().classes or [] for name in categorical_levels), sort=False
    )
    if task != "multiclass" and len(classes) == 2:
        polarity = [
            bool(_POSITIVE_CLASS.fullmatch(name)) - bool(_NEGATIVE_CLASS.fullmatch(name)) for name in classes
        ]
        if polarity[0] > polarity[1]:
            classes.reverse()
        is_text = labels[categorical_levels[0]].classes is not None
        if polarity[0] == polarity[1] and is_text and any(label.span for label in labels.values()):
            raise InputError(
                f"Pooling needs to know which of {format_items(classes)} is the positive class. "
                "Set data.classes=[NEGATIVE,POSITIVE]."
            )
    return classes


def _validate_label(task: str, name: str, label: Label, width: int, classes: list[str]) -> None:
    subject = f"Level {name!r} ({format_items(label.columns, 5)})"
    values = label.known_values
    if task in ("binary", "multilabel") and len(classes) != 2:
        raise InputError(f"{subject}: data.task={task} needs two classes, got {format_items(classes)}.")
    if task == "multiclass" and len(classes) < 2:
        raise InputError(
            f"{subject}: data.task=multiclass needs two classes or more, got {format_items(classes)}."
        )
    if task in NUMERIC_TASKS and label.classes is not None:
        raise InputError(
            f"{subject} must hold numbers for data.task={task}, got {format_items(label.classes, 5)}."
        )
    if task != "multiclass" and len(label.columns) != width:
        raise InputError(f"{subject} must have {width} column(s), one for each of the finest level's.")
    if task != "regression" and (values < 0).any():
        raise InputError(f"{subject} must not be negative for data.task={task}, got {values.min():g}.")
    if task not in ("regression", "count") and label.classes is None:
        if label.aggregate != "sum" and (values > 1).any():
            raise InputError(f"{subject} must lie from 0 to 1 unless aggregate=sum, got {values.max():g}.")
        if task == "multiclass" and np.isnan(label.values[label.labelled_mask]).any():
            raise InputError(
                f"{subject} must give every class or none, got a partly empty row. Write 0 there."
            )
    has_scores = task in NUMERIC_TASKS or (task == "multiclass" and label.classes is not None)
    if has_scores and label.aggregate in ("noisy_or", "linear_softmax"):
        raise InputError(f"{subject}: {label.aggregate} pools probabilities, and cannot give a {task} label.")
