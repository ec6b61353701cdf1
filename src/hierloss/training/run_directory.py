"""The run directory: the files that a run writes, overwrite protection and locking."""

import errno
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from enum import StrEnum
from pathlib import Path

import yaml
from filelock import FileLock, SoftFileLease, Timeout

from hierloss.errors import HierLossError, InputError
from hierloss.system.files import write_atomically, write_text_atomically


class RunFile(StrEnum):
    """The path or glob pattern of every output of a run or a sweep, relative to its directory.

    Writers use these paths and `check_no_results` iterates over the members, so a new member is
    protected without further changes.
    """

    CONFIG = "config.yaml"
    OVERRIDES = "overrides.json"
    METRICS = "metrics.json"
    SUMMARY = "summary.csv"
    SPLITS = "splits.csv"
    CALIBRATION = "calibration.json"
    DETECTOR = "detector.json"
    CONSTANTS = "constants.pt"
    CHECKPOINTS = "checkpoints/*.ckpt"
    PLOTS = "plots/*.png"
    LOGS = "logs/*/*"
    SWEEP_CONFIG = "multirun.yaml"
    SEARCH_RESULTS = "optimization_results.yaml"

    def get_directory(self, run_directory: Path) -> Path:
        """Return the directory under `run_directory` that contains this output."""
        return (run_directory / self).parent


#: The outputs that exist before the first checkpoint, by the config file that identifies their writer.
_STARTUP_FILES = {
    RunFile.CONFIG: (RunFile.CONFIG, RunFile.OVERRIDES, RunFile.LOGS),
    RunFile.SWEEP_CONFIG: (RunFile.SWEEP_CONFIG, RunFile.SEARCH_RESULTS),
}
_LOCK_TIMEOUT_SECONDS = 8  # The loader workers of a killed run hold the lock for up to 5 seconds.
_LEASE_SECONDS = 20
_FLOCK_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def get_fold_directory(run_directory: Path, fold_index: int) -> Path:
    return run_directory / f"fold_{fold_index:02d}"


def create_directory(directory: Path) -> None:
    """Create `directory`, and raise `HierLossError` unless it is writable."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if not os.access(directory, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        raise HierLossError(
            f"Could not write to {directory}: {error.strerror}. Choose another directory."
        ) from error


def check_no_results(directory: Path) -> None:
    """Raise `InputError` if `directory` or a fold directory in it has a file that matches a `RunFile`.

    The startup files of a run or a sweep that failed before its first checkpoint are exempt.
    """
    exempt_files = {
        run_file
        for config_file, run_files in _STARTUP_FILES.items()
        if _is_generated_config(directory / config_file)
        for run_file in run_files
    }
    patterns = [
        prefix + run_file
        for prefix in ("", "fold_[0-9][0-9]*/")
        for run_file in RunFile
        if run_file not in exempt_files
    ]
    for pattern in [*patterns, f"*/{RunFile.CHECKPOINTS}"]:
        if (path := next(directory.glob(pattern), None)) is not None:
            raise InputError(
                f"{directory} already holds results or other files that a run would overwrite, such as "
                f"{path.relative_to(directory)}. Choose another directory, or continue a run with "
                "resume=RUN_DIR."
            )


def _is_generated_config(path: Path) -> bool:
    """Return whether a run or a sweep wrote `path`. A user's copy of a run's config has no overrides file."""
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError):
        return False
    if not (isinstance(config, dict) and {"import_paths", "trainer", "data"} <= config.keys()):
        return False
    return (
        "hydra" in config
        if path.name == RunFile.SWEEP_CONFIG
        else path.with_name(RunFile.OVERRIDES).is_file()
    )


@contextmanager
def lock_directory(directory: Path, *, is_new: bool) -> Iterator[None]:
    """Lock `directory` against other runs. With `is_new`, first check that no file would be overwritten."""
    if is_new:
        check_no_results(directory)
    try:
        lock = _acquire_lock(directory, timeout=0 if is_new else _LOCK_TIMEOUT_SECONDS)
    except Timeout:
        raise InputError(f"Another run is still using {directory}.") from None
    except OSError as error:
        raise HierLossError(f"Could not write to {directory}: {error.strerror}.") from error
    with lock:
        yield


def _acquire_lock(directory: Path, timeout: float) -> AbstractContextManager:
    try:
        return FileLock(directory / ".lock", fallback_to_soft=False).acquire(timeout=timeout)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
            raise
    # A lease expires, whereas a plain lock file would persist after a run is killed on another machine.
    lease = SoftFileLease(directory / ".lease", lease_duration=_LEASE_SECONDS)
    return lease.acquire(timeout=1.5 * _LEASE_SECONDS)


def can_resume(directory: Path) -> bool:
    """Return whether `directory` has a `last.ckpt`. Raise `InputError` if a restart would discard results."""
    last_path = RunFile.CHECKPOINTS.get_directory(directory) / "last.ckpt"
    best_path = last_path.with_name("best.ckpt")
    if not last_path.exists() and (directory / RunFile.METRICS).exists():
        raise InputError(f"There is no checkpoint at {last_path}. To resume from best.ckpt, copy it there.")
    if not last_path.exists() and best_path.exists():  # The run was killed between the two writes.
        with write_atomically(last_path) as temporary_path:
            shutil.copyfile(best_path, temporary_path)
    return last_path.exists()


def remove_if_empty(directory: Path) -> None:
    """Remove the empty directory that Hydra creates for a rejected job, a resume or a non-zero rank."""
    with suppress(OSError):
        directory.rmdir()


def write_overrides(directory: Path, overrides: Sequence[str]) -> None:
    write_text_atomically(directory / RunFile.OVERRIDES, json.dumps(list(overrides)) + "\n")


def write_metrics(directory: Path, metrics: Mapping[str, float]) -> None:
    """Write `metrics` as JSON, with null for each non-finite value."""
    values = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
    write_text_atomically(directory / RunFile.METRICS, json.dumps(values, indent=2) + "\n")


def read_metrics(directory: Path) -> dict[str, float]:
    metrics = json.loads((directory / RunFile.METRICS).read_text(encoding="utf-8"))
    return {key: math.nan if value is None else value for key, value in metrics.items()}
