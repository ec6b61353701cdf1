"""An explicit policy changes the result on every data source, and `auto` selects one from the labels."""

import itertools
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import hierloss as hl
from hierloss.cli.loading import load_run
from hierloss.training.policy_selection import FULL_CLIP_SPAN, separate_frame_steps
from tests.cli.helpers import DIGITS, QUIET, load_saved_weights
from tests.cli.stored_runs.create_archive import ARRAYS, COUNTS, JOBS

SPARSE_JOBS = {
    "table": [*COUNTS, "data.labelled_share=0.3"],
    "arrays": [*ARRAYS, "data.labelled_share=0.3"],
    "audio": JOBS["2"]["audio"],
    "video": [*JOBS["2"]["video"], "data.coarse.clip.from_frames=true", "data.coarse.clip.aggregate=sum"],
    "attention": [*DIGITS, "model=attention"],
}
SHORT_RUN = [*QUIET, "trainer.max_epochs=2", "baselines=false", "logger=none", "trainer.accelerator=cpu"]


@pytest.fixture(autouse=True)
def _data_files(train, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("stored_runs") / "format_2.zip", tmp_path)


def have_equal_weights(first_run, second_run):
    first = load_saved_weights(first_run)
    second = load_saved_weights(second_run)
    return all(torch.allclose(first[name], second[name], rtol=0, atol=1e-7) for name in first)


@pytest.mark.parametrize("job", ["default", *SPARSE_JOBS])
def test_named_policies_give_different_weights(train, job):
    policies = ["recompute", "snapshot", "joint"]
    for policy in ["auto", *policies]:
        train(*SPARSE_JOBS.get(job, DIGITS), *SHORT_RUN, f"policy={policy}", f"hydra.run.dir=runs/{policy}")
    for first, second in itertools.combinations(policies, 2):
        assert not have_equal_weights(f"runs/{first}", f"runs/{second}"), (first, second)
    expected = "recompute" if job == "default" else "joint"
    assert load_run("runs/auto").config["policy"] == expected
    assert have_equal_weights("runs/auto", f"runs/{expected}")


def test_default_run_equals_release_with_shared_steps(train):
    train(*JOBS["2"]["arrays"][:-1], *SHORT_RUN, "trainer.max_epochs=1", "hydra.run.dir=run")
    torch.testing.assert_close(load_saved_weights("run"), load_saved_weights("arrays"))


@pytest.mark.parametrize("policy", [[], ["policy=auto"], ["policy=joint"]])
def test_resume_accepts_requested_and_chosen_policy(train, policy):
    train(*SPARSE_JOBS["arrays"], *SHORT_RUN, "hydra.run.dir=run")
    train("resume=run", "trainer.max_epochs=3", *policy)
    assert load_run("run").config["policy"] == "joint"
    assert "policy: joint -> snapshot" in train("resume=run", "policy=snapshot", fails=True)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], "Policy: recompute. Steps: frame (weight 0.3) every 4 frames, clip (weight 1) per clip.\n"),
        (["model=attention"], "Policy: joint."),
        (["model=attention", "policy=snapshot"], "frame (weight 0.3) once on the whole clip"),
        (["combine=upgrad"], "No policy is named, and combine needs a shared step."),
        (["levels.clip.weight=0"], "Only level 'frame' trains on labels, so the policy makes no difference"),
        (["levels.frame.span=clip", "policy=snapshot"], "recompute and snapshot are equal"),
    ],
)
def test_run_describes_its_steps(train, overrides, expected):
    assert expected in train(*DIGITS, *overrides, stream="err")


@pytest.mark.parametrize(
    ("aggregate_spans", "frame_span", "expected"),
    [
        (["clip"], "clip", FULL_CLIP_SPAN),
        ([24, "clip"], "clip", 24 * -(-FULL_CLIP_SPAN // 24)),
        ([24, "clip"], 24, 12),
        ([7], 7, 1),
        ([8, 48], 48, 24),
        ([24], 6, 6),
    ],
)
def test_frame_level_gets_longest_separate_span(aggregate_spans, frame_span, expected):
    frame = hl.Level("frame", F.mse_loss, span=frame_span)
    totals = [hl.Level(f"total {span}", F.mse_loss, aggregate="sum", span=span) for span in aggregate_spans]
    separate_frame_steps([frame, *totals], ["frame"])
    assert frame.span == expected


@pytest.mark.parametrize("overrides", [[], ["+trainer.limit_val_batches=0"]])
def test_redirected_output_has_one_line_per_validation(train, overrides):
    output = train(*DIGITS, "trainer.enable_progress_bar=true", "trainer.max_epochs=3", *overrides)
    lines = [line for line in output.splitlines() if line.startswith("Epoch")]
    assert [line.partition(",")[0] for line in lines] == ["Epoch 1/3", "Epoch 2/3", "Epoch 3/3"]
    assert all(
        "train/clip/loss=" in line and ("val/frame/error=" in line) != bool(overrides) for line in lines
    )
    assert "\r" not in output
