"""State that autograd does not track. Each call must be backpropagated with the state that it ran on."""

import copy
import io
import itertools
import sys
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

import hierloss as hl
from tests.engine import problems, reference, simple
from tests.engine.problems import POLICIES, assert_same

BUDGETS = [None, 0, 9000]


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


class CallCounter(nn.Module):
    """Scales its gradient by its call count. `mode` selects the attribute from which the count is read."""

    def __init__(self, mode):
        super().__init__()
        self.mode = mode
        self.number = 0
        self.log = []
        self.options = SimpleNamespace(number=0)
        self.tensor = torch.zeros(())
        self.array = np.zeros(1)
        self.counter = Counter()

    def forward(self, x):
        self.number += 1
        self.options.number += 1
        self.tensor += 1
        self.array += 1
        self.log.append(len(x))
        counts = [self.number, self.options.number, self.tensor.item(), self.array[0]]
        return ReverseGradient.apply(
            x, float([*counts, len(self.log), self.counter.increment_count()][self.mode]) / 10
        )


class Counter:
    def __init__(self):
        self.count = 0

    def increment_count(self):
        self.count += 1
        return self.count


def train_model(model, policy, levels=None, **options):
    loop = hl.Loop(
        model.double(), simple.SGD, levels or simple.create_levels(), policy, **{"chunk_rows": 5} | options
    )
    for seed in range(2):
        batch = simple.create_batch(seed=seed)
        loop.step(hl.Clips(batch.frames.double(), batch.targets))
    return simple.flatten_parameters(model)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("mode", range(6))
def test_module_counters_are_independent_of_budget(mode, policy):
    results = []
    for budget in BUDGETS:
        layer = CallCounter(mode)
        results.append(
            (
                train_model(simple.create_model(layer), policy, memory_budget=budget),
                layer.log,
                layer.counter.count,
            )
        )
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


class RunningScale(nn.Module):
    """Divides by a running scale. `safe` uses a copy of it, which is the reference for the other modes."""

    def __init__(self, mode):
        super().__init__()
        self.mode = mode
        self.calls = 0
        scale = torch.ones((), dtype=torch.float64)
        wrappers = {"attribute": torch.clone, "frozen": partial(nn.Parameter, requires_grad=False)}
        self.scale = wrappers.get(mode, nn.Buffer)(scale)

    def forward(self, x):
        self.calls += self.training
        if self.training and self.calls > 3:  # The scale is constant in the first calls.
            self.scale.data.lerp_(x.detach().abs().mean(), 0.5)
        if self.mode == "checkpoint":
            return checkpoint(lambda y: (y / self.scale.item()).sin(), x, use_reentrant=False)
        return (x / (self.scale.clone() if self.mode == "safe" else self.scale)).sin()


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("mode", ["buffer", "checkpoint"])
def test_buffer_written_through_data_gives_exact_gradient(mode, batch_norm, policy):
    def train_variant(mode, budget=None):
        norm = [nn.BatchNorm1d(8)] if batch_norm else []
        return train_model(simple.create_model(*norm, RunningScale(mode)), policy, memory_budget=budget)

    for budget in BUDGETS:
        assert_same(train_variant(mode, budget), train_variant("safe"))


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("mode", ["attribute", "frozen"])
def test_non_buffer_tensor_written_through_data_gives_exact_gradient(mode, policy):
    for budget in BUDGETS:
        train_model(actual := simple.create_model(RunningScale(mode)), policy, memory_budget=budget)
        train_model(expected := simple.create_model(RunningScale("safe")), policy)
        assert_same(actual.state_dict()["0.weight"], expected.state_dict()["0.weight"])


class ListedWeight(nn.Module):
    def __init__(self, reentrant, uses_list):
        super().__init__()
        self.first = nn.Linear(3, 4)
        self.second = nn.Linear(4, 1)
        self.reentrant = reentrant
        self.weights = [self.second.weight] if uses_list else []

    def apply_block(self, h):
        return F.linear(h.tanh(), self.weights[0] if self.weights else self.second.weight).sin()

    def forward(self, x, *temporal):
        h = self.first(x)
        outputs = (
            self.apply_block(h)
            if self.reentrant is None
            else checkpoint(self.apply_block, h, use_reentrant=self.reentrant)
        )
        return (outputs, None) if temporal else outputs


@pytest.mark.parametrize("temporal", [False, True])
@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_parameter_read_through_list_gives_exact_gradient(reentrant, budget, temporal):
    def train_variant(*arguments, **options):
        torch.manual_seed(0)
        levels = [hl.Level("frame", F.mse_loss, span=2), simple.create_levels()[1]]
        return train_model(ListedWeight(*arguments), "snapshot", levels, temporal=temporal, **options)

    assert_same(train_variant(reentrant, True, memory_budget=budget), train_variant(None, False))


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("hook_method", ["register_hook", "register_post_accumulate_grad_hook"])
@pytest.mark.parametrize("temporal", [False, True])
def test_gradient_hook_receives_each_complete_gradient_once(hook_method, policy, temporal):
    def clamp_gradient(value):
        calls.append(1)
        if hook_method == "register_hook":
            return value.clamp(-0.02, 0.02)
        value.grad.clamp_(-0.02, 0.02)

    def clamp_before_step(optimizer, *_):
        if (grad := expected.model.heads["fine"].weight.grad) is not None:
            steps.append(grad.clamp_(-0.02, 0.02))

    expected = problems.create_problem(1, temporal=temporal)
    steps = []
    expected.options["max_grad_norm"] = None
    with register_optimizer_step_pre_hook(clamp_before_step):
        reference.train(expected, policy)
    for budget in (None, 0):
        actual = problems.create_problem(1, temporal=temporal)
        calls = []
        actual.model.calls = calls  # Module state, which a replay restores.
        getattr(actual.model.heads["fine"].weight, hook_method)(clamp_gradient)
        actual.train(policy, memory_budget=budget, chunk_rows=3, max_grad_norm=None)
        assert_same(actual.get_weights(), expected.get_weights())
        assert len(calls) == len(steps) > 0


