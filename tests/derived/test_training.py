"""A model with Derived values trains identically to one that computes them inside forward()."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributions import constraints
from torch.testing import assert_close

import hierloss as hl
from tests.derived.modules import Scale, square_with_offset

LEVELS = [hl.Level("frame", F.mse_loss), hl.Level("clip", F.mse_loss, aggregate="sum")]


class DerivedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.raw = nn.Parameter(torch.tensor([0.5, 0.8]))
        gain = hl.Derived(square_with_offset, self.raw)
        self.first = Scale(gain)
        self.second = Scale(hl.Derived(torch.log1p, gain))
        self.rate = hl.constrained(0.5, constraints.unit_interval)
        self.matrix = hl.partly_learnable([[1.0], [2.0]], [[True], [False]])

    def forward(self, inputs):
        return self.rate * self.second(self.first(inputs).tanh()) @ self.matrix


class ReferenceModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.raw = nn.Parameter(torch.tensor([0.5, 0.8]))
        self.logit = nn.Parameter(torch.tensor(0.0))
        self.entry = nn.Parameter(torch.ones(1))

    def forward(self, inputs):
        gain = square_with_offset(self.raw)
        matrix = torch.cat([self.entry, torch.tensor([2.0])])[:, None]
        return self.logit.sigmoid() * ((inputs * gain).tanh() * gain.log1p()) @ matrix


def create_batch(rows=slice(None)):
    frames = torch.randn(4, 3, 2, generator=torch.Generator().manual_seed(0))[rows]
    return hl.Clips(frames, {"frame": frames.sum(2, keepdim=True), "clip": frames.sum(1)[:, :1]})


def train_parameters(model, policy, rows=slice(None), **options):
    loop = hl.Loop(model, partial(torch.optim.SGD, lr=0.05), LEVELS, policy, **options)
    for _ in range(2):
        loop.step(create_batch(rows))
    return list(model.parameters())


@pytest.mark.parametrize("policy", ["recompute", "snapshot", "joint"])
@pytest.mark.parametrize("memory_budget", [None, 1])
def test_derived_model_matches_reference_model(policy, memory_budget):
    assert_close(
        train_parameters(DerivedModel(), policy, memory_budget=memory_budget),
        train_parameters(ReferenceModel(), policy),
    )


def test_loop_and_lightning_module_reject_stale_tensor():
    model = Scale(nn.Parameter(torch.ones(2)).exp())
    model.bias = nn.Parameter(torch.ones(1))
    for api_class in (hl.Loop, hl.HierLossModule):
        with pytest.raises(ValueError, match=r"`factor`.*\n.*hl\.Derived"):
            api_class(model, partial(torch.optim.SGD, lr=0.05), LEVELS)


def compute_ddp_gradients(model, frames):
    for _ in range(2):
        model.zero_grad()
        model(frames).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def run_rank(rank, directory):
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    rows = slice(rank, None, 2)
    results = {policy: train_parameters(DerivedModel(), policy, rows) for policy in ("recompute", "snapshot")}
    results["ddp"] = compute_ddp_gradients(
        nn.parallel.DistributedDataParallel(DerivedModel()), create_batch(rows).frames
    )
    torch.save(results, f"{directory}/{rank}.pt")
    dist.barrier()
    os._exit(0)  # gloo can abort during interpreter shutdown


def test_two_ranks_equal_one_process(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    expected = {policy: train_parameters(ReferenceModel(), policy) for policy in ("recompute", "snapshot")}
    expected["ddp"] = compute_ddp_gradients(ReferenceModel(), create_batch().frames)
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)
