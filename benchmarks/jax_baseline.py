"""The `recompute` policy in JAX, as one `lax.scan` per batch. Requires `pip install jax optax`."""

import os

os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
import torch
from torch import nn

import hierloss as hl
from hierloss.models import GRU


class TrainState(NamedTuple):
    weights: list[jax.Array]
    optimizer_state: optax.OptState


def apply_mlp(weights: list[jax.Array], inputs: jax.Array, state: jax.Array | None) -> tuple:
    activations = inputs
    for index in range(0, len(weights), 2):
        if index > 0:
            activations = jax.nn.relu(activations)
        activations = activations @ weights[index].T + weights[index + 1]
    return activations, state


def apply_gru(weights: list[jax.Array], inputs: jax.Array, state: jax.Array) -> tuple:
    input_weight, hidden_weight, input_bias, hidden_bias, *head_weights = weights

    def apply_cell(hidden: jax.Array, input_gates: jax.Array) -> tuple:
        input_reset, input_update, input_candidate = jnp.split(input_gates, 3, 1)
        hidden_reset, hidden_update, hidden_candidate = jnp.split(
            hidden @ hidden_weight.T + hidden_bias, 3, 1
        )
        candidate = jnp.tanh(input_candidate + jax.nn.sigmoid(input_reset + hidden_reset) * hidden_candidate)
        hidden = candidate + jax.nn.sigmoid(input_update + hidden_update) * (hidden - candidate)
        return hidden, hidden

    state, outputs = jax.lax.scan(apply_cell, state, inputs @ input_weight.T + input_bias)
    return apply_mlp(head_weights, outputs, state)


def is_model_supported(model: nn.Module) -> bool:
    return isinstance(model, GRU) or all(isinstance(layer, nn.Linear | nn.ReLU) for layer in model.children())


class ScanLoop:
    """Training loop for fully labelled, unpadded batches. `model` must satisfy `is_model_supported`."""

    def __init__(self, model: nn.Module, span: int) -> None:
        optimizer = optax.adam(1e-4, eps=1e-3)
        is_recurrent = isinstance(model, GRU)
        apply_model = apply_gru if is_recurrent else apply_mlp

        def update_weights(
            train_state: TrainState, frames: jax.Array, targets: jax.Array, state: object, aggregate: Callable
        ) -> tuple:
            def compute_loss(weights: list[jax.Array]) -> tuple:
                outputs, final_state = apply_model(weights, frames, state)
                return jnp.square(aggregate(outputs) - targets).mean(), final_state

            gradients, final_state = jax.grad(compute_loss, has_aux=True)(train_state.weights)
            updates, optimizer_state = optimizer.update(gradients, train_state.optimizer_state)
            return TrainState(optax.apply_updates(train_state.weights, updates), optimizer_state), final_state

        def train_window(carry: tuple, window: list[jax.Array]) -> tuple:
            train_state, state = carry
            return update_weights(train_state, *window, state, lambda outputs: outputs), None

        def train_batch(
            train_state: TrainState, frames: jax.Array, frame_targets: jax.Array, clip_targets: jax.Array
        ) -> TrainState:
            initial_state = (
                jnp.zeros((len(frames), train_state.weights[1].shape[1])) if is_recurrent else None
            )
            frames = frames.swapaxes(0, 1)
            frame_targets = frame_targets.swapaxes(0, 1)
            windows = [array.reshape(-1, span, *array.shape[1:]) for array in (frames, frame_targets)]
            (train_state, _), _ = jax.lax.scan(train_window, (train_state, initial_state), windows)
            train_state, _ = update_weights(
                train_state, frames, clip_targets, initial_state, lambda outputs: outputs.sum(0)
            )
            return train_state

        weights = [jnp.array(parameter.detach().numpy()) for parameter in model.parameters()]
        self._model = model
        self._train_state = TrainState(weights, optimizer.init(weights))
        self._train_batch = jax.jit(train_batch, donate_argnums=0)

    def step(self, batch: hl.Clips) -> None:
        arrays = [tensor.numpy() for tensor in (batch.frames, batch.targets["frame"], batch.targets["clip"])]
        self._train_state = jax.block_until_ready(self._train_batch(self._train_state, *arrays))

    def copy_weights_to_model(self) -> None:
        for parameter, weight in zip(self._model.parameters(), self._train_state.weights, strict=True):
            parameter.data = torch.tensor(weight.tolist())
