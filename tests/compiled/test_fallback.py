"""Unsupported cases run eagerly, give the same results, and log one warning."""

import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import hierloss as hl
from hierloss.compiled import inductor, torch_internals, tracing
from tests.compiled.helpers import (
    assert_compiled_matches_eager,
    cpu_only,
    create_windowed_levels,
    get_log_messages,
)
from tests.engine import simple
from tests.engine.problems import DEVICE


class DataDependentLinear(nn.Linear):
    mixes_rows = True

    def forward(self, inputs):
        return super().forward(inputs if inputs.sum() > 0 else -inputs)


class MaxNormLinear(nn.Linear):
    def forward(self, inputs):
        self.weight.data = self.weight.data.renorm(2, 0, 0.1)
        return super().forward(inputs)


class TensorFromListLinear(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) * torch.tensor([self.bias[0].detach()], device=inputs.device)


class CheckpointedDropoutLinear(nn.Linear):
    def forward(self, inputs):
        return checkpoint(
            lambda rows: F.dropout(F.linear(rows, self.weight, self.bias)), inputs, use_reentrant=False
        )


class CallCountingLinear(nn.Linear):
    def __init__(self, *args):
        super().__init__(*args)
        self.call_count = 0

    def forward(self, inputs):
        self.call_count += 1
        return super().forward(inputs) / self.call_count


@pytest.mark.falls_back
@pytest.mark.parametrize(
    ("model", "expected_text"),
    [
        (DataDependentLinear(3, 1), "training runs eagerly"),
        (MaxNormLinear(3, 1), "training runs eagerly"),
        (TensorFromListLinear(3, 1), "training runs eagerly"),
        (CallCountingLinear(3, 1), "training runs eagerly"),
        (nn.utils.parametrizations.spectral_norm(nn.Linear(3, 1)), "training runs eagerly"),
        (CheckpointedDropoutLinear(3, 1), "activation checkpointing"),
    ],
)
def test_unsupported_model_logs_one_warning(model, expected_text, caplog):
    assert_compiled_matches_eager(model, batches=[simple.create_batch()] * 2, tolerance=1e-3)
    (message,) = get_log_messages(caplog)
    assert expected_text in message and "\n" not in message


class IntegerStateLinear(nn.Linear):
    def forward(self, frames, mask, state):
        return super().forward(frames) + (state or 0), (state or 0) + 1


class FrameLoopLinear(nn.Linear):
    def forward(self, frames, mask, state):
        return torch.stack([nn.Linear.forward(self, frame) for frame in frames.unbind(1)], 1), None


@cpu_only
@pytest.mark.falls_back
@pytest.mark.parametrize(
    ("model", "policy", "expected_text"),
    [
        (IntegerStateLinear(3, 1), "recompute", "Python value"),
        (FrameLoopLinear(3, 1), "joint", "loops in Python"),
    ],
)
def test_unsupported_temporal_model_logs_one_warning(model, policy, expected_text, caplog):
    batches = [simple.create_batch(length=20)] * 2
    assert_compiled_matches_eager(
        model, policy, batches=batches, levels=create_windowed_levels(), temporal=True
    )
    (message,) = get_log_messages(caplog)
    assert expected_text in message


@pytest.mark.skipif(DEVICE != "cpu", reason="The size limit applies only to a CPU.")
@pytest.mark.falls_back
def test_large_model_runs_eagerly(caplog):
    model = nn.Sequential(nn.Linear(3, 2**21), nn.Linear(2**21, 1))
    hl.Loop(model, simple.SGD, simple.create_levels(), "joint", compile=True).step(simple.create_batch(1, 2))
    (message,) = get_log_messages(caplog)
    assert "32 MiB" in message


def test_model_that_specializes_on_row_count_falls_back_after_eight_variants(compiled_graphs, caplog):
    class SpecializingLinear(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) / len(inputs)

    batches = [
        hl.Clips(torch.randn(2, length, 3), {"frame": torch.randn(2, length)}) for length in range(2, 13)
    ]
    assert_compiled_matches_eager(SpecializingLinear(3, 1), "joint", batches=batches)
    (message,) = get_log_messages(caplog)
    assert "each number of rows" in message and len(compiled_graphs) == 8


def test_unsupported_optimizer_steps_eagerly_on_compiled_gradients(caplog):
    batches = [simple.create_batch()] * 2
    assert_compiled_matches_eager(
        simple.create_model(), optimizer=torch.optim.RMSprop, batches=batches, tolerance=1e-3
    )
    (message,) = get_log_messages(caplog)
    assert "RMSprop is not SGD, Adam or AdamW" in message


@pytest.mark.falls_back
def test_missing_private_torch_module_falls_back(monkeypatch, caplog):
    for name in [name for name in sys.modules if name.startswith("hierloss.compiled")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "torch._inductor.cpp_builder", None)
    assert_compiled_matches_eager(simple.create_model())
    (message,) = get_log_messages(caplog)
    assert "training runs eagerly: ModuleNotFoundError" in message


@pytest.mark.falls_back
@pytest.mark.parametrize(
    ("module", "function_name"),
    [(torch_internals, "get_cpp_compiler"), (inductor, "generate_code"), (tracing, "make_fx")],
)
def test_missing_or_failing_compiler_falls_back(module, function_name, monkeypatch, caplog):
    if DEVICE != "cpu" and module is torch_internals:
        pytest.skip("GPU kernels need no C++ compiler.")

    def raise_error(*args, **kwargs):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(module, function_name, raise_error)
    assert_compiled_matches_eager(simple.create_model(), "snapshot")
    (message,) = get_log_messages(caplog)
    assert "C++ compiler" in message


@pytest.mark.falls_back
@pytest.mark.parametrize(
    ("dtype", "dropout", "error_factor"),
    [
        (torch.float64, 0, 1 + 1e-8),
        (torch.float32, 0, 1.002),
        (torch.float32, 0.5, 1.002),
        (torch.float32, 0, torch.nan),
        (torch.float16, 0, 1.02),
        (torch.bfloat16, 0, 1.1),
    ],
)
def test_verification_rejects_small_gradient_error(dtype, dropout, error_factor, monkeypatch, caplog):
    """The learning rate is tiny, and a zero-initialized last layer hides the gradient in the first batch."""

    def run_with_scaled_update(graph, inputs):
        first_parameter = inputs[3]
        initial_value = first_parameter.clone()
        outputs = graph(*inputs)
        first_parameter.copy_(initial_value + error_factor * (first_parameter - initial_value))
        return outputs

    monkeypatch.setattr(inductor, "generate_code", lambda graph, *_: partial(run_with_scaled_update, graph))
    model = simple.create_model(nn.Dropout(dropout))
    nn.init.zeros_(model[-1].weight)
    batch = simple.create_batch()
    uses_autocast = dtype.itemsize == 2
    if not uses_autocast:
        model.to(dtype)
        batch.frames = batch.frames.to(dtype)
    with torch.autocast(DEVICE, dtype if uses_autocast else None, enabled=uses_autocast):
        assert_compiled_matches_eager(
            model,
            "joint",
            batches=[batch] * 2,
            optimizer=partial(torch.optim.SGD, lr=1e-6),
            tolerance=1e-2 if uses_autocast else 1e-5,
        )
    (message,) = get_log_messages(caplog)
    assert "does not match" in message
