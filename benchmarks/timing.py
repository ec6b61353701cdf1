"""Wall-clock timing helpers."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field


def measure_seconds(function: Callable[[], object], call_count: int = 1) -> float:
    """Return the total wall-clock time of `call_count` calls to `function`."""
    start_time = time.perf_counter()
    for _ in range(call_count):
        function()
    return time.perf_counter() - start_time


@dataclass
class Timings:
    """Seconds per round for a candidate and its baseline. The first round is the warm-up."""

    candidate_seconds: list[float] = field(default_factory=list)
    baseline_seconds: list[float] = field(default_factory=list)

    @property
    def speedup(self) -> float:
        """Median ratio of baseline time to candidate time, excluding the warm-up round."""
        rounds = zip(self.candidate_seconds[1:], self.baseline_seconds[1:], strict=True)
        return statistics.median(baseline / candidate for candidate, baseline in rounds)


def time_alternately(
    candidate: Callable[[], object], baseline: Callable[[], object], round_count: int, call_count: int = 1
) -> Timings:
    """Time `call_count` calls to `candidate`, then to `baseline`, in each of `round_count` rounds."""
    timings = Timings()
    for _ in range(round_count):
        timings.candidate_seconds.append(measure_seconds(candidate, call_count))
        timings.baseline_seconds.append(measure_seconds(baseline, call_count))
    return timings
