"""CPU implementation of torch's recurrent layers that compiles once for all sequence lengths.

Tracing would unroll the recurrence. Here the input projection stays in the traced graph, and the recurrence
is a custom operator that calls one kernel for each chunk of frames. Autograd derives the backward kernel
from the cell function.
"""

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hierloss.compiled.custom_operators import register_cpu_operator
from hierloss.compiled.kernel import Kernel
from hierloss.compiled.onednn_lstm import OneDnnLstm, should_use_onednn
from hierloss.compiled.tracing import Program, Tensors

# Maps (input_gates, hidden_gates, state) to the next state. The first columns of a state are the output.
type CellFunction = Callable[[Tensor, Tensor, Tensor], Tensor]

_CHUNK_LENGTH = 4  # Frames per kernel call.


def _compute_tanh(inputs: Tensor) -> Tensor:
    """Compute tanh from sigmoid, which is several times faster in Inductor's CPU code."""
    return 2 * (2 * inputs).sigmoid() - 1


def _apply_gru_cell(input_gates: Tensor, hidden_gates: Tensor, state: Tensor) -> Tensor:
    input_reset, input_update, input_candidate = input_gates.chunk(3, 1)
    hidden_reset, hidden_update, hidden_candidate = hidden_gates.chunk(3, 1)
    candidate = _compute_tanh(input_candidate + (input_reset + hidden_reset).sigmoid() * hidden_candidate)
    return candidate + (input_update + hidden_update).sigmoid() * (state - candidate)


def _apply_lstm_cell(input_gates: Tensor, hidden_gates: Tensor, state: Tensor) -> Tensor:
    input_gate, forget_gate, candidate, output_gate = (input_gates + hidden_gates).chunk(4, 1)
    cell = forget_gate.sigmoid() * state.chunk(2, 1)[1] + input_gate.sigmoid() * _compute_tanh(candidate)
    return torch.cat([output_gate.sigmoid() * _compute_tanh(cell), cell], 1)


# Keyed by the name of the torch function.
_CELL_FUNCTIONS: dict[str, CellFunction] = {
    "gru": _apply_gru_cell,
    "lstm": _apply_lstm_cell,
    "rnn_tanh": lambda input_gates, hidden_gates, _: (input_gates + hidden_gates).tanh(),
    "rnn_relu": lambda input_gates, hidden_gates, _: (input_gates + hidden_gates).relu(),
}
_CELL_NAMES = list(_CELL_FUNCTIONS)
_CELL_INDEX_BY_FUNCTION = {getattr(torch, name): index for index, name in enumerate(_CELL_NAMES)}


