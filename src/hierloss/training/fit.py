"""The work of each rank: fit, test the best checkpoint and write the report, once or for each fold."""

import errno
import logging
import math
import random
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import lightning.pytorch as pl
import numpy as np
import torch

from hierloss.core.level import Level
from hierloss.data import ClipData, ClipLoader, label_kinds
from hierloss.errors import HierLossError, InputError
from hierloss.lightning import HierLossModule
from hierloss.results.evaluation import drop_undefined_scores
from hierloss.results.table_export import write_csv
from hierloss.training.argument_checks import IMPLIED_TARGETS, check_argument_types
from hierloss.training.config import Config
from hierloss.training.defaults import EarlyValidation, log_training_settings, resolve_training_defaults
from hierloss.training.factories import build_data, build_model, build_module, has_plateau_scheduler
from hierloss.training.instantiation import add_import_paths, create_factory
from hierloss.training.job import Job, JobResult
from hierloss.training.launch_environment import detect_launch_environment
from hierloss.training.levels import build_levels
from hierloss.training.metrics import summarize_runs
from hierloss.training.policy_selection import select_policy
from hierloss.training.progress import configure_logging
from hierloss.training.report import check_stored_validation, write_report
from hierloss.training.run_directory import RunFile, can_resume, get_fold_directory, write_metrics
from hierloss.training.run_record import RunRecord, read_run_checkpoint
from hierloss.training.trainer import broadcast_from_global_zero, build_trainer

logger = logging.getLogger(__name__)


class _Loaders(NamedTuple):
    train: ClipLoader
    val: ClipLoader | None
    test: ClipLoader | None


def fit_job(job: Job) -> JobResult:
    """Train and score `job` on this rank."""
    with configure_logging(), _translate_library_errors():
        add_import_paths(job.config)
        # Each rank that torchrun starts has composed its own config. One with Python objects is not sent.
        shared_config = job.config if job.data is None else None
        shared_config, run_directory = broadcast_from_global_zero(
            job.config, (shared_config, job.run_directory)
        )
        config = shared_config or job.config
        check_argument_types(config)
        _seed_generators(config["seed"])
        data = build_data(
            config,
            job.data,
            needs_validation=bool(job.search_direction or config["monitor"] or _counts_validations(config)),
            resumed=_read_data_state(run_directory),
        )
        monitor, mode = _resolve_monitor(config, data)
        if job.search_direction and not job.search_direction.startswith(mode):
            raise InputError(f"The best {monitor} is its {mode}: set hydra.sweeper.direction={mode}imize.")
        if data.folds > 1 and config["fold"] is None:
            fold_metrics = _cross_validate(config, run_directory, data)
        else:
            fold_data = _select_fold(data, config["fold"])
            fold_metrics = [_fit_run({run_directory: config}, fold_data, is_first_fold=True)]
    summaries = summarize_runs(fold_metrics)
    missing_score = None if data.val is None else math.nan
    return JobResult(fold_metrics, summaries[monitor].mean if monitor in summaries else missing_score)


@contextmanager
def _translate_library_errors() -> Iterator[None]:
    """Convert a logger's error for a full disk, and a scheduler's late error for invalid settings."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise HierLossError(f"Could not write: {error.strerror}. Saved checkpoints are intact.") from error
    except (ArithmeticError, TypeError, ValueError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") != "torch.optim.lr_scheduler":
            raise
        raise InputError(f"The scheduler, which steps once per batch, failed: {error}") from error


def _read_data_state(run_directory: Path) -> dict[str, Any] | None:
    """Return the data's fitted state from a checkpoint of the run or of its first fold, if there is one."""
    patterns = ["checkpoints/last.ckpt", "checkpoints/best.ckpt", "fold_*/checkpoints/last.ckpt"]
    paths = [path for pattern in patterns for path in sorted(run_directory.glob(pattern))]
    return read_run_checkpoint(paths[0])["run"]["data"]["state"] if paths else None


