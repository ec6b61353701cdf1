"""Select and aggregate the entries of a run's flat map of metrics."""

import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

#: The keys of the scores in a comparison with baseline methods. The groups are the prefix and the metric.
COMPARISON_KEY_PATTERN = re.compile(r"(\w+/[^/]+/)(?:trees_split|trees|split|even)_(mae|accuracy)")
#: The keys that are printed beside a score, and not as a separate row.
_CONTEXT_KEY_PATTERN = re.compile(r"/(constant_[^/]+|label_count|reference_count)$")


class MetricSummary(NamedTuple):
    """A metric's mean over runs, and its sample standard deviation, which is NaN for a single run."""

    mean: float
    std: float


def summarize_runs(runs: Sequence[Mapping[str, float]]) -> dict[str, MetricSummary]:
    """Return the summary of each metric, over the runs that have it."""
    summaries = {}
    for key in dict.fromkeys(key for run in runs for key in run):
        values = [run[key] for run in runs if key in run]
        has_std = len(values) > 1 and all(map(math.isfinite, values))
        summaries[key] = MetricSummary(
            sum(values) / len(values), statistics.stdev(values) if has_std else math.nan
        )
    return summaries


def select_main_keys(keys: Iterable[str]) -> list[str]:
    """Return the test metrics among `keys`, or else the validation metrics.

    A level's loss is included only if the level has no other metric.
    """
    keys = [
        key for key in keys if not (COMPARISON_KEY_PATTERN.fullmatch(key) or _CONTEXT_KEY_PATTERN.search(key))
    ]
    test_keys = [key for key in keys if key.startswith("test/")]
    stage_keys = test_keys or [key for key in keys if key.startswith("val/")]
    levels_with_metrics = {key.split("/")[1] for key in stage_keys if not key.endswith("/loss")}
    return [
        key
        for key in stage_keys
        if not key.endswith("/loss") or (key.count("/") > 1 and key.split("/")[1] not in levels_with_metrics)
    ]
