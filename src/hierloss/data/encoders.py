"""The interface of an encoder, and the default encoder for arrays of numbers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hierloss.errors import InputError

if TYPE_CHECKING:
    from hierloss.data.labels import Label
    from hierloss.data.source import Source

_MAX_SCALING_CLIPS = 200
_RANGE_MARGIN = 1.0  # Values are clipped to the sampled range, extended by this fraction on both sides.


class Encoder(ABC):
    """Converts a source's frames to the model's input, with parameters fitted on the training clips."""

    @abstractmethod
    def fit(self, source: Source, clip_indices: np.ndarray, labels: dict[str, Label]) -> None:
        """Fit on the clips of ``source`` at ``clip_indices``. ``labels`` are NaN in all other clips."""

    @abstractmethod
    def transform(self, frames: Any) -> np.ndarray:
        """Convert a result of `Source.read_frames` to the model's input ``[T, ...]``."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return the fitted parameters as primitives and tensors. Checkpoints store them."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the parameters from a ``state`` that includes the result of `state_dict`."""

    def get_model_hints(self) -> dict[str, Any]:
        """Return the entries of the model's ``hints`` that describe the encoded frames."""
        return {}


class StatelessEncoder(Encoder):
    """An encoder without fitted parameters. A subclass implements `transform`."""

    def fit(self, source: Source, clip_indices: np.ndarray, labels: dict[str, Label]) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


@dataclass(frozen=True)
class ScalingOptions:
    """The options of `Standardizer`.

    Attributes:
        standardise: Whether to scale the input to mean 0 and standard deviation 1 on the training clips.
        limit_inputs: Whether standardized values are clipped to an extended training range.
    """

    standardise: bool = True
    limit_inputs: bool = True


class Standardizer(Encoder):
    """Clips and standardizes numbers: per element for vectors, and globally for images. NaN becomes 0."""

    def __init__(self, options: ScalingOptions | None = None) -> None:
        self.options = options or ScalingOptions()
        self.load_state_dict({"mean": 0.0, "scale": 1.0, "range": None})

    def fit(self, source: Source, clip_indices: np.ndarray, labels: dict[str, Label]) -> None:
        if not self.options.standardise:
            return
        first_rows = _to_rows(source.read_frames(clip_indices[0]))
        axis = 0 if first_rows.ndim == 2 else None
        zero: np.ndarray = np.zeros(())
        count = total = squares = low = high = zero
        # Subtracting a sample value avoids catastrophic cancellation in the variance.
        shift = np.nan_to_num(np.fmax.reduce(first_rows.astype(np.float64), axis))
        for clip_index in clip_indices[:: -(-len(clip_indices) // _MAX_SCALING_CLIPS)]:
            rows = _to_rows(source.read_frames(clip_index))
            _check_width(rows, np.shape(shift))
            rows = rows - shift
            count = count + (~np.isnan(rows)).sum(axis)
            total = total + np.nansum(rows, axis)
            squares = squares + np.nansum(rows**2, axis)
            low = np.fmin(low, np.fmin.reduce(rows, axis))
            high = np.fmax(high, np.fmax.reduce(rows, axis))
        mean = total / np.maximum(count, 1)
        deviation = np.sqrt(np.maximum(squares / np.maximum(count, 1) - mean**2, 0))
        margin = _RANGE_MARGIN * np.where(high > low, high - low, 1)
        limits = [(shift + low - margin).tolist(), (shift + high + margin).tolist()]
        self.load_state_dict(
            {
                "mean": (mean + shift).tolist(),
                "scale": np.where(deviation > 0, deviation, 1).tolist(),
                "range": limits if self.options.limit_inputs else None,
            }
        )

    def transform(self, frames: Any) -> np.ndarray:
        rows = convert_to_float(frames)
        _check_width(rows, tuple(self._mean.shape))
        return self.scale_tensor(torch.from_numpy(rows)).numpy()

    def scale_tensor(self, frames: Tensor) -> Tensor:
        """Apply the transform to ``frames`` with any leading dimensions, on any device."""
        frames = frames if frames.dtype == torch.float64 else frames.float()
        scaled = (frames.clamp(*self._range.to(frames)) - self._mean.to(frames)) / self._scale.to(frames)
        return scaled.where(~scaled.isnan(), 0).float()

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state = {key: state[key] for key in ("mean", "scale", "range")}
        self._mean = torch.tensor(state["mean"], dtype=torch.float64)
        self._scale = torch.tensor(state["scale"], dtype=torch.float64)
        self._range = torch.tensor(state["range"] or [-np.inf, np.inf], dtype=torch.float64)


def convert_to_float(frames: Any) -> np.ndarray:
    """Return ``frames`` as a writable, contiguous ``[T, ...]`` array of at least float32."""
    rows = _to_rows(frames)
    return np.require(rows, np.promote_types(rows.dtype, np.float32), ["C", "W"])


def _to_rows(frames: Any) -> np.ndarray:
    rows = np.asarray(frames)
    if rows.dtype.kind not in "biuf":
        raise InputError(f"Frames must be numbers, got {rows.dtype}. Other frames need a custom Encoder.")
    return rows if rows.ndim > 1 else rows[:, None]


def _check_width(rows: np.ndarray, expected: tuple[int, ...]) -> None:
    """Raise `InputError` if per-element statistics of shape ``expected`` do not apply to ``rows``."""
    if expected and rows.shape[1:] != expected:
        raise InputError(f"Frames must have the shape {list(expected)}, got {list(rows.shape[1:])}.")
