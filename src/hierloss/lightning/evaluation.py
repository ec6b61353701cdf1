"""Accumulation of losses and metrics over a validation or test epoch, on any number of ranks."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import CombinedLoader, move_data_to_device
from torch import Tensor
from torchmetrics import Metric

from hierloss.core.level import Level
from hierloss.engine import EvaluationResult
from hierloss.lightning.distributed import all_gather_object


class EvaluationEpoch:
    """Accumulator for one validation or test epoch.

    Only `compute` communicates, so ranks may call `update` different numbers of times.
    """

    def __init__(self, levels: Iterable[Any], trainer: pl.Trainer) -> None:
        self.stage = "test" if trainer.testing else "val"
        loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        device = trainer.strategy.root_device
        self.accumulators = [ScoreAccumulator(levels, device) for _ in CombinedLoader(loaders).flattened]

    def update(self, results: Mapping[str, EvaluationResult], loader_index: int) -> None:
        """Add the `results` of one batch, keyed by level name."""
        self.accumulators[loader_index].update(results)

    def compute(self) -> dict[str, Tensor]:
        """Return every loss and metric by its logging key. The result is equal on all ranks."""
        values = {}
        for index, accumulator in enumerate(self.accumulators):
            suffix = f"/dataloader_idx_{index}" if len(self.accumulators) > 1 else ""
            for key, value in accumulator.compute().items():
                values[f"{self.stage}/{key}{suffix}"] = value
        return values


class ScoreAccumulator:
    """Accumulates the losses and metrics of `levels` on `device` over the batches of one loader.

    If `all_ranks` is True, `compute` is a collective that covers all ranks. Otherwise it is local.
    """

    def __init__(self, levels: Iterable[Any], device: torch.device, *, all_ranks: bool = True) -> None:
        self._accumulators = {level.name: _LevelAccumulator(level, device) for level in levels}
        self._all_ranks = all_ranks

    def update(self, results: Mapping[str, EvaluationResult]) -> None:
        """Add the `results` of one batch, keyed by level name."""
        for name, result in results.items():
            self._accumulators[name].update(result)

    def compute(self) -> dict[str, Tensor]:
        """Return each level's loss and metrics, and the weighted sum of the losses as `loss`.

        The sum must be comparable across epochs. It therefore counts a learned weight as 1, and excludes
        levels with a scheduled weight unless there are no others.
        """
        values: dict[str, Tensor] = {}
        constant_terms = []
        scheduled_terms = []
        for name, accumulator in self._accumulators.items():
            if not (level_values := accumulator.compute(self._all_ranks)):
                continue
            values.update({f"{name}/{key}": value for key, value in level_values.items()})
            if callable(weight := accumulator.level.weight):
                scheduled_terms.append(level_values["loss"])
            elif weight:
                constant_terms.append(accumulator.level.get_weight(0) * level_values["loss"])
        if terms := constant_terms or scheduled_terms:
            values["loss"] = torch.stack(terms).sum()
        return values


@dataclass
class _LossTotals:
    weighted_sum: float = 0.0
    weight: float = 0.0
    row_count: int = 0
    dtype: torch.dtype = torch.float32


class _LevelAccumulator:
    """The loss totals and metric states of one level on one loader."""

    def __init__(self, level: Level, device: torch.device) -> None:
        self.level = level
        self.device = device
        self.totals = _LossTotals()
        self.metrics = {name: metric.clone().to(device) for name, metric in level.metrics.items()}
        for metric in self.metrics.values():
            metric.reset()
        for metric in self._flatten_metrics():
            # The synchronization in torchmetrics aborts the process if a list state is empty on one rank.
            metric.distributed_available_fn = lambda: False

    def _flatten_metrics(self) -> list[Metric]:
        """Return the level's metrics and the metrics nested in them."""
        modules = (module for metric in self.metrics.values() for module in metric.modules())
        return [module for module in modules if isinstance(module, Metric)]

    def update(self, result: EvaluationResult) -> None:
        prediction = result.prediction
        if not self.totals.row_count and prediction.dtype == torch.float64:
            self.totals.dtype = torch.float64
            for metric in self._flatten_metrics():
                metric.set_dtype(torch.float64)
        self.totals.weighted_sum += float(result.loss) * result.weight
        self.totals.weight += result.weight
        self.totals.row_count += result.count
        if not len(result.target):
            return
        if prediction.is_floating_point():
            prediction = prediction.to(self.totals.dtype)
        with torch.autocast(self.device.type, enabled=False):
            for metric in self.metrics.values():
                metric.update(prediction, result.target)

    def compute(self, all_ranks: bool) -> dict[str, Tensor]:
        """Return the loss and the metrics, over all ranks if `all_ranks`, or an empty dict without labels."""
        metrics = self._flatten_metrics()
        local_states = move_data_to_device([metric.metric_state for metric in metrics], "cpu")
        local_result = (self.totals, local_states)
        gathered = all_gather_object(local_result) if all_ranks else [local_result]
        totals_by_rank = [totals for totals, _ in gathered if totals.row_count]
        states_by_rank = [states for totals, states in gathered if totals.row_count]
        if not totals_by_rank:
            return {}
        if sum(totals.row_count for totals in totals_by_rank) > self.totals.row_count:
            for metric, *states in zip(metrics, *states_by_rank, strict=True):
                _merge_states(metric, move_data_to_device(states, self.device))
        total_weight = sum(totals.weight for totals in totals_by_rank)
        values = {"loss": sum(totals.weighted_sum for totals in totals_by_rank) / (total_weight or 1)}
        with warnings.catch_warnings():  # `update` may have been called only on other ranks.
            warnings.filterwarnings("ignore", "The ``compute`` method .* was called before")
            for name, metric in self.metrics.items():
                values.update(_flatten_scalars(name, metric.compute()))
        dtype = totals_by_rank[0].dtype
        return {key: torch.tensor(value, dtype=dtype, device=self.device) for key, value in values.items()}


def _merge_states(metric: Metric, states: list[dict[str, Any]]) -> None:
    """Set the state of `metric` to the reduction of `states`, which has one entry per rank.

    `Metric.merge_state` does not support every metric, for example `PearsonCorrCoef`. `Metric.sync` does, so
    it is called with a gather function that returns the tensors in `states`.
    """
    gathered = {}
    for name, local_value in metric.metric_state.items():
        rank_values = [state[name] for state in states]
        if isinstance(local_value, list):
            setattr(metric, name, [item for rank_value in rank_values for item in rank_value])
        else:
            gathered[id(local_value)] = rank_values
    metric.sync(lambda tensor, group: gathered.get(id(tensor), [tensor]), distributed_available=lambda: True)
    merged_state = metric.metric_state
    metric.unsync()  # `compute` raises on a metric that is already synchronized.
    for name, value in merged_state.items():
        setattr(metric, name, value)


def _flatten_scalars(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """Yield a (key, scalar) pair per number in `value`, such as `name/0` and `name/1` for two classes."""
    if isinstance(value, Tensor):
        value = value.squeeze().tolist()
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten_scalars(f"{name}/{key}", item)
    else:
        yield name, float(value)
