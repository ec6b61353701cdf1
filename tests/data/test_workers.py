"""Loader workers under both start methods: their batches, and their response to signals."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hierloss.data import ClipLoader, loader
from hierloss.data.arrays import ArrayData
from hierloss.data.media import AudioData, VideoData
from hierloss.data.table import TableData
from hierloss.data.workers import deserialize_from_parent, serialize_by_value
from hierloss.errors import InputError


@pytest.fixture(params=["fork", "spawn"])
def start_method(request, monkeypatch):
    monkeypatch.setattr(loader, "select_start_method", lambda: request.param)


def test_worker_loads_more_tensors_than_file_descriptors_and_ignores_foreign_sigterm(start_method):
    clips = [{"frames": torch.full((2, 1), float(index)), "targets": {}} for index in range(3000)]
    previous_children = set(multiprocessing.active_children())
    batches = iter(ClipLoader(clips, batch_size=100, workers=1))
    first_batch = next(batches)
    (worker,) = set(multiprocessing.active_children()) - previous_children
    subprocess.run(
        [sys.executable, "-c", f"import os; os.kill({worker.pid}, {signal.SIGTERM:d})"], check=True
    )
    os.kill(worker.pid, signal.SIGINT)
    loaded = torch.cat([batch.frames[:, 0, 0] for batch in [first_batch, *batches]])
    assert loaded.tolist() == list(range(3000))


def test_views_of_one_tensor_are_serialized_once():
    frames = torch.zeros(1000, 250)
    assert len(serialize_by_value([{"frames": row} for row in frames], "set workers=0")) < 2 * frames.nbytes


def test_unpicklable_data_set_raises():
    with pytest.raises(InputError, match=r"can be pickled.*workers=0"):
        serialize_by_value([{"frames": torch.zeros(1), "transform": lambda frames: frames}], "set workers=0")


@pytest.mark.parametrize(
    "create_data",
    [
        lambda: TableData("hours.csv", clip="day", target="cars", exclude=["total", "busy"]),
        lambda: ArrayData("clips", target="level"),
        lambda: AudioData("wavs", events="strong.tsv"),
        lambda: VideoData("videos", target="count", target_path="counts.csv", task="count"),
    ],
    ids=["table", "arrays", "audio", "video"],
)
def test_every_source_loads_equal_clips_after_serialization(create_data, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parents[1] / "cli/stored_runs/format_2.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    clips = create_data().train
    restored = deserialize_from_parent(serialize_by_value(clips, "set workers=0"))
    for index in range(len(clips)):
        torch.testing.assert_close(restored[index]["frames"], clips[index]["frames"])
