"""Behaviour that audio and video share: tag tables, splits and resumed runs."""

import numpy as np
import polars as pl
import pytest
from PIL import Image

import hierloss as hl
from hierloss.data.plan import RunContext
from tests.data.media.factories import (
    EVENT_HEADER,
    load_audio_data,
    load_video_data,
    make_frames,
    write_audio,
    write_table,
    write_video,
)


def write_files(directory, count, seconds=1):
    for index in range(count):
        write_audio(directory / f"wavs/{index}.wav", seconds=seconds, rate=4000)


def write_events(directory, classes_by_file):
    rows = [(f"{index}.wav", 0.2, 0.6, name) for index, name in classes_by_file]
    write_table(directory / "strong.tsv", [EVENT_HEADER, *rows])


def write_tags(directory, cells, first_index=0, column="event_labels"):
    rows = [(f"{index}.wav", cell, "") for index, cell in enumerate(cells, first_index)]
    write_table(directory / "weak.tsv", [("filename", column, "notes"), *rows])


def get_tags(data):
    """Return the tags of each clip, or None for an unlabelled clip."""
    label = data.labels["clip"]
    return [
        None if np.isnan(row).any() else [tag for tag, value in zip(label.columns, row, strict=True) if value]
        for row in label.values
    ]


@pytest.mark.parametrize("position", range(3))
def test_name_only_row_marks_a_file_without_events(tmp_path, position):
    write_files(tmp_path, 3)
    rows = [("1.wav", 0.2, 0.6, "dog"), ("1.wav", 0.7, 0.9, "dog")]
    rows.insert(position, ("0.wav",))
    write_table(tmp_path / "strong.tsv", [EVENT_HEADER, *rows])
    assert load_audio_data(coarse=None).source.events.is_annotated.tolist() == [True, True, False]
    rows[position] = ("missing.wav",)
    write_table(tmp_path / "strong.tsv", [EVENT_HEADER, *rows])
    with pytest.raises(hl.InputError, match=r"missing.wav.*matches no clip"):
        load_audio_data(coarse=None)


def test_escaped_names_are_matched(tmp_path):
    write_audio(tmp_path / "wavs/=a.wav")
    write_table(tmp_path / "strong.tsv", [EVENT_HEADER, ("'=a.wav", 0.2, 0.6, "'+dog")])
    assert load_audio_data(coarse=None).source.tags == ["+dog"]


def test_class_limit_applies_to_events(tmp_path):
    write_files(tmp_path, 1)
    write_events(tmp_path, [(0, f"word_{index}") for index in range(1001)])
    with pytest.raises(hl.InputError, match=r"1,001.*1,000"):
        load_audio_data(coarse=None)


@pytest.mark.parametrize(
    ("cells", "task", "expected"),
    [
        (["dog", "cat", "bird", ""], "auto", [["dog"], ["cat"], ["bird"], []]),
        (["1", "2", "3", ""], "auto", [["1"], ["2"], ["3"], []]),
        (["dog", "cat,dog", "", ""], "auto", [["dog"], ["cat", "dog"], [], []]),
        (["", "dog", "dog", ""], "auto", [[], ["dog"], ["dog"], []]),
        (["1", "1,2", "2,10", ""], "multilabel", [["1"], ["1", "2"], ["10", "2"], []]),
        (["1", "3", "2", ""], "multilabel", [["1"], ["3"], ["2"], []]),
    ],
)
def test_tag_lists_and_empty_cells_are_parsed(tmp_path, cells, task, expected):
    write_files(tmp_path, 5)
    write_tags(tmp_path, cells)
    assert [tags and sorted(tags) for tags in get_tags(load_audio_data(events=None, task=task))] == [
        *expected,
        None,
    ]


def test_empty_cell_in_a_class_column_is_ambiguous(tmp_path):
    write_files(tmp_path, 4)
    write_tags(tmp_path, ["dog", "cat", "bird", ""], column="species")
    options = {"events": None, "coarse": {"clip": {"path": "weak.tsv", "column": "species"}}}
    with pytest.raises(hl.InputError, match=r"'species'.*data.task=multilabel.*data.task=multiclass"):
        load_audio_data(**options)
    assert load_audio_data(task="multilabel", **options).labels["clip"].labelled_mask.all()
    assert load_audio_data(task="multiclass", **options).labels["clip"].labelled_mask.sum() == 3


def test_empty_cell_is_negative_with_frame_labels(tmp_path):
    write_files(tmp_path, 3)
    write_tags(tmp_path, ["cat,dog", "dog", ""])
    write_table(tmp_path / "frames.tsv", [("file", "frame", "cat", "dog"), (0, 1, 1, 0), (0, 2, 0, 1)])
    data = load_audio_data(events=None, target=["cat", "dog"], target_path="frames.tsv")
    assert get_tags(data) == [["cat", "dog"], ["dog"], []]


