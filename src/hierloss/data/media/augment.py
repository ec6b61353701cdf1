"""Augmentation for spectrograms and video frames. Random parameters are sampled once per clip."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from hierloss.core import rows
from hierloss.core.aggregates import masked_mean, masked_sum
from hierloss.core.clips import Clips
from hierloss.core.level import Level
from hierloss.core.rows import describe_value
from hierloss.errors import InputError

_SPEED_SEGMENT_LENGTHS = (7, 50)  # In frames. One speed factor is sampled per segment of each length.


@dataclass(frozen=True)
class SpectrumMasks:
    """Frequency masking, frequency warping and time warping of log-mel frames `[B, T, bands]`.

    A masked band takes its mean over the clip.

    Args:
        bands: The maximum width of each of two frequency masks, as a fraction of the bands.
        warp: The maximum scaling and shift of the frequency axis, as a fraction. Use 0 if pitch matters.
        speed: The maximum log speed factor of a short and of a long segment. Frame labels are warped with the
            frames. Time warping needs `levels`, and is skipped if a level has windows, sums or means.
        levels: The loop's levels.
        stride: The loop's stride.
        features: The value of `data.features`. With "samples", the batch is returned unchanged.
    """

    bands: float = 0.15
    warp: float = 0.09
    speed: float = 0.35
    levels: Sequence[Level] = field(default=(), repr=False)
    stride: int = 1
    features: str = "log_mel"

    def __post_init__(self) -> None:
        _check_fractions(bands=self.bands, warp=self.warp, speed=self.speed)

    def __call__(self, batch: Clips) -> Clips:
        if self.features == "samples":
            return batch
        frames = _get_float_frames(batch, "SpectrumMasks", ("B", "T", "bands"))
        mask = frames.new_ones(batch.shape, dtype=torch.bool) if batch.mask is None else batch.mask
        batch = replace(batch, frames=self._transform_frequencies(frames, mask))
        if self.speed and self.levels and all(map(_supports_time_warping, self.levels)):
            return self._warp_time(batch, mask)
        return batch

    def _transform_frequencies(self, frames: Tensor, mask: Tensor) -> Tensor:
        clip_count, _, band_count = frames.shape
        frames = frames.where(mask[..., None], 0)
        mean = frames.sum(1, keepdim=True) / mask.sum(1).clamp_min(1)[:, None, None]
        band_index = torch.arange(band_count)
        scale, shift = self.warp * (2 * torch.rand(2, clip_count, 1) - 1)
        source_band = (band_index * (1 + scale) + shift * band_count / 4).clamp(0, band_count - 1)
        interpolation = (1 - (source_band[:, None] - band_index[:, None]).abs()).clamp_min(0)
        mask_center, mask_width = band_count * torch.rand(2, clip_count, 2, 1)
        is_unmasked = ((band_index - mask_center).abs() >= self.bands * mask_width / 2).all(1, keepdim=True)
        with torch.autocast(frames.device.type, enabled=False):
            deviations = (frames - mean) @ (interpolation * is_unmasked).to(frames)
            return mean @ interpolation.to(frames) + deviations

    def _warp_time(self, batch: Clips, mask: Tensor) -> Clips:
        """Resample each clip at a varying speed, keeping its length. Clips with holes are not warped."""
        clip_count, length = mask.shape
        log_speeds = [
            (2 * torch.rand(clip_count, length // size + 1) - 1).repeat_interleave(size, 1)[:, :length]
            for size in _SPEED_SEGMENT_LENGTHS
        ]
        steps = (self.speed * torch.stack(log_speeds).sum(0)).exp().to(mask.device) * mask
        frame_counts = mask.sum(1, keepdim=True)
        identity = torch.arange(length, device=mask.device)
        step_sums = steps.sum(1, keepdim=True).clamp_min(1e-9)
        frame_index = ((steps.cumsum(1) - steps / 2) * frame_counts / step_sums).long()
        is_contiguous = (mask == (identity < frame_counts)).all(1, keepdim=True)
        frame_index = frame_index.where(mask & is_contiguous, identity)
        # An output takes the label of its center frame.
        centers = torch.minimum(identity[:: self.stride] + self.stride // 2, (frame_counts - 1).clamp_min(0))
        output_index = frame_index.gather(1, centers) // self.stride
        output_index = output_index.where(mask[:, :: self.stride], identity[: centers.shape[1]])
        frame_levels = {level.name for level in self.levels if level.per_frame}
        targets, labelled = (
            {
                name: _gather_frames(value, output_index)
                if name in frame_levels and value.ndim > 1
                else value
                for name, value in tensors.items()
            }
            for tensors in (batch.targets, batch.labelled or {})
        )
        frames = rows.map_tensors(lambda tensor: _gather_frames(tensor, frame_index), batch.frames)
        return replace(batch, frames=frames, targets=targets, labelled=labelled)


@dataclass(frozen=True)
class Jitter:
    """Brightness, contrast, translation and horizontal flip augmentation of images `[B, T, C, H, W]`.

    Args:
        light: The maximum change of brightness and contrast, as a fraction.
        shift: The maximum translation, as a fraction of the image's side. Edge pixels are replicated.
        flip: Whether to mirror half of the clips. Mirroring can change a class or a position, so by default
            it is enabled only if one of `levels` aggregates by sum, as in counting.
        levels: The loop's levels.
    """

    light: float = 0.2
    shift: float = 0.06
    flip: bool | None = None
    levels: Sequence[Level] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        _check_fractions(light=self.light, shift=self.shift)

    def __call__(self, batch: Clips) -> Clips:
        frames = _get_float_frames(batch, "Jitter", ("B", "T", "C", "H", "W"))
        height, width = frames.shape[3:]
        flip = any(level.aggregate is masked_sum for level in self.levels) if self.flip is None else self.flip
        random_values = (2 * torch.rand(len(frames), 5) - 1).tolist()
        augmented = []
        for clip, (shift_y, shift_x, contrast, brightness, flip_sign) in zip(
            frames, random_values, strict=True
        ):
            y = round(shift_y * self.shift * height)
            x = round(shift_x * self.shift * width)
            clip = F.pad(clip, (x, -x, y, -y), "replicate")
            clip = clip * (1 + self.light * contrast) + self.light * brightness / 4
            augmented.append(clip.flip(3) if flip and flip_sign > 0 else clip)
        return replace(batch, frames=torch.stack(augmented))


def _supports_time_warping(level: Level) -> bool:
    return level.per_frame or (level.span == "clip" and level.aggregate not in (masked_sum, masked_mean))


def _gather_frames(values: Tensor, index: Tensor) -> Tensor:
    """Return `values[b, index[b, t]]`. `values` is shorter than `index` if only short clips have a target."""
    index = index[:, : values.shape[1]].clamp_max(values.shape[1] - 1)
    return values[torch.arange(len(values), device=values.device)[:, None], index.to(values.device)]


def _get_float_frames(batch: Clips, class_name: str, axes: Sequence[str]) -> Tensor:
    frames = batch.frames
    if not (isinstance(frames, Tensor) and frames.is_floating_point() and frames.ndim == len(axes)):
        raise InputError(
            f"{class_name} needs float frames [{', '.join(axes)}]; got {describe_value(frames)}."
        )
    return frames


def _check_fractions(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < 1:
            raise InputError(f"{name} must be from 0 to below 1; got {value!r}.")
