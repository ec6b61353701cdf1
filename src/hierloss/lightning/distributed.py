"""Collective operations that run outside the engine's training step."""

from typing import Any

import torch.distributed as dist


def all_gather_object[T](value: T) -> list[T]:
    """Return `value` from every rank in rank order, or `[value]` if there is no process group."""
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
