"""`GradientAccumulator`, which averages gradients over batches."""

import math
from collections.abc import Sequence
from itertools import combinations

from torch import Tensor

from hierloss.engine.gradient.parameters import Gradient
from hierloss.engine.update.shards import gather_full_tensor

type GradientDict = dict[Tensor, Tensor]  # By parameter.


class GradientAccumulator:
    """Keeps a separate mean gradient for each level, because label counts differ by level and by batch.

    Attributes:
        batch_count: The number of batches since the last step.
        total_weights: By level, the weight of its labelled rows in those batches.
        means: By level, the mean over those rows of the gradient of `weight * loss`.
        legacy_sum: The gradient summed over levels and batches, as version 0.1 checkpoints store it.
        legacy_batch_count: The number of batches in `legacy_sum`.
    """

    def __init__(self, level_count: int) -> None:
        self.batch_count = 0
        self.total_weights = [0.0] * level_count
        self.means: list[GradientDict] = [{} for _ in range(level_count)]
        self.legacy_sum: GradientDict = {}
        self.legacy_batch_count = 0

    def add_gradient(self, level_index: int, weight: float, gradient: GradientDict) -> None:
        """Add the `gradient` of one level on a batch in which its rows have the total `weight`."""
        self.total_weights[level_index] += weight
        fraction = weight / self.total_weights[level_index]
        mean = self.means[level_index]
        for grad in mean.values():
            grad.mul_(1 - fraction)
        for parameter, grad in gradient.items():
            mean[parameter] = mean[parameter] + grad * fraction if parameter in mean else grad * fraction

    def get_gradients(self, parameters: Sequence[Tensor], factor: float) -> tuple[list[Gradient], Gradient]:
        """Return `factor` times the gradient of each labelled level, and the term to add for `legacy_sum`."""
        level_factor = factor * (1 - self.legacy_batch_count / self.batch_count)
        level_gradients = [_scale_gradient(mean, parameters, level_factor) for mean in self.means if mean]
        return level_gradients, _scale_gradient(self.legacy_sum, parameters, factor / self.batch_count)

    def compare_levels(
        self, names: Sequence[str], parameters: Sequence[Tensor], factor: float
    ) -> dict[str, float]:
        """Return the norms and pairwise cosines of `factor` times the levels' gradients for `parameters`."""

        def compute_dot_product(first: GradientDict, second: GradientDict) -> float:
            return sum(
                float(
                    gather_full_tensor((first[p].to_dense() * factor * (second[p].to_dense() * factor)).sum())
                )
                for p in parameters
                if p in first and p in second
            )

        means = {name: mean for name, mean in zip(names, self.means, strict=True) if mean}
        norms = {name: math.sqrt(compute_dot_product(mean, mean)) for name, mean in means.items()}
        metrics = {f"{name}/gradient_norm": norm for name, norm in norms.items()}
        for first, second in combinations(filter(norms.get, norms), 2):
            dot_product = compute_dot_product(means[first], means[second])
            metrics[f"{first}/cosine/{second}"] = dot_product / (norms[first] * norms[second])
        # Gradients that a `GradScaler` has scaled may overflow.
        return {key: value for key, value in metrics.items() if math.isfinite(value)}


def _scale_gradient(gradient: GradientDict, parameters: Sequence[Tensor], factor: float) -> Gradient:
    return [gradient[p] * factor if p in gradient else None for p in parameters]
