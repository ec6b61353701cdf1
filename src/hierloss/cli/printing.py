"""Print the final scores of a run, a cross-validation, a sweep or an evaluation."""

import math
from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hierloss.training.metrics import COMPARISON_KEY_PATTERN, MetricSummary, select_main_keys, summarize_runs

#: For each compared method, the prefix of its metric without and with reconciliation to known totals.
_METHOD_PREFIXES = {
    "this run": ("", "split_"),
    "trees": ("trees_", "trees_split_"),
    "uniform split": (None, "even_"),
}


def format_summary(key: str, summary: MetricSummary) -> str:
    """Format the metric `key`. The label count of a single run keeps all of its digits."""
    if not math.isnan(summary.std):
        return f"{summary.mean:.4g} +/- {summary.std:.2g}"
    return (
        f"{summary.mean:,.0f}"
        if key.endswith(("/label_count", "/reference_count"))
        else f"{summary.mean:.4g}"
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table without truncating it to the terminal's width."""
    table = Table(box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(Text(name))
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=10_000).print(table)


def print_scores(runs: Sequence[Mapping[str, float]]) -> None:
    """Print the main scores of one run, or their summary over folds, with baselines and label counts."""
    cells = {key: format_summary(key, summary) for key, summary in summarize_runs(runs).items()}
    rows = []
    for key in select_main_keys(cells):
        stage, level, metric = key.split("/", 2)
        prefix = f"{stage}/{level}/"
        label_count = cells.get(f"{prefix}label_count") or cells.get(f"{prefix}reference_count", "")
        rows.append([key, cells[key], cells.get(f"{prefix}constant_{metric}", ""), label_count])
    if rows:
        print_table(["metric", "value", "constant", "labels"], rows)
    _print_comparison(cells)


def _print_comparison(cells: Mapping[str, str]) -> None:
    match = next(filter(None, map(COMPARISON_KEY_PATTERN.fullmatch, cells)), None)
    if match is None:
        return
    level, metric = match.groups()
    rows = [
        [method, *(cells.get(f"{level}{prefix}{metric}", "") for prefix in prefixes)]
        for method, prefixes in _METHOD_PREFIXES.items()
    ]
    header = [f"{level}{metric}", "from the features"]
    if any(row[2] for row in rows):
        header.append("reconciled with totals")
    print_table(header, [row[: len(header)] for row in rows if any(row[1:])])