def _cross_validate(config: Config, run_directory: Path, data: ClipData) -> list[dict[str, float]]:
    fold_metrics = []
    for index in range(data.folds):
        logger.info("Fold %d of %d", index + 1, data.folds)
        configs = {run_directory: config, get_fold_directory(run_directory, index): config | {"fold": index}}
        fold_metrics.append(_fit_run(configs, data.fold(index), is_first_fold=index == 0))
    if detect_launch_environment().is_global_zero:
        summaries = summarize_runs(fold_metrics)
        means = {key: summary.mean for key, summary in summaries.items()}
        deviations = {key: summary.std for key, summary in summaries.items()}
        rows = [*enumerate(fold_metrics), ("mean", means), ("std", deviations)]
        write_csv(run_directory / RunFile.SUMMARY, [{"fold": name, **values} for name, values in rows])
        write_metrics(run_directory, means)
    return fold_metrics


def _select_fold(data: ClipData, index: Any) -> ClipData:
    if index is None:
        return data
    if type(index) is not int or not 0 <= index < data.folds:
        raise InputError(f"fold must be null or from 0 to {data.folds - 1}, got {index!r}")
    return data.fold(index) if data.folds > 1 else data


def _fit_run(
    configs_by_directory: dict[Path, Config], data: ClipData, *, is_first_fold: bool
) -> dict[str, float]:
    """Train one model in the last directory of `configs_by_directory`, and return its metrics."""
    record = RunRecord(data, configs_by_directory)
    run_directory = record.run_directory
    config = resolve_training_defaults(record.config, data)
    seed = config["seed"] + (config["fold"] or 0)
    monitor, mode = _resolve_monitor(config, data)
    create_checkpoints = create_factory(
        "checkpoint", {"_target_": IMPLIED_TARGETS["checkpoint"], **config["checkpoint"]}
    )
    checkpoints = create_checkpoints(
        RunFile.CHECKPOINTS.get_directory(run_directory), monitor=monitor, mode=mode
    )
    callbacks: list[pl.Callback] = [record, checkpoints]
    if _has_default_validation(record.config) and data.val is not None:
        callbacks.append(EarlyValidation(config["trainer"]["check_val_every_n_epoch"]))
    trainer = build_trainer(config, run_directory, callbacks, monitor=monitor, mode=mode)
    device = trainer.strategy.root_device
    loaders = _build_loaders(config, data, seed, pin_memory=device.type == "cuda")

    _seed_generators(seed)
    data_state = data.state_dict()
    model = build_model(config, data.frame_shape, data.outputs, data_state)
    total_batches = _count_total_batches(trainer, loaders.train)
    module = build_module(
        config, model, data.levels(), data_state, total_batches=total_batches, monitor=monitor, mode=mode
    )
    levels = [level for level in module.levels if isinstance(level, Level)]
    config["policy"] = select_policy(config, levels)
    record.config["policy"] = config["policy"]
    _check_training_is_possible(config, trainer, module, loaders)
    _seed_generators(seed, trainer.global_rank + 1)  # Ranks share initial weights, but not dropout masks.

    last_path = Path(checkpoints.last_model_path)
    best_path = Path(checkpoints.best_model_path)
    if is_resumed := trainer.strategy.broadcast(trainer.is_global_zero and can_resume(run_directory)):
        for path in filter(Path.exists, (last_path, best_path)):
            record.check_checkpoint(path, module, trainer.max_epochs)
        check_stored_validation(run_directory, config, data)
    if is_first_fold:
        log_training_settings(config, len(loaders.train), levels)
    try:
        trainer.fit(
            module, loaders.train, loaders.val, ckpt_path=last_path if is_resumed else None, weights_only=True
        )
    finally:
        record.write_split(trainer)

    selected_path = best_path if best_path.exists() else last_path
    checkpoint = read_run_checkpoint(selected_path)
    trainer.strategy.load_model_state_dict(checkpoint)
    metrics = _score_module(trainer, module, loaders)
    if trainer.is_global_zero:
        write_metrics(run_directory, metrics)
        metrics |= write_report(
            run_directory,
            config,
            data,
            selected_path.stem,
            record.history,
            checkpoint["epoch"],
            device=device,
            is_first_fold=is_first_fold,
        )
        write_metrics(run_directory, metrics)
    return metrics


