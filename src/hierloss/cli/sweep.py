"""Prevent overwrites in a sweep's directory, and summarise its jobs when it ends."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from hierloss.cli.errors import exit_on_error
from hierloss.cli.printing import format_summary, print_table
from hierloss.errors import HierLossError
from hierloss.results.table_export import write_csv
from hierloss.training.launch_environment import detect_launch_environment
from hierloss.training.metrics import select_main_keys, summarize_runs
from hierloss.training.run_directory import RunFile, check_no_results, create_directory, read_metrics


class Sweep(Callback):
    """Hydra callback that checks the output directory when a run or a sweep starts.

    It exits on an error, which Hydra would reduce to a warning. Hydra does not call `on_multirun_end` after a
    failed job, so the command calls `write_pending_summary` instead.
    """

    pending_summary: tuple[Path, bool] | None = None

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        with exit_on_error():
            create_directory(Path(str(config.hydra.run.dir)))

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        if detect_launch_environment().is_global_zero:
            sweep_directory = Path(str(config.hydra.sweep.dir)).absolute()
            with exit_on_error():
                create_directory(sweep_directory)
                check_no_results(sweep_directory)
            is_search = not config.hydra.sweeper["_target_"].endswith("BasicSweeper")
            Sweep.pending_summary = sweep_directory, is_search

    @classmethod
    def write_pending_summary(cls) -> None:
        arguments = cls.pending_summary
        cls.pending_summary = None
        if arguments is not None:
            _write_summary(*arguments)


def _write_summary(sweep_directory: Path, is_search: bool) -> None:
    """Print and save one row for each combination of swept values, summarised over its seeds."""
    paths = sorted(sweep_directory.rglob(RunFile.OVERRIDES), key=lambda path: (len(str(path)), str(path)))
    jobs = {path.parent: _read_overrides(path) for path in paths}
    keys = dict.fromkeys(key for overrides in jobs.values() for key in overrides if key != "seed")
    swept_keys = [key for key in keys if len({overrides.get(key) for overrides in jobs.values()}) > 1]
    runs_by_values = defaultdict(list)
    for run_directory, overrides in jobs.items():
        if (run_directory / RunFile.METRICS).exists():
            runs_by_values[tuple(overrides.get(key, "") for key in swept_keys)].append(
                read_metrics(run_directory)
            )
        else:
            print(f"No result from {run_directory}", file=sys.stderr)
    if not runs_by_values:
        if (sweep_directory / RunFile.SEARCH_RESULTS).exists():
            raise HierLossError("Every trial diverged, so the search has no best trial.")
        return

    metric_keys = dict.fromkeys(key for runs in runs_by_values.values() for run in runs for key in run)
    printed_keys = select_main_keys(metric_keys)
    if is_search:  # Test metrics must not influence the choice of a trial.
        printed_keys = [*select_main_keys(key for key in metric_keys if key.startswith("val/")), "val/loss"]
    printed_rows = []
    csv_rows = []
    for values, runs in runs_by_values.items():
        summaries = summarize_runs(runs)
        cells = [format_summary(key, summaries[key]) if key in summaries else "" for key in printed_keys]
        printed_rows.append([*values, str(len(runs)), *cells])
        csv_row: dict[str, object] = {**dict(zip(swept_keys, values, strict=True)), "runs": len(runs)}
        for key, summary in summaries.items():
            csv_row |= {f"{key} mean": summary.mean, f"{key} std": summary.std}
        csv_rows.append(csv_row)
    write_csv(sweep_directory / RunFile.SUMMARY, csv_rows)
    print_table([*swept_keys, "runs", *printed_keys], printed_rows)
    print(f"Summary: {sweep_directory / RunFile.SUMMARY}")


def _read_overrides(path: Path) -> dict[str, str]:
    overrides = json.loads(path.read_text(encoding="utf-8"))
    return {key.lstrip("+"): value for key, _, value in (override.partition("=") for override in overrides)}
