"""Tables of timed events in the DCASE format."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from hierloss.data.class_names import get_class_indices
from hierloss.data.directory_source import DirectorySource
from hierloss.data.options import normalize_unicode
from hierloss.system.spreadsheet import unescape_formula

COLUMNS = ["onset", "offset", "event_label"]
_MAX_OVERRUN_SECONDS = 0.25  # Annotations are rounded, so an event may end slightly after its file.


@dataclass(frozen=True)
class Events:
    """The annotated events of a source's files.

    Attributes:
        table: The columns `file` (an index), `onset`, `offset` and `event_label`.
        is_annotated: For each file, whether the table lists it. A listed file has exactly the listed events.
    """

    table: pl.DataFrame
    is_annotated: np.ndarray

    @staticmethod
    def read(source: DirectorySource, path: object, durations: np.ndarray) -> Events:
        """Read and validate the table at `path`. A row with only a file name marks a file without events.

        `durations` has the length of each file of `source` in seconds.
        """
        table, key_column = source.open_table(path, COLUMNS, "data.events", text_columns=("event_label",))
        file_indices = source.match_files(table, key_column, "data.events")
        onsets = table.get_numbers("onset")
        offsets = table.get_numbers("offset")
        class_names, class_codes = table.get_categories("event_label", key=True)
        is_event = ~np.isnan(onsets) | ~np.isnan(offsets) | (table.get_categories("event_label")[1] >= 0)
        empty_cells = {"onset": np.isnan(onsets), "offset": np.isnan(offsets), "event_label": class_codes < 0}
        for column, is_empty in empty_cells.items():
            table.check_rows(
                column, is_event & is_empty, "is empty", "An event needs onset, offset and event_label."
            )

        end_times = durations[file_indices]
        is_late = (onsets >= end_times) | (offsets > end_times + _MAX_OVERRUN_SECONDS)
        violations = {
            "starts before the file does": onsets < 0,
            "does not end after it starts": offsets <= onsets,
            f"goes past the file's end at {end_times[is_late.argmax()]:.3f} s": is_late,
        }
        for violation, is_invalid in violations.items():
            row = is_invalid.argmax()
            problem = f"has an event from {onsets[row]:g} to {offsets[row]:g}, which {violation}"
            table.check_rows(key_column, is_invalid, problem, "Times are in seconds.")

        labels = pl.Series(
            [normalize_unicode(unescape_formula(name)) for name in class_names], dtype=pl.String
        )
        events = pl.DataFrame(
            {
                "file": file_indices[is_event],
                "onset": onsets[is_event],
                "offset": np.minimum(offsets, end_times)[is_event],
                "event_label": labels.gather(class_codes[is_event]),
            }
        )
        return Events(events, np.isin(np.arange(len(durations)), file_indices))

    def get_class_names(self) -> list[str]:
        return self.table["event_label"].unique().sort().to_list()

    def rename_classes(self, classes: list[str]) -> Events:
        """Return a copy in which each `event_label` is spelled as in `classes`."""
        class_names = self.get_class_names()
        new_names = [classes[index] for index in get_class_indices(class_names, classes)]
        labels = pl.col("event_label").replace(dict(zip(class_names, new_names, strict=True)))
        return replace(self, table=self.table.with_columns(labels))
