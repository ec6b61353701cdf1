"""`ModelSignature`, which says how the `forward` of a model takes frames, a mask and a state."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import MethodType
from typing import Any

from torch import Tensor, nn

from hierloss.core.rows import Rows
from hierloss.core.signatures import get_signature
from hierloss.errors import InputError

TEMPORAL_SIGNATURE = "model(frames [B, L, ...], mask [B, L], state) -> (outputs [B, L, ...], state)"
_MASK_NAMES = ("mask", "attention_mask")  # Other masks, such as `padding_mask`, may be inverted.


@dataclass(frozen=True, slots=True)
class ModelSignature:
    """The calling convention of a model.

    Attributes:
        unpacks_frames: Whether a dict of frames is passed as `**frames`.
        mask_name: The name of the parameter that takes the mask, or None.
        has_state: Whether the model takes a state and returns `(outputs, state)`.
    """

    unpacks_frames: bool = False
    mask_name: str | None = None
    has_state: bool = False

    def call_model(self, model: nn.Module, frames: Any, mask: Tensor | None = None, state: Any = None) -> Any:
        if self.has_state and not self.unpacks_frames:
            return model(frames, mask, state)
        keywords = {self.mask_name: mask} if self.mask_name else {}
        if self.has_state:
            keywords["state"] = state
        return model(**frames, **keywords) if self.unpacks_frames else model(frames, **keywords)


_FRAMES_ONLY = ModelSignature()
_STATEFUL = ModelSignature(mask_name="mask", has_state=True)


def get_model_signature(model: nn.Module, frames: Rows, is_temporal: bool) -> ModelSignature:
    """Infer how to call `model`.

    A dict of `frames` is unpacked if each key names a parameter, and `forward` has several input parameters.
    """
    if not is_temporal and isinstance(frames, Tensor):
        return _FRAMES_ONLY
    frame_keys = (*frames,) if isinstance(frames, Mapping) else ()
    if isinstance(model.forward, MethodType):
        return _inspect_method(model.forward.__func__, frame_keys, is_temporal)
    return _inspect_forward(model.forward, frame_keys, is_temporal)


@lru_cache(64)
def _inspect_method(
    function: Callable[..., Any], frame_keys: tuple[str, ...], is_temporal: bool
) -> ModelSignature:
    return _inspect_forward(MethodType(function, object()), frame_keys, is_temporal)


def _inspect_forward(
    forward: Callable[..., Any], frame_keys: tuple[str, ...], is_temporal: bool
) -> ModelSignature:
    try:
        signature = get_signature(forward)
    except ValueError:  # A traced module has no signature.
        return _STATEFUL if is_temporal else _FRAMES_ONLY
    input_names = {*signature.parameters}
    mask_name = None
    if is_temporal:
        mask_names = [name for name in signature.parameters if name in _MASK_NAMES and name not in frame_keys]
        mask_name = mask_names[0] if mask_names else None
        input_names -= {mask_name, "state"}
    if frame_keys and {*frame_keys} <= input_names and len(input_names) > 1:
        return ModelSignature(True, mask_name, is_temporal and "state" in signature.parameters)
    if not is_temporal:
        return _FRAMES_ONLY
    with suppress(TypeError):
        signature.bind("frames", "mask", "state")
        return _STATEFUL
    try:
        signature.bind("frames", **({mask_name: None} if mask_name else {}))
    except TypeError as error:
        raise InputError(
            f"A temporal model must be {TEMPORAL_SIGNATURE}, forward(frames, mask) or forward(frames); "
            f"its forward: {error}."
        ) from None
    return ModelSignature(mask_name=mask_name)
