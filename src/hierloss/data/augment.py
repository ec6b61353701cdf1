"""Data augmentation that is independent of the input modality."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hierloss.core import rows
from hierloss.core.clips import Clips
from hierloss.errors import InputError


@dataclass(frozen=True)
class Noise:
    """Additive Gaussian noise for floating-point frames. Integer frames, such as tokens, are unchanged.

    Args:
        std: Standard deviation of the noise, relative to that of the clip's finite, unpadded values.
    """

    std: float = 0.2

    def __post_init__(self) -> None:
        if not 0 <= self.std < torch.inf:
            raise InputError(f"std must be a finite number of 0 or more; got {self.std!r}.")

    def __call__(self, batch: Clips) -> Clips:
        mask = batch.mask
        if mask is None:
            mask = torch.ones(batch.shape, dtype=torch.bool, device=batch.device)
        return replace(
            batch, frames=rows.map_tensors(lambda frames: self._add_noise(frames, mask), batch.frames)
        )

    def _add_noise(self, frames: Tensor, mask: Tensor) -> Tensor:
        if not frames.is_floating_point() or not frames.numel():
            return frames
        values = frames.reshape(*mask.shape, -1)
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        valid_values = values.where(mask[..., None] & values.isfinite(), torch.nan)
        deviations = valid_values - valid_values.nanmean((1, 2), keepdim=True)
        variance = deviations.square().nanmean((1, 2), keepdim=True)
        noisy_values = values.addcmul(torch.randn_like(values), self.std * variance.nan_to_num().sqrt())
        return noisy_values.view(frames.shape).to(frames.dtype)
