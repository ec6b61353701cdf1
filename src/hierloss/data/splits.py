"""Assignment of clips to the training, validation and test splits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import polars as pl
import torch
from torch.utils.data import Subset

from hierloss.data.base import ClipData
from hierloss.data.layout import Layout
from hierloss.data.options import Count, check_count, format_suggestion, is_list, parse_options, to_name_list
from hierloss.errors import InputError

SPLIT_NAMES = ("train", "val", "test")
_TRAIN, _VAL, _TEST = range(3)
_DEFAULT_FRACTION = 0.15


def _parse_selection(option: str, value: object) -> float | Sequence[str]:
    if is_list(value) or (isinstance(value, int | float) and 0 <= value < 1):
        return value
    raise InputError(f"{option} must be a fraction from 0 to below 1, or a list of clips, got {value!r}.")


_Selection = Annotated[float | Sequence[str], _parse_selection]
_FoldCount = Annotated[int, partial(check_count, minimum=2)]


@dataclass(frozen=True)
class Split:
    """The ``data.split`` options.

    Attributes:
        method: ``random`` (stratified by class); ``shuffle`` (not stratified); ``time`` (the latest clips
            are the test split, preceded by the validation split); ``periodic`` (evenly spaced test clips, so
            0.2 selects every fifth); or ``kfold`` (stratified).
        val: The fraction of all clips that selects the best checkpoint, or a list of their keys.
            With None, it depends on the number of labels.
        test: The fraction of test clips, or a list of their keys. ``kfold`` tests on each fold instead.
        folds: The k of ``kfold``.
        repeats: The number of times that ``kfold`` is run, each with different folds.
    """

    method: Literal["random", "shuffle", "time", "periodic", "kfold"] = "random"
    val: _Selection | None = None
    test: _Selection = _DEFAULT_FRACTION
    folds: _FoldCount = 5
    repeats: Count = 1

    def __post_init__(self) -> None:
        if self.method == "kfold" and is_list(self.test):
            raise InputError("data.split.test cannot list clips under kfold, which tests on every clip.")
        if self.method != "kfold" and (self.folds, self.repeats) != (Split.folds, Split.repeats):
            raise InputError(f"data.split.folds and repeats need data.split.method=kfold, got {self.method}.")

    @property
    def run_count(self) -> int:
        return self.folds * self.repeats if self.method == "kfold" else 1

    def assign_clips(
        self, layout: Layout, strata: np.ndarray, seed: int, run_index: int = 0
    ) -> dict[str, np.ndarray]:
        """Return the clip indices of each split. ``strata`` has a class for each group of ``layout``."""
        if self.method in ("time", "periodic") and not layout.in_time_order:
            raise InputError(
                f"data.split.method={self.method} needs the clips' order in time. Set data.time to a column "
                "of dates, or use clip keys that are numbers or dates (with data.day_first if ambiguous)."
            )
        repeat, fold = divmod(run_index, self.folds)
        assignment = np.full(len(strata), _TRAIN)
        order = np.arange(len(layout))
        requested = {_TEST: self.test, _VAL: _DEFAULT_FRACTION if self.val is None else self.val}
        if self.method == "shuffle":
            order = torch.randperm(len(layout), generator=torch.Generator().manual_seed(seed)).numpy()
            requested = dict(sorted(requested.items()))
        for split, keys in requested.items():
            if is_list(keys):
                listed_groups = _find_groups(layout, to_name_list(keys), SPLIT_NAMES[split])
                if (assignment[listed_groups] != _TRAIN).any():
                    raise InputError("data.split.val and data.split.test must not list the same clip.")
                assignment[listed_groups] = split
        groups = pl.Series(layout.group[order]).unique(maintain_order=True).to_numpy()
        for split, fraction in requested.items():
            unassigned = groups[assignment[groups] == _TRAIN]
            if split == _TEST and self.method == "kfold":
                if self.folds > len(unassigned):
                    raise InputError(
                        f"data.split.folds={self.folds} needs as many clips, got {len(unassigned)}."
                    )
                shuffled_groups = _shuffle_within_strata(unassigned, strata, [seed, repeat])
                assignment[shuffled_groups[fold :: self.folds]] = split
            elif isinstance(fraction, int | float) and fraction > 0:
                split_seed = [seed, run_index, split]
                assignment[self._select_groups(unassigned, strata, fraction, split, split_seed)] = split
        for split, name in enumerate(SPLIT_NAMES):
            if requested.get(split, True) and not (assignment == split).any():
                raise InputError(
                    f"The {name} split is empty: {len(assignment)} clip(s) are too few for "
                    f"data.split.val={requested[_VAL]} and data.split.test={self.test}. "
                    "Change those fractions (0 drops a split), or make more clips."
                )
        clip_splits = assignment[layout.group[order]]
        return {name: order[clip_splits == split] for split, name in enumerate(SPLIT_NAMES)}

    def _select_groups(
        self, unassigned: np.ndarray, strata: np.ndarray, fraction: float, split: int, seed: list[int]
    ) -> np.ndarray:
        if self.method == "periodic" and split == _TEST:
            step = Fraction(fraction).limit_denominator(1000)
            cumulative_counts = np.arange(len(unassigned) + 1) * step.numerator // step.denominator
            return unassigned[np.diff(cumulative_counts) > 0]
        count = min(max(1, round(fraction * len(strata))), len(unassigned))
        if self.method == "shuffle":
            return unassigned[:count]
        if self.method == "time":
            return unassigned[len(unassigned) - count :]
        positions = (np.arange(count) + 0.5) * len(unassigned) / max(count, 1)
        return _shuffle_within_strata(unassigned, strata, seed)[positions.astype(int)]


class SplitData(ClipData):
    """A plain data set of ``clips``, divided by the config's ``split``. A clip's key is its index.

    If the data set has a list ``groups`` with an entry for each clip, a split keeps each group together.
    """

    def __init__(self, clips: Any, split: Mapping[str, Any], seed: int, run_index: int = 0) -> None:
        self.clips = ClipData(clips).train
        self.options = split
        self.seed = seed
        indices = np.arange(len(clips))
        self.keys = pl.DataFrame({"clip": indices})
        layout = Layout(self.keys, np.arange(len(clips) + 1), np.zeros_like(indices), indices)
        groups = getattr(clips, "groups", None)
        if isinstance(groups, list | np.ndarray) and len(groups) == len(clips):
            layout = layout.group_clips(np.array([*map(str, groups)]))
        try:
            options = parse_options(Split, "split", {"method": "shuffle", **split})
            self.parts = options.assign_clips(layout, np.zeros(layout.group.max() + 1, int), seed, run_index)
        except InputError as error:  # These options are at the root of the config.
            raise InputError(str(error).replace("data.split", "split")) from None
        self.folds = options.run_count
        train, val, test = (Subset(clips, part.tolist()) for part in self.parts.values())
        super().__init__(train, val or None, test or None)

    def fold(self, index: int) -> SplitData:
        return SplitData(self.clips, self.options, self.seed, index)

    def split_table(self) -> pl.DataFrame:
        return build_split_table(self.keys, self.parts)


def build_split_table(keys: pl.DataFrame, parts: Mapping[str, np.ndarray]) -> pl.DataFrame:
    """Return ``keys`` with a column that names each clip's split."""
    assignment = np.zeros(len(keys), int)
    for split, name in enumerate(SPLIT_NAMES):
        assignment[parts[name]] = split
    column_name = "split_" if "split" in keys.columns else "split"
    return keys.with_columns(pl.Series(column_name, SPLIT_NAMES).gather(assignment))


