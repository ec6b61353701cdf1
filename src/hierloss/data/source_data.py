"""`SourceData`, which combines a source, its labels, a split and an encoder into data sets of clips."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Self

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from hierloss.data.base import ClipData
from hierloss.data.clip_datasets import ClipDataset, EnsembleClipDataset
from hierloss.data.data_options import DataOptions
from hierloss.data.label_reading import read_groups, read_labels
from hierloss.data.labels import Label
from hierloss.data.layout import Layout
from hierloss.data.plan import DatasetStatistics, Plan, RunContext, plan_training
from hierloss.data.source import LabelledSource
from hierloss.data.splits import Split, assign_folds, build_split_table
from hierloss.data.tasks import Task
from hierloss.data.validation import compute_strata, select_validation
from hierloss.errors import InputError

logger = logging.getLogger(__name__)

_BAG_LABEL_SMOOTHING = 0.2
_MAX_SUMMARIZED_BAGS = 1000


class SourceData(ClipData):
    """The clips of ``source``, split, encoded, and with levels that suit the task of their labels.

    Attributes:
        kind: The task type.
        labels: All labels, by level name.
        used_labels: `labels` without the frame labels that ``labelled_share`` removes.
        parts: The clip indices of each split.
        task: The label scaling, fitted on the training clips.
        encoder: The input encoder, fitted on the training clips.
        source_state: The state of the source and the encoder.
        train_dataset: Each training clip once, whereas an ensemble's `train` has it once per member.
        hints: The ``hints`` argument of the model.
    """

    supports_stride = False  #: Whether its labels can follow a model with fewer outputs than frames.

    def __init__(self, source: LabelledSource, options: DataOptions, run_context: RunContext | None) -> None:
        context = run_context or RunContext()
        if context.stride > 1 and not self.supports_stride:
            raise InputError(
                f"The model has stride={context.stride}, but {type(self).__name__} needs an output "
                "for each frame. A stride works with data=audio, and with a user-defined data set."
            )
        self.source = source
        levels = {
            name: source.resolve_span(level, f"data.coarse.{name}") for name, level in options.coarse.items()
        }
        self.options = replace(options, coarse=levels)
        task_labels = read_labels(source, self.options, context.resumed["task"] if context.resumed else None)
        self.kind = task_labels.kind
        self.classes = task_labels.classes
        self.labels = task_labels.labels
        self._grouped_layout, self._requested_split = self._select_groups()
        self._prepare_run(context)

    @classmethod
    def open_new_source(cls, state: Mapping[str, Any], path: Any, **options: Any) -> LabelledSource:
        """Open ``path``, or data in memory, with the settings in ``state``. ``options`` replace some."""
        raise NotImplementedError

    @staticmethod
    def create_input_scaling(state: Mapping[str, Any]) -> Callable[[Tensor], Tensor] | None:
        """Return the encoder as a function that a loaded model applies to its input, or None."""
        return None

    @staticmethod
    def create_feature_extractor(state: Mapping[str, Any]) -> nn.Module | None:
        """Return the module that converts audio samples to frames, or None."""
        return None

    @staticmethod
    def levels_from_state(state: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        return Plan(**state["plan"]).merge_levels(Task.from_state(state["task"]).build_levels())

    @property
    def seed(self) -> int:
        return self.options.seed

    @property
    def members(self) -> int:
        """The number of networks in the ensemble."""
        return self._validation.member_count

    @property
    def cross_fitted(self) -> bool:
        """Whether each member is validated on a fold of the training clips."""
        return self._validation.is_cross_fitted

    def get_source_data(self) -> Self:
        return self

    def levels(self) -> dict[str, dict[str, Any]]:
        return self.plan.merge_levels(self.task.build_levels())

    def state_dict(self) -> dict[str, Any]:
        target = self.options.target
        state = {
            "source": self.source_state,
            "target": target,
            "coarse": {
                name: level.get_reading_options(target) for name, level in self.options.coarse.items()
            },
            "model": self.hints if self.context.takes_hints else {},
            "validated": self.val is not None if self._has_bags else None,
        }
        if self._validation.needs_state_flag:
            state["cross_fitted"] = True
        return copy.deepcopy(state) | {"task": self.task.state_dict(), "plan": asdict(self.plan)}

    def split_table(self) -> pl.DataFrame:
        return build_split_table(self.source.layout.keys, self.parts)

    def fold(self, index: int) -> Self:
        fold_data = copy.copy(self)
        fold_data._fit(index)
        return fold_data

    def refit(self, node: Mapping[str, Any], run_context: RunContext) -> Self | None:
        # A resumed state and a stride affect the source, and a user's constructor may depend on the seed.
        is_user_class = not type(self).__module__.startswith(f"{__package__}.")
        if is_user_class or run_context.resumed or self.context.resumed:
            return None
        if run_context.stride != self.context.stride:
            return None
        run_data = copy.copy(self)
        run_data.options = replace(self.options, seed=node["seed"], level_overrides=node["level_overrides"])
        run_data._prepare_run(run_context)
        return run_data

    def _select_groups(self) -> tuple[Layout, Split]:
        """Return the layout with the groups that a split keeps together, and that split."""
        return read_groups(self.source, self.options), self.options.split

    def _compute_strata(self) -> np.ndarray:
        return compute_strata(self._grouped_layout, self.labels, bool(self.classes))

    def _plan_training(self, statistics: DatasetStatistics, train_labels: dict[str, Label]) -> Plan:
        return plan_training(
            statistics,
            self.context,
            member_count=self.members,
            member_fraction=len(self.train) / (statistics.clip_count * self.members),
            has_bags=self._has_bags,
        )

    def _prepare_run(self, context: RunContext) -> None:
        """Select the validation method for the run that ``context`` describes, and fit its first fold."""
        self.context = context
        self._has_bags = context.takes_hints and self.source.contains_bags(self.labels)
        self._validation = select_validation(
            self._requested_split,
            self.labels,
            context,
            labelled_share=self.options.labelled_share,
            group_count=int(self._grouped_layout.group.max()) + 1,
            has_bags=self._has_bags,
        )
        self.folds = self._validation.split.run_count
        self._fit(0)
        sizes = ", ".join(f"{len(clips):,} {part}" for part, clips in self.parts.items())
        logger.info("Task: %s, with levels %s. Clips: %s.", self.kind, ", ".join(self.labels), sizes)
        if self.cross_fitted:
            logger.info(
                "There are few labels, so the run uses cross-fitting: each of %d networks is validated on "
                "one fold of the training clips and trained on the rest. The prediction is their mean.",
                self.members,
            )

    def _fit(self, run_index: int) -> None:
        """Split the clips for the cross-validation run ``run_index``, and fit on its training clips."""
        layout = self.source.layout
        strata = self._compute_strata()
        self.parts = self._validation.split.assign_clips(self._grouped_layout, strata, self.seed, run_index)
        self.used_labels = self._subsample_labels(run_index)
        _check_splits_have_labels(self.parts, self.used_labels, layout)
        train_labels = {
            name: label.select_clips(self.parts["train"], layout) for name, label in self.used_labels.items()
        }
        task = Task.fit(self.kind, self.classes, train_labels, layout, self.options.robust)
        self.task = replace(task, smoothing=_BAG_LABEL_SMOOTHING if self._has_bags else 0.0)
        self.encoder = self.source.create_encoder()
        self.encoder.fit(self.source, self.parts["train"], train_labels)
        self.source_state = self.source.state_dict() | self.encoder.state_dict()
        self._build_datasets(strata, run_index)
        statistics = DatasetStatistics.compute(self.train_dataset.lengths, train_labels)
        if self.options.auto_plan:
            self.plan = self._plan_training(statistics, train_labels)
        self.hints: dict[str, Any] = self.encoder.get_model_hints() | {
            "members": self.members,
            "clips": statistics.clip_count,
            "labels": statistics.frame_label_count or statistics.aggregate_label_count,
        }
        if self._has_bags:
            aggregate = next(iter(train_labels.values())).aggregate
            self.hints["bags"] = {"aggregate": aggregate, "summaries": _summarize_bags(self.train_dataset)}

    def _build_datasets(self, strata: np.ndarray, run_index: int) -> None:
        read_input = partial(self.source.read_input, self.encoder)
        targets = {
            name: (self.task.encode(name, label.values), label.span)
            for name, label in self.used_labels.items()
        }
        self.train_dataset, val_dataset, test_dataset = (
            ClipDataset(self.source.layout, read_input, clips, targets, cache=not self.source.lazy)
            for clips in self.parts.values()
        )
        train: ClipDataset | EnsembleClipDataset = self.train_dataset
        val: ClipDataset | EnsembleClipDataset = val_dataset
        if self.members > 1:
            is_held_out = np.zeros((len(self.train_dataset), self.members), bool)
            if self.cross_fitted:
                groups = self._grouped_layout.group[self.parts["train"]]
                folds = assign_folds(groups, strata, self.members, [self.seed, run_index, 4])
                is_held_out[np.arange(len(folds)), folds] = True
                val = EnsembleClipDataset(self.train_dataset, is_held_out)
            train = EnsembleClipDataset(self.train_dataset, ~is_held_out)
        frame_shape = tuple(self.train_dataset[0]["frames"].shape[1:])
        super().__init__(
            train, val or None, test_dataset or None, outputs=self.task.outputs, frame_shape=frame_shape
        )

    def _subsample_labels(self, run_index: int) -> dict[str, Label]:
        """Return the labels, with the frame labels subsampled to `labelled_share` outside the test split."""
        if self.options.labelled_share == 1 or "frame" not in self.labels:
            return self.labels
        label = self.labels["frame"]
        rows = np.flatnonzero(label.labelled_mask & ~np.isin(self.source.layout.clip, self.parts["test"]))
        rows = np.random.default_rng([self.seed, run_index, 3]).permutation(rows)
        values = label.values.copy()
        values[rows[round(self.options.labelled_share * len(rows)) :]] = np.nan
        return {**self.labels, "frame": replace(label, values=values)}


def _check_splits_have_labels(parts: dict[str, np.ndarray], labels: dict[str, Label], layout: Layout) -> None:
    for part, clips in parts.items():
        if len(clips) and not any(
            label.select_clips(clips, layout).labelled_mask.any() for label in labels.values()
        ):
            raise InputError(
                f"The {part} split is empty of labels: none of its {len(clips)} clip(s) has one. "
                "Change data.split or the seed, or label more clips."
            )


def _summarize_bags(bags: ClipDataset) -> Tensor:
    """Return each feature's mean, maximum and minimum for an evenly spaced sample of ``bags``."""
    sample = map(bags.read_input, bags.clips[:: -(-len(bags) // _MAX_SUMMARIZED_BAGS)])
    return torch.from_numpy(np.stack([np.r_[rows.mean(0), rows.max(0), rows.min(0)] for rows in sample]))
