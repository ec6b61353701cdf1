"""Traceable wrapper of the oneDNN LSTM layer, which is the fastest implementation for long sequences."""

from typing import Any

import torch
from torch import Tensor

from hierloss.compiled.custom_operators import register_cpu_operator

_MIN_FRAME_COUNT = 16
# The backward operator's results for the input, two weights, the first bias and the two state tensors.
_GRADIENT_INDICES = (0, 1, 2, 3, 5, 6)


def should_use_onednn(inputs: Tensor) -> bool:
    """Return whether oneDNN supports `inputs`, of shape `[L, B, ...]`, and is faster than a scan."""
    is_float32 = inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return bool(is_float32 and torch.backends.mkldnn.is_available() and inputs.shape[0] >= _MIN_FRAME_COUNT)


class OneDnnLstm(torch.autograd.Function):
    """Maps `(inputs, weight_ih, weight_hh, bias_ih, bias_hh, hidden, cell)` to `(outputs, hidden, cell)`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        *outputs, workspace = _lstm_forward([*inputs])
        ctx.save_for_backward(*inputs, *outputs, workspace)
        return (*outputs,)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor, ...]:
        *saved_tensors, workspace = ctx.saved_tensors
        gradients = _lstm_backward([*saved_tensors, *output_gradients], workspace)
        bias_gradient = gradients[3]  # Both biases have the same gradient.
        return *gradients[:4], bias_gradient.clone(), *gradients[4:]


def _get_layer_options(state: Tensor) -> dict[str, Any]:
    return {
        "reverse": False,
        "bidirectional": False,
        "batch_first": False,
        "batch_sizes": [],
        "mode": 2,  # LSTM.
        "hidden_size": state.shape[1],
        "num_layers": 1,
        "has_biases": True,
        "train": True,
    }


def _create_fake_outputs(inputs: list[Tensor]) -> list[Tensor]:
    """Return empty outputs. The workspace size is arbitrary, because only `_lstm_backward` reads it."""
    sequence = inputs[0]
    state_shape = inputs[-1].shape
    return [
        sequence.new_empty(sequence.shape[0], *state_shape),
        sequence.new_empty(state_shape),
        sequence.new_empty(state_shape),
        sequence.new_empty(2, dtype=torch.uint8),
    ]


@register_cpu_operator(_create_fake_outputs)
def _lstm_forward(inputs: list[Tensor]) -> list[Tensor]:
    layer = torch.ops.aten.mkldnn_rnn_layer.default
    with torch.enable_grad():  # The workspace is returned only in grad mode.
        return [*layer(*map(Tensor.contiguous, inputs), **_get_layer_options(inputs[-1]))]


def _create_fake_gradients(tensors: list[Tensor], workspace: Tensor) -> list[Tensor]:
    return [tensors[index].new_empty(tensors[index].shape) for index in _GRADIENT_INDICES]


@register_cpu_operator(_create_fake_gradients)
def _lstm_backward(tensors: list[Tensor], workspace: Tensor) -> list[Tensor]:
    gradients = torch.ops.aten.mkldnn_rnn_layer_backward.default(
        *map(Tensor.contiguous, tensors), workspace=workspace, **_get_layer_options(tensors[5])
    )
    return [gradients[index].view(tensors[index].shape) for index in _GRADIENT_INDICES]
