"""Regression tests for graphs that some version of Inductor miscompiles, and for their verification."""

import copy
import uuid
from functools import partial

import pytest
import torch
from torch import nn

import hierloss as hl
from hierloss.compiled import inductor
from hierloss.compiled.kernel import Kernel
from hierloss.compiled.torch_internals import CustomGraphPass
from hierloss.compiled.tracing import Program
from tests.compiled.helpers import assert_compiled_matches_eager, get_log_messages
from tests.engine import simple
from tests.engine.problems import DEVICE


def create_kernel(function):
    return Kernel(Program(function), on_error=lambda error: pytest.fail(repr(error)))


@pytest.mark.parametrize("size", [4, 32])  # The product of the smaller matrices is decomposed.
def test_inductor_preserves_add_alpha_and_clones(size):
    def update_weight(static_inputs, dynamic_inputs):
        weight, weight_copy = static_inputs
        (rows,) = dynamic_inputs
        previous_weight = weight.clone().view(-1).clone()
        gradient = torch.add(rows.t() @ rows, weight, alpha=0.01)
        weight_copy.copy_(weight)
        weight.sub_(gradient)
        return [previous_weight, gradient.clone(), gradient.clone()]

    rows = torch.randn(6, size, device=DEVICE)
    expected_state = [rows.new_ones(size, size), rows.new_zeros(size, size)]
    actual_state = copy.deepcopy(expected_state)
    outputs = create_kernel(update_weight).run_kernel(actual_state, [rows])
    torch.testing.assert_close(
        (outputs, actual_state), (update_weight(expected_state, [rows]), expected_state)
    )
    assert len({tensor.data_ptr() for tensor in (*outputs, *actual_state)}) == 5


def test_inductor_outputs_alias_neither_inputs_nor_each_other():
    def swap_and_clone(static_inputs, dynamic_inputs):
        first, second, constant = static_inputs
        (rows,) = dynamic_inputs
        product = rows.t() @ rows
        previous_first = first.clone()
        first.copy_(second.clone())
        second.copy_(previous_first)
        views = [product, product, product.view(-1), rows, rows[0], constant.t(), constant.split(16)[0]]
        return [previous_first, previous_first.clone(), *(view.clone() for view in views)]

    rows = torch.randn(6, 32, device=DEVICE)
    expected_state = [torch.randn(32, 32, device=DEVICE) for _ in range(3)]
    actual_state = copy.deepcopy(expected_state)
    outputs = create_kernel(swap_and_clone).run_kernel(actual_state, [rows])
    torch.testing.assert_close(
        (outputs, actual_state), (swap_and_clone(expected_state, [rows]), expected_state)
    )
    tensors = [*outputs, *actual_state, rows]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)


def test_inductor_reads_weights_before_overwriting_them():
    def update_weights(static_inputs, dynamic_inputs):
        first, second, should_apply = static_inputs
        updated_first = torch.where(should_apply, first - 0.1 * second.t(), first)
        updated_second = torch.where(should_apply, second - 0.1 * first.t(), second)
        first.copy_(updated_first)
        second.copy_(updated_second)
        return []

    expected = [tensor.to(DEVICE) for tensor in (torch.randn(4, 4), torch.randn(4, 4), torch.tensor(True))]
    actual = copy.deepcopy(expected)
    create_kernel(update_weights).run_kernel(actual, [torch.ones(2, device=DEVICE)])
    update_weights(expected, [])
    torch.testing.assert_close(actual, expected)


class EvenSizeGuardPass(CustomGraphPass):
    """Adds the guard that the first input's length is even, and records the guard's value in each call."""

    guard_values = ()

    def __init__(self):
        self.cache_key = uuid.uuid4().bytes  # Causes a miss in the disk cache for the first compilation.

    def __call__(self, graph):
        length = graph.find_nodes(op="placeholder")[0].meta["val"].shape[0]
        EvenSizeGuardPass.guard_values += (bool(length % 2 == 0),)  # Inductor copies the instance.

    def uuid(self):
        return self.cache_key


def test_inductor_disk_cache_preserves_size_guards(monkeypatch):
    monkeypatch.setattr(EvenSizeGuardPass, "guard_values", ())
    monkeypatch.setitem(inductor.OPTIONS[DEVICE], "post_grad_custom_post_pass", EvenSizeGuardPass())
    inputs = [torch.ones(4, device=DEVICE)]
    for _ in range(2):
        variant = create_kernel(lambda _, dynamic_inputs: [dynamic_inputs[0] * 3]).select_variant([], inputs)
        variant.function(list(inputs))
        assert variant.accepts_shapes([torch.ones(6)]) and not variant.accepts_shapes([torch.ones(5)])
    assert EvenSizeGuardPass.guard_values == (True,)


def test_verification_rejects_code_that_is_wrong_only_at_a_later_size(monkeypatch):
    def run_miscompiled(inputs):
        return [inputs[0] * 2 + (1 if len(inputs[0]) == 7 else 0)]

    monkeypatch.setattr(inductor, "generate_code", lambda *_: run_miscompiled)
    errors = []
    kernel = Kernel(Program(lambda _, dynamic_inputs: [dynamic_inputs[0] * 2]), errors.append)
    outputs = [kernel.run_kernel([], [torch.ones(size, device=DEVICE)])[0] for size in (4, 5, 7)]
    assert [float(output.mean()) for output in outputs] == [2, 2, 2]
    assert len(errors) == 1


class SharedGradientModel(nn.Module):
    """Has two parameters for which autograd returns the same gradient tensor."""

    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.randn(3, 1))
        self.second = nn.Parameter(torch.randn(3, 1))

    def forward(self, inputs):
        return inputs @ (self.first + self.second)


def test_inductor_clips_shared_gradient_once(caplog):
    optimizer = partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.1)  # Dampening is not compiled.
    assert_compiled_matches_eager(
        SharedGradientModel(),
        "joint",
        batches=[simple.create_batch()] * 2,
        optimizer=optimizer,
        max_grad_norm=0.1,
    )
    (message,) = get_log_messages(caplog)
    assert "the optimizer steps eagerly" in message


def test_inductor_verification_tolerates_rounding_error_amplified_by_adam(caplog):
    """Softmax is invariant to `shift`, so its gradient is pure rounding error, which Adam normalizes."""

    class ShiftedSoftmaxModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(3, 32 * 5)
            self.shift = nn.Parameter(torch.randn(32, 1))

        def forward(self, inputs):
            return 30 * (self.linear(inputs).view(-1, 32, 5) + self.shift).softmax(2)[..., 0].mean(1)

    model = ShiftedSoftmaxModel().to(DEVICE)
    optimizer = partial(torch.optim.Adam, lr=0.05)
    hl.Loop(model, optimizer, simple.create_levels(), "joint", compile=True).step(simple.create_batch())
    assert not get_log_messages(caplog)
