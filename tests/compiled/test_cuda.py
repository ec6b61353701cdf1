"""CUDA graphs and host-device synchronization. These tests require a GPU."""

from functools import partial

import pytest
import torch
from torch import nn

import hierloss as hl
from hierloss.compiled import cuda_graphs
from tests.compiled.helpers import ADAM, assert_compiled_matches_eager, get_log_messages, record_results
from tests.engine import problems, simple
from tests.engine.problems import DEVICE, assert_same

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="Requires HIERLOSS_TEST_DEVICE=cuda.")


@pytest.fixture
def recorded_graphs(monkeypatch):
    return record_results(monkeypatch, cuda_graphs, "_record_graph")


def create_sparsely_labelled_batch(seed):
    generator = torch.Generator().manual_seed(seed)
    length = 6 + seed % 7
    mask = torch.arange(length) < torch.randint(3, length + 1, (4, 1), generator=generator)
    label_mask = torch.rand(4, length, generator=generator) < 0.7
    batch = simple.create_batch(4, length, seed, mask=mask, labelled={"frame": label_mask})
    batch.frames = batch.frames.double()
    return batch


@pytest.mark.parametrize(
    ("policy", "memory_budget"), [("recompute", None), ("snapshot", None), ("snapshot", 1)]
)
def test_inductor_graphs_are_reused_for_new_rates_weights_labels_and_lengths(
    policy, memory_budget, recorded_graphs, caplog
):
    assert_compiled_matches_eager(
        simple.create_model().double(),
        policy,
        batches=[create_sparsely_labelled_batch(seed) for seed in range(40)],
        tolerance=1e-6,
        optimizer=partial(torch.optim.AdamW, lr=0.01, eps=1e-4),
        levels=simple.create_levels(weight=lambda batch_count: 1 / (batch_count + 1)),
        scheduler=partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=50),
        max_grad_norm=1.0,
        memory_budget=memory_budget,
    )
    assert 0 < len(recorded_graphs) < 60 and not get_log_messages(caplog)


@pytest.mark.parametrize("policy", problems.POLICIES)
@pytest.mark.parametrize("seed", range(2))
def test_random_problems_with_repeated_batches_match_eager(seed, policy, recorded_graphs, caplog):
    expected = problems.create_problem(seed, batches=1, checkpointing=False)
    actual = problems.create_problem(seed, batches=1, checkpointing=False)
    expected.batches = expected.batches * 4
    actual.batches = actual.batches * 4
    assert_same(actual.train(policy, compile=True), expected.train(policy))
    assert_same(actual.get_weights(), expected.get_weights())
    assert recorded_graphs and not get_log_messages(caplog)


def test_inductor_graph_replay_generates_new_random_numbers(recorded_graphs):
    model = simple.create_model(nn.Dropout()).cuda()
    loop = hl.Loop(model, partial(ADAM, lr=0.0), simple.create_levels(), "joint", compile=True)
    assert len({float(loop.step(simple.create_batch())["frame"]) for _ in range(6)}) == 6
    assert recorded_graphs


def test_inductor_does_not_record_synchronizing_kernel(recorded_graphs, caplog):
    class SynchronizingLinear(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) * torch.linalg.eigvalsh(self.weight @ self.weight.t() + 1)

    assert_compiled_matches_eager(SynchronizingLinear(3, 1), "joint")
    assert not recorded_graphs and not get_log_messages(caplog)


def test_reallocated_parameters_invalidate_graphs(recorded_graphs):
    def reallocate_parameters(loop, batch_index):
        for parameter in loop.model.parameters():
            parameter.data = parameter.data * 0.9

    assert_compiled_matches_eager(simple.create_model(), "snapshot", before_batch=reallocate_parameters)
    assert recorded_graphs


def test_graph_memory_is_limited(recorded_graphs, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_MAX_TOTAL_BYTES", 100)  # Sufficient for the frame step only.
    assert_compiled_matches_eager(simple.create_model())
    assert len(recorded_graphs) == 1


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("policy", ["recompute", "snapshot"])
def test_synchronization_count_is_independent_of_clip_length(policy, is_compiled):
    loop = hl.Loop(simple.create_model().cuda(), ADAM, simple.create_levels(), policy, compile=is_compiled)
    synchronization_counts = []
    for length in (4, 40):
        batch = simple.create_batch(length=length).to("cuda")
        for _ in range(2):
            loop.step(batch)
        with cuda_graphs._record_synchronizations() as synchronizations:
            loop.step(batch)
        synchronization_counts.append(len(synchronizations))
    assert 0 < synchronization_counts[0] == synchronization_counts[1]


def test_failed_recording_does_not_change_results(monkeypatch, caplog):
    record_graph = cuda_graphs._record_graph

    def record_with_error(function, *args):
        # The invalid view raises a RuntimeError during capture.
        return record_graph(lambda inputs: [*function(inputs), torch.ones(1, device="cuda").view(2)], *args)

    monkeypatch.setattr(cuda_graphs, "_record_graph", record_with_error)
    assert_compiled_matches_eager(simple.create_model(), "snapshot")
    assert not get_log_messages(caplog)
