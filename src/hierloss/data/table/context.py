"""Context features: the mean of a column over the clip, and its exponential moving averages."""

from __future__ import annotations

from functools import cache

import numpy as np

_TIME_CONSTANTS = (1, 5, -3)  # In frames. A negative value averages over later frames.
_BLOCK_SIZE = 128
_BLOCK_OVERLAP = 32  # Frames beyond the overlap have less than 0.2% of the current frame's weight.


def append_context(frames: np.ndarray, columns: list[int], ordered: bool) -> np.ndarray:
    """Append to a clip's ``frames [T, F]`` the means of ``columns`` and, if ``ordered``, moving averages."""
    if not columns:
        return np.ascontiguousarray(frames)
    values = frames[:, columns]
    blocks = [frames, np.broadcast_to(values.mean(0), values.shape)]
    if ordered:
        blocks += [_compute_moving_average(values, time_constant) for time_constant in _TIME_CONSTANTS]
    return np.concatenate(blocks, 1)


def _compute_moving_average(values: np.ndarray, time_constant: int) -> np.ndarray:
    if time_constant < 0:
        return _compute_moving_average(values[::-1], -time_constant)[::-1]
    blocks = []
    for start in range(0, len(values), _BLOCK_SIZE):
        window_start = max(start - _BLOCK_OVERLAP, 0)
        window = values[window_start : start + _BLOCK_SIZE]
        blocks.append(_get_weights(time_constant)[start - window_start : len(window), : len(window)] @ window)
    return np.concatenate(blocks)


@cache
def _get_weights(time_constant: int) -> np.ndarray:
    """Return a lower-triangular matrix of exponentially decaying weights whose rows sum to 1."""
    indices = np.arange(_BLOCK_SIZE + _BLOCK_OVERLAP)
    weights = np.tril(np.exp(-np.abs(indices[:, None] - indices) / time_constant))
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)
