from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.dummy import DummyClassifier
from sklearn.metrics import log_loss
from torch import nn
from torchmetrics import MeanAbsoluteError, MeanSquaredError, PearsonCorrCoef
from torchmetrics.classification import MulticlassAccuracy

import hierloss as hl
from hierloss.results.constant_baseline import ConstantBaseline, fit_constants


def score_targets(level, train_targets, test_targets, output_count=1):
    torch.manual_seed(0)
    module = hl.HierLossModule(nn.Linear(2, output_count), partial(torch.optim.SGD, lr=0.1), [level])
    train, test = (
        [hl.Clips(torch.randn(len(part), 1, 2), {"frame": part[:, None]}) for part in targets.split(7)]
        for targets in (torch.from_numpy(train_targets), torch.from_numpy(test_targets))
    )
    constants = fit_constants([level], map(module.engine.evaluate, train))
    baseline = ConstantBaseline([level], constants, module.device)
    for batch in test:
        baseline.update(module.engine.evaluate(batch))
    return baseline.compute()


def test_regression_uses_the_median_for_mae_and_the_mean_for_mse():
    train, test = np.random.default_rng(0).exponential(size=(2, 41)).astype(np.float32)
    test[:3] = np.nan
    metrics = {"mae": MeanAbsoluteError(), "mse": MeanSquaredError(), "r": PearsonCorrCoef()}
    scores = score_targets(hl.Level("frame", F.mse_loss, metrics=metrics), train, test)
    squared_error = np.nanmean((test - train.mean()) ** 2)
    expected = {
        "frame/label_count": 38,
        "frame/constant_loss": squared_error,
        "frame/constant_mse": squared_error,
        "frame/constant_mae": np.nanmean(np.abs(test - np.median(train))),
    }
    assert scores == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("loss", "readout"), [(F.cross_entropy, None), (F.nll_loss, nn.LogSoftmax(-1))])
def test_classification_uses_the_class_prior(loss, readout):
    train, test = np.random.default_rng(0).choice(3, (2, 50), p=[0.2, 0.6, 0.2])
    level = hl.Level(
        "frame", loss, readout=readout, metrics={"accuracy": MulticlassAccuracy(3, average="micro")}
    )
    scores = score_targets(level, train, test, output_count=3)
    reference = DummyClassifier().fit(train, train)
    assert scores["frame/constant_accuracy"] == pytest.approx(reference.score(test, test))
    assert scores["frame/constant_loss"] == pytest.approx(log_loss(test, reference.predict_proba(test)))


@pytest.mark.parametrize(
    ("loss", "readout"), [(F.binary_cross_entropy_with_logits, None), (F.binary_cross_entropy, nn.Sigmoid())]
)
def test_binary_constant_has_the_scale_of_the_loss(loss, readout):
    train, test = (np.random.default_rng(0).random((2, 50)) < 0.2).astype(np.float32)
    scores = score_targets(hl.Level("frame", loss, readout=readout), train, test)
    expected = log_loss(test, np.full(50, train.mean()))
    assert scores["frame/constant_loss"] == pytest.approx(expected, rel=1e-5)
