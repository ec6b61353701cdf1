"""Compiled models whose calls mutate buffers, generate random numbers or return a recurrent state."""

import pytest
import torch
from torch import nn

import hierloss as hl
from hierloss import models
from hierloss.compiled.teacher import CompiledTeacher
from tests.compiled.helpers import (
    assert_compiled_matches_eager,
    cpu_only,
    create_ragged_batches,
    create_windowed_levels,
    get_log_messages,
    record_results,
)
from tests.engine import problems, simple
from tests.engine.problems import POLICIES, assert_same


@pytest.mark.parametrize(
    ("seed", "features"),
    [
        (0, "noisy"),
        pytest.param(1, "noisy", marks=cpu_only),
        pytest.param(4, "noisy buffers", marks=cpu_only),
        (2, "buffers"),
        *(pytest.param(seed, "temporal", marks=cpu_only) for seed in (0, 1, 2)),
        pytest.param(4, "temporal noisy buffers", marks=cpu_only),
    ],
)
def test_random_problems_match_eager(seed, features, caplog):
    results = []
    for is_compiled in (False, True):
        problem = problems.create_problem(
            seed, batches=2, checkpointing=False, **dict.fromkeys(features.split(), True)
        )
        losses = problem.train(
            POLICIES[seed % 3], compile=is_compiled, memory_budget=1 if seed == 4 else None
        )
        results.append((losses, problem.get_weights()))
    assert_same(*results)
    assert not get_log_messages(caplog)


def test_inductor_dropout_masks_match_eager(caplog):
    assert_compiled_matches_eager(
        simple.create_model(nn.Dropout()), "joint", batches=[simple.create_batch()] * 2
    )
    assert not get_log_messages(caplog)


@pytest.mark.parametrize(
    "policy", ["recompute", pytest.param("snapshot", id="snapshot-inductor", marks=cpu_only)]
)
def test_batch_norm_and_dropout_match_eager(policy, caplog):
    model = simple.create_model(nn.BatchNorm1d(8), nn.Dropout(0.3)).double()
    assert_compiled_matches_eager(
        model, policy, batches=create_ragged_batches(), tolerance=1e-9, chunk_rows=8
    )
    assert not get_log_messages(caplog)


def test_batch_norm_mutation_is_detected_when_example_frame_is_zero(caplog):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)).double()
    batches = create_ragged_batches(2)
    batches[0].frames[0, 0] = 0  # Equal to the initial running mean, which therefore does not change.
    assert_compiled_matches_eager(model, "snapshot", batches=batches, tolerance=1e-9)
    assert not get_log_messages(caplog)


class RunningScaleLinear(nn.Linear):
    """Divides its outputs by a buffer that increases in each call with an input magnitude above 1.5."""

    mixes_rows = True

    def __init__(self):
        super().__init__(3, 1)
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, inputs):
        self.scale.copy_(self.scale + (inputs.abs().max() - 1.5).relu())
        return super().forward(inputs) / self.scale.clone()


@pytest.mark.parametrize("policy", ["recompute", "snapshot"])
def test_backward_pass_uses_buffer_values_of_its_forward_pass(policy, caplog):
    batches = create_ragged_batches()
    batches[0].frames[0, 0] = 0.1
    assert_compiled_matches_eager(
        RunningScaleLinear().double(), policy, batches=batches, tolerance=1e-9, chunk_rows=8
    )
    assert not get_log_messages(caplog)


class RecurrentModel(nn.Module):
    def __init__(self, layer_class, **options):
        super().__init__()
        self.layer = layer_class(3, 4, **options)
        self.head = nn.Linear(8 if self.layer.bidirectional else 4, 1)

    def forward(self, frames, mask, state):
        if self.layer.batch_first:
            outputs, state = self.layer(frames, state)
            return self.head(outputs), state
        outputs, state = self.layer(frames.transpose(0, 1), state)
        return self.head(outputs.transpose(0, 1)), state


@cpu_only
@pytest.mark.parametrize(
    ("layer_class", "options", "policy"),
    [
        pytest.param(nn.LSTM, {"batch_first": True}, "snapshot", id="inductor"),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "bias": False}, "joint"),
        (nn.GRU, {"num_layers": 2, "dropout": 0.4}, "recompute"),
        (nn.GRU, {"bidirectional": True, "batch_first": True}, "joint"),
        (nn.RNN, {}, "snapshot"),
        (nn.RNN, {"nonlinearity": "relu"}, "joint"),
    ],
)
def test_recurrent_layers_match_eager(layer_class, options, policy, caplog):
    batches = create_ragged_batches(2, length=8)
    for batch in batches:
        batch.frames = batch.frames.nan_to_num()
        batch.mask = None
    model = RecurrentModel(layer_class, **options).double()
    assert_compiled_matches_eager(
        model, policy, batches=batches, tolerance=1e-9, levels=create_windowed_levels(), temporal=True
    )
    assert not get_log_messages(caplog)


@cpu_only
def test_inductor_uses_onednn_for_long_float32_lstm_windows(compiled_graphs, caplog):
    model = RecurrentModel(nn.LSTM, num_layers=2)
    batches = [simple.create_batch(3, 36), simple.create_batch(5, 54)]
    assert_compiled_matches_eager(
        model, "snapshot", batches=batches, levels=create_windowed_levels(18), temporal=True
    )
    assert any("hierloss.lstm_backward" in graph.code for graph in compiled_graphs)
    assert not get_log_messages(caplog)


