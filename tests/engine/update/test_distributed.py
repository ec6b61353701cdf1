"""Several ranks with uneven shards, compared with one process. Each process group is started once."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

import hierloss as hl
from tests.engine import problems, processes, reference, simple
from tests.engine.problems import POLICIES, assert_same

CASES = list(product(range(4), POLICIES, [False, True]))
PROBLEM_OPTIONS = [{}, {"weighted": True}, {"buffers": True}, {"weighted": True, "buffers": True}]  # By seed.
MULTI_LOSS_CASES = [(seed, policy, seed == 3) for seed in range(4) for policy in POLICIES]
SHARDED_CASES = [("recompute", 1), ("joint", 1), ("joint", 2)]
CLIP_SLICES = {2: [slice(0, 1), slice(1, 5)], 3: [slice(0, 3), slice(3, 3), slice(3, 5)]}


def create_rank_problem(seed, rank, world_size, factory=problems.create_problem, **options):
    problem = factory(seed, **options)
    problem.batches = [
        problems.select_clips(batch, CLIP_SLICES[world_size][rank]) for batch in problem.batches
    ]
    return problem


def add_gradient_hook(problem):
    problem.model.heads["fine"].weight.register_hook(lambda grad: grad.clamp(-0.05, 0.05))
    return problem


def get_result_or_error(action):
    try:
        return action()
    except (hl.InputError, hl.NonFiniteError) as error:
        return str(error)


def run_scenarios(rank, world_size):
    rank_results = {}
    for seed, policy, temporal in CASES:
        problem = create_rank_problem(seed, rank, world_size, temporal=temporal, **PROBLEM_OPTIONS[seed])
        with torch.no_grad():
            problem.model.heads["fine"].bias += rank  # The first step must broadcast the weights of rank 0.
        budget = 0 if seed in (rank, 3) else None  # If one rank rewinds, all must.
        rank_results[seed, policy, temporal] = (
            problem.train(policy, memory_budget=budget),
            problem.get_weights(),
        )
    for seed, budget in ((1, None), (2, 0), (5, 0)):
        problem = create_rank_problem(seed, rank, world_size, problems.create_accumulation_problem)
        problem.train("joint", accumulate=3, memory_budget=budget, chunk_rows=4)
        rank_results["accumulated", seed] = problem.get_weights()
    for seed, policy, temporal in MULTI_LOSS_CASES:
        problem = create_rank_problem(
            seed, rank, world_size, problems.create_multi_loss_problem, temporal=temporal, weighted=seed > 1
        )
        with torch.no_grad():
            problem.model.heads["fine"].bias += rank
        rank_results["several", seed, policy] = (
            problem.train(policy, memory_budget=seed % 2 or None),
            problem.get_weights(),
        )
    problem = create_rank_problem(2, rank, world_size, problems.create_multi_loss_problem)
    torch.manual_seed(rank)
    loop = problem.create_loop(
        "joint", combine=lambda rows: torch.rand(len(rows)).to(rows) @ rows, accumulate=2
    )
    rank_results["compared"] = loop.compare_gradients(problem.batches[0])
    for batch in problem.batches:
        loop.step(batch)
    loop.flush()
    rank_results["random combiner"] = problem.get_weights()
    problem = create_rank_problem(0, rank, world_size)
    rank_results["hooked"] = add_gradient_hook(problem).train("snapshot"), problem.get_weights()
    for policy, budget in product(POLICIES, [1, None]):
        problem = create_rank_problem(1, rank, world_size, noisy=True)
        problem.train(policy, memory_budget=budget)
        rank_results["noisy", policy, budget] = problem.get_weights()
    for policy, accumulate in SHARDED_CASES:
        problem = create_rank_problem(1, rank, world_size, checkpointing=False, weighted=True)
        problem.model = fully_shard(create_two_head_model())
        problem.optimizer = problems.OPTIMIZERS["sgd"]
        losses = problem.train(policy, max_grad_norm=0.5, accumulate=accumulate)
        rank_results["sharded", policy, accumulate] = (
            losses,
            {n: p.full_tensor() for n, p in problem.model.named_parameters()},
        )

    def get_weight_change(frames, name="frame", **options):
        model = nn.Linear(1, 1)
        loop = hl.Loop(model, partial(torch.optim.SGD, lr=0.1), [hl.Level("frame", F.mse_loss)], **options)
        loop.step(hl.Clips(torch.zeros(1, 0, 1)))
        before = model.weight.item()
        loop.step(hl.Clips(torch.full((1, 1, 1), frames), {name: torch.zeros(1, 1)}))
        return model.weight.item() - before

    rank_results["bad key"] = get_result_or_error(
        lambda: get_weight_change(1.0, "frame" if rank else "frmae")
    )
    for policy, budget in product(POLICIES, [1, None]):
        batch = simple.create_batch()
        model = simple.create_model()
        batch.targets["clip"] = torch.zeros(4, 1 if rank else 3)
        loop = hl.Loop(model, simple.SGD, simple.create_levels(), policy, memory_budget=budget)
        rank_results["late", policy, budget] = (
            get_result_or_error(partial(loop.step, batch)),
            simple.flatten_parameters(model),
        )
    rank_results["nan"] = get_result_or_error(lambda: get_weight_change(1.0 if rank else torch.nan))
    rank_results["overflow"] = get_weight_change(
        1.0 if rank else 1e17, scaler=torch.amp.GradScaler("cpu", 2.0**30)
    )
    return rank_results


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(3, 4)
        self.fine = nn.Linear(4, 2)
        self.coarse = nn.Linear(4, 2)

    def forward(self, x):
        h = self.body(x).tanh()
        return {"fine": self.fine(h), "coarse": self.coarse(h)}


def create_two_head_model():
    torch.manual_seed(5)
    return TwoHeads().double()


@pytest.fixture(scope="module", params=[2, 3])
def results(request, tmp_path_factory):
    if problems.DEVICE != "cpu":
        pytest.skip("the ranks are CPU processes")
    return processes.run_on_ranks(run_scenarios, request.param, tmp_path_factory.mktemp("ranks"))


def test_ranks_match_one_process(results):
    for seed, policy, temporal in CASES:
        problem = problems.create_problem(seed, temporal=temporal, **PROBLEM_OPTIONS[seed])
        expected = reference.train(problem, policy), problem.get_weights()
        for rank_results in results:
            assert_same(rank_results[seed, policy, temporal], expected)


def test_accumulating_on_ranks_matches_one_batch_in_one_process(results):
    for seed, rank_results in product((1, 2, 5), results):
        problem = problems.create_accumulation_problem(seed)
        problem.batches = [problems.merge_batches(problem.batches[i : i + 3], problem.levels) for i in (0, 3)]
        reference.train(problem, "joint")
        assert_same(rank_results["accumulated", seed], problem.get_weights())


def test_several_losses_match_reference(results):
    for seed, policy, temporal in MULTI_LOSS_CASES:
        problem = problems.create_multi_loss_problem(seed, temporal=temporal, weighted=seed > 1)
        expected = reference.train(problem, policy), problem.get_weights()
        for rank_results in results:
            assert_same(rank_results["several", seed, policy], expected)


def test_random_combiner_and_compare_gradients_match_one_process(results):
    problem = problems.create_multi_loss_problem(2)
    torch.manual_seed(0)
    loop = problem.create_loop(
        "joint", combine=lambda rows: torch.rand(len(rows)).to(rows) @ rows, accumulate=2
    )
    comparison = loop.compare_gradients(problem.batches[0])
    for batch in problem.batches:
        loop.step(batch)
    loop.flush()
    for rank_results in results:
        assert_same(
            (rank_results["compared"], rank_results["random combiner"]), (comparison, problem.get_weights())
        )


def test_gradient_hook_receives_sum_over_ranks(results):
    problem = add_gradient_hook(problems.create_problem(0))
    expected = problem.train("snapshot"), problem.get_weights()
    for rank_results in results:
        assert_same(rank_results["hooked"], expected)


def test_weights_and_buffers_are_independent_of_budget_and_rank(results):
    for policy, rank_results in product(POLICIES, results):
        assert_same(rank_results["noisy", policy, 1], results[0]["noisy", policy, None])


def test_sharded_model_matches_one_process(results):
    for policy, accumulate in SHARDED_CASES:
        problem = problems.create_problem(1, checkpointing=False, weighted=True)
        problem.model = create_two_head_model()
        problem.optimizer = problems.OPTIMIZERS["sgd"]
        losses = problem.train(policy, max_grad_norm=0.5, accumulate=accumulate)
        expected = losses, dict(problem.model.named_parameters())
        for rank_results in results:
            assert_same(rank_results["sharded", policy, accumulate], expected)


def test_error_on_one_rank_raises_on_all(results):
    assert "'frmae'" in results[0]["bad key"]
    assert all("Another rank" in rank_results["bad key"] for rank_results in results[1:])
    for policy, budget, (rank, rank_results) in product(POLICIES, [1, None], enumerate(results)):
        message, weights = rank_results["late", policy, budget]
        assert ("Another rank" if rank else "broadcast") in message
        assert torch.equal(weights, simple.flatten_parameters(simple.create_model()))
    assert all("Non-finite loss at level 'frame'" in rank_results["nan"] for rank_results in results)


def test_overflow_on_one_rank_skips_step_on_all(results):
    assert [rank_results["overflow"] for rank_results in results] == [0] * len(results)
