"""Strides, stateless signatures, keyword frames, and models that depend on padding."""

import copy
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hierloss as hl
from hierloss.models import GRU
from tests.engine import simple
from tests.engine.problems import POLICIES
from tests.engine.simple import flatten_parameters

SGD = partial(torch.optim.SGD, lr=0.1)


def create_items(lengths, stride, seed=0):
    torch.manual_seed(seed)
    sample_normal = partial(torch.randn, dtype=torch.float64)
    return [
        {
            "frames": sample_normal(n, 3),
            "targets": {"frame": sample_normal(-(-n // stride)), "clip": sample_normal(())},
        }
        for n in lengths
    ]


def create_levels(span):
    return [hl.Level("frame", F.mse_loss, span=span), hl.Level("clip", F.mse_loss, aggregate="mean")]


def stack_frames(frames, stride):
    return F.pad(frames, (0, 0, 0, -frames.shape[-2] % stride)).unflatten(-2, (-1, stride)).flatten(-2)


class Stacking(nn.Module):
    """A GRU on three frames at a time, which equals a GRU without a stride on stacked frames."""

    def __init__(self):
        super().__init__()
        self.inner = GRU([9], 1, hidden=5)

    def forward(self, frames, mask, state):
        return self.inner(stack_frames(frames, 3), mask[:, ::3], state)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("budget", [None, 0])
def test_stride_matches_prestacked_frames(policy, budget):
    clips = create_items([20, 7, 13, 1], 3)
    model = Stacking().double()
    del clips[0]["targets"]["frame"], clips[3]["targets"]["frame"]
    stacked_clips = [clip | {"frames": stack_frames(clip["frames"], 3)} for clip in clips]
    results = []
    for network, data, stride in ((copy.deepcopy(model.inner), stacked_clips, 1), (model, clips, 3)):
        levels = [*create_levels(2), hl.Level("agree", F.mse_loss, span=4, target="teacher")]
        loop = hl.Loop(
            network, SGD, levels, policy, temporal=True, stride=stride, memory_budget=budget, ema=0.5
        )
        losses = [loop.step(hl.collate(data)) for _ in range(2)]
        results.append((losses, flatten_parameters(network), loop.predict(hl.collate(data))))
    torch.testing.assert_close(*results, rtol=0, atol=1e-12)


class Crnn(nn.Module):
    """A CRNN without masking, so padding would affect its BatchNorm and its backward GRU."""

    def __init__(self):
        super().__init__()
        pool = nn.MaxPool1d(2, ceil_mode=True)
        self.encoder = nn.Sequential(nn.Conv1d(3, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU(), pool)
        self.rnn = nn.GRU(4, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.rnn(self.encoder(x.mT).mT)[0])


class IgnoresMask(Crnn):
    def forward(self, x, mask):
        return super().forward(x)


class IgnoresState(Crnn):
    def forward(self, x, mask, state):
        return super().forward(x), None


@pytest.mark.parametrize("model_type", [Crnn, IgnoresMask, IgnoresState])
@pytest.mark.parametrize("policy", POLICIES)
def test_padding_dependent_model_is_called_per_length(model_type, policy):
    clips = create_items([9, 6, 9, 12], 2)
    model = model_type().double()
    reference = copy.deepcopy(model)
    outputs = {}
    for group in ([1], [0, 2], [3]):
        actual = Crnn.forward(reference, torch.stack([clips[i]["frames"] for i in group]))
        outputs |= dict(zip(group, actual[..., 0], strict=True))
    frames, means = zip(*[(outputs[i], outputs[i].mean()) for i in range(4)], strict=True)
    loss = F.mse_loss(torch.cat(frames), torch.cat([clip["targets"]["frame"] for clip in clips]))
    (
        loss + F.mse_loss(torch.stack(means), torch.stack([clip["targets"]["clip"] for clip in clips]))
    ).backward()
    SGD(reference.parameters()).step()

    loop = hl.Loop(model, SGD, create_levels("clip"), policy, temporal=True, stride=2)
    loop.step(hl.collate(clips))
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-12)
    unpadded_outputs = Crnn.forward(reference.eval(), clips[1]["frames"][None])[0]
    torch.testing.assert_close(loop.predict(hl.collate(clips))["frame"][1, :3], unpadded_outputs)


class Causal(nn.Module):
    def __init__(self, masked):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.inner = GRU([3], 1, hidden=4)
        self.masked = masked

    def forward(self, x, mask, state):
        x = x.index_put((mask,), self.norm(x[mask])) if self.masked else self.norm(x.mT).mT
        return self.inner(x, mask, state)


@pytest.mark.parametrize("policy", POLICIES)
def test_masked_batch_norm_trains_ragged_clips_with_single_rows(policy):
    model = Causal(masked=True).double()
    clips = create_items([9, 4, 2], 1)
    hl.Loop(model, SGD, create_levels(4), policy, temporal=True).step(hl.collate(clips))
    assert model.norm.num_batches_tracked == (1 if policy == "joint" else 2)


class CausalConvolution(nn.Conv1d):
    def forward(self, x, mask=None):
        return super().forward(F.pad(x.mT, (2, 0))).mT


class TakesLengths(nn.Linear):
    def forward(self, x, lengths):
        return super().forward(x)


@pytest.mark.parametrize(
    ("model", "span", "stride", "message"),
    [
        (Causal(masked=False), 4, 1, "Padding changes the outputs of Causal"),
        (CausalConvolution(3, 1, 3), 4, 1, "looks across frames and has no state"),
        (Crnn(), "clip", 1, "A model that pools time needs stride"),
        (TakesLengths(3, 1), "clip", 1, r"forward\(frames, mask\).*lengths"),
    ],
)
def test_unsupported_temporal_model_raises_before_any_update(model, span, stride, message):
    before = flatten_parameters(model.double())
    batch = hl.collate(create_items([12, 7], stride))
    with pytest.raises(hl.InputError, match=message):
        hl.Loop(model, SGD, create_levels(span), temporal=True, stride=stride).step(batch)
    assert torch.equal(flatten_parameters(model), before)


def test_mask_holes_raise_for_model_without_mask():
    batch = hl.collate(create_items([8, 8], 2))
    batch.mask[0, 3] = False
    with pytest.raises(hl.InputError, match="holes"):
        hl.Loop(Crnn().double(), SGD, create_levels("clip"), temporal=True, stride=2).step(batch)


def test_stride_requires_temporal_model():
    with pytest.raises(hl.InputError, match="stride must be 1 without temporal=True; got 2"):
        hl.Loop(nn.Linear(3, 1), SGD, create_levels(1), stride=2)


class Keywords(nn.Linear):
    def forward(self, input_values=None, gain=None, labels=None, **kwargs):
        return super().forward(input_values * gain)


class MaskedKeywords(nn.Linear):
    def forward(self, input_values, attention_mask=None, gain=None):
        return super().forward(input_values * gain * attention_mask[..., None])


class TakesDict(nn.Linear):
    def forward(self, gain):
        return super().forward(gain["input_values"] * gain["gain"])


@pytest.mark.parametrize(("model_type", "temporal"), [(Keywords, False), (MaskedKeywords, True)])
def test_dict_frames_are_unpacked_if_keys_match_parameters(model_type, temporal):
    clips = create_items([5, 3], 1)
    for clip in clips:
        clip["frames"] = {"gain": clip["frames"].flip(1), "input_values": clip["frames"]}
    models = model_type(3, 1).double(), TakesDict(3, 1).double()
    models[1].load_state_dict(models[0].state_dict())
    for model, is_temporal in zip(models, (temporal, False), strict=True):
        hl.Loop(model, SGD, create_levels(2), temporal=is_temporal).step(hl.collate(clips))
    torch.testing.assert_close(*map(flatten_parameters, models))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated eagerly")
def test_forward_annotations_are_not_evaluated():
    class Model(nn.Linear):
        def forward(self, frames: Undefined, mask: Undefined):  # noqa: F821
            return super().forward(frames)

    assert hl.Loop(Model(3, 1), simple.SGD, simple.create_levels(), "joint", temporal=True).step(
        simple.create_batch()
    )


@pytest.mark.parametrize("policy", ["recompute", "snapshot"])
def test_look_ahead_model_trains_only_if_span_covers_batch(policy):
    def train(span):
        batch = hl.collate(create_items([9, 6, 12], 2))
        model = IgnoresState().double()
        model.looks_ahead = True
        hl.Loop(model, SGD, create_levels(span), policy, temporal=True, stride=2).step(batch)
        return model.state_dict()

    torch.testing.assert_close(train(2**30), train(6), rtol=0, atol=0)
    with pytest.raises(hl.InputError, match=r"needs policy='joint'.*got span=5"):
        train(5)
