import pytest
import torch

import hierloss as hl
from hierloss.data import ClipLoader, label_kinds
from hierloss.errors import InputError

CLIPS = [{"frames": torch.full((2, 1), float(index)), "targets": {}} for index in range(10)]
KINDS = ["strong"] * 2 + ["weak"] * 5 + ["unlabelled"] * 3
MIX = {"strong": 1, "weak": 1, "unlabelled": 2}


def collect_indices(loader):
    return [batch.frames[:, 0, 0].int().tolist() for batch in loader]


def make_shuffled_loader():
    return ClipLoader(CLIPS, batch_size=4, shuffle=True)


def make_mixed_loader(**options):
    return ClipLoader(CLIPS, **{"batch_size": 4, "shuffle": True, "mix": MIX, "kinds": KINDS} | options)


def test_shuffle_permutes_all_clips_per_epoch_without_advancing_global_rng():
    loader = make_shuffled_loader()
    initial_rng_state = torch.get_rng_state()
    first_epoch = collect_indices(loader)
    assert collect_indices(loader) == first_epoch
    loader.set_epoch(1)
    assert collect_indices(loader) != first_epoch
    assert sorted(index for batch in collect_indices(loader) for index in batch) == list(range(10))
    assert torch.equal(torch.get_rng_state(), initial_rng_state)


@pytest.mark.parametrize("yielded_count", [1, 3])
def test_restored_loader_skips_yielded_batches(yielded_count):
    loader = make_shuffled_loader()
    loader.set_epoch(2)
    full_epoch = collect_indices(loader)
    batches = iter(loader)
    for _ in range(yielded_count):
        next(batches)
    restored_loader = make_shuffled_loader()
    restored_loader.load_state_dict(loader.state_dict())
    restored_loader.set_epoch(restored_loader.epoch)
    assert collect_indices(restored_loader) == full_epoch[yielded_count:]
    assert collect_indices(restored_loader) == full_epoch


def test_zero_batch_size_raises():
    with pytest.raises(InputError, match="batch_size must be an integer of at least 1, got 0"):
        ClipLoader(CLIPS, batch_size=0)


def test_mix_fixes_kind_counts_per_batch_and_samples_each_kind_uniformly():
    loader = make_mixed_loader()
    batches = []
    for epoch in range(5):
        loader.set_epoch(epoch)
        batches += collect_indices(loader)
    assert len(batches) == 5 * len(loader) == 15
    for batch in batches:
        assert sorted(KINDS[index] for index in batch) == ["strong", "unlabelled", "unlabelled", "weak"]
    assert torch.tensor(batches).flatten().bincount()[2:].tolist() == [3] * 5 + [10] * 3
    assert collect_indices(make_mixed_loader(seed=1)) != collect_indices(make_mixed_loader())


def test_mixed_loader_resumes_exactly():
    loader = make_mixed_loader()
    loader.set_epoch(3)
    restored_loader = make_mixed_loader()
    restored_loader.load_state_dict({"epoch": 3, "done": 1})
    assert collect_indices(restored_loader) == collect_indices(loader)[1:]


@pytest.mark.parametrize(
    ("strong_weight", "weak_weight", "expected_strong_count"),
    [(1, 3, 2), (0.25, 0.75, 2), (1, 1000, 1), (1, 0, 8)],
)
def test_mix_weights_round_to_counts_of_at_least_one(strong_weight, weak_weight, expected_strong_count):
    mix = {"strong": strong_weight, "weak": weak_weight, "unlabelled": 0}
    batch = collect_indices(make_mixed_loader(batch_size=8, mix=mix))[0]
    assert len(batch) == 8
    assert sum(KINDS[index] == "strong" for index in batch) == expected_strong_count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mix": {"strong": 1, "weak": 1}}, "must have a weight for 'unlabelled' clips"),
        ({"mix": MIX | {"strng": 1}}, "'strng' clips, but the dataset has none. Clip counts: 2 strong"),
        ({"mix": MIX | {"weak": -1}}, "non-negative weight"),
        ({"mix": [1, 1, 2]}, "non-negative weight"),
        ({"batch_size": 2}, "batch_size must be at least 3"),
        ({"kinds": None}, "mix requires kinds"),
    ],
)
def test_invalid_mix_raises(options, message):
    with pytest.raises(InputError, match=message):
        make_mixed_loader(**options)


def test_label_kinds_recognizes_every_missing_label_encoding():
    loss = torch.nn.MSELoss()
    all_false = torch.tensor([False, False])
    levels = [hl.Level("frame", loss), hl.Level("clip", loss, aggregate="sum")]
    cases = [
        ("strong", {"targets": {"frame": [-100, 1], "clip": 1.0}}),
        ("weak", {"targets": {"frame": [-100, -100], "clip": [1.0, 2.0]}}),
        ("weak", {"targets": {"frame": [1.0, 2.0], "clip": 1.0}, "labelled": {"frame": all_false}}),
        ("unlabelled", {"targets": {"frame": [1.0, torch.nan]}, "mask": [False, True]}),
        ("unlabelled", {"targets": {"clip": torch.nan}}),
        ("unlabelled", {}),
    ]
    clips = [{"frames": torch.ones(2, 1), **fields} for _, fields in cases]
    assert label_kinds(clips, levels) == [kind for kind, _ in cases]