def _score_module(trainer: pl.Trainer, module: HierLossModule, loaders: _Loaders) -> dict[str, float]:
    """Return the test and validation metrics, without those that are undefined on their clips."""
    metrics: dict[str, float] = {}
    for evaluate, loader in ((trainer.test, loaders.test), (trainer.validate, loaders.val)):
        if loader is not None:
            for values in evaluate(module, loader, verbose=False):
                metrics |= values
    return drop_undefined_scores(metrics)


def _counts_validations(config: Config) -> bool:
    return "early_stopping" in (config["callbacks"] or {}) or has_plateau_scheduler(config)


def _has_default_validation(config: Config) -> bool:
    """Return whether `config` sets no validation interval, and nothing counts the validations."""
    intervals = [config["trainer"].get(key) for key in ("check_val_every_n_epoch", "val_check_interval")]
    return intervals == [None, None] and not _counts_validations(config)


def _check_training_is_possible(
    config: Config, trainer: pl.Trainer, module: HierLossModule, loaders: _Loaders
) -> None:
    """Raise `InputError` if the run would take no step, or depends on a validation that never runs."""
    if all(level.weight == 0 for level in module.levels):
        raise InputError("Every level has weight 0, so nothing would be learned. Raise a levels.NAME.weight.")
    if not (batch_count := _count_epoch_batches(trainer, loaders.train)):
        limit = trainer.limit_train_batches
        raise InputError(
            f"trainer.limit_train_batches={limit} leaves none of the {len(loaders.train)} batches."
        )
    interval = trainer.val_check_interval
    if isinstance(interval, int) and interval > batch_count and trainer.check_val_every_n_epoch is not None:
        raise InputError(
            f"trainer.val_check_interval={interval} is more than an epoch's {batch_count} batches. "
            "To count across epochs, set trainer.check_val_every_n_epoch=null."
        )
    monitored_keys = [config["monitor"], *(callback.monitor for callback in trainer.early_stopping_callbacks)]
    validation_keys = [key for key in monitored_keys if key and key.startswith("val/")]
    if validation_keys and (loaders.val is None or not trainer.limit_val_batches):
        raise InputError(f"The run monitors {validation_keys[0]}, but has no validation clips.")


def _build_loaders(config: Config, data: ClipData, seed: int, *, pin_memory: bool) -> _Loaders:
    node = {"_target_": IMPLIED_TARGETS["loader"], "pin_memory": pin_memory, **config["loader"]}
    mix = node.pop("mix", None)
    create_loader = create_factory("loader", node, seed=seed)
    kinds = (
        None if mix is None else label_kinds(data.train, build_levels(config, data.levels(), temporal=False))
    )
    return _Loaders(
        create_loader(data.train, shuffle=True, mix=mix, kinds=kinds),
        None if data.val is None else create_loader(data.val),
        None if data.test is None else create_loader(data.test),
    )


def _resolve_monitor(config: Config, data: ClipData) -> tuple[str, str]:
    """Return the metric that selects the best checkpoint, and its mode, "min" or "max"."""
    monitor = config["monitor"] or data.monitor
    if not isinstance(monitor, str):
        raise InputError(f"monitor must name a validation metric, such as val/loss, got {monitor!r}")
    if config["mode"] is None and monitor != data.monitor and not monitor.endswith("/loss"):
        raise InputError(f"monitor={monitor} needs mode=min or mode=max.")
    return monitor, config["mode"] or (data.mode if monitor == data.monitor else "min")


def _count_epoch_batches(trainer: pl.Trainer, loader: ClipLoader) -> int:
    limit = trainer.limit_train_batches
    return min(len(loader), limit) if isinstance(limit, int) else int(len(loader) * limit)


def _count_total_batches(trainer: pl.Trainer, loader: ClipLoader) -> int | None:
    limits = (_count_epoch_batches(trainer, loader) * (trainer.max_epochs or -1), trainer.max_steps)
    return min((limit for limit in limits if limit > 0), default=None)


def _seed_generators(*entropy: int) -> None:
    # `seed_everything` sets an environment variable, from which Lightning would give all ranks one seed.
    seed = entropy[0] if len(entropy) == 1 else int(np.random.SeedSequence(entropy).generate_state(1)[0])
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
