"""The engine against the hand-written reference."""

from functools import partial

import pytest
import torch

import hierloss as hl
from tests.engine import problems, reference
from tests.engine.problems import POLICIES, assert_same


@pytest.mark.parametrize("temporal", [False, True], ids=["stateless", "temporal"])
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(18))
def test_weights_and_losses_match(seed, policy, temporal):
    create_problem = partial(
        problems.create_problem, seed, temporal=temporal, weighted=seed >= 10, buffers=seed >= 14
    )
    expected = create_problem()
    before = expected.get_weights()
    losses = reference.train(expected, policy)
    assert any(not torch.equal(before[name], value) for name, value in expected.get_weights().items())
    for options in ({}, {"memory_budget": 0}, {"chunk_rows": 3}, {"chunk_rows": 3, "memory_budget": 60_000}):
        actual = create_problem()
        assert_same(actual.train(policy, **options), losses)
        assert_same(actual.get_weights(), expected.get_weights())


@pytest.mark.parametrize("temporal", [False, True], ids=["stateless", "temporal"])
@pytest.mark.parametrize("seed", range(6))
def test_accumulated_batches_match_one_batch_of_their_clips(seed, temporal):
    expected = problems.create_accumulation_problem(seed, temporal=temporal)
    expected.batches = [problems.merge_batches(expected.batches[i : i + 3], expected.levels) for i in (0, 3)]
    reference.train(expected, "joint")
    for options in ({}, {"chunk_rows": 3}, {"chunk_rows": 3, "memory_budget": 0}):
        actual = problems.create_accumulation_problem(seed, temporal=temporal)
        actual.train("joint", accumulate=3, **options)
        assert_same(actual.get_weights(), expected.get_weights())


@pytest.mark.parametrize("temporal", [False, True], ids=["stateless", "temporal"])
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(8))
def test_results_are_independent_of_budget_with_dropout_and_batch_norm(seed, policy, temporal):
    results = []
    for budget in (float("inf"), 1, 50_000):
        problem = problems.create_problem(seed, temporal=temporal, noisy=True)
        losses = problem.train(policy, memory_budget=budget, chunk_rows=7)
        results.append((losses, problem.get_weights(), torch.rand(3)))
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


@pytest.mark.parametrize("temporal", [False, True], ids=["stateless", "temporal"])
@pytest.mark.parametrize("policy", POLICIES)
def test_results_are_independent_of_padding(policy, temporal):
    def pad_batch(batch, levels):
        length = batch.shape[1] + 7
        sizes = {
            level.name: None if level.name == "clip" else -(-length // level.frames_per_label)
            for level in levels
        }

        def pad_tensor(tensor, size, fill):
            return (
                tensor
                if size is None
                else torch.cat(
                    [tensor, tensor.new_full((len(tensor), size - tensor.shape[1], *tensor.shape[2:]), fill)],
                    1,
                )
            )

        return hl.Clips(
            pad_tensor(batch.frames, length, torch.nan),
            {name: pad_tensor(tensor, sizes[name], 1) for name, tensor in batch.targets.items()},
            pad_tensor(batch.mask, length, False),
            {name: pad_tensor(tensor, sizes[name], True) for name, tensor in batch.labelled.items()},
        )

    results = []
    for pad in (False, True):
        problem = problems.create_problem(1, temporal=temporal, noisy=True)
        if pad:
            problem.batches = [pad_batch(batch, problem.levels) for batch in problem.batches]
        results.append((problem.train(policy), problem.get_weights()))
    assert_same(*results, tolerance=0)