class RecurrentLayerMode(TorchFunctionMode):
    """Redirects `torch.gru`, `torch.lstm` and `torch.rnn_*` on unpacked CPU tensors to this module."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # In the overload for packed sequences, `args[3]` is the list of weights.
        if func in _CELL_INDEX_BY_FUNCTION and args[0].is_cpu and isinstance(args[3], bool) and not kwargs:
            return _run_layers(_CELL_INDEX_BY_FUNCTION[func], *args)
        return func(*args, **kwargs or {})


def _run_layers(
    cell_index: int,
    inputs: Tensor,
    initial_state: Tensor | Tensors,
    weights: Tensors,
    has_biases: bool,
    layer_count: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """Run a recurrent network. After `cell_index`, the signature is that of `torch.gru` and `torch.lstm`."""
    initial_tensors = [initial_state] if isinstance(initial_state, Tensor) else initial_state
    weight_count = 4 if has_biases else 2
    directions = (False, True) if bidirectional else (False,)
    if len(weights) != weight_count * layer_count * len(directions):
        raise NotImplementedError("an LSTM with proj_size is not supported")
    sequence = inputs.transpose(0, 1) if batch_first else inputs
    final_states: list[Tensor] = []
    for layer_index in range(layer_count):
        if layer_index and dropout:
            sequence = F.dropout(sequence, dropout, training)
        direction_outputs = []
        for is_reversed in directions:
            state_index = len(final_states)
            outputs, final_state = _run_direction(
                cell_index,
                (sequence.flip(0) if is_reversed else sequence).contiguous(),
                [tensor[state_index] for tensor in initial_tensors],
                weights[weight_count * state_index : weight_count * (state_index + 1)],
            )
            final_states.append(final_state)
            direction_outputs.append(outputs.flip(0) if is_reversed else outputs)
        sequence = torch.cat(direction_outputs, 2)
    final_tensors = [
        tensor.contiguous() for tensor in torch.stack(final_states).chunk(len(initial_tensors), 2)
    ]
    return sequence.transpose(0, 1) if batch_first else sequence, *final_tensors


def _run_direction(
    cell_index: int, inputs: Tensor, initial_tensors: Tensors, weights: Tensors
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the concatenated final state of one direction of one layer."""
    weight_ih, weight_hh, *biases = weights
    if _CELL_NAMES[cell_index] == "lstm" and biases and should_use_onednn(inputs):
        outputs, *final_tensors = OneDnnLstm.apply(inputs, *weights, *initial_tensors)
        return outputs, torch.cat(final_tensors, 1)
    bias_ih, bias_hh = biases or (None, weight_hh.new_zeros(len(weight_hh)))
    input_gates = F.linear(inputs, weight_ih, bias_ih).to(weight_hh.dtype)
    initial_state = torch.cat([*initial_tensors], 1).to(weight_hh.dtype)
    states = _Scan.apply(input_gates, initial_state, weight_hh, bias_hh, cell_index)
    return states[..., : weight_hh.shape[1]], states[-1]


class _Scan(torch.autograd.Function):
    """Applies a cell function along the first dimension, and returns the state after each frame."""

    @staticmethod
    def forward(
        ctx: Any, input_gates: Tensor, initial_state: Tensor, weight: Tensor, bias: Tensor, cell_index: int
    ) -> Tensor:
        states, hidden_gates = _scan_forward(
            input_gates, initial_state, weight.t().contiguous(), bias, cell_index
        )
        ctx.save_for_backward(input_gates, hidden_gates, states, weight)
        ctx.cell_index = cell_index
        return states[1:]

    @staticmethod
    def backward(ctx: Any, grad_states: Tensor) -> tuple[Tensor | None, ...]:
        input_gates, hidden_gates, states, weight = ctx.saved_tensors
        grad_input_gates, grad_hidden_gates, grad_initial_state = _scan_backward(
            input_gates, hidden_gates, states[:-1], grad_states, weight, ctx.cell_index
        )
        grad_hidden_gates = grad_hidden_gates.flatten(0, 1)
        previous_outputs = states[:-1].flatten(0, 1)[:, : weight.shape[1]]
        grad_weight = grad_hidden_gates.t() @ previous_outputs
        return grad_input_gates, grad_initial_state, grad_weight, grad_hidden_gates.sum(0), None


