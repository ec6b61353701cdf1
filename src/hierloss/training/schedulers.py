"""A learning-rate schedule for the configs, counted in batches."""

import math

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from hierloss.errors import InputError


def create_cosine_scheduler(
    optimizer: Optimizer, *, total_batches: int | None = None, warmup_batches: int = 0, floor: float = 0.0
) -> LambdaLR:
    """Raise the learning rate linearly for `warmup_batches`, then decay it to `floor` times its peak."""
    if total_batches is None:
        raise InputError(
            "scheduler=cosine needs the run's length. Set trainer.max_epochs, trainer.max_steps or "
            "+scheduler.total_batches."
        )
    if warmup_batches < 0 or not 0 <= floor <= 1:
        raise InputError(
            f"warmup_batches must be at least 0 and floor from 0 to 1, got {warmup_batches}, {floor}"
        )

    def compute_factor(batch: int) -> float:
        if batch < warmup_batches:
            return (batch + 1) / warmup_batches
        progress = min((batch - warmup_batches) / max(total_batches - warmup_batches, 1), 1)
        return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2

    return LambdaLR(optimizer, compute_factor)