@cpu_only
@pytest.mark.parametrize(("policy", "max_graph_count"), [("recompute", 8), ("snapshot", 11), ("joint", 5)])
def test_gru_graph_count_is_bounded_across_lengths_and_masks(
    policy, max_graph_count, compiled_graphs, caplog
):
    batches = [
        batch
        for clip_count in (3, 4, 6)
        for batch in create_ragged_batches(2, clip_count, length=6 * clip_count - 1)
    ]
    for batch in batches:
        batch.mask[1, 1] = False
    model = models.GRU((3,), 1, hidden=4).double()
    assert_compiled_matches_eager(
        model, policy, batches=batches, tolerance=1e-9, levels=create_windowed_levels(), temporal=True
    )
    assert len(compiled_graphs) <= max_graph_count and not get_log_messages(caplog)


@cpu_only
def test_inductor_compiles_temporal_convolution_once_for_all_lengths(compiled_graphs, caplog):
    class TemporalConv1d(nn.Conv1d):
        def forward(self, frames, mask):
            return super().forward(frames.transpose(1, 2)).transpose(1, 2).mean(2, keepdim=True)

    model = TemporalConv1d(3, 4, 3, padding=1).double()
    assert_compiled_matches_eager(
        model, "joint", batches=create_ragged_batches(4), tolerance=1e-9, temporal=True
    )
    assert len(compiled_graphs) == 1 and not get_log_messages(caplog)


@cpu_only
def test_inductor_unrolled_cell_loop_matches_eager(caplog):
    class CellLoopModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.RNNCell(3, 2)

        def forward(self, frames, mask, state):
            outputs = []
            for frame in frames.unbind(1):
                state = self.cell(frame, state)
                outputs.append(state.sum(1, keepdim=True))
            return torch.stack(outputs, 1), state

    batches = [simple.create_batch(length=3, seed=seed) for seed in range(2)]
    assert_compiled_matches_eager(
        CellLoopModel(), "joint", batches=batches, optimizer=simple.SGD, temporal=True
    )
    assert not get_log_messages(caplog)


@cpu_only
def test_inductor_attention_matches_eager(caplog):
    model = models.ClipAttention((3,), 1, hidden=8, heads=2).double()
    assert_compiled_matches_eager(
        model, "joint", batches=create_ragged_batches(), tolerance=1e-9, temporal=True
    )
    assert not get_log_messages(caplog)


@cpu_only
def test_crnn_matches_eager(caplog):
    model = models.CRNN((16,), 1, channels=2, hidden=3).double()
    batches = create_ragged_batches(2, clip_count=3, length=21, feature_count=16, stride=4)
    assert_compiled_matches_eager(model, "joint", batches=batches, tolerance=1e-8, temporal=True, stride=4)
    assert not get_log_messages(caplog)


@cpu_only
@pytest.mark.parametrize("is_temporal", [False, pytest.param(True, id="inductor")])
def test_teacher_kernel_uses_current_ema_weights(is_temporal, monkeypatch, caplog):
    forward_functions = record_results(monkeypatch, CompiledTeacher, "get_forward_function")
    model = (
        models.GRU((3,), 1, hidden=4) if is_temporal else simple.create_model(nn.BatchNorm1d(8), nn.Dropout())
    )
    consistency_level = hl.Level("consistency", nn.MSELoss(), span=3, target="teacher", weight="learned")
    assert_compiled_matches_eager(
        model.double(),
        "joint",
        batches=create_ragged_batches(),
        tolerance=1e-9,
        levels=[*create_windowed_levels(), consistency_level],
        ema=0.5,
        temporal=is_temporal,
    )
    assert len(forward_functions) == 3 and not get_log_messages(caplog)


class LengthDependentModel(nn.Module):
    """Applies `operation(model, outputs)` in the calls whose frame count satisfies `predicate`."""

    def __init__(self, operation, predicate):
        super().__init__()
        self.network = nn.Linear(3, 1)
        self.extra_layer = nn.Linear(1, 1)
        self.operation = operation
        self.predicate = predicate
        self.register_buffer("scale", torch.ones(()))

    def forward(self, frames, mask, state):
        outputs = self.network(frames)
        return self.operation(self, outputs) if self.predicate(frames.shape[1]) else outputs, None


def apply_extra_layer(model, outputs):
    return model.extra_layer(outputs)


def apply_noise(model, outputs):
    return outputs * torch.rand(outputs.shape)


def mutate_buffer(model, outputs):
    model.scale.mul_(0.9)
    return outputs


def replace_buffer_data(model, outputs):
    model.scale.data = model.scale.data * 0.9
    return outputs


@cpu_only
@pytest.mark.parametrize("operation", [apply_extra_layer, apply_noise, mutate_buffer])
def test_branch_taken_at_every_call_length_is_compiled(operation, caplog):
    model = LengthDependentModel(operation, lambda length: length >= 3)
    assert_compiled_matches_eager(model, "snapshot", levels=create_windowed_levels(), temporal=True)
    assert not get_log_messages(caplog)


@cpu_only
@pytest.mark.parametrize("operation", [apply_extra_layer, apply_noise, mutate_buffer, replace_buffer_data])
def test_branch_taken_only_at_later_call_length_falls_back(operation, caplog):
    model = LengthDependentModel(operation, lambda length: length == 2)
    batches = [simple.create_batch(length=length) for length in (6, 8, 6)]
    assert_compiled_matches_eager(
        model, "snapshot", batches=batches, levels=create_windowed_levels(), temporal=True
    )
    (message,) = get_log_messages(caplog)
    assert "training runs eagerly" in message
