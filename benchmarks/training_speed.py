"""Time each hierloss API against its plain-PyTorch baseline, alternating between them on the same batches."""

import copy
import json
import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from torch.utils.data import DataLoader

import hierloss as hl
from benchmarks.baselines import BaselineLoop, BaselineModule, create_optimizer
from benchmarks.commands import REPOSITORY_ROOT, run_training
from benchmarks.timing import Timings
from benchmarks.workloads import WORKLOADS, Workload

StepFunction = Callable[[hl.Clips], object]


@dataclass(frozen=True)
class BenchmarkCase:
    """One combination of workload and training options. All fields are JSON-serializable."""

    workload_name: str
    policy: str
    round_count: int
    label_fraction: float = 1.0
    ragged: bool = False
    compile: bool = False
    device: str = "cpu"
    autocast_dtype: str | None = None

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.workload_name]

    def build_model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.workload.build_model().to(self.device)

    def create_scaler(self) -> GradScaler | None:
        return GradScaler(self.device, 64.0) if self.autocast_dtype == "float16" else None

    def generate_rounds(self) -> list[list[hl.Clips]]:
        """Return distinct batches for one warm-up round and for `round_count` timed rounds."""
        torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
        generate_batch = partial(self.workload.generate_batch, self.label_fraction, self.ragged)
        batch_count = self.workload.batches_per_round
        return [[generate_batch() for _ in range(batch_count)] for _ in range(self.round_count + 1)]

    def create_loop_arguments(self, model: nn.Module) -> dict[str, Any]:
        """Return the keyword arguments that make `hl.Loop` or `hl.HierLossModule` train `model`."""
        return {
            "model": model,
            "optimizer": create_optimizer(model),
            "levels": self.workload.create_levels(),
            "policy": self.policy,
            "temporal": self.workload.span > 1,
            "compile": self.compile,
        }


def get_synchronized_time() -> float:
    """Wait for pending CUDA kernels, then return `time.perf_counter()`."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def assert_weights_close(case: BenchmarkCase, candidate_model: nn.Module, baseline_model: nn.Module) -> None:
    """Assert that the weights differ by less than 2% of the norm of the baseline's total update.

    The tolerance is 10% under autocast, where rounding changes which ReLUs are active.
    """
    initial, actual, expected = (
        nn.utils.parameters_to_vector(model.parameters()).cpu()
        for model in (case.build_model(), candidate_model, baseline_model)
    )
    tolerance = 0.1 if case.autocast_dtype else 0.02
    relative_error = (actual - expected).norm() / (expected - initial).norm()
    if case.workload.verify_weights and not relative_error < tolerance:
        raise AssertionError(
            f"Weights differ from the baseline by {relative_error:.1%}; the tolerance is {tolerance:.0%}."
        )


def time_steps(
    case: BenchmarkCase,
    candidate_step: StepFunction,
    baseline_step: StepFunction,
    verify_weights: Callable[[], None],
    create_context: Callable[[], AbstractContextManager] = nullcontext,
) -> Timings:
    """Time both step functions inside `create_context()`, and call `verify_weights` after the warm-up."""

    def time_round(train_step: StepFunction, batches: list[hl.Clips], seed: int) -> float:
        torch.manual_seed(seed)  # Gives the candidate and the baseline the same dropout masks.
        start_time = get_synchronized_time()
        with create_context():
            for batch in batches:
                train_step(batch)
        return get_synchronized_time() - start_time

    timings = Timings()
    for round_index, batches in enumerate(case.generate_rounds()):
        batches = [batch.to(case.device) for batch in batches]
        timings.candidate_seconds.append(time_round(candidate_step, batches, round_index))
        timings.baseline_seconds.append(time_round(baseline_step, batches, round_index))
        if round_index == 0:
            verify_weights()
    return timings


def time_loop(case: BenchmarkCase) -> Timings:
    """Time `hl.Loop` against `BaselineLoop`."""
    model = case.build_model()
    loop = hl.Loop(**case.create_loop_arguments(model), scaler=case.create_scaler())
    baseline = BaselineLoop(case.build_model(), case.policy, case.workload.span, case.create_scaler())
    dtype = getattr(torch, case.autocast_dtype or "bfloat16")
    create_autocast = partial(
        torch.autocast, case.device, dtype, enabled=bool(case.autocast_dtype), cache_enabled=False
    )
    verify_weights = partial(assert_weights_close, case, model, baseline.model)
    return time_steps(case, loop.step, baseline.step, verify_weights, create_autocast)


def time_jax_scan(case: BenchmarkCase) -> Timings | None:
    """Time `ScanLoop` against `BaselineLoop`. Return None if `ScanLoop` does not support `case`."""
    from benchmarks.jax_baseline import ScanLoop, is_model_supported

    model = case.build_model()
    if case.policy != "recompute" or case.label_fraction < 1 or case.ragged or not is_model_supported(model):
        return None
    loop = ScanLoop(model, case.workload.span)
    baseline = BaselineLoop(case.build_model(), case.policy, case.workload.span)

    def verify_weights() -> None:
        loop.copy_weights_to_model()
        assert_weights_close(case, model, baseline.model)

    return time_steps(case, loop.step, baseline.step, verify_weights)


class EpochTimer(L.Callback):
    """Callback that appends the duration of each training epoch to `epoch_seconds`."""

    def __init__(self) -> None:
        self.epoch_seconds: list[float] = []

    def on_train_epoch_start(self, *_: object) -> None:
        self._start_time = get_synchronized_time()

    def on_train_epoch_end(self, *_: object) -> None:
        self.epoch_seconds.append(get_synchronized_time() - self._start_time)


class PerEpochLoader:
    """Loader that yields the batches of the next element of `epochs` on each iteration."""

    def __init__(self, epochs: list[Collection[hl.Clips]]) -> None:
        self._epochs = iter(epochs)
        self._batch_count = len(epochs[0])

    def __len__(self) -> int:
        return self._batch_count

    def __iter__(self) -> Iterator[hl.Clips]:
        yield from next(self._epochs)


def fit_module(
    module: L.LightningModule, epochs: list[Collection[hl.Clips]], callback: L.Callback, device: str
) -> None:
    """Train `module` for one epoch per element of `epochs`, without logging or checkpoints."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    trainer = L.Trainer(
        accelerator=device,
        devices=1,
        max_epochs=len(epochs),
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, PerEpochLoader(epochs))


