"""Checkpoint files: checksum verification, restricted unpickling and atomic writes."""

import io
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import Strategy
from torch.nn.parameter import is_lazy

from hierloss.engine.state import FORMAT_VERSION
from hierloss.errors import InputError
from hierloss.system.files import write_atomically

type CheckpointSource = str | Path | IO[bytes]

_ZIP_SIGNATURE = b"PK\x03\x04"
_ZIP_DIRECTORY_ATTRIBUTE = 0x10


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Verify the hierloss checkpoint at `path` and load it onto the CPU with `weights_only=True`.

    Raises:
        InputError: The file is missing, truncated, corrupt, not from hierloss, or in an unsupported format.
    """
    try:
        with open_checkpoint(path) as file:
            checkpoint = load_verified(file, str(path))
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise InputError(f"There is no checkpoint at {path}.") from error
    validate_format(checkpoint, str(path))
    return checkpoint


@contextmanager
def open_checkpoint(source: CheckpointSource) -> Iterator[IO[bytes]]:
    """Yield a seekable binary file for a local path, an fsspec URL or a file object, which is left open."""
    if not isinstance(source, str | Path):
        yield source
    elif _is_url(source):  # One download serves both verification and loading.
        yield io.BytesIO(get_filesystem(source).cat_file(source))
    else:
        try:
            file = Path(source).expanduser().open("rb")
        except PermissionError as error:
            raise InputError(f"Could not read {source}: {error.strerror}.") from error
        with file:
            yield file


def load_verified(file: IO[bytes], name: str, weights_only: bool | None = None) -> dict[str, Any]:
    """Verify the checksums of `file`, load it onto the CPU and restore its position.

    Args:
        file: The open checkpoint.
        name: The name of the checkpoint in error messages.
        weights_only: Arbitrary objects are unpickled only if this is `False`.
    """
    offset = file.tell()
    _verify_checksums(file, name)
    file.seek(offset)
    try:
        checkpoint = torch.load(file, map_location="cpu", weights_only=weights_only is not False)
    except pickle.UnpicklingError as error:
        raise InputError(f"{name} is not a hierloss checkpoint: it is not plain data and tensors.") from error
    except (RuntimeError, ValueError, OSError) as error:  # torch's zip reader validates additional fields.
        raise InputError(f"{name} is truncated or corrupt, or is not a checkpoint.") from error
    file.seek(offset)
    return checkpoint


def _verify_checksums(file: IO[bytes], name: str) -> None:
    """Raise `InputError` unless `file` matches the CRC-32 values that `torch.save` wrote.

    `torch.load` does not read them.
    """
    try:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            has_checksums = any(entry.CRC for entry in entries)  # False after `set_crc32_options(False)`.
            has_mismatch = has_checksums and archive.testzip() is not None
    except Exception as error:  # The exception type depends on which header is corrupt.
        raise InputError(f"{name} is truncated or corrupt, or is not a checkpoint.") from error
    # No checksum covers the directory attribute, and torch skips the data of an entry that has it.
    if has_mismatch or any(entry.external_attr & _ZIP_DIRECTORY_ATTRIBUTE for entry in entries):
        raise InputError(f"{name} is corrupt: its bytes have changed since it was written.")


def install_verified_loading(trainer: pl.Trainer) -> None:
    """Make `trainer` verify every checkpoint that it loads, with any `CheckpointIO` plugin."""
    strategy = trainer.strategy
    strategy.load_checkpoint = partial(_load_for_strategy, strategy)  # type: ignore[method-assign]


def _load_for_strategy(
    strategy: Strategy, checkpoint_path: str | Path, weights_only: bool | None = None
) -> dict[str, Any]:
    plugin: Any = strategy.checkpoint_io
    if isinstance(plugin, AsyncCheckpointIO):
        plugin = plugin.checkpoint_io
    if type(plugin).load_checkpoint is TorchCheckpointIO.load_checkpoint:
        with open_checkpoint(checkpoint_path) as file:
            return load_verified(file, str(checkpoint_path), weights_only)
    # A plugin with a custom reader may use another storage or file format, which has no zip checksums.
    if _is_zip_archive(checkpoint_path):
        with open_checkpoint(checkpoint_path) as file:
            _verify_checksums(file, str(checkpoint_path))
    return type(strategy).load_checkpoint(strategy, checkpoint_path, weights_only=weights_only is not False)


def _is_zip_archive(path: str | Path) -> bool:
    try:
        return get_filesystem(path).head(str(path), len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
    except (OSError, ValueError, ImportError):  # Only the plugin can resolve this path.
        return False


def _is_url(path: str | Path) -> bool:
    return "://" in str(path)


def validate_format(checkpoint: object, name: str) -> None:
    """Raise `InputError` unless `checkpoint` has a `hierloss` entry in the supported format."""
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("hierloss"), dict):
        raise InputError(f"{name} is not a hierloss checkpoint: it has no 'hierloss' entry.")
    if (version := checkpoint["hierloss"].get("format")) != FORMAT_VERSION:
        raise InputError(
            f"{name} has checkpoint format {version!r}; this hierloss reads format {FORMAT_VERSION}."
        )


def find_non_finite_keys(state_dict: Mapping[str, object]) -> set[str]:
    """Return the keys of the tensors in `state_dict` that contain NaN or infinity."""
    return {
        key
        for key, value in state_dict.items()
        if isinstance(value, torch.Tensor)
        and not (is_lazy(value) or value.is_meta or value.layout != torch.strided)
        and not value.isfinite().all()
    }


class AtomicCheckpointIO(TorchCheckpointIO):
    """Plugin that replaces a local checkpoint atomically, and only if `weights_only=True` can load it."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if _is_url(path):  # Another callback writes to a remote file system.
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with write_atomically(Path(path)) as temporary_path:
            with temporary_path.open("wb") as file:
                try:
                    torch.save(checkpoint, file)
                except RuntimeError as error:  # Closing the archive also fails, which masks the OSError.
                    raise error.__context__ if isinstance(error.__context__, OSError) else error from None
            if unsafe_globals := torch.serialization.get_unsafe_globals_in_checkpoint(temporary_path):
                raise InputError(
                    f"The checkpoint contains {', '.join(sorted(unsafe_globals))}, which weights_only=True "
                    "cannot load. Restrict every state_dict to tensors, numbers, strings, lists and dicts."
                )
