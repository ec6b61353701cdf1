"""Discovery of table files in directories and archives, decompression, and dispatch by file format."""

from __future__ import annotations

import fnmatch
import glob
import gzip
import io
import zipfile
import zlib
from pathlib import Path

import numpy as np
import polars as pl

from hierloss.data.table.delimited import Format, SchemaHints, Sheet, read_delimited
from hierloss.data.table.workbook import read_workbook
from hierloss.errors import InputError

_UNCOMPRESSED_SUFFIXES = {".csv", ".tsv", ".txt", ".data", ".parquet"}
_MIN_SIZE_LIMIT_BYTES = 2**28
_MAX_COMPRESSION_RATIO = 50
_READ_ERRORS = (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile, pl.exceptions.PolarsError)


def find_tables(pattern: str) -> list[Path]:
    """Return the tables that match ``pattern``. Archive members and sheets are paths: ``book.xlsx/Days``."""
    path = Path(pattern).expanduser()
    container, member = _split_container_path(path)
    if container.is_file():
        tables = _list_archive_tables(container, member) if _is_archive(container) else [path]
    else:
        if path.is_dir():
            files = [file for file in path.iterdir() if _is_table(file) or _is_archive(file)]
        elif path.parent.is_dir():  # The directory name may contain glob characters.
            files = list(path.parent.glob(path.name))
        else:
            files = [Path(file) for file in glob.glob(str(path))]
        tables = _expand_archives(sorted(file for file in files if file.is_file()))
    if not tables:
        raise InputError(f"No table was found at {pattern}.")
    return tables


def get_table_name(file: Path) -> str:
    """Return the name of ``file`` without suffixes: ``hours`` for ``hours.csv`` and ``hours.csv.gz``."""
    return _strip_gzip_suffix(file).stem


def read_table(file: Path, file_format: Format, hints: SchemaHints) -> Sheet:
    """Read a path returned by `find_tables`. The file type is determined by its magic number."""
    container, member = _split_container_path(file)
    sheet_name = "" if _is_archive(container) else member
    try:
        content = _read_bytes(file)
        if content.startswith(b"PK\x03\x04"):
            entries = zipfile.ZipFile(io.BytesIO(content)).infolist()
            _check_size(container, sum(entry.file_size for entry in entries))
            return read_workbook(file, content, sheet_name, file_format, hints)
        if sheet_name:
            raise InputError(f"No table was found at {file}.")
        if not content.startswith(b"PAR1"):
            return read_delimited(file, content, file_format, hints)
        frame = pl.read_parquet(content)
    except _READ_ERRORS as error:
        raise InputError(f"{file} cannot be read: {error}. Save it as CSV.") from None
    return wrap_frame(str(file), frame)


def wrap_frame(title: str, frame: pl.DataFrame) -> Sheet:
    """Return a ``frame`` whose columns already have types as a `Sheet`. ``title`` names it in messages."""
    if frame.is_empty():
        raise InputError(f"{title} has no rows.")
    return Sheet(frame, np.arange(1, frame.height + 1))


def _read_bytes(file: Path) -> bytes:
    """Return the decompressed content of ``file``, which may be a member of an archive."""
    container, member = _split_container_path(file)
    if _is_archive(container):
        with zipfile.ZipFile(container) as archive, archive.open(member) as stream:
            content = stream.read(archive.getinfo(member).file_size)
    else:
        content = container.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(_get_size_limit(container) + 1)
        _check_size(container, len(content))
    return content


def _split_container_path(path: Path) -> tuple[Path, str]:
    """Split ``path`` into a file on disk and the name of a member or sheet in it, which may be empty."""
    container = next((parent for parent in path.parents if parent.is_file()), None)
    return (container, path.relative_to(container).as_posix()) if container else (path, "")


def _strip_gzip_suffix(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() == ".gz" else file


def _is_archive(file: Path) -> bool:
    return file.suffix.lower() == ".zip" and not file.name.startswith(".")


def _is_table(file: Path) -> bool:
    """Return whether ``file`` has a table suffix and is not a hidden, lock, README or license file."""
    if file.name.startswith((".", "~$")) or file.name.lower() in ("readme.txt", "license.txt"):
        return False
    return _strip_gzip_suffix(file).suffix.lower() in {*_UNCOMPRESSED_SUFFIXES, ".xlsx"}


def _list_archive_tables(file: Path, pattern: str = "") -> list[Path]:
    """Return the tables in the archive ``file`` that match ``pattern``, which is a name, a glob or empty."""
    try:
        with zipfile.ZipFile(file) as archive:
            sizes = {member.filename: member.file_size for member in archive.infolist()}
    except _READ_ERRORS as error:
        raise InputError(f"{file} cannot be read: {error}.") from None
    tables = [name for name in sizes if _is_table(Path(name)) and name == Path(name.lstrip("/")).as_posix()]
    selected = [pattern] if pattern in sizes else sorted(fnmatch.filter(tables, pattern or "*"))
    _check_size(file, sum(sizes[name] for name in selected))
    return [file / name for name in selected]


def _expand_archives(files: list[Path]) -> list[Path]:
    """Return the tables in ``files``, except compressed ones that have an extracted copy there."""
    extracted = {
        (file.parent, file.stem): file for file in files if file.suffix.lower() in _UNCOMPRESSED_SUFFIXES
    }
    tables = []
    for file in files:
        for table in _list_archive_tables(file) if _is_archive(file) else [file]:
            copy = extracted.get((file.parent, get_table_name(table)))
            if copy is None or file.suffix.lower() in _UNCOMPRESSED_SUFFIXES:
                tables.append(table)
            elif not _have_equal_lines(table, copy):
                raise InputError(
                    f"{table} and {copy} have the same name but different contents, so they may be one table "
                    "or two. List the files to read in data.path."
                )
    return tables


def _have_equal_lines(first: Path, second: Path) -> bool:
    try:
        return _read_bytes(first).splitlines() == _read_bytes(second).splitlines()
    except _READ_ERRORS as error:
        raise InputError(f"{first} cannot be compared with {second}: {error}.") from None


def _get_size_limit(file: Path) -> int:
    return max(_MIN_SIZE_LIMIT_BYTES, _MAX_COMPRESSION_RATIO * file.stat().st_size)


def _check_size(file: Path, uncompressed_bytes: int) -> None:
    if uncompressed_bytes > _get_size_limit(file):
        raise InputError(
            f"{file} unpacks to more than the limit, which is {_MIN_SIZE_LIMIT_BYTES >> 20} MiB or "
            f"{_MAX_COMPRESSION_RATIO} times its own size, whichever is more. If you trust it, extract it or "
            "save it as CSV first."
        )
