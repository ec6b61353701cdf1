"""A trained run as one plain module, for `torch.export`."""

from typing import Any

import torch
from torch import Tensor, nn

from hierloss.data.tasks import Task
from hierloss.engine.gradient.signature import get_model_signature


class FrameModel(nn.Module):
    """Maps raw frames to each frame's probabilities or values in data units.

    Args:
        model: The trained model, which scales its own input.
        task: The task that decodes the model's outputs. With None, they are returned unchanged.
        feature_extractor: For audio, the module from samples `[B, S]` to frames `[B, L, ...]`.
        temporal: Whether `model` takes the extracted frames as clips.
    """

    def __init__(
        self, model: nn.Module, task: Task | None, feature_extractor: nn.Module | None, temporal: bool
    ) -> None:
        super().__init__()
        self.model = model
        self.task = task
        self.feature_extractor = feature_extractor
        self._signature = get_model_signature(model, torch.empty(0), temporal) if temporal else None

    def forward(self, frames: Any, *arguments: Any) -> Any:
        if self.feature_extractor is None:
            outputs = self.model(frames, *arguments)
        else:
            outputs = self._run_on_clips(self.feature_extractor(frames), *arguments)
        if isinstance(outputs, tuple):
            return self._decode_outputs(outputs[0]), *outputs[1:]
        return self._decode_outputs(outputs)

    def _run_on_clips(self, frames: Tensor, state: Any = None) -> Any:
        if self._signature is None:
            return self.model(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
        mask = frames.new_ones(frames.shape[:2], dtype=torch.bool)
        return self._signature.call_model(self.model, frames, mask, state)

    def _decode_outputs(self, outputs: Tensor) -> Tensor:
        return outputs if self.task is None else self.task.decode_frames(outputs)
