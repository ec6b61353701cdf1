"""A user's `Source` gets labels, splits and an encoder, and a run on it predicts on another instance."""

import numpy as np
import polars as pl
import pytest
import torch

import hierloss as hl
from hierloss.data import Source, StatelessEncoder
from hierloss.data.arrays import ArrayData
from hierloss.data.custom import CustomData
from hierloss.data.stored import StoredData
from tests.data.helpers import TOTAL, TRAIN_ONLY, assert_same_clips


class RandomSource(Source):
    """Clips of 3 to 5 frames, whose label is twice their first feature."""

    def __init__(self, clip_count=12, seed=0, width=2):
        rng = np.random.default_rng(seed)
        self.clips = [rng.normal(50, 10, (3 + index % 3, width)) for index in range(clip_count)]
        self.index = pl.concat(
            pl.DataFrame({"clip": f"c{index}", "level": 2 * frames[:, 0], "total": 2 * frames[:, 0].sum()})
            for index, frames in enumerate(self.clips)
        )

    def get_index(self):
        return self.index

    def read_frames(self, clip_index):
        return self.clips[clip_index]


class IdentityEncoder(StatelessEncoder):
    def transform(self, frames):
        return frames


class UnscaledSource(RandomSource):
    def create_encoder(self):
        return IdentityEncoder()


def test_clips_equal_those_of_the_same_arrays_in_files(tmp_path):
    source = RandomSource()
    for index, frames in enumerate(source.clips):
        np.savez(
            tmp_path / f"c{index}.npz", frames=frames, level=2 * frames[:, 0], total=2 * frames[:, 0].sum()
        )
    assert_same_clips(CustomData(source, "level", coarse=TOTAL), ArrayData(tmp_path, "level", coarse=TOTAL))


def test_labels_are_joined_from_shuffled_data_frames():
    source = RandomSource()
    expected = CustomData(source, "level", coarse=TOTAL)
    labels = source.index.with_columns(frame=pl.int_range(pl.len()).over("clip")).reverse()
    source.index = source.index.select("clip")
    coarse = {"clip": {"path": labels.unique("clip"), "column": "total"}}
    assert_same_clips(CustomData(source, "level", target_path=labels, coarse=coarse), expected)


def test_prediction_uses_the_stored_scaling(tmp_path):
    settings = {"trainer": {"max_epochs": 1, "accelerator": "cpu"}, "plots": False, "baselines": False}
    data = CustomData(RandomSource(), "level", split=TRAIN_ONLY)
    hl.train_run(data, output_directory=tmp_path / "run", **settings)
    run = hl.load_run(tmp_path / "run")
    new_source = RandomSource(2, seed=1)
    actual = run.predict(new_source)["frame"]
    assert actual.select("clip", "frame").rows()[2:4] == [("c0", 2), ("c1", 0)]
    training_frames = np.concatenate(RandomSource().clips)
    scaled = (np.concatenate(new_source.clips) - training_frames.mean(0)) / training_frames.std(0)
    expected = run.frame_model()(torch.from_numpy(scaled).float()).detach()[:, 0]
    np.testing.assert_allclose(actual["predicted_level"], expected, rtol=1e-5)
    with pytest.raises(hl.InputError, match=r"shape \[2\], got \[1\]"):
        run.predict(RandomSource(width=1))
    with pytest.raises(hl.InputError, match=r"instance of a hierloss.data.Source, got 'clips'"):
        run.predict("clips")


def test_prediction_rejects_a_source_with_another_encoder():
    stored = StoredData(CustomData, CustomData(RandomSource(), "level").state_dict())
    with pytest.raises(
        hl.InputError, match="encoder Standardizer, but UnscaledSource creates IdentityEncoder"
    ):
        stored.open_source(UnscaledSource())


@pytest.mark.parametrize(
    ("change_index", "message"),
    [
        (lambda index: index.drop("clip"), r"get_index\(\) has no column 'clip'"),
        (lambda index: pl.concat([index, index.head(1)]), "row 49: 'c0' .* continues an earlier clip"),
        (lambda index: index.slice(1), "clip c0 has 3 frames, but get_index.. has 2 rows"),
        (lambda index: index.with_columns(frame=1), "row 1: '1' in column 'frame' is out of sequence"),
    ],
)
def test_invalid_index_raises_input_error(change_index, message):
    source = RandomSource()
    source.index = change_index(source.index)
    with pytest.raises(hl.InputError, match=message):
        CustomData(source, "level", split=TRAIN_ONLY)


def test_non_finite_encoded_frames_raise_input_error():
    source = UnscaledSource()
    source.clips[0][1, 1] = np.nan
    with pytest.raises(hl.InputError, match="clip c0 has a value that is not finite"):
        CustomData(source, "level", split=TRAIN_ONLY)
