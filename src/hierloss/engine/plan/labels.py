"""Validation of a batch against the levels, and selection of its labelled rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hierloss.core import rows
from hierloss.core.clips import Clips, require_clips
from hierloss.core.groups import BoolArray, FloatArray, FrameGroups
from hierloss.core.level import Level
from hierloss.core.rows import Rows
from hierloss.engine.plan.loss_inspection import LossInspector, PredictionSampler
from hierloss.errors import InputError


class FlatBatch(NamedTuple):
    """The frames of a batch with the B and T axes flattened: frame t of clip b is row `b * T + t`.

    Masks stay on the host, so that planning never synchronizes with the device. With a stride, `frames`,
    `input_mask` and `input_length` count model inputs. Everything else in the engine counts model outputs.
    """

    frames: Rows
    mask: BoolArray  # [B, T], True on real frames.
    length: int  # T minus the trailing padding that all clips have.
    device: torch.device
    stride: int
    input_mask: BoolArray
    input_length: int


class LevelLabels(NamedTuple):
    """The labels of one level in a batch, with G labels per clip."""

    targets: Tensor  # [B * G, ...]
    mask: BoolArray  # [B, G], True on the rows that enter the loss.
    row_weights: FloatArray | None  # [B, G], the weights in the loss's mean. None if all are 1.
    groups: FrameGroups

    @property
    def cache_key(self) -> bytes:
        """The properties of these labels that a plan depends on."""
        return self.mask.tobytes() + (b"" if self.row_weights is None else (self.row_weights > 0).tobytes())

    @property
    def total_weight(self) -> float:
        return float(np.count_nonzero(self.mask) if self.row_weights is None else self.row_weights.sum())


def flatten_batch(clips: Clips, device: torch.device, stride: int) -> FlatBatch:
    require_clips(clips)
    if torch.is_grad_enabled() and any(tensor.grad_fn for tensor in rows.get_tensors(clips.frames)):
        raise InputError(
            "frames must not have a grad_fn, because several steps would backpropagate through it. Detach "
            "them, or move their computation into the model."
        )
    input_mask = np.ones(clips.shape, bool) if clips.mask is None else clips.mask.numpy(force=True)
    frames = rows.map_tensors(lambda tensor: _detach_to_device(tensor, device).flatten(0, 1), clips.frames)
    input_length = len(np.logical_or.reduce(input_mask, 0).tobytes().rstrip(b"\0"))
    mask = input_mask if stride == 1 else np.ascontiguousarray(input_mask[:, ::stride])
    return FlatBatch(frames, mask, -(-input_length // stride), device, stride, input_mask, input_length)


def read_labels(
    clips: Clips, batch: FlatBatch, inspectors: Sequence[LossInspector], sample: PredictionSampler
) -> list[LevelLabels | None]:
    """Return the labels for the level of each of `inspectors`, or None where `clips` has none."""
    level_names = [inspector.level.name for inspector in inspectors]
    for field, names in (("targets", clips.targets), ("labelled", clips.labelled or ())):
        for name in names:
            if name not in level_names:
                raise InputError(
                    f"{field} has the key {name!r}, which is not one of the levels {level_names}."
                )
    if not batch.mask.size:
        return [None] * len(inspectors)
    return [_read_level_labels(clips, batch, inspector, sample) for inspector in inspectors]


def check_target_sources(clips: Clips, levels: Sequence[Level]) -> None:
    """Raise if `clips` has labels for a level whose `target` is not `"batch"`."""
    for level in levels:
        if level.target != "batch" and (level.name in clips.targets or level.name in (clips.labelled or ())):
            raise InputError(
                f"Level {level.name!r} has target={level.target!r}, so a batch must not label it."
            )


def _read_level_labels(
    clips: Clips, batch: FlatBatch, inspector: LossInspector, sample: PredictionSampler
) -> LevelLabels | None:
    level = inspector.level
    if level.target != "none" and level.name not in clips.targets:
        return None
    groups = level.get_label_groups(batch.mask.shape[1])
    mask = groups.reduce_any(batch.mask)
    if level.target == "none":
        return LevelLabels(torch.zeros(mask.size, device=batch.device), mask, None, groups)

    target, labelled = _read_target(clips, batch, level.name, groups)
    if labelled is not None:
        mask = mask & labelled.numpy(force=True).reshape(mask.shape)
    target = _detach_to_device(target.flatten(0, 1) if groups.has_group_axis else target, batch.device)
    if level.target == "teacher":
        return LevelLabels(target, mask, None, groups)

    is_missing = inspector.find_missing_elements(target, mask, sample)
    if np.count_nonzero(is_missing):
        is_missing = is_missing.reshape(*mask.shape, -1)
        mask = mask & ~is_missing.all(2)
        is_partial = mask & is_missing.any(2)
        if is_partial.any() and target.is_floating_point() and not getattr(level.loss, "masks_nan", False):
            location = np.argwhere(is_partial.reshape(groups.get_label_shape(len(mask))))[0].tolist()
            raise InputError(
                f"targets[{level.name!r}] is partly NaN at {location}. A row must have no NaN or only NaN. "
                "To skip single elements, wrap the loss in hierloss.ignore_nan."
            )
    return LevelLabels(target, mask, inspector.get_row_weights(target, mask, sample), groups)


def _read_target(
    clips: Clips, batch: FlatBatch, name: str, groups: FrameGroups
) -> tuple[Tensor, Tensor | None]:
    """Return `clips.targets[name]` and `clips.labelled[name]`, after validating their shapes."""
    target = clips.targets[name]
    labelled = (clips.labelled or {}).get(name)
    shape = groups.get_label_shape(len(batch.mask))
    if clips.item_lengths and (item_lengths := clips.item_lengths.get(name)):
        max_length = _check_item_lengths(name, item_lengths, groups, batch.stride)
        target, labelled = _resize_collated_target(target, labelled, max_length, shape)
    if target.shape[: len(shape)] != shape:
        stride_note = f", where T counts the outputs at stride={batch.stride}" if batch.stride > 1 else ""
        raise InputError(
            f"targets[{name!r}] must have shape [{groups.label_axes}, ...]{stride_note}, which starts with "
            f"{list(shape)} in this batch; got {list(target.shape)}."
        )
    if labelled is not None and labelled.shape != shape:
        raise InputError(
            f"labelled[{name!r}] must have shape [{groups.label_axes}] = {list(shape)}; "
            f"got {list(labelled.shape)}."
        )
    return target, labelled


def _check_item_lengths(
    name: str, item_lengths: list[tuple[int, int]], groups: FrameGroups, stride: int
) -> int:
    """Validate the length of each item's target against its frame count, and return the largest."""
    unique_lengths = dict.fromkeys(item_lengths)
    max_length = max([target_length for _, target_length in unique_lengths])
    frames_per_group = groups.max_size * stride
    for frame_count, target_length in unique_lengths:
        expected = -(-frame_count // frames_per_group) if groups.has_group_axis else max_length
        if target_length != expected:
            raise InputError(
                f"A clip of {frame_count} frames must have a targets[{name!r}] of length {expected}; "
                f"got {target_length}."
            )
    return max_length


def _resize_collated_target(
    target: Tensor, labelled: Tensor | None, max_length: int, shape: tuple[int, ...]
) -> tuple[Tensor, Tensor | None]:
    """Resize `target` and `labelled` to the label `shape`, in case `collate` misidentified a time axis."""
    if len(shape) == 1:  # The first axis of an item's target is a feature axis.
        if labelled is not None and labelled.ndim > 1:
            labelled = labelled[:, :max_length]
            if torch.equal(labelled[:, :1].expand_as(labelled), labelled):
                labelled = labelled[:, 0]
        return target[:, :max_length], labelled
    if target.shape[:2] == shape and (labelled is None or labelled.ndim > 1):
        return target, labelled
    padded_target = target.new_zeros(*shape, *target.shape[2:])
    padded_target[:, :max_length] = target[:, :max_length]
    padded_labelled = torch.zeros(shape, dtype=torch.bool)
    if labelled is None:
        padded_labelled[:, :max_length] = True
    else:
        padded_labelled[:, :max_length] = labelled.reshape(len(labelled), -1)[:, :max_length].cpu()
    return padded_target, padded_labelled


def _detach_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor if tensor.device == device else tensor.to(device)
