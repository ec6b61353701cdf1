"""Inexpensive summaries of tensor values, for any layout and dtype."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hierloss.diagnosis.torch_internals import is_batched_gradient
from hierloss.engine.state_snapshot import INTEGER_DTYPE_BY_ITEMSIZE


def flatten_values(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the items of ``values``, expanding nested lists and tuples."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from flatten_values(value)
        else:
            yield value


def collect_tensors(values: Iterable[Any]) -> list[Tensor]:
    return [value for value in flatten_values(values) if isinstance(value, Tensor)]


def get_max_abs(tensor: Tensor | None) -> float:
    """Return the largest magnitude in ``tensor``: NaN if it has a NaN, 0 if ``None``, empty or integer."""
    values = None if tensor is None else _get_real_values(tensor)
    if values is None or not values.is_floating_point() or values.numel() == 0:
        return 0.0
    minimum, maximum = torch.aminmax(values if values.itemsize > 1 else values.float())
    return max(abs(minimum.item()), abs(maximum.item()))


def is_finite(tensor: Tensor | None) -> bool:
    return math.isfinite(get_max_abs(tensor))


def has_nonzero(tensor: Tensor | None) -> bool:
    return get_max_abs(tensor) != 0


def compute_checksum(tensor: Tensor) -> int:
    """Sum the bit patterns of ``tensor``. Unlike the version counter, this detects fused optimizer steps."""
    values = _get_real_values(tensor)
    if values is None:
        return 0
    dtype = INTEGER_DTYPE_BY_ITEMSIZE[values.itemsize]
    return int(values.view(dtype).sum(dtype=torch.promote_types(dtype, torch.int32)))


def get_storage(tensor: Tensor) -> object:
    """Return an object that is identical for all aliases of ``tensor``."""
    has_storage = tensor.layout == torch.strided and not (tensor.is_nested or is_lazy(tensor))
    return tensor.untyped_storage() if has_storage else tensor


def _get_real_values(tensor: Tensor) -> Tensor | None:
    """Return the stored values of ``tensor`` as a dense real tensor, or ``None`` if they are unreadable."""
    if is_lazy(tensor) or tensor.is_meta or tensor.is_quantized or is_batched_gradient(tensor):
        return None
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # A DTensor: read the shard of this rank.
        tensor = tensor.to_local()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    elif tensor.layout != torch.strided or tensor.is_nested:
        tensor = tensor.values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
