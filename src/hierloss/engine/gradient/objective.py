"""`Objective`, which weights the losses of each step and scales its learning rate."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hierloss.core.groups import FloatArray
from hierloss.core.level import Level
from hierloss.engine.plan.labels import LevelLabels
from hierloss.engine.plan.schedule import Timescale, Window
from hierloss.engine.plan.terms import Term
from hierloss.errors import InputError

type LevelSet = tuple[int, ...]  # The indices of levels whose losses are summed before differentiation.


class Objective:
    """The function that the steps of one batch minimise.

    A loss is a mean over rows that may have different weights, as with class weights. Dividing by the weight
    of a step's own rows would cancel those weights. So a step divides by its row count on all ranks, times
    the mean weight of the level's rows in the full batch.

    Args:
        timescales: The timescales, shortest first.
        level_weights: The weight of each level.
        shares_optimizer: Whether all timescales use one optimizer.
        separates_levels: Whether a step needs a separate gradient for each level.

    Attributes:
        rate_factors: By timescale, the factor on the learning rate.
        loss_factors: By level, its weight divided by the rate factor of its timescale.
        total_weights: By level, the weight of the batch's labelled rows on all ranks.
        is_uniform: Whether the factor of every term equals the `loss_factors` entry of its level.
    """

    def __init__(
        self,
        levels: Sequence[Level],
        timescales: Sequence[Timescale],
        level_weights: Sequence[float],
        shares_optimizer: bool,
        separates_levels: bool,
    ) -> None:
        self.levels = levels
        self.separates_levels = separates_levels
        self.rate_factors = [1.0] * len(timescales)
        self.loss_factors = [*level_weights]
        self.total_weights: Sequence[float] = [0] * len(levels)
        if not shares_optimizer:  # Adam is invariant to the scale of its loss, so scale the learning rate.
            for index, timescale in enumerate(timescales):
                self.rate_factors[index] = (
                    max([level_weights[level] for level in timescale.level_indices]) or 1.0
                )
                for level in timescale.level_indices:
                    self.loss_factors[level] /= self.rate_factors[index]

    def set_labels(
        self,
        labels: Sequence[LevelLabels | None],
        label_counts: Sequence[int],
        global_counts: FloatArray | None,
    ) -> None:
        """Set the labels of the batch.

        Args:
            labels: The labels of each level on this rank.
            label_counts: By level, the number of labelled rows on all ranks.
            global_counts: The result of `count_labels` summed over ranks, or None for a single process.
        """
        self.labels = labels
        self._label_counts = label_counts
        self._global_counts = global_counts
        self._row_weights = [
            None
            if level_labels is None or level_labels.row_weights is None
            else level_labels.row_weights.ravel()
            for level_labels in labels
        ]
        self.is_uniform = global_counts is None and all([weights is None for weights in self._row_weights])
        if self.is_uniform:
            self.total_weights = label_counts
        elif global_counts is None:
            self.total_weights = [
                level_labels.total_weight if level_labels else 0.0 for level_labels in labels
            ]
        else:
            self.total_weights = global_counts[1].sum(1).tolist()

    def get_level_sets(self, window: Window) -> list[LevelSet]:
        """Return the levels of each gradient that the step of `window` needs. They are equal on all ranks."""
        active_levels = (*[level for level in window.label_counts if self.loss_factors[level]],)
        if self.separates_levels:
            return [(level,) for level in active_levels]
        return [active_levels] if active_levels else []

    def gather_targets(self, terms: Sequence[Term]) -> list[Tensor]:
        labels: Sequence[Any] = self.labels
        return [labels[term.level_index].targets.index_select(0, term.label_index) for term in terms]

    def get_term_weight(self, term: Term) -> float:
        """Return the total weight of the rows of `term`, which is the denominator of its loss."""
        weights = self._row_weights[term.level_index]
        return len(term.label_rows) if weights is None else float(weights[term.label_rows].sum())

    def get_loss_factor(self, window: Window, term: Term) -> float:
        """Return the factor on the loss of `term` in the step of `window`."""
        level = term.level_index
        if self.is_uniform:
            return self.loss_factors[level]
        mean_weight = self.total_weights[level] / self._label_counts[level]
        return (
            self.loss_factors[level] * self.get_term_weight(term) / (window.label_counts[level] * mean_weight)
        )

    def get_offset_factor(self, window: Window, term: Term) -> float:
        """Return the factor on the `log_variance` offset of a learned weight. Ranks divide it among them."""
        level = term.level_index
        if self._global_counts is None or not self.levels[level].learns_weight:
            return self.loss_factors[level]
        global_weight = self._global_counts[1, level, window.start : window.stop].sum()
        return self.loss_factors[level] * self.get_term_weight(term) / float(global_weight)

    def create_no_gradient_error(self, level_indices: Sequence[int]) -> InputError:
        names = " and ".join(repr(self.levels[level].name) for level in level_indices)
        return InputError(
            f"The loss of level {names} has no gradient for any trainable parameter. Look for "
            "detach(), item(), argmax, no_grad or frozen weights in the model, the readout, the aggregate "
            "and the loss; hierloss.diagnose can locate the cause. To only report this level, set weight=0."
        )


def sum_weighted_losses(summands: Sequence[tuple[Level, Tensor, Any, Any]]) -> Any:
    """Return the loss to minimise, or None if `summands` is empty.

    Each summand is `(level, loss, loss factor, offset factor)`. In a kernel, factors are tensors.
    """
    total = None
    for level, loss, loss_factor, offset_factor in summands:
        weighted = loss if type(loss_factor) is float and loss_factor == 1 else loss * loss_factor
        if level.learns_weight:
            weighted = weighted * (-level.log_variance).exp() + level.log_variance * offset_factor
        total = weighted if total is None else total + weighted
    return total
