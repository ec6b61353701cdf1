import numpy as np
import pytest
import torch

from hierloss.data.arrays import ArrayData
from hierloss.errors import InputError
from tests.data.helpers import TRAIN_ONLY, get_clips_by_key, write_table

COUNTS = {"clip": {"column": "counts", "aggregate": "sum"}}


def write_clips(directory, shape=(3,), count=12):
    """Clips of 3 to 5 frames. All have counts of three classes, and every other has frame classes."""
    rng = np.random.default_rng(0)
    directory.mkdir(exist_ok=True)
    for index in range(count):
        classes = rng.integers(3, size=3 + index % 3)
        labels = {"classes": np.r_[-100, classes[1:]]} if index % 2 else {}
        frames = rng.normal(1e6, 2, (len(classes), *shape))
        np.savez(
            directory / f"clip{index}.npz", frames=frames, counts=np.bincount(classes, minlength=3), **labels
        )
    return str(directory)


def test_strong_and_weak_clips_mix(tmp_path):
    data = ArrayData(write_clips(tmp_path), "classes", coarse=COUNTS, split=TRAIN_ONLY)
    actual = get_clips_by_key(data)
    assert (data.kind, data.outputs, data.frame_shape) == ("multiclass", 3, (3,))
    assert list(actual) == [f"clip{index}" for index in range(12)]
    with np.load(tmp_path / "clip1.npz") as file:
        assert actual["clip1"]["targets"]["frame"].tolist() == file["classes"].tolist()
        assert actual["clip1"]["targets"]["clip"].tolist() == file["counts"].tolist()
    assert actual["clip0"]["targets"]["frame"].tolist() == [-100] * 3
    frames = torch.cat([clip["frames"] for clip in actual.values()])
    torch.testing.assert_close(torch.std_mean(frames, 0, correction=0), (torch.ones(3), torch.zeros(3)))


def test_held_out_frames_are_loaded_lazily(tmp_path):
    options = {"coarse": COUNTS, "split": {"method": "time"}}
    data = ArrayData(write_clips(tmp_path, (1, 4, 4)), **options)
    np.savez(tmp_path / "clip11.npz", frames=np.full((5, 1, 4, 4), np.inf), counts=[1, 2, 2])
    assert ArrayData(str(tmp_path), **options).state_dict() == data.state_dict()
    with pytest.raises(InputError, match=r"clip11.npz: 'frames' holds an infinite"):
        data.test[1]


def test_masks_and_window_labels(tmp_path):
    mask = np.array([1, 0, 1, 1, 0], bool)
    np.savez(tmp_path / "a.npz", frames=[1, np.inf, np.nan, 3, 7], mask=mask, seen=["no", "yes", "yes"])
    clip = ArrayData(str(tmp_path), coarse={"pair": {"column": "seen", "span": 2}}, split=TRAIN_ONLY).train[0]
    assert clip["mask"].tolist() == mask[:4].tolist()
    assert clip["frames"].flatten().tolist() == [-1, 0, 0, 1]
    assert clip["targets"]["pair"].flatten().tolist() == [0, 1]


def test_clip_labels_from_a_table(tmp_path):
    path = write_table(tmp_path, "file,event\nclip2.npz,1\nclip0,0\n", "labels.csv")
    coarse = {"clip": {"path": path, "column": "event"}}
    data = ArrayData(write_clips(tmp_path, count=3), coarse=coarse, split=TRAIN_ONLY)
    labels = torch.cat([clip["targets"]["clip"] for clip in get_clips_by_key(data).values()])
    torch.testing.assert_close(labels, torch.tensor([0, torch.nan, 1]), equal_nan=True)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"frame": np.zeros((2, 3))}, "no array 'frames'.*Did you mean 'frame'"),
        ({"frames": np.zeros((2, 4))}, r"one shape, got \[4\] in .*odd.npz"),
        ({"frames": np.zeros((0, 3))}, r"numbers of shape \[T, ...\]"),
        ({"frames": np.zeros((2, 3)), "classes": [1, 2, 0]}, r"'classes' must .* shape \[2\]"),
        ({"frames": np.zeros((2, 3)), "classes": np.array([{}, {}])}, "plain arrays"),
        ({"frames": np.zeros((2, 3)), "counts": [1, 1]}, "one width and type"),
        (None, "odd.npz cannot be read"),
    ],
)
def test_invalid_input_raises_descriptive_error(tmp_path, arrays, message):
    write_clips(tmp_path)
    np.savez(tmp_path / "odd.npz", **arrays) if arrays else write_table(tmp_path, "not a zip", "odd.npz")
    with pytest.raises(InputError, match=message):
        ArrayData(str(tmp_path), "classes", coarse=COUNTS)


@pytest.mark.parametrize("as_bytes", [False, True])
def test_text_labels_are_stripped_and_nan_is_unlabelled(tmp_path, as_bytes):
    words = np.array(["läuft", "läuft ", "sitzt", "geht", np.nan])
    words = np.char.encode(words, "utf-8") if as_bytes else words
    np.savez(tmp_path / "0.npz", frames=np.arange(5.0), state=words)
    data = ArrayData(str(tmp_path), target="state", split=TRAIN_ONLY)
    assert data.classes == ["geht", "läuft", "sitzt"]
    assert data.train[0]["targets"]["frame"].tolist() == [1, 1, 2, 0, -100]
