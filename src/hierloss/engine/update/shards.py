"""Functions that accept both plain tensors and the `DTensor` shards that FSDP2 creates."""

import sys
from typing import Any

from torch import Tensor


def is_shard(tensor: Tensor) -> bool:
    dtensor_module = sys.modules.get("torch.distributed.tensor")  # Importing it takes a second.
    return dtensor_module is not None and isinstance(tensor, dtensor_module.DTensor)


def get_local_tensor(tensor: Any) -> Tensor:
    return tensor.to_local() if is_shard(tensor) else tensor


def gather_full_tensor(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_shard(tensor) else tensor


def shard_like(reference: Any, value: Any) -> Any:
    """Return this rank's shard of `value` if `reference` is a shard of the same shape, or else `value`."""
    if is_shard(reference) and isinstance(value, Tensor) and value.shape == reference.shape:
        distribute_tensor = sys.modules["torch.distributed.tensor"].distribute_tensor
        return distribute_tensor(
            value.to(reference.device), reference.device_mesh, reference.placements, src_data_rank=None
        )
    return value
