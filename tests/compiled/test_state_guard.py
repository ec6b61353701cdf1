"""Compiled training follows changes in the Python state of the model."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.compiled.helpers import assert_compiled_matches_eager, get_log_messages
from tests.engine import simple


class ScaledModel(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.network = simple.create_model()
        self.scale = scale

    def forward(self, inputs):
        return self.network(inputs) * self.scale * (1 if self.training else 2)


def create_second_batch_callback(modify_model):
    def modify_before_second_batch(loop, batch_index):
        if batch_index == 1:
            modify_model(loop.model)

    return modify_before_second_batch


@pytest.mark.parametrize(
    ("initial_scale", "modify_model"),
    [
        (1.0, lambda model: setattr(model, "scale", 0.5)),
        (np.float32(1), lambda model: setattr(model, "scale", np.float32(0.5))),
        (torch.ones(()), lambda model: setattr(model, "scale", torch.tensor(0.5))),
        (torch.ones(()), lambda model: model.scale.mul_(0.5)),
        (1.0, lambda model: model.eval()),
        (1.0, lambda model: model.network[0].requires_grad_(False)),
        (1.0, lambda model: model.network[1].register_forward_hook(lambda _, inputs, outputs: outputs / 2)),
    ],
)
def test_python_state_change_is_detected(initial_scale, modify_model, compiled_graphs):
    callback = create_second_batch_callback(modify_model)
    assert_compiled_matches_eager(ScaledModel(initial_scale), "joint", before_batch=callback)
    assert compiled_graphs


def test_repeated_state_changes_fall_back_with_one_warning(compiled_graphs, caplog):
    def decay_scale(loop, batch_index):
        loop.model.scale = 0.9**batch_index

    batches = [simple.create_batch()] * 13
    assert_compiled_matches_eager(ScaledModel(1.0), "joint", before_batch=decay_scale, batches=batches)
    (message,) = get_log_messages(caplog)
    assert "changes repeatedly" in message and len(compiled_graphs) == 1


def test_state_read_only_for_large_row_counts_is_guarded():
    class ConditionallyScaledModel(ScaledModel):
        def forward(self, inputs):
            return self.network(inputs) * (self.scale if inputs.shape[0] > 5 else 1)

    def set_scale(loop, batch_index):
        loop.model.scale = 1.0 if batch_index < 2 else 0.5

    assert_compiled_matches_eager(ConditionallyScaledModel(1.0), "joint", before_batch=set_scale)


class SwappableModel(nn.Module):
    """Has pairs of layers with equal shapes, which Dynamo's guards do not distinguish."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 3)
        self.second = nn.Linear(3, 3)
        self.heads = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)])
        self.head = self.heads[0]

    def forward(self, inputs):
        return self.head(self.second(self.first(inputs).tanh()))


def swap_layers(model):
    model.first, model.second = model.second, model.first


def swap_weights(model):
    model.first.weight, model.second.weight = model.second.weight, model.first.weight


def replace_head(model):
    model.head = model.heads[1]


def tie_weights(model):
    model.second.weight = model.first.weight


@pytest.mark.parametrize("modify_model", [swap_layers, swap_weights, replace_head, tie_weights])
def test_swapped_layers_and_parameters_are_recompiled(modify_model, compiled_graphs):
    callback = create_second_batch_callback(modify_model)
    assert_compiled_matches_eager(
        SwappableModel(), "joint", before_batch=callback, batches=[simple.create_batch()] * 4
    )
    assert len(compiled_graphs) == 2
