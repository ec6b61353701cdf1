"""The scores of a constant prediction and the number of labels, for any data set and any levels."""

from __future__ import annotations

import io
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hierloss.core.level import Level
from hierloss.engine import EvaluationResult
from hierloss.system.files import write_atomically

#: The constant prediction by level name, and then by "loss" or metric name.
type Constants = Mapping[str, Mapping[str, Tensor]]

_MAX_TRAINING_VALUES = 2**22  # per level
_MIN_PROBABILITY = 1e-6
#: For a constant, AUROC is always 0.5, and a correlation is undefined or a rounding error.
_RANKING_METRIC_PATTERN = re.compile("AUROC|CorrCoef")
#: What a user's loss or metric raises for an input outside its domain.
_DOMAIN_ERRORS = (RuntimeError, ValueError, IndexError, TypeError)


@dataclass
class _ConstantScore:
    """Accumulate the score of `constant`: the value of `metric`, or the level's loss if that is None."""

    level: Level
    constant: Tensor
    metric: Any = None
    loss_sum: float = 0.0
    row_count: int = 0

    def __post_init__(self) -> None:
        if self.metric is not None:
            self.metric = self.metric.clone().to(self.constant.device)
            self.metric.reset()
            for module in self.metric.modules():
                module.distributed_available_fn = lambda: False  # Only rank 0 computes baselines.

    def update(self, target: Tensor) -> None:
        prediction = self.constant.expand(len(target), *self.constant.shape).contiguous()
        self.row_count += len(target)
        try:
            if self.metric is not None:
                with warnings.catch_warnings(action="ignore"):  # Some metrics warn about zero variance.
                    self.metric.update(prediction, target)
            else:
                target = target.to(prediction.dtype) if target.shape == prediction.shape else target
                self.loss_sum += float(self.level.loss(prediction, target)) * len(target)
        except _DOMAIN_ERRORS:
            self.loss_sum = math.nan

    def compute(self) -> float:
        """Return the score, or NaN if it is undefined or not a scalar."""
        if not self.row_count or math.isnan(self.loss_sum):
            return math.nan
        if self.metric is None:
            return self.loss_sum / self.row_count
        try:
            with warnings.catch_warnings(action="ignore"):
                return float(self.metric.compute())
        except _DOMAIN_ERRORS:
            return math.nan


class ConstantBaseline:
    """Accumulates each level's label count, and the loss and metrics of `constants`."""

    def __init__(self, levels: Iterable[Any], constants: Constants, device: torch.device) -> None:
        self.label_counts: dict[str, int] = defaultdict(int)
        self._scores = {
            level.name: {
                name: _ConstantScore(level, constant.to(device), level.metrics.get(name))
                for name, constant in constants.get(level.name, {}).items()
            }
            for level in levels
        }

    @torch.no_grad()
    def update(self, results: Mapping[str, EvaluationResult]) -> None:
        for level_name, result in results.items():
            self.label_counts[level_name] += result.count
            if len(result.target):
                for score in self._scores[level_name].values():
                    score.update(result.target)

    def compute(self) -> dict[str, float]:
        """Return `LEVEL/label_count`, and `LEVEL/constant_SCORE` for each score that is defined."""
        values: dict[str, float] = {f"{name}/label_count": count for name, count in self.label_counts.items()}
        for level_name, scores in self._scores.items():
            for name, score in scores.items():
                if math.isfinite(value := score.compute()):
                    values[f"{level_name}/constant_{name}"] = value
        return values


@torch.no_grad()
def fit_constants(
    levels: Iterable[Any], batch_results: Iterable[Mapping[str, EvaluationResult]]
) -> Constants:
    """Return, for each score, the best of the mean, the median and the class frequencies of the targets.

    The predictions in `batch_results` determine only the shape and the scale of each constant.
    """
    targets: dict[str, list[Tensor]] = defaultdict(list)
    predictions: dict[str, Tensor] = {}
    value_counts: dict[str, int] = defaultdict(int)
    for results in batch_results:
        for name, result in results.items():
            if len(result.target) and value_counts[name] < _MAX_TRAINING_VALUES:
                targets[name].append(result.target)
                predictions.setdefault(name, result.prediction)
                value_counts[name] += result.prediction.numel()
    return {
        level.name: _select_constants(level, predictions[level.name], torch.cat(targets[level.name]))
        for level in levels
        if len({target.shape[1:] for target in targets[level.name]}) == 1
    }


def save_constants(path: Path, constants: Constants) -> None:
    buffer = io.BytesIO()  # On a full disk, `torch.save` would raise `RuntimeError` and not `OSError`.
    torch.save(constants, buffer)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getvalue())


def load_constants(path: Path) -> Constants:
    return torch.load(path, map_location="cpu", weights_only=True)


def _select_constants(level: Level, prediction: Tensor, target: Tensor) -> dict[str, Tensor]:
    """Return the best constant on `target` for "loss" and for each of the level's metrics."""

    def select_best(candidates: list[Tensor], metric: Any = None, sign: int = 1) -> Tensor | None:
        costs = {}
        for index, candidate in enumerate(candidates):
            score = _ConstantScore(level, candidate, metric)
            score.update(target)
            if math.isfinite(value := score.compute()):
                costs[index] = sign * value
        return candidates[min(costs, key=costs.__getitem__)] if costs else None

    groups = _list_candidates(prediction, target)
    best = select_best([candidate for group in groups for candidate in group])
    if best is None:
        return {}
    same_scale = next(group for group in groups if any(candidate is best for candidate in group))
    constants = {"loss": best}
    for name, metric in level.metrics.items():
        if any(_RANKING_METRIC_PATTERN.search(type(module).__name__) for module in metric.modules()):
            continue
        directions = (getattr(module, "higher_is_better", None) for module in metric.modules())
        higher_is_better = next((direction for direction in directions if direction is not None), None)
        selected = None
        if higher_is_better is not None and len(same_scale) > 1:
            selected = select_best(same_scale, metric, -1 if higher_is_better else 1)
        constants[name] = best if selected is None else selected
    return constants


def _list_candidates(prediction: Tensor, target: Tensor) -> list[list[Tensor]]:
    """Return candidate constants, grouped by scale: that of the labels, logits, or logarithms."""
    dtype = torch.promote_types(prediction.dtype, torch.float32)
    has_class_axis = prediction.ndim > 1 and prediction.shape[1] > 1
    if target.shape[1:] == prediction.shape[1:]:
        values = target.to(dtype)
        mean = values.nanmean(0).nan_to_num()
        log_mean = mean.clamp_min(_MIN_PROBABILITY).log()
        if has_class_axis and bool((prediction.logsumexp(1).abs() < 1e-4).all()):  # log-probabilities
            return [[log_mean]]
        median = values.nanmedian(0).values.nan_to_num()
        return [[mean, median], [mean.logit(_MIN_PROBABILITY)], [log_mean]]
    if has_class_axis and not target.is_floating_point() and target.shape[1:] == prediction.shape[2:]:
        class_count = prediction.shape[1]
        counts = target[(target >= 0) & (target < class_count)].long().bincount(minlength=class_count)
        frequencies = F.normalize(counts.to(dtype), p=1, dim=0).clamp_min(_MIN_PROBABILITY)
        frequencies = frequencies.view(-1, *[1] * (prediction.ndim - 2)).expand(prediction.shape[1:])
        are_probabilities = bool((prediction >= 0).all() and ((prediction.sum(1) - 1).abs() < 1e-4).all())
        return [[frequencies if are_probabilities else frequencies.log()]]
    return []
