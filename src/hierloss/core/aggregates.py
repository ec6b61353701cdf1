"""Named aggregates. Each maps `values [N, L, ...]`, zero where `mask [N, L]` is False, to `[N, ...]`."""

from collections.abc import Callable

from torch import Tensor

from hierloss import pooling
from hierloss.core.rows import unsqueeze_mask
from hierloss.errors import InputError

type Aggregate = Callable[[Tensor, Tensor], Tensor]


def masked_sum(values: Tensor, mask: Tensor) -> Tensor:
    return values.sum(1)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return values.sum(1) / unsqueeze_mask(mask, values).sum(1).clamp(min=1)


def masked_max(values: Tensor, mask: Tensor) -> Tensor:
    """Return the maximum over the real frames. The gradient is divided equally among tied frames."""
    return values.masked_fill(~unsqueeze_mask(mask, values), -float("inf")).amax(1)


def create_aggregate(name: str) -> Aggregate:
    """Return the aggregate function called `name`, or a new instance if it is a module."""
    aggregates = {"sum": masked_sum, "mean": masked_mean, "max": masked_max, **pooling.POOLING_REGISTRY}
    if name not in aggregates:
        raise InputError(f"aggregate must be a callable or one of {', '.join(aggregates)}; got {name!r}.")
    aggregate = aggregates[name]
    return aggregate() if isinstance(aggregate, type) else aggregate
