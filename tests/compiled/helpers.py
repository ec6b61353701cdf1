"""Assertions, batches and spies shared by the tests of `compile=True`."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import hierloss as hl
from tests.engine import simple
from tests.engine.problems import DEVICE

ADAM = partial(torch.optim.AdamW, lr=0.01, eps=1e-4, fused=True)

cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="This case is compiled only on a CPU.")


def get_log_messages(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "hierloss"]


def record_results(monkeypatch, owner, name):
    """Wrap the function `name` of `owner`, and return a list that receives the result of each call."""
    results = []
    function = getattr(owner, name)

    def call_and_record(*args, **kwargs):
        results.append(function(*args, **kwargs))
        return results[-1]

    monkeypatch.setattr(owner, name, call_and_record)
    return results


def assert_compiled_matches_eager(
    model, policy="recompute", *, before_batch=None, batches=None, tolerance=1e-5, **options
):
    """Train copies of `model` eagerly and compiled, and compare the losses, weights and optimizer states.

    `before_batch(loop, batch_index)` is called before each batch. `options` are passed to `hl.Loop`.
    """
    results = []
    for is_compiled in (False, True):
        torch.manual_seed(0)
        arguments = {"optimizer": ADAM, "levels": simple.create_levels(), "policy": policy} | options
        arguments["levels"] = copy.deepcopy(arguments["levels"])
        loop = hl.Loop(copy.deepcopy(model).to(DEVICE), **arguments, compile=is_compiled)
        losses = []
        for batch_index, batch in enumerate(batches or [simple.create_batch(seed=seed) for seed in range(5)]):
            if before_batch:
                before_batch(loop, batch_index)
            losses.append(loop.step(batch))
        optimizer_states = [optimizer.state_dict()["state"] for optimizer in loop.optimizers]
        results.append((losses, loop.model.state_dict(), optimizer_states))
    torch.testing.assert_close(*results, rtol=tolerance * 10, atol=tolerance, check_device=False)


def create_ragged_batches(batch_count=3, clip_count=4, length=7, feature_count=3, stride=1):
    """Return float64 batches of increasing length with NaN padding. The last frame has one unpadded row."""
    batches = []
    for seed in range(batch_count):
        generator = torch.Generator().manual_seed(seed)
        frame_count = length + seed
        frames = torch.randn(clip_count, frame_count, feature_count, generator=generator, dtype=torch.float64)
        mask = torch.arange(frame_count) < torch.randint(2, frame_count, (clip_count, 1), generator=generator)
        mask[0] = True
        targets = {"frame": frames[:, ::stride, 0].clone(), "clip": frames[..., 0].sum(1)}
        batches.append(hl.Clips(frames.masked_fill(~mask[..., None], torch.nan), targets, mask))
    return batches


def create_windowed_levels(span=3):
    """Return a frame level that steps every `span` frames, and a clip level."""
    return [hl.Level("frame", nn.MSELoss(), span=span), simple.create_levels()[1]]
