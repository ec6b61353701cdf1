"""Verification that a resumed run has the split that its checkpoints were trained with."""

import hashlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import polars as pl

from hierloss.core.collation import collate
from hierloss.data import ClipData
from hierloss.data.base import ClipSet
from hierloss.data.clip_datasets import EnsembleClipDataset
from hierloss.errors import InputError
from hierloss.results.table_export import escape_table
from hierloss.training.run_directory import RunFile

_MAX_SAMPLED_CLIPS = 32  # per held-out split


def fingerprint_split(data: ClipData) -> dict[str, Any]:
    """Return a constant-size description of the split of `data`, to be stored in checkpoints.

    `digest` covers each clip's key, split and ensemble fold. An index does not identify a clip if the data
    set is reordered, so `checksums` covers the frames of a sample of held-out clips. It is None if the keys
    are the names of lazily read files, or if reading a clip is not deterministic.
    """
    digest = hashlib.sha256()
    if (table := data.split_table()) is not None:
        digest.update(table.write_csv().encode())
    if isinstance(data.val, EnsembleClipDataset):
        digest.update(np.c_[data.val.clips, data.val.members].astype("<i8").tobytes())
    checksums = None
    if (source_data := data.get_source_data()) is None or not source_data.source.lazy:
        first, second = (_compute_checksums(data.val) + _compute_checksums(data.test) for _ in range(2))
        checksums = first if first == second else None
    return {"digest": digest.hexdigest(), "checksums": checksums}


def check_fingerprint(actual: Mapping[str, Any], stored: Mapping[str, Any], checkpoint_path: Path) -> None:
    """Raise `InputError` unless two results of `fingerprint_split` describe the same split."""
    if actual["digest"] != stored["digest"]:
        _raise_split_changed(checkpoint_path, "its clips would be assigned to other splits or folds")
    if actual["checksums"] is None or stored["checksums"] is None:
        return
    same_length = len(actual["checksums"]) == len(stored["checksums"])
    if not (same_length and np.allclose(actual["checksums"], stored["checksums"], rtol=1e-4)):
        _raise_split_changed(checkpoint_path, "its validation or test clips have other frames")


def check_split_file(data: ClipData, run_directory: Path, checkpoint_path: Path) -> None:
    """Raise `InputError` if `run_directory` has a `splits.csv` that differs from the split of `data`."""
    stored_path = run_directory / RunFile.SPLITS
    if (table := data.split_table()) is None or not stored_path.is_file():
        return
    actual = pl.read_csv(escape_table(table).write_csv().encode(), infer_schema=False)
    if not actual.equals(pl.read_csv(stored_path, infer_schema=False)):
        _raise_split_changed(checkpoint_path, f"its split would differ from {stored_path}")


def check_validation_losses(
    losses: Mapping[str, float], stored: Mapping[str, float], checkpoint_path: Path, tolerance: float
) -> None:
    """Raise `InputError` unless a checkpoint's recomputed validation `losses` equal the `stored` ones."""
    for key, loss in losses.items():
        if key in stored and not math.isclose(loss, stored[key], rel_tol=tolerance, abs_tol=1e-6):
            _raise_split_changed(checkpoint_path, f"its {key} was {stored[key]:.6g} and is now {loss:.6g}")


def _compute_checksums(clips: ClipSet | None) -> list[float]:
    """Return the sum of absolute frame values for evenly spaced items of `clips`."""
    if clips is None:
        return []
    indices = np.linspace(0, len(clips) - 1, min(len(clips), _MAX_SAMPLED_CLIPS)).round().astype(int)
    checksums = []
    for index in indices.tolist():
        frames = collate([{"frames": clips[index]["frames"]}]).frames
        tensors = frames.values() if isinstance(frames, Mapping) else [frames]
        checksums.append(sum(float((tensor * 1.0).abs().double().nansum()) for tensor in tensors))
    return checksums


def _raise_split_changed(checkpoint_path: Path, reason: str) -> NoReturn:
    raise InputError(
        f"The data has changed since {checkpoint_path} was saved: {reason}. A run's split is fixed, because "
        "its scores would otherwise include training clips. Restore the data, or start a new run."
    )
