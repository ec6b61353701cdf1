"""A per-frame model with any timm image network as its backbone."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hierloss.errors import InputError

_HEAD_GAIN = 4  # The head needs a higher effective learning rate than the pretrained layers.
_DEFAULT_FROZEN_STAGE_COUNT = 2
_MAX_STRIDE = 32
#: timm has no dedicated exception for an unsupported name, argument or input size.
_TIMM_ERRORS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Timm(nn.Module):
    """Maps images `[N, C, H, W]`, from 0 to 1, to `[N, outputs]`.

    Images are normalised as the backbone expects, and resized if it does not accept their size.

    Args:
        frame_shape: `(C, H, W)`.
        outputs: The number of values per frame.
        name: One of `timm.list_models()`, with or without a pretrained tag.
        pretrained: Whether to start from pretrained weights, which timm downloads.
        freeze: The submodules that do not train: their names, a number of stages from the input, or "all".
            By default two stages if `pretrained`, and otherwise none.
        freeze_norm: Whether BatchNorm keeps its running statistics. By default as `pretrained`, because the
            frames of a batch come from few clips and are highly correlated.
        dropout: The dropout rate before the output layer.
        options: Further arguments of `timm.create_model`.
        restored: Whether the weights will be loaded from a checkpoint, so that none are downloaded.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        frame_shape: Sequence[int],
        outputs: int,
        *,
        name: str,
        pretrained: bool = True,
        freeze: Sequence[str] | int | str | None = None,
        freeze_norm: bool | None = None,
        dropout: float = 0.0,
        options: Mapping[str, Any] | None = None,
        restored: bool = False,
    ) -> None:
        super().__init__()
        timm = _import_timm()
        if not isinstance(frame_shape, Sequence) or len(frame_shape) != 3:
            raise InputError(f"Timm needs frames of shape (C, H, W), got {frame_shape}")
        options = dict(options or {})
        try:
            self.backbone: Any = timm.create_model(
                name, pretrained and not restored, num_classes=0, in_chans=frame_shape[0], **options
            )
        except (*_TIMM_ERRORS, OSError) as error:
            raise InputError(
                f"timm cannot create model.name={name} with model.pretrained={pretrained} and "
                f"model.options={options}: {error}"
            ) from error
        for key in ("mean", "std"):
            values = torch.tensor(self.backbone.pretrained_cfg[key])
            values = values if len(values) == frame_shape[0] else values.mean()
            self.register_buffer(key, values.view(-1, 1, 1))
        self.freeze_norm = pretrained if freeze_norm is None else freeze_norm
        output_layer = nn.Linear(
            self._configure_features(frame_shape, name, options.get("img_size")), outputs
        )
        for parameter in output_layer.parameters():  # Random weights would give the backbone noisy gradients.
            nn.init.zeros_(parameter)
        self.head = nn.Sequential(nn.Dropout(dropout), output_layer)
        if freeze is None:
            freeze = _DEFAULT_FROZEN_STAGE_COUNT if pretrained else 0
        for parameter in self._select_parameters(freeze):
            parameter.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.freeze_norm:
            for module in self.modules():
                if getattr(module, "running_mean", None) is not None:
                    module.training = False
        return self

    def forward(self, frames: Tensor) -> Tensor:
        return self.head(_HEAD_GAIN * self._extract_features(frames))

    @torch.no_grad()
    def _configure_features(self, frame_shape: Sequence[int], name: str, img_size: Any) -> int:
        """Select an input size and a feature set that the backbone supports. Return the feature count."""
        config = self.backbone.pretrained_cfg
        sizes = [img_size or config["input_size"][1:]]
        if not config.get("fixed_input_size"):
            divisible_size = [-(-side // _MAX_STRIDE) * _MAX_STRIDE for side in frame_shape[1:]]
            sizes = [None, divisible_size, *sizes]
        self.eval()
        for use_intermediates, size in itertools.product((True, False), sizes):
            self._input_size = size
            self._use_intermediates = use_intermediates and hasattr(self.backbone, "forward_intermediates")
            try:
                _, feature_count = self._extract_features(torch.zeros(1, *frame_shape)).shape
            except _TIMM_ERRORS as error:
                last_error = error
            else:
                return feature_count
        raise InputError(
            f"model.name={name} fails on frames of shape {tuple(frame_shape)}, also when they are resized to "
            f"{sizes[-1]}: {last_error}. Change model.name or model.options."
        ) from last_error

    def _extract_features(self, frames: Tensor) -> Tensor:
        """Return the pooled features and the means of three earlier stages, which resolve small objects."""
        images = (frames - self.mean) / self.std
        if self._input_size is not None:
            images = F.interpolate(images, self._input_size, mode="bilinear", antialias=True)
        images = images.contiguous(memory_format=torch.channels_last)
        if not self._use_intermediates:
            return self.backbone(images)
        final_features, stages = self.backbone.forward_intermediates(images)
        stage_means = [stage.mean((2, 3)) for stage in stages[-4:-1]]
        return torch.cat([self.backbone.forward_head(final_features), *stage_means], 1)

    def _select_parameters(self, freeze: Sequence[str] | int | str) -> list[nn.Parameter]:
        if freeze == "all":
            return list(self.backbone.parameters())
        if type(freeze) is int and freeze >= 0:
            return [parameter for stage in self._group_parameters()[:-1][:freeze] for parameter in stage]
        modules = dict(self.backbone.named_modules())
        names = freeze if isinstance(freeze, list | tuple) else [freeze]
        if not all(name in modules for name in names):
            children = ", ".join(name for name, _ in self.backbone.named_children())
            raise InputError(
                f"freeze must be 'all', a number of stages, or among {children}; got {freeze!r}."
            )
        return [parameter for name in names for parameter in modules[name].parameters()]

    def _group_parameters(self) -> list[list[nn.Parameter]]:
        """Return the parameters by stage, or by block or child module if the backbone defines no stages."""
        for coarse in (True, False):
            try:
                matcher = self.backbone.group_matcher(coarse=coarse)
                groups = _import_timm().models.group_parameters(self.backbone, matcher, return_values=True)
            except _TIMM_ERRORS:
                continue
            return [groups[index] for index in sorted(groups)]
        return [group for child in self.backbone.children() if (group := list(child.parameters()))]


def _import_timm() -> ModuleType:
    try:
        import timm
    except (ImportError, RuntimeError) as error:  # RuntimeError: torchvision does not match torch.
        raise InputError(
            f"model=timm needs timm, which failed to import ({error}): pip install timm"
        ) from None
    return timm