def _create_fake_outputs(input_gates: Tensor, initial_state: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    states = initial_state.new_empty(input_gates.shape[0] + 1, *initial_state.shape)
    return states, input_gates.new_empty(input_gates.shape)


@register_cpu_operator(_create_fake_outputs)
def _scan_forward(
    input_gates: Tensor, initial_state: Tensor, weight: Tensor, bias: Tensor, cell_index: int
) -> tuple[Tensor, Tensor]:
    """Return `initial_state` followed by the state after each frame, and the hidden gates of each frame."""
    static_inputs = [weight.contiguous(), bias.contiguous()]
    kernel = _get_chunk_kernel(_run_chunk_forward, cell_index, (weight.shape, weight.dtype))
    state = initial_state.contiguous()
    state_chunks = [state[None]]
    gate_chunks = []
    for (chunk,) in _split_into_chunks(input_gates):
        states, hidden_gates, state = kernel.run_kernel(static_inputs, [chunk, state])
        state_chunks.append(states)
        gate_chunks.append(hidden_gates)
    return torch.cat(state_chunks), torch.cat(gate_chunks)


def _create_fake_gradients(
    input_gates: Tensor, hidden_gates: Tensor, states: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    gate_shape = input_gates.shape
    return (
        input_gates.new_empty(gate_shape),
        input_gates.new_empty(gate_shape),
        states.new_empty(states.shape[1:]),
    )


@register_cpu_operator(_create_fake_gradients)
def _scan_backward(
    input_gates: Tensor,
    hidden_gates: Tensor,
    states: Tensor,
    grad_states: Tensor,
    weight: Tensor,
    cell_index: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `input_gates`, `hidden_gates` and the initial state.

    `states` contains the state before each frame, and `grad_states` the gradient of the state after it.
    """
    static_inputs = [weight.contiguous()]
    kernel = _get_chunk_kernel(_run_chunk_backward, cell_index, (weight.shape, weight.dtype))
    grad_carry = grad_states.new_zeros(grad_states.shape[1:])
    input_chunks = []
    hidden_chunks = []
    for chunks in reversed(_split_into_chunks(input_gates, hidden_gates, states, grad_states)):
        grad_input, grad_hidden, grad_carry = kernel.run_kernel(static_inputs, [*chunks, grad_carry])
        input_chunks.append(grad_input)
        hidden_chunks.append(grad_hidden)
    return torch.cat(input_chunks[::-1]), torch.cat(hidden_chunks[::-1]), grad_carry


def _split_into_chunks(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Split `tensors` into chunks of `_CHUNK_LENGTH` frames, and the remainder into single frames."""
    chunk_count, remainder = divmod(len(tensors[0]), _CHUNK_LENGTH)
    lengths = [_CHUNK_LENGTH] * chunk_count + [1] * remainder
    return [*zip(*[tensor.contiguous().split_with_sizes(lengths) for tensor in tensors], strict=True)]


def _run_chunk_forward(
    apply_cell: CellFunction, static_inputs: Tensors, dynamic_inputs: Tensors
) -> list[Tensor]:
    weight, bias = static_inputs
    input_gates, state = dynamic_inputs
    states = []
    hidden_gates = []
    for frame_gates in input_gates.unbind():
        hidden_gates.append(state[:, : len(weight)] @ weight + bias)
        state = apply_cell(frame_gates, hidden_gates[-1], state)
        states.append(state)
    return [torch.stack(states), torch.stack(hidden_gates), state]


def _run_chunk_backward(
    apply_cell: CellFunction, static_inputs: Tensors, dynamic_inputs: Tensors
) -> list[Tensor]:
    (weight,) = static_inputs
    *chunks, grad_carry = dynamic_inputs
    input_gradients = []
    hidden_gradients = []
    for *cell_inputs, grad_output in reversed([*zip(*[chunk.unbind() for chunk in chunks], strict=True)]):
        compute_vjp = torch.func.vjp(apply_cell, *cell_inputs)[1]
        grad_input, grad_hidden, grad_state = compute_vjp(grad_carry + grad_output)
        grad_carry = grad_state + F.pad(grad_hidden @ weight, (0, grad_carry.shape[1] - weight.shape[1]))
        input_gradients.append(grad_input)
        hidden_gradients.append(grad_hidden)
    return [torch.stack(input_gradients[::-1]), torch.stack(hidden_gradients[::-1]), grad_carry]


@cache
def _get_chunk_kernel(
    run_chunk: Callable[..., list[Tensor]], cell_index: int, weight_signature: Hashable
) -> Kernel:
    """Return the kernel for `run_chunk`. `weight_signature` is only a cache key.

    Compilation errors are ignored, because the eager fallback gives the same results.
    """
    function = partial(run_chunk, _CELL_FUNCTIONS[_CELL_NAMES[cell_index]])
    dynamic_count = 2 if run_chunk is _run_chunk_forward else 5
    return Kernel(Program(function, fully_dynamic_count=dynamic_count), on_error=lambda error: None)
