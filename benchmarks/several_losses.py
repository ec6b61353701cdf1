"""Time `combine` against a TorchJD training step, and the EMA teacher against a manual implementation.

python -m benchmarks.several_losses
"""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torchjd import autojac
from torchjd.aggregation import UPGrad

import hierloss as hl
from benchmarks.baselines import create_optimizer
from benchmarks.timing import Timings, time_alternately
from benchmarks.workloads import WORKLOADS, Workload

ROUND_COUNT = 22
EMA_DECAY = 0.99
AGGREGATES = {
    "sum": partial(torch.sum, dim=1),
    "mean": partial(torch.mean, dim=1),
    "max": partial(torch.amax, dim=1),
}


def time_combine(workload: Workload, level_count: int) -> Timings:
    """Time `combine=UPGrad()` against TorchJD, with one frame level and `level_count - 1` clip levels."""
    names = list(AGGREGATES)[: level_count - 1]
    batch = workload.generate_batch()
    frame_targets = batch.targets["frame"]
    batch.targets = {"frame": frame_targets} | {name: AGGREGATES[name](frame_targets) for name in names}
    levels = [hl.Level("frame", F.mse_loss), *(hl.Level(name, F.mse_loss, aggregate=name) for name in names)]
    model = workload.build_model()
    baseline_model = copy.deepcopy(model)
    loop = hl.Loop(model, create_optimizer(model), levels, "joint", combine=UPGrad())
    baseline_optimizer = create_optimizer(baseline_model)
    aggregator = UPGrad()

    def run_baseline_step() -> None:
        outputs = baseline_model(batch.frames.flatten(0, 1)).view_as(frame_targets)
        losses = [
            F.mse_loss(outputs, frame_targets),
            *(F.mse_loss(AGGREGATES[name](outputs), batch.targets[name]) for name in names),
        ]
        baseline_optimizer.zero_grad()
        autojac.backward(losses)
        autojac.jac_to_grad(baseline_model.parameters(), aggregator)
        baseline_optimizer.step()

    return time_alternately(
        partial(loop.step, batch), run_baseline_step, ROUND_COUNT, workload.batches_per_round
    )


def time_teacher(workload: Workload) -> Timings:
    """Time `target="teacher"` against `hl.Loop` with a manual teacher forward pass and EMA update."""
    batch = workload.generate_batch()
    model = workload.build_model()
    baseline_model = copy.deepcopy(model)
    baseline_teacher = copy.deepcopy(model)
    update_ema = get_ema_multi_avg_fn(EMA_DECAY)
    levels = [*workload.create_levels(), hl.Level("consistency", F.mse_loss, target="teacher")]
    loop = hl.Loop(model, create_optimizer(model), levels, "joint", ema=EMA_DECAY)
    baseline_levels = [*workload.create_levels(), hl.Level("consistency", F.mse_loss)]
    baseline_loop = hl.Loop(baseline_model, create_optimizer(baseline_model), baseline_levels, "joint")

    def run_baseline_step() -> None:
        with torch.no_grad():
            teacher_outputs = baseline_teacher(batch.frames.flatten(0, 1)).unflatten(0, batch.shape)
        baseline_loop.step(hl.Clips(batch.frames, {**batch.targets, "consistency": teacher_outputs}))
        update_ema([*baseline_teacher.parameters()], [*baseline_model.parameters()], None)

    return time_alternately(
        partial(loop.step, batch), run_baseline_step, ROUND_COUNT, workload.batches_per_round
    )


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| Workload | `combine`, two levels | `combine`, four levels | Teacher |\n|---|---|---|---|")
    for name in ("tiny", "mlp", "conv"):
        workload = WORKLOADS[name]
        results = [time_combine(workload, 2), time_combine(workload, 4), time_teacher(workload)]
        cells = [f"{timings.speedup:.2f}" for timings in results]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
