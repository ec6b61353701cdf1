"""Subprocess helpers for the benchmarks that run the hierloss command line."""

import json
import subprocess
import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]
DISABLE_REPORTS = ("plots=false", "baselines=false")


def run_python(*arguments: str, cwd: Path | None = None) -> str:
    """Run Python with `arguments` in `cwd` and return its stdout. On failure, exit with its output."""
    result = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    return result.stdout


def run_training(*arguments: str, cwd: Path | None = None) -> None:
    """Run `hierloss-train` with `arguments` in `cwd`."""
    run_python("-m", "hierloss.cli.train", *arguments, cwd=cwd)


def read_metric(run_directory: Path, name: str) -> float:
    """Return the metric `name` from `metrics.json` in `run_directory`."""
    return json.loads((run_directory / "metrics.json").read_text())[name]
