"""Equivalent replacements, applied during tracing, for operators whose Inductor CPU code is slow."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hierloss.compiled.torch_internals import (
    force_stride_order,
    make_contiguous_strides_for,
    realize,
    suggest_memory_format,
    tree_leaves,
)

type Size2d = int | Sequence[int]

_MAX_PATCH_ELEMENTS = 32  # The patch tensor needs this many times the memory of one output channel.
_MAX_POOL_WINDOW_ELEMENTS = 4
_TENSOR_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


class OperatorRewriteMode(TorchFunctionMode):
    """Replaces `conv2d` and `max_pool2d` on a CPU, and rejects constructors that cannot be traced."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _TENSOR_CONSTRUCTORS:
            sequences = [argument for argument in args if isinstance(argument, list | tuple)]
            if any(isinstance(leaf, Tensor) for leaf in tree_leaves(sequences)):  # These become constants.
                raise NotImplementedError("a tensor is constructed from a list of tensors (use torch.stack)")
        is_cpu_image = args and isinstance(args[0], Tensor) and args[0].ndim == 4 and args[0].is_cpu
        if is_cpu_image and func is torch.conv2d:
            return _apply_conv2d(*args, **kwargs)
        if is_cpu_image and func is F.max_pool2d and (window := _get_tiling_window(*args, **kwargs)):
            return _TiledMaxPool.apply(args[0], *window)
        return func(*args, **kwargs)


def _apply_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size2d = 1,
    padding: Any = 0,
    dilation: Size2d = 1,
    groups: int = 1,
) -> Tensor:
    """Compute `torch.conv2d` in channels-last format or, for a first layer, as a matrix product.

    oneDNN is slow for inputs with few channels.
    """
    if torch.channels_last in map(suggest_memory_format, (input, weight)):  # Keep the model's memory format.
        return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)
    is_dense = groups == 1 and _to_pair(dilation) == (1, 1) and not isinstance(padding, str)
    if is_dense and not input.requires_grad and weight[0].numel() <= _MAX_PATCH_ELEMENTS:
        patches = _extract_patches(input, weight.shape[2:], _to_pair(stride), _to_pair(padding))
        # BLAS is several times faster on a row-major matrix whose width is a multiple of 16.
        matrix = F.pad(weight.flatten(1).t(), (0, -len(weight) % 16)).contiguous()
        outputs = (patches.flatten(3).flatten(0, 2).t() @ matrix)[:, : len(weight)]
        if bias is not None:
            outputs = outputs + bias.to(outputs.dtype)
        outputs = outputs.unflatten(0, patches.shape[3:]).permute(0, 3, 1, 2)
    else:
        input = input.contiguous(memory_format=torch.channels_last)
        outputs = torch.conv2d(input, weight, bias, stride, padding, dilation, groups)
    return outputs.contiguous()  # The model needs the strides of eager execution. Inductor elides the copy.


def _extract_patches(
    images: Tensor, kernel_size: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    """Return the im2col patches of `images`, with shape `[C, kernel_height, kernel_width, N, H, W]`."""
    padded = realize(F.pad(images, (padding[1], padding[1], padding[0], padding[0])))
    patches = padded.unfold(2, kernel_size[0], stride[0]).unfold(3, kernel_size[1], stride[1])
    patches = patches.permute(1, 4, 5, 0, 2, 3)
    return force_stride_order(patches, make_contiguous_strides_for(patches.shape))


def _to_pair(value: Size2d) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _get_tiling_window(
    input: Tensor,
    kernel_size: Size2d,
    stride: Size2d | None = None,
    padding: Size2d = 0,
    dilation: Size2d = 1,
    *args: object,
    **kwargs: object,
) -> tuple[int, int] | None:
    """Return the window size of a `max_pool2d` call if it is small and tiles `input` exactly, or None."""
    window = _to_pair(kernel_size)
    is_dense = _to_pair(padding) == (0, 0) and _to_pair(dilation) == (1, 1)
    is_disjoint = is_dense and _to_pair(stride or window) == window
    divides_input = all(
        window_size == 1 or (isinstance(input_size, int) and input_size % window_size == 0)
        for input_size, window_size in zip(input.shape[2:], window, strict=True)
    )
    is_small = 1 < math.prod(window) <= _MAX_POOL_WINDOW_ELEMENTS
    return window if is_disjoint and divides_input and is_small else None


class _TiledMaxPool(torch.autograd.Function):
    """Max pooling with a vectorized backward pass. Torch's backward pass scatters single elements."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, height: int, width: int) -> Tensor:
        ctx.window = (height, width)
        offsets = product(range(height), range(width))
        candidates = [images[:, :, row::height, column::width] for row, column in offsets]
        maximum = candidates[0]
        argmax = torch.zeros_like(maximum)
        for index, candidate in enumerate(candidates[1:], 1):
            argmax = torch.where(candidate > maximum, index, argmax)  # As in torch, a tie keeps the first.
            maximum = torch.maximum(maximum, candidate)
        ctx.save_for_backward(realize(argmax))
        return maximum

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        height, width = ctx.window
        argmax, grad_output = (
            tensor.permute(0, 2, 3, 1)[:, :, None, :, None] for tensor in (*ctx.saved_tensors, grad_output)
        )
        indices = realize(torch.arange(height * width, dtype=argmax.dtype)).view(height, 1, width, 1)
        grad_input = torch.where(
            argmax == indices, grad_output, 0
        ).contiguous()  # [N, h, height, w, width, C]
        return grad_input.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2), None, None