def assign_folds(groups: np.ndarray, strata: np.ndarray, fold_count: int, seed: list[int]) -> np.ndarray:
    """Return a stratified fold index for each entry of ``groups``. Equal entries share a fold."""
    shuffled_groups = _shuffle_within_strata(np.unique(groups), strata, seed)
    folds = np.zeros(len(strata), int)
    folds[shuffled_groups] = np.arange(len(shuffled_groups)) % fold_count
    return folds[groups]


def _shuffle_within_strata(groups: np.ndarray, strata: np.ndarray, seed: list[int]) -> np.ndarray:
    """Sort ``groups`` by stratum, with ties in random order. Any evenly spaced sample is then stratified."""
    groups = np.random.default_rng(seed).permutation(groups)
    return groups[np.argsort(strata[groups], kind="stable")]


def _find_groups(layout: Layout, requested_keys: list[str], split_name: str) -> np.ndarray:
    keys = layout.keys.to_series()
    if keys.dtype == pl.Datetime and (keys == keys.dt.truncate("1d")).all():
        # pandas stores dates as midnight, and a key may be listed in either form.
        requested_keys = [key.removesuffix(" 00:00:00.000000") for key in requested_keys]
        keys = keys.dt.date()
    keys = keys.cast(str)
    for key in requested_keys:
        if key not in keys:
            hint = format_suggestion(key, keys.unique(maintain_order=True))
            raise InputError(f"data.split.{split_name} lists {key!r}, which is not a clip. {hint}")
    return layout.group[keys.is_in(requested_keys).to_numpy()]
