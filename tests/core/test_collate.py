"""Padding of single clips into a batch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hierloss as hl
from tests.engine import simple

LEVELS = [
    hl.Level("frame", F.mse_loss),
    hl.Level("day", F.mse_loss, aggregate="mean", span=2),
    hl.Level("clip", F.mse_loss, aggregate="sum"),
]


@pytest.mark.parametrize("seed", range(40))
def test_labels_align_with_their_frames(seed):
    """Short clips with three outputs, so that a clip's vector is often as long as its time axis."""
    torch.manual_seed(seed)
    model = nn.Linear(2, 3)
    items = []
    errors = {}
    for length in torch.randint(1, 6, (3,)).tolist():
        frames = torch.randn(length, 2)
        output = model(frames).detach()
        predictions = {
            "frame": output,
            "day": torch.stack([day.mean(0) for day in output.split(2)]),
            "clip": output.sum(0),
        }
        item = {"frames": frames.numpy(), "targets": {}, "labelled": {}}
        for name in predictions:
            if torch.rand(()) >= 0.6:
                continue
            item["targets"][name] = torch.randn_like(predictions[name])
            error = (item["targets"][name] - predictions[name]).square().mean(-1)
            if torch.rand(()) < 0.3:
                item["labelled"][name] = torch.rand(error.shape) < 0.7
                error = error[item["labelled"][name]]
            errors.setdefault(name, []).extend(error.flatten().tolist())
        items.append(item)
    losses = hl.Loop(model, simple.SGD, LEVELS, "joint").step(hl.collate(items))
    expected = {name: sum(values) / len(values) for name, values in errors.items() if values}
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected, rel=1e-4)


def test_strong_and_weak_clips_mix():
    strong = {"frames": {"a": torch.ones(2, 3), "b": torch.ones(2)}, "targets": {"frame": torch.ones(2)}}
    weak = {"frames": {"b": torch.ones(4), "a": torch.ones(4, 3)}, "targets": {"clip": 2.0}}
    batch = hl.collate([strong, weak])
    assert batch.frames["a"].shape == (2, 4, 3) and batch.mask.sum(1).tolist() == [2, 4]
    assert batch.labelled["frame"].tolist() == [[True, True, False, False], [False] * 4]
    assert batch.labelled["clip"].tolist() == [False, True] and batch.targets["clip"][1] == 2


@pytest.mark.parametrize(
    ("second_item", "message"),
    [
        ({"frames": torch.ones(3, 5)}, "first axis only"),
        ({"frames": torch.ones(3, 2), "target": {}}, "'target'"),
        ({"frames": torch.ones(3, 2), "mask": torch.ones(3)}, "mask must be bool"),
        ({"frames": torch.ones(3, 2), "targets": {"frame": torch.ones(2, 3)}}, "of length 3; got 2"),
    ],
)
def test_invalid_item_raises(second_item, message):
    with pytest.raises(hl.InputError, match=message):
        hl.Loop(nn.Linear(2, 3), simple.SGD, LEVELS).step(
            hl.collate([{"frames": torch.ones(4, 2)}, second_item])
        )


def test_python_and_numpy_values_are_converted():
    frames = np.arange(6.0).reshape(3, 2)[::-1]
    batch = hl.collate([{"frames": frames, "targets": {"frame": None, "clip": 0.1}}])
    assert batch.frames[0].tolist() == frames.tolist()
    assert {name: target.tolist() for name, target in batch.targets.items()} == {"clip": [0.1]}


def test_clips_keep_their_names():
    batch = hl.collate([{"frames": torch.ones(2, 1), "name": "a.wav"}, {"frames": torch.ones(3, 1)}])
    assert batch.to("cpu").names == ["a.wav", None]
