"""Flattening of frames, or dicts of frames, into feature vectors."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from hierloss.core import rows
from hierloss.core.rows import Rows

type FrameShape = Sequence[int] | Mapping[str, Sequence[int]]


def count_features(frame_shape: FrameShape) -> int:
    """Return the number of elements in one frame of `frame_shape`."""
    shapes = frame_shape.values() if isinstance(frame_shape, Mapping) else [frame_shape]
    return sum(math.prod(shape) for shape in shapes)


def flatten_features(frames: Rows) -> Tensor:
    """Flatten `frames` `[B, L, ...]` to `[B, L, features]`. A dict is concatenated in sorted key order."""
    if isinstance(frames, Mapping):
        frames = {key: frames[key] for key in sorted(frames)}
    tensors = [tensor[..., None].flatten(2) for tensor in rows.get_tensors(frames)]
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, 2)
