"""Detection of columns that leak a row's label directly. They are features only if listed explicitly."""

from __future__ import annotations

import numpy as np
import polars as pl

from hierloss.data.labels import Label
from hierloss.data.layout import Layout
from hierloss.data.options import format_items
from hierloss.data.table.columns import Table

_SAMPLE_SIZE = 1000
_MIN_EVIDENCE_ROWS = 20


def find_leaking_columns(
    table: Table, kinds: dict[str, str], labels: dict[str, Label], order: np.ndarray, layout: Layout
) -> dict[str, str]:
    """Return the reason for each leaking column in ``kinds``. ``order`` maps layout rows to table rows."""
    numeric_columns = [name for name, kind in kinds.items() if kind == "number"]
    reasons = {name: "it numbers the rows" for name in numeric_columns if _is_row_index(table[name])}
    if (frame_label := labels.get("frame")) is not None:
        reasons |= _find_clip_aggregates(table, numeric_columns, frame_label, order, layout)
    if frame_label is not None and frame_label.classes is None:
        sample = _sample_rows(np.flatnonzero(~np.isnan(frame_label.values).any(1)))
        values = _gather_numbers(table, numeric_columns, order[sample])
        for target_name, target in zip(frame_label.columns, frame_label.values[sample].T, strict=True):
            if np.count_nonzero(target) >= _MIN_EVIDENCE_ROWS:
                summands = _find_summands(target, values)
                reasons |= dict.fromkeys(summands, f"{format_items(summands)} add up to {target_name!r}")
    for label in labels.values():
        windows = np.arange(len(order)) if label.span is None else layout.get_window_indices(label.span)
        for target_name, target in zip(label.columns, label.values.T, strict=True):
            rows = np.flatnonzero(~np.isnan(target)[windows])
            sample = _sample_rows(rows)
            for name in kinds:
                column = table[name]
                if _is_bijective(column.gather(order[sample]), target[windows[sample]]) and _is_label_copy(
                    column.gather(order[rows]), target, windows[rows]
                ):
                    reasons[name] = f"it is a copy of {target_name!r}"
    return reasons


def _sample_rows(rows: np.ndarray) -> np.ndarray:
    return rows[:: max(1, len(rows) // _SAMPLE_SIZE)]


def _is_bijective(column: pl.Series, target: np.ndarray) -> bool:
    """Return whether the values of ``column`` and ``target`` correspond one to one."""
    pairs = pl.DataFrame({"cell": column, "label": target}).drop_nulls().unique()
    return pairs["cell"].n_unique() == len(pairs) == pairs["label"].n_unique()


def _is_label_copy(column: pl.Series, target: np.ndarray, windows: np.ndarray) -> bool:
    """Return whether ``column`` equals or recodes ``target[windows]``, on enough rows to exclude chance."""
    has_value = column.is_not_null().to_numpy()
    column = column.filter(has_value)
    windows = windows[has_value]
    counts = np.unique(target[np.unique(windows)], return_counts=True)[1]
    if counts.sum() - counts.max(initial=0) < 3 or counts.sum() < _MIN_EVIDENCE_ROWS // 2:
        return False
    if np.array_equal(column.cast(pl.Float64, strict=False).to_numpy(), target[windows]):
        return True
    has_repeated_values = counts.sum() >= max(_MIN_EVIDENCE_ROWS, 4 * len(counts))
    return bool(has_repeated_values) and _is_bijective(column, target[windows])


def _gather_numbers(table: Table, columns: list[str], rows: np.ndarray) -> dict[str, np.ndarray]:
    return {name: table[name].gather(rows).cast(float, strict=False).to_numpy() for name in columns}


def _find_clip_aggregates(
    table: Table, columns: list[str], label: Label, order: np.ndarray, layout: Layout
) -> dict[str, str]:
    """Return the reason for each of ``columns`` that repeats a clip's sum, mean or maximum of ``label``."""
    starts = layout.bounds[:-1]
    sizes = np.diff(layout.bounds)
    sums = np.add.reduceat(label.values, starts)
    clips = np.flatnonzero(np.isfinite(sums).all(1) & (sizes > 1))[:_SAMPLE_SIZE]
    aggregates = {
        "sum": sums,
        "mean": sums / sizes[:, None],
        "max": np.maximum.reduceat(label.values, starts),
    }
    first_values = _gather_numbers(table, columns, order[starts[clips]])
    last_values = _gather_numbers(table, columns, order[layout.bounds[clips + 1] - 1])
    return {
        name: f"it is the {aggregate} of each clip's labels (see data.coarse.clip.column)"
        for aggregate, aggregated in aggregates.items()
        for target in aggregated[clips].T
        if len(np.unique(target)) >= _MIN_EVIDENCE_ROWS // 2
        for name in columns
        if all(np.allclose(values[name], target, rtol=1e-5, atol=0) for values in (first_values, last_values))
    }


def _is_row_index(column: pl.Series) -> bool:
    """Return whether ``column`` increases by 1 per row, which leaks the label in a file sorted by label."""
    if len(column) < _MIN_EVIDENCE_ROWS or not column.dtype.is_numeric() or column.null_count():
        return False
    return all(
        (values.cast(float).diff().to_numpy()[1:] == 1).all()
        for values in (column.head(_MIN_EVIDENCE_ROWS), column)
    )


def _find_summands(total: np.ndarray, columns: dict[str, np.ndarray]) -> list[str]:
    """Return the non-negative integer ``columns`` whose sum equals ``total`` on every row."""
    counts = {
        name: values
        for name, values in columns.items()
        if (np.isfinite(values) & (values >= 0) & (values == values.round())).all()
    }
    if len(counts) < 2 or len(total) < len(counts) + _MIN_EVIDENCE_ROWS:
        return []
    matrix = np.stack(list(counts.values()), 1)
    is_summand = np.linalg.lstsq(matrix, total, rcond=None)[0].round() == 1
    if is_summand.sum() < 2 or not np.array_equal(matrix[:, is_summand].sum(1), total):
        return []
    return [name for name, selected in zip(counts, is_summand, strict=True) if selected]