@pytest.mark.parametrize("budget", BUDGETS)
def test_single_row_call_backpropagates_with_its_running_statistics(budget):
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Linear(2, 1)).double()
    frames = torch.randn(3, 3, 3).double()
    mask = torch.tensor([[1, 1, 1], [1, 0, 1], [1, 0, 1]]).bool()
    expected = copy.deepcopy(model)
    total = 0
    for t in range(3):
        norm = copy.deepcopy(expected[1]).eval() if t == 1 else expected[1]
        norm.weight = expected[1].weight
        norm.bias = expected[1].bias
        total = total + torch.zeros(3, 1).double().index_put(
            (mask[:, t],), expected[2](norm(expected[0](frames[mask[:, t], t])))
        )
    total.square().mean().backward()
    simple.SGD(expected.parameters()).step()
    batch = hl.Clips(frames, {"clip": torch.zeros(3)}, mask)
    hl.Loop(model, simple.SGD, simple.create_levels(), "snapshot", memory_budget=budget).step(batch)
    assert_same(model.state_dict(), expected.state_dict())
    assert model[1].training


def test_stored_activation_does_not_keep_dropped_graphs_alive():
    class StoresActivation(nn.Linear):
        def forward(self, x):
            self.last = super().forward(x).tanh()
            storage_refs.append(weakref.ref(self.last.untyped_storage()))
            max_alive[0] = max(max_alive[0], sum(item() is not None for item in storage_refs))
            return self.last.sum(1)

    storage_refs = []
    max_alive = [0]
    loop = hl.Loop(
        StoresActivation(3, 4), simple.SGD, simple.create_levels(), "joint", memory_budget=0, chunk_rows=4
    )
    loop.step(simple.create_batch(length=50))
    assert 0 < max_alive[0] <= 4


class LateCounterReader(nn.Linear):
    """Counts its calls, and reads the count in its backward pass if `mode` is set."""

    def __init__(self):
        super().__init__(3, 1)
        self.calls = 0
        self.mode = None

    def forward(self, x):
        self.calls += 1
        h = super().forward(x)
        if self.mode == "checkpoint":
            return checkpoint(lambda y: (y * self.calls / 20).sin(), h, use_reentrant=False)
        if self.mode == "hook" and h.requires_grad:
            h.register_hook(lambda grad: grad * self.calls / 20)
            return (h.detach() * self.calls / 20 + h - h.detach()).sin()
        return (h * self.calls / 20).sin()


@pytest.mark.parametrize("mode", ["checkpoint", "hook"])
def test_backward_pass_reads_counter_from_its_forward_call(mode):
    def train_variant(mode):
        torch.manual_seed(0)
        loop = hl.Loop(LateCounterReader(), simple.SGD, simple.create_levels(), "snapshot")
        loop.step(simple.create_batch())
        loop.model.mode = mode
        loop.step(simple.create_batch())
        return simple.flatten_parameters(loop.model)

    assert_same(train_variant(mode), train_variant(None), 1e-6)


STOP = False


def test_global_set_during_replay_is_not_reverted():
    class ReadsGlobal(nn.Linear):
        def forward(self, x):
            if next(signals):
                setattr(sys.modules[__name__], "STOP", True)  # noqa: B010 (as a signal handler would)
            return super().forward(x)

    signals = (call == 15 for call in itertools.count())
    hl.Loop(ReadsGlobal(3, 1), simple.SGD, simple.create_levels(), "snapshot", memory_budget=0).step(
        simple.create_batch()
    )
    assert STOP


def test_cache_resized_in_repeated_call_stays_consistent():
    class GrowingCache(nn.Linear):
        def __init__(self, length):
            super().__init__(3, 1)
            self.length = length
            self.table = nn.Buffer(torch.ones(length, 1))

        def forward(self, x, mask, state):
            if x.shape[1] > self.length:
                self.length = x.shape[1]
                self.table = torch.ones(x.shape[1], 1)
            return super().forward(x) * self.table[: x.shape[1]].double(), None

    def train_variant(length):
        torch.manual_seed(0)
        levels = [hl.Level("frame", F.mse_loss, span=2), simple.create_levels()[1]]
        return train_model(GrowingCache(length), "recompute", levels, temporal=True, chunk_rows=None)

    assert_same(train_variant(1), train_variant(6))


@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="this torch cannot save scripts")
def test_loaded_script_module_updates_statistics_once():
    def train_variant(budget):
        torch.jit.save(torch.jit.script(simple.create_model(nn.BatchNorm1d(8))), file := io.BytesIO())
        train_model(model := torch.jit.load(io.BytesIO(file.getvalue())), "snapshot", memory_budget=budget)
        return model.state_dict()

    assert_same(train_variant(0), train_variant(None))