class BaselineComparison(EpochTimer):
    """Callback that times each epoch of its trainer, and then one epoch of `BaselineModule`.

    Args:
        case: Fields of the `BenchmarkCase`.
        output_path: JSON file for the timings, if the trainer is that of the command line.
    """

    def __init__(self, case: dict[str, Any], output_path: str | None = None) -> None:
        super().__init__()
        self._case = BenchmarkCase(**case)
        self._output_path = output_path
        self._baseline = BaselineModule(self._case.build_model(), self._case.policy, self._case.workload.span)
        self._baseline_timer = EpochTimer()
        self.rounds = self._case.generate_rounds()

    def on_train_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        super().on_train_epoch_end()
        batches = self.rounds[trainer.current_epoch]
        if (
            self._output_path
        ):  # The command line's time includes loading and collation, so the baseline's must.
            batch_size = self._case.workload.batch_size
            batches = DataLoader(split_into_clips(batches), batch_size, shuffle=True, collate_fn=hl.collate)
        fit_module(self._baseline, [batches], self._baseline_timer, self._case.device)
        if self._output_path:
            Path(self._output_path).write_text(json.dumps(asdict(self.timings)))
        elif trainer.current_epoch == 0:
            assert_weights_close(self._case, module.model, self._baseline.model)

    @property
    def timings(self) -> Timings:
        return Timings(self.epoch_seconds, self._baseline_timer.epoch_seconds)


def time_module(case: BenchmarkCase) -> Timings:
    """Time `hl.HierLossModule` against `BaselineModule`."""
    comparison = BaselineComparison(asdict(case))
    module = hl.HierLossModule(**case.create_loop_arguments(case.build_model()))
    fit_module(module, comparison.rounds, comparison, case.device)
    return comparison.timings


def split_into_clips(batches: list[hl.Clips]) -> list[dict[str, Any]]:
    """Return a copy of every clip in `batches`, as a clip dict."""

    def get_clip(batch: hl.Clips, index: int) -> dict[str, Any]:
        return {
            "frames": batch.frames[index],
            "targets": {name: target[index] for name, target in batch.targets.items()},
            "labelled": {name: label_mask[index] for name, label_mask in (batch.labelled or {}).items()},
            "mask": None if batch.mask is None else batch.mask[index],
        }

    return [copy.deepcopy(get_clip(batch, index)) for batch in batches for index in range(len(batch))]


def build_case_data(case: dict[str, Any]) -> hl.ClipData:
    """Build the training data from the `BenchmarkCase` fields in `case`. Used as a Hydra `_target_`."""
    benchmark_case = BenchmarkCase(**case)
    levels = {
        "frame": {"loss": "mse_loss", "span": benchmark_case.workload.span},
        "clip": {"loss": "mse_loss", "aggregate": "sum"},
    }
    return hl.ClipData(split_into_clips(benchmark_case.generate_rounds()[0]), levels=levels)


def build_case_model(case: dict[str, Any]) -> nn.Module:
    """Build the model from the `BenchmarkCase` fields in `case`. Used as a Hydra `_target_`."""
    return BenchmarkCase(**case).build_model()


def time_command(case: BenchmarkCase) -> Timings:
    """Time `hierloss-train` against `BaselineModule`, which has no logger, progress bar or checkpoints."""

    def create_config(target: Callable, **arguments: str) -> dict[str, Any]:
        return {"_target_": f"{__name__}.{target.__name__}", "case": asdict(case), **arguments}

    with tempfile.TemporaryDirectory() as directory:
        timings_path = Path(directory, "timings.json")
        configs = {
            "data": create_config(build_case_data),
            "model": create_config(build_case_model),
            "callbacks": {"comparison": create_config(BaselineComparison, output_path=str(timings_path))},
        }
        for group, config in configs.items():
            Path(directory, group).mkdir()
            Path(directory, group, "benchmark.yaml").write_text(json.dumps(config))
        run_training(
            "--config-dir",
            directory,
            *(f"{group}=benchmark" for group in configs),
            f"policy={case.policy}",
            f"compile={case.compile}",
            "plots=false",
            "optimizer.lr=1e-4",
            f"loader.batch_size={case.workload.batch_size}",
            f"trainer.max_epochs={case.round_count + 1}",
            f"trainer.accelerator={case.device}",
            f"hydra.run.dir={Path(directory, 'run')}",
            cwd=REPOSITORY_ROOT,
        )
        return Timings(**json.loads(timings_path.read_text()))
