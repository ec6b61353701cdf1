"""Base class of sources whose clips are files in a directory, with label tables that name those files."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np
import polars as pl

from hierloss.data.data_frames import Tables
from hierloss.data.labels import AggregateLabelConfig, Label
from hierloss.data.options import format_items, normalize_unicode, to_name_list
from hierloss.data.source import LabelledSource
from hierloss.data.table.columns import FILE, Table
from hierloss.data.table.delimited import Format
from hierloss.data.table.joins import FRAME, scatter_labels
from hierloss.errors import InputError
from hierloss.system.spreadsheet import unescape_formula

_FILENAME_COLUMNS = (FILE, "filename", "file_name", "fname", "path")
_NO_MATCH = -1
_AMBIGUOUS_MATCH = -2


class DirectorySource(LabelledSource):
    """An abstract source that joins label tables to `files` by name.

    Attributes:
        filenames: Each file's path relative to `root`.
        keys: `filenames` without suffixes, unless that would give two files the same key.
    """

    def __init__(
        self, root: Path, files: list[Path], table_format: Format, target_path: Tables | None
    ) -> None:
        self.files = files
        self.table_format = table_format
        self.target_path = target_path
        self.filenames = [file.relative_to(root).as_posix() for file in files]
        stems = [
            filename if file.is_dir() else _remove_suffix(filename)
            for file, filename in zip(files, self.filenames, strict=True)
        ]
        self.keys = stems if len(set(stems)) == len(stems) else self.filenames

    def open_table(
        self,
        path: object,
        columns: list[str],
        option: str,
        key_column: str | None = None,
        *,
        keep_bare_names: bool = True,
        text_columns: tuple[str, ...] = (),
    ) -> tuple[Table, str]:
        """Read the table at `path`, which must have `columns`. Return it and its column of file names.

        With `keep_bare_names`, trailing rows that contain only a file name are data, and not footnotes.
        The cells of `text_columns` are not parsed as numbers.
        """
        table = Table(
            path,
            self.table_format,
            expected=columns,
            text=[*([key_column] if key_column else _FILENAME_COLUMNS), *text_columns],
            is_key=self._is_filename if keep_bare_names else None,
            option=option.replace(".key", ".path"),
        )
        if key_column:
            return table, key_column
        for name, column in itertools.product(_FILENAME_COLUMNS, table.columns):
            if column.strip().casefold() == name:
                return table, column
        raise InputError(
            f"{table.title} has no column {FILE!r} or 'filename', which {option} needs for the file names. "
            f"Its columns are {format_items(table.columns)}."
        )

    def match_files(self, table: Table, key_column: str, option: str, *, strict: bool = True) -> np.ndarray:
        """Return the file index for each row of `table`. Unless `strict`, an unmatched row gives -1."""
        filenames, codes = table.get_categories(key_column, key=True)
        file_indices = np.array([*map(self._find_file, filenames), _NO_MATCH])[codes]
        table.check_rows(
            key_column,
            file_indices == _AMBIGUOUS_MATCH,
            "may be any of several files",
            "Include the directory and the suffix.",
        )
        if strict:
            advice = f"File names look like {format_items(self.filenames[:2])}. Correct the row"
            if option.startswith(("data.coarse", "totals")):
                advice += f", or set {option}.unmatched=ignore"
            table.check_rows(key_column, file_indices == _NO_MATCH, "matches no clip", f"{advice}.")
        return file_indices

    def read_file_label_table(
        self, level: AggregateLabelConfig, option: str, *, keep_bare_names: bool = True
    ) -> tuple[Label, np.ndarray]:
        """Return one label per file from the table at `level.path`, and a mask of the files that it lists."""
        key_columns = to_name_list(level.key)
        if level.span != "clip" or len(key_columns) > 1 or isinstance(level.key, dict):
            raise InputError(
                f"{option}.path gives each file one label, so it needs span=clip and one key column; "
                f"got span={level.span!r} and key={level.key!r}."
            )
        table, key_column = self.open_table(
            level.path,
            to_name_list(level.column),
            f"{option}.key",
            *key_columns,
            keep_bare_names=keep_bare_names,
        )
        file_indices = self.match_files(table, key_column, option, strict=level.unmatched == "error")
        is_matched = file_indices >= 0
        is_duplicate = is_matched & ~pl.Series(file_indices).is_first_distinct().to_numpy()
        table.check_rows(key_column, is_duplicate, "repeats an earlier row's key", "A file has one label.")
        label = table.read_label(to_name_list(level.column))
        values = np.full((len(self.files), len(label.columns)), np.nan)
        values[file_indices[is_matched]] = label.values[is_matched]
        return replace(label, values=values), np.isin(np.arange(len(self.files)), file_indices)

    def read_frame_label_table(
        self, columns: list[str], file_indices: np.ndarray, frame_numbers: np.ndarray
    ) -> Label:
        """Return the labels in `target_path` for each pair of `file_indices` and `frame_numbers`."""
        table, key_column = self.open_table(self.target_path, [*columns, FRAME], "data.target_path")
        label_keys = pl.DataFrame(
            {
                "file": self.match_files(table, key_column, "data.target_path"),
                "number": table.get_numbers(FRAME, key=True),
            }
        )
        self._check_frame_numbers(table, label_keys)
        frame_keys = pl.DataFrame({"file": file_indices, "number": frame_numbers.astype(float)})
        matches = label_keys.with_row_index("row").join(
            frame_keys.with_row_index("frame"), ["file", "number"]
        )
        return scatter_labels(table, FRAME, columns, matches, len(frame_keys))

    def _check_frame_numbers(self, table: Table, label_keys: pl.DataFrame) -> None:
        """Raise `InputError` if a row of `label_keys` (columns `file` and `number`) is ambiguous."""

    def _get_paths(self, file_index: int) -> list[Path]:
        """Return the paths by which a table may refer to a file."""
        return [self.files[file_index]]

    def _find_file(self, name: str) -> int:
        """Return the index of the file called `name`, `_NO_MATCH` or `_AMBIGUOUS_MATCH`."""
        for spelling in (name, unescape_formula(name)):
            normalized = normalize_unicode(spelling).replace("\\", "/").removeprefix("./").strip("/")
            for key in (normalized, normalized.casefold()):
                if key in self._index_by_name:
                    return self._index_by_name[key]
        return _NO_MATCH

    def _is_filename(self, cell: str) -> bool:
        """Return whether a row that contains only `cell` names a file, which may be missing."""
        return self._find_file(cell) != _NO_MATCH or PurePosixPath(cell).suffix.lower() in self._suffixes

    @cached_property
    def _suffixes(self) -> set[str]:
        return {file.suffix.lower() for file in self.files} - {""}

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        """Map each name of a file to its index. Exact case beats folded case, and keys beat path tails."""
        path_tails = [
            [tail for path in self._get_paths(index) for tail in _iterate_path_tails(path.absolute())]
            for index in range(len(self.files))
        ]
        exact_names = [[filename, key] for filename, key in zip(self.filenames, self.keys, strict=True)]
        index_by_name: dict[str, int] = {}
        for fold_case, names_by_file in itertools.product((True, False), (path_tails, exact_names)):
            matches: dict[str, int] = {}
            for index, file_names in enumerate(names_by_file):
                for name in map(normalize_unicode, file_names):
                    key = name.casefold() if fold_case else name
                    matches[key] = index if matches.get(key, index) == index else _AMBIGUOUS_MATCH
            index_by_name |= matches
        return index_by_name


def _remove_suffix(name: str) -> str:
    return name.removesuffix(PurePosixPath(name).suffix)


def _iterate_path_tails(path: Path) -> Iterator[str]:
    """Yield each trailing part of `path`, with and without the suffix."""
    parts = path.as_posix().strip("/").split("/")
    for start in range(len(parts)):
        tail = "/".join(parts[start:])
        yield tail
        yield _remove_suffix(tail)
