"""Functions on `Rows`: frames or model outputs, which are a tensor or a dict of tensors."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

type Rows = Tensor | Mapping[str, Tensor]


def is_rows(value: object) -> bool:
    """Return whether `value` is a tensor or a non-empty mapping of tensors."""
    if isinstance(value, Tensor):
        return True
    return (
        isinstance(value, Mapping)
        and bool(value)
        and all(isinstance(item, Tensor) for item in value.values())
    )


def get_tensors(rows: Rows) -> list[Tensor]:
    return [rows] if isinstance(rows, Tensor) else list(rows.values())


def pack_tensors(structure: Rows, tensors: Sequence[Tensor]) -> Rows:
    """Return `tensors` with the keys of `structure`. This is the inverse of `get_tensors`."""
    return tensors[0] if isinstance(structure, Tensor) else dict(zip(structure, tensors, strict=True))


def map_tensors(function: Callable[[Tensor], Tensor], rows: Rows) -> Rows:
    if isinstance(rows, Tensor):
        return function(rows)
    return {key: function(tensor) for key, tensor in rows.items()}


def select_rows(rows: Rows, index: Tensor) -> Rows:
    if isinstance(rows, Tensor):
        return rows.index_select(0, index)
    return {key: tensor.index_select(0, index) for key, tensor in rows.items()}


def concatenate_rows(chunks: Sequence[Any]) -> Rows:
    """Concatenate `chunks`, which are `Rows` with equal keys, along the first axis."""
    if isinstance(chunks[0], Tensor):
        return torch.cat([*chunks])
    return {key: torch.cat([chunk[key] for chunk in chunks]) for key in chunks[0]}


def get_row_shapes(rows: Rows) -> Hashable:
    """Return the keys of `rows` and the shape of one row of each tensor."""
    if isinstance(rows, Tensor):
        return rows.shape[1:]
    return tuple([(key, tensor.shape[1:]) for key, tensor in rows.items()])


def unsqueeze_mask(mask: Tensor, values: Tensor) -> Tensor:
    """Append axes of size 1 to the two-dimensional `mask`, so that it broadcasts against `values`."""
    return mask[(...,) + (None,) * (values.ndim - 2)]


def describe_value(value: object) -> str:
    """Return the type and shape of `value`, for an error message."""
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {list(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {describe_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of length {len(value)}"
    return "None" if value is None else f"a {type(value).__name__}"
