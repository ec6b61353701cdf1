"""The teacher, which is an exponential moving average of the model, and batch augmentation."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hierloss.core.clips import Clips
from hierloss.core.rows import describe_value
from hierloss.core.torch_internals import (
    foreach_lerp_,
    get_direct_buffers,
    get_direct_parameters,
    get_modules,
)
from hierloss.engine.gradient.model_runner import is_norm_layer
from hierloss.errors import InputError


class _DetachOnCopy(TorchFunctionMode):
    """Lets `copy.deepcopy` copy non-leaf tensors, such as the weight that `weight_norm` caches."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def create_teacher(model: nn.Module) -> nn.Module:
    """Return a frozen copy of `model` in eval mode."""
    try:
        with _DetachOnCopy():
            teacher = copy.deepcopy(model)
        return teacher.requires_grad_(False).eval()
    except Exception as error:
        raise InputError(f"ema needs a model that copy.deepcopy can copy; it raised {error!r}.") from error


def move_teacher(teacher: nn.Module, model: nn.Module) -> None:
    """Move `teacher` to the device and dtype of `model`. Raise if `model` cannot be averaged into it."""
    averages = get_direct_parameters(get_modules(teacher))
    parameters = get_direct_parameters(get_modules(model))
    if [average.shape for average in averages] != [parameter.shape for parameter in parameters]:
        raise InputError("ema needs a model with fixed parameter shapes; they no longer match the teacher's.")
    if any([parameter.dtype.itemsize == 2 and parameter.requires_grad for parameter in parameters]):
        raise InputError(
            "ema needs weights in float32 or float64, because its updates underflow in half precision. "
            "Use mixed precision, which keeps float32 weights."
        )
    if averages and (averages[0].device, averages[0].dtype) != (parameters[0].device, parameters[0].dtype):
        teacher.to(parameters[0].device, parameters[0].dtype)


@torch.no_grad()
def update_ema(teacher: nn.Module, model: nn.Module, decay: float) -> None:
    """Set `teacher` to `decay * teacher + (1 - decay) * model`. Non-float and resized buffers are copied."""
    teacher_modules = get_modules(teacher)
    model_modules = get_modules(model)
    parameter_pairs = zip(
        get_direct_parameters(teacher_modules), get_direct_parameters(model_modules), strict=True
    )
    pairs: dict[int, tuple[Tensor, Tensor]] = {
        id(average): (average, value) for average, value in parameter_pairs
    }
    for teacher_module, module in zip(teacher_modules, model_modules, strict=False):
        for name, value in get_direct_buffers(module):
            average = getattr(teacher_module, name, None)
            if average is None and not hasattr(teacher_module, name):
                teacher_module.register_buffer(name, value.clone(), persistent=False)
            elif (
                average is None
                or average.shape != value.shape
                or not value.is_floating_point()
                or value.is_sparse
            ):
                setattr(teacher_module, name, value.clone())
            # Skip a constant buffer, which may be infinite or expanded.
            elif is_norm_layer(module) or not torch.equal(average, value):
                pairs[id(average)] = average, value
    float_pairs = [pair for pair in pairs.values() if pair[0].is_floating_point() or pair[0].is_complex()]
    foreach_lerp_([average for average, _ in float_pairs], [value for _, value in float_pairs], 1 - decay)


def augment_batch(
    clips: Clips, teacher_targets: dict[str, Tensor], augment: Callable[[Clips], Clips] | None
) -> Clips:
    """Add `teacher_targets` to the targets of `clips`, and apply `augment` to a copy of the result."""
    if teacher_targets:
        clips = replace(clips, targets={**clips.targets, **teacher_targets})
    if augment is None or not len(clips):
        return clips
    augmented = augment(clips.map_tensors(Tensor.clone))
    if not isinstance(augmented, Clips):
        raise InputError(f"augment must return a hierloss.Clips; got {describe_value(augmented)}.")
    if augmented.shape != clips.shape:
        return augmented
    item_lengths = augmented.item_lengths or clips.item_lengths
    return replace(augmented, targets={**teacher_targets, **augmented.targets}, item_lengths=item_lengths)
