import numpy as np
import pytest

from hierloss.results.plots import plot_curves


@pytest.mark.parametrize("loss_ratio", [2, 25, 90, 900, 1e4, 1e12])
def test_y_axis_has_numeric_tick_labels_for_any_range(loss_ratio):
    losses = np.geomspace(0.7, 0.7 / loss_ratio, 10)
    figure = plot_curves([{"epoch": epoch, "train/frame/loss": loss} for epoch, loss in enumerate(losses)])
    figure.draw_without_rendering()
    axes = figure.axes[0]
    low, high = axes.get_ylim()
    tick_labels = [text for label in axes.get_yticklabels(which="both") if (text := label.get_text())]
    assert sum(low <= float(text.replace("\N{MINUS SIGN}", "-")) <= high for text in tick_labels) >= 2


def test_metric_that_is_always_nan_has_no_axes():
    figure = plot_curves([{"epoch": 0, "val/clip/loss": 1.0, "val/clip/auroc": np.nan}])
    assert [axes.get_title() for axes in figure.axes] == ["clip: loss"]