@pytest.mark.parametrize(
    ("event_classes", "cells", "expected"),
    [
        (["Cat", "Dog"], ["dog", "cat,dog"], [[0, 1], [1, 1]]),
        (["Child speech, kid", "Dog"], ["Child speech, kid", "Dog,Child speech, kid"], [[1, 0], [1, 1]]),
        (["1", "2"], ["1,2", "2"], [[1, 1], [0, 1]]),
        (["0", "1"], ["0", "1"], [[1, 0], [0, 1]]),
        (["cat", "dog"], ["", ""], [[0, 0], [0, 0]]),
        (["Alarm bell", "dog_bark"], ["alarm_bell", "Dog-bark"], [[1, 0], [0, 1]]),
        (["1.1", "1.10"], ["", ""], [[0, 0], [0, 0]]),
        (["01", "02"], ["01,02", "02"], [[1, 1], [0, 1]]),
        (["cat", "dog"], ["dog cat", "dog"], [[1, 1], [0, 1]]),
        (["cat", "dog"], ["('dog', 'cat')", "('dog',)"], [[1, 1], [0, 1]]),
        (["cat", "dog"], ["['dog' 'cat']", "()"], [[1, 1], [0, 0]]),
    ],
)
def test_events_and_tags_share_their_classes(tmp_path, event_classes, cells, expected):
    write_files(tmp_path, 4)
    write_events(tmp_path, enumerate(event_classes))
    write_tags(tmp_path, cells, first_index=2)
    data = load_audio_data()
    assert data.labels["clip"].values.tolist() == [[1, 0], [0, 1], *expected]
    assert data.source.events.table["event_label"].to_list() == data.labels["frame"].columns


def load_long_recordings(directory, file_count, labelled_count, **options):
    """Load `file_count` recordings of 8 clips each. The last `labelled_count` of them have events."""
    write_files(directory, file_count, seconds=8)
    write_events(directory, [(index, "dog") for index in range(file_count - labelled_count, file_count)])
    return load_audio_data(**{"coarse": None, "clip_seconds": 1, "split": {}} | options)


@pytest.mark.parametrize(("file_count", "labelled_count"), [(3, 3), (9, 9), (9, 3), (14, 4)])
def test_each_recording_stays_in_one_split(tmp_path, file_count, labelled_count):
    splits = load_long_recordings(tmp_path, file_count, labelled_count).split_table()
    assert splits.group_by("file").agg(pl.n_unique("split"))["split"].max() == 1
    assert splits["split"].n_unique() == 3


@pytest.mark.parametrize(("file_count", "labelled_count"), [(1, 1), (2, 2), (4, 1)])
def test_too_few_recordings_are_split_by_time(tmp_path, file_count, labelled_count):
    splits = load_long_recordings(tmp_path, file_count, labelled_count).split_table()
    assert splits["split"].rle().struct.field("value").to_list() == ["train", "val", "test"]
    with pytest.raises(hl.InputError, match=r"kfold needs at least 5 labelled recordings"):
        load_long_recordings(tmp_path, file_count, labelled_count, split={"method": "kfold"})


def make_version_1_context(data):
    state = data.state_dict()
    state["source"]["reader_version"] = 1
    return RunContext(stride=data.context.stride, resumed=state)


def test_resumed_version_1_run_keeps_its_split_by_clip(tmp_path):
    context = make_version_1_context(load_long_recordings(tmp_path, 4, 4))
    splits = load_long_recordings(tmp_path, 4, 4, run_context=context).split_table()
    assert dict(splits["split"].value_counts().rows()) == {"train": 22, "val": 5, "test": 5}


def test_resumed_version_1_run_keeps_its_files_and_scaling(tmp_path):
    write_video(tmp_path / "clips/other/b.ts", make_frames([1, 2, 3]))
    (tmp_path / "clips/a").mkdir()
    Image.fromarray(np.array([[300, 4000]], np.uint16)).save("clips/a/0.png")
    write_table(tmp_path / "counts.tsv", [("file", "frame", "count"), ("a", 0, 2)])
    data = load_video_data(run_context=make_version_1_context(load_video_data()))
    assert data.source.filenames == ["a"]
    np.testing.assert_allclose(data.train[0]["frames"][0, 0], [[1 / 255, 15 / 255]], rtol=1e-6)


def test_resumed_version_1_run_keeps_ignoring_trailing_empty_cells(tmp_path):
    write_files(tmp_path, 4)
    write_tags(tmp_path, ["dog", "cat,dog", "", ""])
    data = load_audio_data(events=None, run_context=make_version_1_context(load_audio_data(events=None)))
    assert get_tags(data) == [["dog"], ["cat", "dog"], None, None]
