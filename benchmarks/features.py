"""Time collation, prediction, validation and startup against minimal plain-PyTorch equivalents.

python -m benchmarks.features
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

import hierloss as hl
from benchmarks.baselines import create_optimizer
from benchmarks.commands import run_python
from benchmarks.timing import time_alternately
from benchmarks.workloads import build_mlp


class Comparison(NamedTuple):
    name: str
    candidate: Callable[[], object]
    baseline: Callable[[], object]


def create_batch_comparisons(clip_count: int, max_length: int) -> list[Comparison]:
    """Return comparisons on one batch of `clip_count` clips with up to `max_length` frames each."""
    model = build_mlp(32, 128, 128, 1)
    loss = torch.nn.MSELoss()
    levels = [hl.Level("frame", loss), hl.Level("clip", loss, aggregate="sum")]
    loop = hl.Loop(model, create_optimizer(model), levels)
    lengths = torch.randint(max_length // 2, max_length + 1, (clip_count,)).tolist()
    sequences = [torch.randn(length, 32) for length in lengths]
    clips = [
        {"frames": frames, "targets": {"frame": frames[:, :1].clone(), "clip": frames[:, :1].sum(0)}}
        for frames in sequences
    ]
    batch = hl.collate(clips)

    def collate_baseline() -> object:
        masks = [torch.ones(len(frames), dtype=torch.bool) for frames in sequences]
        fields = sequences, masks, [clip["targets"]["frame"] for clip in clips]
        clip_targets = torch.stack([clip["targets"]["clip"] for clip in clips])
        return clip_targets, [pad_sequence(field, batch_first=True) for field in fields]

    @torch.no_grad()
    def predict_baseline() -> tuple[torch.Tensor, torch.Tensor]:
        frame_outputs = model.eval()(batch.frames) * batch.mask[..., None]
        model.train()
        return frame_outputs, frame_outputs.sum(1)

    def evaluate_baseline() -> object:
        frame_outputs, clip_outputs = predict_baseline()
        frame_loss = loss(frame_outputs[batch.mask], batch.targets["frame"][batch.mask])
        return frame_loss, loss(clip_outputs, batch.targets["clip"])

    description = f"{clip_count} clips of up to {max_length:,} frames"
    return [
        Comparison(f"`collate`, {description}", partial(hl.collate, clips), collate_baseline),
        Comparison(f"`predict`, {description}", partial(loop.predict, batch), predict_baseline),
        Comparison(f"Validation, {description}", partial(loop.evaluate, batch), evaluate_baseline),
    ]


def main() -> None:
    torch.set_num_threads(1)
    comparisons = [
        *create_batch_comparisons(32, 24),
        *create_batch_comparisons(64, 2000),
        Comparison(
            "`train.py --help`",
            partial(run_python, "scripts/train.py", "--help"),
            partial(run_python, "-c", "import torch"),
        ),
    ]
    print("| Operation | hierloss, ms | Plain torch, ms |\n|---|---|---|")
    for name, candidate, baseline in comparisons:
        timings = time_alternately(candidate, baseline, round_count=7)
        hierloss_ms = 1000 * min(timings.candidate_seconds)
        baseline_ms = 1000 * min(timings.baseline_seconds)
        print(f"| {name} | {hierloss_ms:,.2f} | {baseline_ms:,.2f} |")


if __name__ == "__main__":
    main()
