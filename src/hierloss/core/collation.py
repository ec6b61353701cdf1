"""`collate`, which pads single clips into a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hierloss.core import rows
from hierloss.core.clips import Clips
from hierloss.core.rows import Rows, describe_value
from hierloss.errors import InputError

type Item = Mapping[str, Any]

_ITEM_KEYS = {"frames", "targets", "mask", "labelled", "name"}


def collate(items: Sequence[Item]) -> Clips:
    """Pad `items` into a `Clips`. Pass this function to a `DataLoader` as `collate_fn`.

    An item is a dict with `frames` and, optionally, `targets`, `mask` and `labelled`: the fields of `Clips`
    without the B axis, as tensors, arrays or numbers. A target that only some items have is unlabelled in
    the others. The optional `name` of each item is stored in `Clips.names`.
    """
    if not items:
        raise InputError("collate needs at least one clip; got none.")
    for item in items:
        _validate_item(item)
    frames, lengths = _collate_frames([item["frames"] for item in items])
    is_float64 = rows.get_tensors(frames)[0].dtype == torch.float64
    targets = {}
    labelled = {}
    item_lengths = {}
    for name in dict.fromkeys(name for item in items for name in item.get("targets") or ()):
        item_targets = _collect_tensors(items, "targets", name, is_float64)
        if not item_targets:
            continue
        item_masks = _collect_tensors(items, "labelled", name)
        targets[name], label_mask = _collate_target(name, item_targets, item_masks, lengths)
        if label_mask is not None:
            labelled[name] = label_mask
        item_lengths[name] = [
            (lengths[index], target.shape[0]) for index, target in item_targets.items() if target.ndim
        ]
    # A key without a target is kept, so that the engine can report a misspelled level name.
    for name in {name for item in items for name in item.get("labelled") or ()} - targets.keys():
        labelled[name] = torch.zeros(len(items), dtype=torch.bool)
    names = [item.get("name") for item in items] if any("name" in item for item in items) else None
    mask = _collate_masks(items, lengths)
    return Clips(frames, targets, mask, labelled, names=names, item_lengths=item_lengths)


def _validate_item(item: object) -> None:
    if not (
        isinstance(item, Mapping)
        and {"frames"} <= item.keys() <= _ITEM_KEYS
        and all(isinstance(item.get(key), Mapping | None) for key in ("targets", "labelled"))
    ):
        raise InputError(
            "A clip must be a dict with the key 'frames' and, optionally, 'name', 'mask' and the dicts "
            f"'targets' and 'labelled'; got {describe_value(item)}."
        )


def _convert_to_tensor(value: Any, is_float64: bool = False) -> Tensor:
    """Convert `value` to a tensor. Python floats become float64 if `is_float64` is True."""
    if isinstance(value, Tensor):
        return value
    try:
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            return torch.stack(value)
        if is_float64 or isinstance(value, np.ndarray):
            return torch.as_tensor(np.array(value, order="C"))
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"A clip's fields must be tensors, arrays or numbers; got {describe_value(value)}."
        ) from error


def _collect_tensors(
    items: Sequence[Item], key: str, name: str, is_float64: bool = False
) -> dict[int, Tensor]:
    """Return `item[key][name]` by item index, for the items that have it."""
    values = ((item.get(key) or {}).get(name) for item in items)
    return {
        index: _convert_to_tensor(value, is_float64)
        for index, value in enumerate(values)
        if value is not None
    }


def _pad_and_stack(field_name: str, tensors: list[Tensor]) -> Tensor:
    """Stack `tensors`, which may differ in the length of their first axis."""
    shapes = {tuple(tensor.shape) for tensor in tensors}
    if len(shapes) == 1:
        return torch.stack(tensors)
    if len({(len(shape), shape[1:]) for shape in shapes}) > 1:
        raise InputError(
            f"{field_name} may differ between clips in the first axis only; got {sorted(shapes)[:6]}."
        )
    dtype = tensors[0].dtype
    for other_dtype in {tensor.dtype for tensor in tensors}:
        dtype = torch.promote_types(dtype, other_dtype)
    tensors = [tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in tensors]
    return pad_sequence(tensors, batch_first=True)


def _collate_frames(clips: list[Any]) -> tuple[Rows, list[int]]:
    """Return the padded frames of `clips`, and the length of each clip."""
    keys = clips[0].keys() if isinstance(clips[0], Mapping) else None
    for clip in clips:
        if (clip.keys() if isinstance(clip, Mapping) else None) != keys:
            raise InputError(
                f"frames must have the same keys in every clip; got {describe_value(clips[0])} "
                f"and {describe_value(clip)}."
            )
    if keys:
        columns = [[_convert_to_tensor(clip[key]) for clip in clips] for key in keys]
    else:
        columns = [[_convert_to_tensor(clip) for clip in clips]]
    lengths = [[tensor.shape[0] if tensor.ndim else -1 for tensor in column] for column in columns]
    if -1 in lengths[0] or any(column_lengths != lengths[0] for column_lengths in lengths):
        raise InputError(f"A clip's frames must be [T, ...], with one T for all keys; got T = {lengths}.")
    padded = [_pad_and_stack("frames", column) for column in columns]
    return rows.pack_tensors(clips[0] if keys else padded[0], padded), lengths[0]


def _create_length_mask(lengths: list[int]) -> Tensor:
    return torch.from_numpy(np.arange(max(lengths)) < np.array(lengths)[:, None])


def _collate_masks(items: Sequence[Item], lengths: list[int]) -> Tensor:
    if all(item.get("mask") is None for item in items):
        return _create_length_mask(lengths)
    masks = []
    for item, length in zip(items, lengths, strict=True):
        item_mask = item.get("mask")
        mask = torch.ones(length, dtype=torch.bool) if item_mask is None else _convert_to_tensor(item_mask)
        if mask.dtype != torch.bool or mask.shape != (length,):
            raise InputError(
                f"A clip's mask must be bool of shape [T] = [{length}]; got {describe_value(mask)}."
            )
        masks.append(mask)
    return _pad_and_stack("mask", masks)


def _collate_target(
    name: str, item_targets: dict[int, Tensor], item_masks: dict[int, Tensor], lengths: list[int]
) -> tuple[Tensor, Tensor | None]:
    """Return the padded target `name` and its `labelled` mask, which is None if all rows are labelled."""
    target = _pad_and_stack(f"targets[{name!r}]", list(item_targets.values()))
    sizes = {index: item_target.shape[0] for index, item_target in item_targets.items() if item_target.ndim}
    is_per_frame = bool(sizes) and all(size == lengths[index] for index, size in sizes.items())
    is_ragged = len(set(sizes.values())) > 1
    if len(item_targets) == len(lengths) and not is_ragged and not item_masks:
        return target, None

    has_time_axis = is_per_frame or is_ragged or any(mask.ndim for mask in item_masks.values())
    if has_time_axis and not item_masks:
        label_mask = _create_length_mask(list(sizes.values()))
    else:
        masks = [
            _get_label_mask(name, item_target, item_masks.get(index), has_time_axis)
            for index, item_target in item_targets.items()
        ]
        label_mask = _pad_and_stack(f"labelled[{name!r}]", masks)

    def pad_to_batch(tensor: Tensor) -> Tensor:
        """Add zero rows for the items without this target, and pad a per-frame target to T frames."""
        row_shape = (max(lengths), *tensor.shape[2:]) if is_per_frame else tensor.shape[1:]
        if tensor.shape == (len(lengths), *row_shape):
            return tensor
        padded = tensor.new_zeros((len(lengths), *row_shape))
        destination = padded[:, : tensor.shape[1]] if is_per_frame else padded
        destination[list(item_targets)] = tensor
        return padded

    return pad_to_batch(target), pad_to_batch(label_mask)


def _get_label_mask(name: str, target: Tensor, mask: Tensor | None, has_time_axis: bool) -> Tensor:
    """Validate one item's `labelled` mask, and expand it to the time axis of `target`."""
    shape = target.shape[:1] if has_time_axis else ()
    if mask is None:
        return torch.ones(shape, dtype=torch.bool)
    if mask.dtype != torch.bool or mask.shape not in (shape, ()):
        raise InputError(
            f"A clip's labelled[{name!r}] must be one bool, or one for each of its targets; "
            f"got {describe_value(mask)} for {describe_value(target)}."
        )
    return mask if mask.shape == shape else mask.expand(shape)
