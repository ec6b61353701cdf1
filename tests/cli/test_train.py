"""The training command on the default job and on user data."""

from pathlib import Path

import pytest
import torch

import hierloss as hl
from hierloss.cli.loading import load_model, load_run
from hierloss.data.digits import Digits
from tests.cli.helpers import QUIET, SUMS, read_metrics


def test_clip_level_halves_frame_error_of_default_job(train):
    output = train("hydra.run.dir=both")
    train("experiment=digits_frames_only", "hydra.run.dir=frames", *QUIET)
    error = read_metrics("both")["test/frame/error"]
    assert error <= read_metrics("frames")["test/frame/error"] / 2
    assert "Epoch 30/30" in output and "test/frame/error" in output and f"{error:.4g}" in output
    for pattern in (
        "config.yaml",
        "checkpoints/last.ckpt",
        "checkpoints/best.ckpt",
        "logs/*/*.csv",
        "plots/*",
    ):
        assert any(Path("both").glob(pattern)), pattern

    model = load_model("both")
    clips = Digits().test
    is_incorrect = torch.cat([model(clip["frames"]).argmax(1) != clip["targets"]["frame"] for clip in clips])
    assert not model.training and float(is_incorrect.float().mean()) == pytest.approx(error, abs=1e-6)


def test_digit_splits_are_disjoint_with_30_training_labels():
    data = Digits()
    images = [
        {
            bytes(frame.numpy()): int(label)
            for clip in clips
            for frame, label in zip(clip["frames"], clip["targets"]["frame"], strict=True)
        }
        for clips in (data.train, data.val, data.test)
    ]
    assert len(images[0] | images[1] | images[2]) == sum(map(len, images))
    assert sum(label >= 0 for label in images[0].values()) == 30
    assert all(clip["targets"]["clip"].sum() == len(clip["frames"]) for clip in data.train)


@pytest.mark.parametrize(("clips", "batches"), [(24, 6), (160, 16), (640, 20)])
def test_default_batch_size_depends_on_clip_count(train, clips, batches):
    train(f"data.clips={clips}", "policy=joint", "trainer.max_epochs=1", "hydra.run.dir=run", *QUIET)
    assert load_run("run", checkpoint="last").module.engine.batches_done == batches
    for invalid_path in ("run/checkpoints/last.ckpt", "."):
        assert f"such as {Path('run').absolute()}." in train(f"resume={invalid_path}", fails=True)


def test_user_data_set_and_model_train(train):
    train(*SUMS, "trainer.max_epochs=20", "hydra.run.dir=run")
    assert read_metrics("run")["test/frame/mae"] < 0.2
    frames = torch.randn(1, 4, 3)
    total = load_run("run").module(hl.Clips(frames, {}))["clip"]
    torch.testing.assert_close(total, load_model("run")(frames).sum(1))


def test_auroc_is_omitted_for_single_class_labels(train):
    rows = [f"{day},{hour},{int(hour > 1)}" for day in range(12) for hour in range(4)]
    Path("hours.csv").write_text("\n".join(["day,hour,busy", *rows]))
    table = ["data=table", "data.path=hours.csv", "data.clip=day", "data.target=busy"]
    train(*table, "data.coarse.clip.from_frames=true", "trainer.max_epochs=1", "hydra.run.dir=run", *QUIET)
    assert [key for key in read_metrics("run") if "auroc" in key] == ["test/frame/auroc", "val/frame/auroc"]
