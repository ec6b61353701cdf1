"""The plots of a run directory: learning curves, level balance, example clips, and totals by date."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from hierloss.data import ClipData
from hierloss.results.clip_plots import create_grid, plot_clips, plot_totals
from hierloss.results.event_plot import plot_events
from hierloss.results.events import Detector
from hierloss.results.inference import Predictions
from hierloss.system.files import write_atomically

if TYPE_CHECKING:
    from hierloss.lightning import HierLossModule

#: The logged values of each epoch.
type History = Sequence[Mapping[str, float]]

#: The groups are the level, the quantity and, for a cosine, the other level.
_BALANCE_KEY_PATTERN = re.compile(r"train/(.+?)/(weight|gradient_norm|cosine)(?:/(.+))?")
#: `text.parse_math` is off so that a $ in a column name is drawn literally.
_STYLE: Any = {"text.parse_math": False, "axes.formatter.useoffset": False, "font.size": 9}


def plot_run(
    output_directory: Path,
    history: History,
    best_epoch: int,
    module: HierLossModule,
    data: ClipData,
    predictions_by_split: Mapping[str, Predictions],
    detector: Detector | None,
) -> None:
    """Write each plot as a PNG file. Only the first entry of `predictions_by_split` is drawn."""
    with matplotlib.rc_context(_STYLE):
        figures = {"curves": plot_curves(history, best_epoch), "balance": plot_balance(history)}
        if predictions_by_split and (source_data := data.get_source_data()) is not None:
            split, predictions = next(iter(predictions_by_split.items()))
            figures["totals"] = plot_totals(source_data, split, predictions)
            if detector is not None:
                figures["events"] = plot_events(source_data, split, predictions.frames, detector)
        if "events" not in figures:
            figures["clips"] = plot_clips(module, data)
        for name, figure in figures.items():
            if figure is not None:
                with write_atomically(output_directory / f"{name}.png") as temporary_path:
                    figure.savefig(temporary_path, format="png")


def plot_curves(history: History, best_epoch: int | None = None) -> Figure | None:
    """Plot a row per level, with its loss and each of its metrics by epoch."""
    keys_by_level: dict[str, dict[str, list[str]]] = {}
    for key in dict.fromkeys(key for row in history for key, value in row.items() if np.isfinite(value)):
        if key.count("/") >= 2 and not _BALANCE_KEY_PATTERN.fullmatch(key):
            _, level, metric = key.split("/", 2)
            keys_by_level.setdefault(level, {"loss": []}).setdefault(metric, []).append(key)
    if not keys_by_level:
        return None
    figure, grid = create_grid(len(keys_by_level), max(map(len, keys_by_level.values())))
    for row, (level, keys_by_metric) in zip(grid, keys_by_level.items(), strict=True):
        for axes, (metric, keys) in zip(row, keys_by_metric.items(), strict=False):
            for key in keys:
                stage = key.partition("/")[0]
                _draw_curve(axes, history, key, label=stage, color="C0" if stage == "train" else "C1")
            _select_y_scale(axes)
            if best_epoch is not None:
                label = f"best epoch, {best_epoch + 1}"
                axes.axvline(best_epoch + 1, color="grey", linestyle=":", label=label)
            axes.set(title=f"{level}: {metric}", xlabel="epoch")
            axes.legend()
        for axes in row[len(keys_by_metric) :]:
            axes.set_visible(False)
    return figure


def plot_balance(history: History) -> Figure | None:
    """Plot the levels' variable weights, gradient norms and pairwise cosine similarities by epoch."""
    keys = dict.fromkeys(key for row in history for key in row)
    matches = [match for key in keys if (match := _BALANCE_KEY_PATTERN.fullmatch(key))]
    quantities = sorted({match[2] for match in matches}, reverse=True)
    if not quantities:
        return None
    figure, grid = create_grid(1, len(quantities), width=4.2)
    levels = list(dict.fromkeys(match[1] for match in reversed(matches) if not match[3]))[::-1]
    for axes, quantity in zip(grid[0], quantities, strict=True):
        for index, match in enumerate(match for match in matches if match[2] == quantity):
            label = " and ".join(filter(None, match.group(1, 3)))
            color_index = len(levels) + index if match[3] else levels.index(match[1])
            _draw_curve(axes, history, match[0], label=label, color=f"C{color_index}")
        if quantity == "cosine":
            axes.axhline(0, color="grey", linewidth=0.8)
            axes.set_ylim(-1.05, 1.05)
        else:
            _select_y_scale(axes)
        axes.set(title=quantity.replace("_", " "), xlabel="epoch")
        axes.legend()
    return figure


def _draw_curve(axes: Axes, history: History, key: str, **style: Any) -> None:
    points = np.array([(values["epoch"] + 1, values[key]) for values in history if key in values])
    axes.plot(*points.T, marker="." if len(points) < 30 else "", **style)


def _select_y_scale(axes: Axes) -> None:
    minimum, maximum = axes.dataLim.intervaly
    if minimum > 0 and maximum > 20 * minimum:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if maximum < 1000 * minimum else (1,)))
        axes.yaxis.set_major_formatter("{x:g}")  # The default formatters need `text.parse_math`.
        axes.yaxis.set_minor_formatter(NullFormatter())
