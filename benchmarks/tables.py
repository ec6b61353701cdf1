"""Time the construction of `TableData` against `polars.read_csv` on the same file.

    python benchmarks/tables.py                  # 1, 3 and 10 million rows of 30 columns
    python benchmarks/tables.py --rows 1000000

`TableData` reads the rows, groups them by day, joins a file of totals, and splits, scales and encodes them.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.timing import measure_seconds

CHUNK_ROW_COUNT = 240_000


def write_tables(directory: Path, row_count: int) -> None:
    """Write hours.csv (key, time, 2 categorical and 25 numeric features, sparse target) and days.csv."""
    rng = np.random.default_rng(0)
    with (directory / "hours.csv").open("wb") as hours_file, (directory / "days.csv").open("wb") as days_file:
        for start in range(0, row_count, CHUNK_ROW_COUNT):
            day, hour = np.divmod(np.arange(start, min(start + CHUNK_ROW_COUNT, row_count)), 24)
            table = pl.DataFrame(
                {
                    "day": day,
                    "hour": hour,
                    "weather": rng.choice(["sun", "cloud", "rain", "snow"], len(day)),
                    "site": rng.choice([f"site {index}" for index in range(20)], len(day)),
                    **{f"x{index}": rng.normal(size=len(day)).round(5) for index in range(25)},
                    "count": rng.poisson(100, len(day)),
                }
            )
            table.group_by("day").agg(total=pl.sum("count")).write_csv(days_file, include_header=start == 0)
            sparse_counts = pl.when(pl.Series(rng.random(len(day)) < 0.05)).then("count")
            table.with_columns(count=sparse_counts).write_csv(hours_file, include_header=start == 0)


def get_peak_memory_mib() -> float:
    units_per_mib = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_mib


def benchmark_table(directory: Path, row_count: int, repeat_count: int) -> str:
    """Load the tables in `directory` `repeat_count` times, and return the results as a Markdown row."""
    from hierloss.data.table import TableData

    hours_path = directory / "hours.csv"

    def load_table_data() -> None:
        coarse = {"clip": {"path": str(directory / "days.csv"), "column": "total"}}
        TableData(str(hours_path), "day", "count", time="hour", frequency=1, coarse=coarse)

    initial_peak_mib = get_peak_memory_mib()
    load_table_data()
    added_mib = get_peak_memory_mib() - initial_peak_mib
    read_seconds = []
    load_seconds = []
    for _ in range(repeat_count):
        read_seconds.append(measure_seconds(lambda: pl.read_csv(hours_path)))
        load_seconds.append(measure_seconds(load_table_data))
    return (
        f"| {row_count:,} | {hours_path.stat().st_size / 2**20:,.0f} MiB "
        f"| {statistics.median(read_seconds):.2f} s | {statistics.median(load_seconds):.2f} s "
        f"| {np.median(np.divide(load_seconds, read_seconds)):.1f} | {added_mib:,.0f} MiB |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 3_000_000, 10_000_000])
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    print("| Rows | File | `polars.read_csv` | `TableData` | Ratio | Peak memory |\n" + "|---" * 6 + "|")
    for row_count in arguments.rows:
        # `ru_maxrss` never decreases, so each size is measured in a new process.
        executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as directory, executor:
            write_tables(Path(directory), row_count)
            print(executor.submit(benchmark_table, Path(directory), row_count, arguments.repeats).result())


if __name__ == "__main__":
    main()
