"""End-to-end training and prediction on audio and video, through the command line."""

import json

import numpy as np
import polars as pl
import pytest
import soundfile
import torch

import hierloss as hl
from hierloss.cli import predict, train
from hierloss.results.events import event_f1
from tests.data.media.factories import (
    EVENT_HEADER,
    make_frames,
    write_audio,
    write_audio_dataset,
    write_table,
    write_video,
)
from tests.data.test_commands import read_metrics, run_command

AUDIO_ARGUMENTS = (
    "data=audio data.path=wavs data.coarse.clip.path=weak.tsv data.coarse.clip.column=event_labels"
)
VIDEO_ARGUMENTS = "data=video data.path=clips data.target=count data.target_path=counts.tsv data.split.test=0"


def run_training(directory, *arguments):
    """Train with the space-separated `arguments`, and return the run directory."""
    run_command(train, "hydra.run.dir=run", "trainer.enable_progress_bar=false", *" ".join(arguments).split())
    return directory / "run"


def run_prediction(run_directory, path):
    run_command(predict, f"run={run_directory}", f"data.path={path}")
    return run_directory / "predictions"


def read_events(path):
    return pl.read_csv(path, separator="\t")


@pytest.mark.parametrize(
    "strong_arguments", ["data.events=strong.tsv", "data.events=strong.tsv consistency=1", ""]
)
def test_sound_event_detection(tmp_path, strong_arguments):
    write_audio_dataset(tmp_path)
    training_arguments = "trainer.max_epochs=100 optimizer.lr=0.01 model.channels=4 model.hidden=8"
    run_directory = run_training(tmp_path, AUDIO_ARGUMENTS, strong_arguments, training_arguments)
    assert (run_directory / "plots/events.png").exists()
    assert json.loads((run_directory / "detector.json").read_text()).keys() == {"threshold", "smoothing"}
    write_table(tmp_path / "reference.tsv", write_audio_dataset(tmp_path / "new", 6, seed=99))
    output_directory = run_prediction(run_directory, "new/wavs")
    assert pl.read_csv(output_directory / "clip.csv").height == 6
    score = event_f1(read_events("reference.tsv"), read_events(output_directory / "events.tsv"))
    assert (score if strong_arguments else read_metrics(run_directory)["test/clip/f1"]) > 0.9
    assert ("test/events/f1" in read_metrics(run_directory)) == bool(strong_arguments)

    run = hl.load_run(run_directory)
    samples = torch.from_numpy(soundfile.read("new/wavs/1.wav", dtype="float32")[0])[None]
    exported = torch.export.export(run.frame_model(), (samples,)).module()
    expected = pl.read_csv(output_directory / "frame.csv").filter(file=1).select("p_high", "p_low").to_numpy()
    np.testing.assert_allclose(exported(samples)[0].detach(), expected, atol=1e-4)

    events = [(onset, onset + 0.4, ["low", "high"][onset % 2]) for onset in range(1, 59)]
    write_audio(tmp_path / "long.flac", events, 60, 22050, 2)
    reference = pl.DataFrame([("long.flac", *event) for event in events], EVENT_HEADER, orient="row")
    tables = run.predict("long.flac")
    assert (len(tables["frame"]), len(tables["clip"])) == (750, 1)
    assert not strong_arguments or event_f1(reference, tables["events"]) > 0.9


def write_count_videos(directory, video_count, suffix, seed=0):
    """Write videos of 4 frames, and return the number of squares in each frame."""
    counts = np.random.default_rng(seed).integers(2, 14, (video_count, 4))
    for index, frame_counts in enumerate(counts):
        write_video(directory / f"c{index}{suffix}", make_frames(frame_counts, seed=seed + index))
    return counts


def write_frame_labels(path, counts):
    """Label frame 1 of each video."""
    rows = [(f"c{index}", 1, frame_counts[1]) for index, frame_counts in enumerate(counts)]
    write_table(path, [("file", "frame", "count"), *rows])


@pytest.mark.parametrize("suffix", ["", ".mp4"])
def test_counting_from_sparse_frame_labels_and_totals(tmp_path, suffix):
    counts = write_count_videos(tmp_path / "clips", 40, suffix)
    write_frame_labels(tmp_path / "counts.tsv", counts[:14])
    totals = [(f"c{index}", total) for index, total in enumerate(counts.sum(1))]
    write_table(tmp_path / "totals.tsv", [("file", "total"), *totals])
    total_arguments = "data.coarse.clip.path=totals.tsv data.coarse.clip.column=total"
    run_directory = run_training(tmp_path, VIDEO_ARGUMENTS, total_arguments)
    expected = write_count_videos(tmp_path / "new", 5, suffix, seed=99)
    frames = pl.read_csv(run_prediction(run_directory, "new") / "frame.csv")
    assert frames.select("file", "frame").row(5) == ("c1", 1)
    assert np.abs(frames["predicted_count"].to_numpy() - expected.ravel()).mean() < 1.3
    program = torch.export.export(
        hl.load_run(run_directory).frame_model(),
        (torch.rand(2, 3, 32, 48),),
        dynamic_shapes=({0: torch.export.Dim("rows")},),
    )
    actual = program.module()(torch.from_numpy(make_frames(expected[0], seed=99)).permute(0, 3, 1, 2) / 255)
    np.testing.assert_allclose(
        actual.detach()[:, 0], frames["predicted_count"][:4], rtol=0.2 if suffix else 1e-4
    )


@pytest.mark.parametrize("name", ["resnet10t", "test_vit"])
def test_timm_backbone_trains_with_frozen_stages(tmp_path, name):
    write_frame_labels(tmp_path / "counts.tsv", write_count_videos(tmp_path / "clips", 10, ""))
    model_arguments = (
        f"model=timm model.name={name} model.pretrained=false model.freeze=2 model.freeze_norm=true"
    )
    run_directory = run_training(
        tmp_path, VIDEO_ARGUMENTS, model_arguments, "trainer.max_epochs=1 plots=false"
    )
    model = hl.load_model(run_directory).train()
    assert {parameter.requires_grad for parameter in model.backbone.parameters()} == {False, True}
    assert not any(buffer.any() for key, buffer in model.named_buffers() if key.endswith("running_mean"))
    assert model(torch.rand(2, 3, 32, 48)).shape == (2, 1)
    assert model.head[1].weight.any()
