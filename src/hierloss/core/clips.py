"""`Clips`, the batch type."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from hierloss.core import rows
from hierloss.core.rows import Rows, describe_value
from hierloss.errors import InputError


@dataclass(eq=False)
class Clips:
    """A batch of B clips, padded to T frames.

    Args:
        frames: A tensor `[B, T, ...]`, or a dict of such tensors.
        targets: By level name: `[B, T, ...]` per frame, `[B, ceil(T / span), ...]` per window, or `[B, ...]`
            per clip. A level without a key has no labels in this batch.
        mask: Bool `[B, T]`, True on real frames. Padding may occur at any position. Default: all True.
        labelled: By level name, bool `[B, T]`, `[B, ceil(T / span)]` or `[B]`, True where a target exists.
            Default: all True.
        names: An identifier for each clip, such as its file name. Training does not use it.
        item_lengths: By target name, the `(frame count, target length)` of each item that has the target.
            `collate` sets it, because it cannot tell a time axis from a feature axis.
    """

    frames: Rows
    targets: Mapping[str, Tensor] = field(default_factory=dict)
    mask: Tensor | None = None
    labelled: Mapping[str, Tensor] | None = None
    names: Sequence[Any] | None = field(default=None, kw_only=True)
    item_lengths: Mapping[str, list[tuple[int, int]]] | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        tensors = rows.get_tensors(self.frames) if rows.is_rows(self.frames) else []
        if not tensors or any(
            tensor.ndim < 2 or tensor.shape[:2] != tensors[0].shape[:2] for tensor in tensors
        ):
            raise InputError(
                "frames must be a tensor [B, T, ...], or a dict of such with the same B and T; "
                f"got {describe_value(self.frames)}."
            )
        shape = tensors[0].shape[:2]
        if self.mask is not None and not (_is_bool_tensor(self.mask) and self.mask.shape == shape):
            raise InputError(
                f"mask must be a bool tensor of shape [B, T] = {list(shape)}; "
                f"got {describe_value(self.mask)}."
            )
        if self.names is not None and len(self.names) != shape[0]:
            raise InputError(
                f"names must have an entry for each of the {shape[0]} clips; got {len(self.names)}."
            )
        _validate_mapping("targets", self.targets, "tensors", torch.is_tensor)
        if self.labelled is not None:
            _validate_mapping("labelled", self.labelled, "bool tensors", _is_bool_tensor)

    @property
    def shape(self) -> tuple[int, int]:
        """The sizes `(B, T)`."""
        shape = rows.get_tensors(self.frames)[0].shape
        return shape[0], shape[1]

    @property
    def device(self) -> torch.device:
        return rows.get_tensors(self.frames)[0].device

    def __len__(self) -> int:
        return self.shape[0]

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Clips:
        """Return the batch with its tensors on `device`."""
        return self.map_tensors(lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> Clips:
        """Return the batch in pinned memory. `DataLoader(pin_memory=True)` calls this method."""
        return self.map_tensors(Tensor.pin_memory)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Clips:
        """Return a batch in which each tensor is replaced by `function(tensor)`."""
        changes: dict[str, Any] = {
            name: rows.map_tensors(function, value)
            for name in ("frames", "targets", "mask", "labelled")
            if (value := getattr(self, name)) is not None
        }
        return replace(self, **changes)


def require_clips(batch: object) -> Clips:
    """Return `batch`, or raise `InputError` if it is not a `Clips`."""
    if not isinstance(batch, Clips):
        raise InputError(
            f"A batch must be a hierloss.Clips; got {describe_value(batch)}. "
            "Pass collate_fn=hierloss.collate to the DataLoader."
        )
    return batch


def _is_bool_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bool


def _validate_mapping(name: str, value: object, item_type: str, is_valid: Callable[[object], bool]) -> None:
    if not isinstance(value, Mapping) or not all(map(is_valid, value.values())):
        raise InputError(
            f"{name} must be a dict from level names to {item_type}; got {describe_value(value)}."
        )
