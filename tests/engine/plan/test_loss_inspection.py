"""Detection of class indices among integer targets, and of row weights in the mean of a loss."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hierloss as hl
from hierloss.losses import binary_loss
from tests.engine import simple
from tests.engine.problems import POLICIES, assert_same

CLASS_WEIGHTS = torch.tensor([1.0, 9.0])


class WrappedCrossEntropy(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.CrossEntropyLoss(CLASS_WEIGHTS)

    def forward(self, scores, classes):
        return 2 * self.inner(scores, classes.long())


class CustomWeightedMean:
    def __call__(self, scores, classes):
        weights = self.row_weights(classes)
        return (F.cross_entropy(scores, classes, reduction="none") * weights).sum() / weights.sum()

    def row_weights(self, classes):
        return CLASS_WEIGHTS[classes]


def count_labelled_rows(loss, target, outputs=1, **options):
    loop = hl.Loop(nn.Linear(2, outputs), simple.SGD, [hl.Level("f", loss, **options)])
    return loop.evaluate(hl.Clips(torch.randn(1, len(target), 2), {"f": torch.tensor([target])}))["f"].count


@pytest.mark.parametrize("policy", ["recompute", "snapshot"])
@pytest.mark.parametrize(
    "loss", [nn.CrossEntropyLoss(CLASS_WEIGHTS), WrappedCrossEntropy(), CustomWeightedMean()], ids=type
)
def test_class_weights_apply_in_single_row_steps(loss, policy):
    classes = (torch.arange(10) == 4).long()[None]
    model = nn.Linear(1, 2)
    loop = hl.Loop(model, partial(torch.optim.SGD, lr=0.02), [hl.Level("f", loss)], policy)
    for _ in range(50):
        loop.step(hl.Clips(torch.zeros(1, 10, 1), {"f": classes}))
    assert model.bias.softmax(0)[1].item() == pytest.approx(0.5, abs=0.03)


def test_class_weights_apply_with_one_hot_targets():
    def train_model(loss, target):
        loop = hl.Loop(simple.create_model()[:1].append(nn.Linear(8, 2)), simple.SGD, [hl.Level("f", loss)])
        loop.step(hl.Clips(torch.ones(1, 3, 3), {"f": target}))
        return simple.flatten_parameters(loop.model)

    classes = torch.tensor([[0, 1, 0]])
    loss = nn.CrossEntropyLoss(CLASS_WEIGHTS)
    assert torch.equal(
        train_model(lambda output, target: loss(output, target.argmax(1)), F.one_hot(classes).float()),
        train_model(loss, classes),
    )


def test_custom_weighted_mean_requires_row_weights():
    batch = hl.Clips(torch.ones(1, 2, 1), {"f": torch.tensor([[0, 0]])})
    with pytest.raises(hl.InputError, match="row_weights"):
        hl.Loop(nn.Linear(1, 2), simple.SGD, [hl.Level("f", CustomWeightedMean().__call__)]).step(batch)


@pytest.mark.parametrize(
    "loss",
    [
        hl.rmse_loss,
        lambda output, target: 1 - (output * target).sum() / (output.square() + target.square()).sum(),
    ],
)
def test_non_mean_loss_trains(loss):
    assert hl.Loop(
        simple.create_model(), simple.SGD, [hl.Level("frame", loss), simple.create_levels()[1]]
    ).step(simple.create_batch())


def test_class_weights_set_after_evaluation_apply():
    def train_model(is_evaluated_first):
        torch.manual_seed(0)
        loss = nn.CrossEntropyLoss()
        batch = hl.Clips(torch.ones(1, 3, 1), {"f": torch.tensor([[0, 1, 0]])})
        loop = hl.Loop(
            nn.Linear(1, 2), simple.SGD, [hl.Level("f", lambda output, target: loss(output, target))]
        )
        if is_evaluated_first:
            loop.evaluate(batch)
        loss.weight = CLASS_WEIGHTS
        loop.step(batch)
        return simple.flatten_parameters(loop.model)

    assert torch.equal(train_model(True), train_model(False))


def test_ignored_pixels_have_zero_weight():
    frames = torch.randn(1, 2, 3, 4)
    classes = torch.tensor([[[0, 255, 255, 255], [1, 0, 2, 1]]])
    loss = nn.CrossEntropyLoss(ignore_index=255)
    model = nn.Conv1d(3, 3, 1)
    expected = loss(model(frames[0]), classes[0]).detach()
    loop = hl.Loop(model, partial(torch.optim.SGD, lr=0.0), [hl.Level("f", loss)])
    assert_same(loop.step(hl.Clips(frames, {"f": classes}))["f"], expected, 1e-6)


def test_two_class_weightings_in_one_loss_require_joint_policy():
    def loss(scores, classes):
        return F.cross_entropy(scores, classes, CLASS_WEIGHTS) + F.cross_entropy(
            scores, classes, CLASS_WEIGHTS.flip(0)
        )

    batch = hl.Clips(torch.ones(1, 2, 1), {"f": torch.tensor([[0, 1]])})
    assert hl.Loop(nn.Linear(1, 2), simple.SGD, [hl.Level("f", loss)], "joint").step(batch)
    with pytest.raises(hl.InputError, match="row_weights"):
        hl.Loop(nn.Linear(1, 2), simple.SGD, [hl.Level("f", loss)]).step(batch)


@pytest.mark.parametrize(
    "loss",
    [
        F.l1_loss,
        hl.rmse_loss,
        lambda output, target: (output - target).abs().mean(),
        hl.ignore_nan(F.mse_loss),
    ],
)
@pytest.mark.parametrize("target", [[-99, -100, -101], [-100, -100, -100]])
def test_minus_100_is_a_value_in_regression(loss, target):
    assert count_labelled_rows(loss, target) == 3


@pytest.mark.parametrize(
    ("loss", "outputs"),
    [
        (lambda output, target: F.cross_entropy(output, target), 3),
        (lambda output, target: -output.log_softmax(1).gather(1, target[:, None]).mean(), 3),
        (lambda output, target: -output.log_softmax(1)[torch.arange(len(target)), target].mean(), 3),
        (lambda output, target: (output.softmax(1) - F.one_hot(target, 3)).square().mean(), 3),
        (
            lambda output, target: F.binary_cross_entropy_with_logits(
                output, (target[:, None] > torch.arange(3)).float()
            ),
            3,
        ),
        (lambda output, target: F.binary_cross_entropy_with_logits(output, target.float()), 1),
        (nn.MultiMarginLoss(), 3),
        (F.binary_cross_entropy_with_logits, 1),
        (binary_loss, 1),
    ],
)
def test_minus_100_is_ignored_in_classification(loss, outputs):
    assert count_labelled_rows(loss, [0, -100, 1], outputs) == 2


def test_ambiguous_minus_100_raises():
    with pytest.raises(hl.InputError, match="as floats, with NaN"):
        count_labelled_rows(
            lambda output, target: (1 - output * (2 * target - 1)).relu().mean(), [0, -100, 1]
        )


@pytest.mark.parametrize("target", [[1, 2, 3], [1, 2], [True, False, True], [[1], [2], [3]]])
def test_integer_targets_do_not_broadcast(target):
    with pytest.raises(hl.InputError, match="align=False"):
        count_labelled_rows(lambda output, target: (output * target).abs().mean(), target, outputs=3)


@pytest.mark.parametrize("policy", POLICIES)
def test_align_false_passes_prediction_and_target_unchanged(policy):
    def pinball_loss(quantiles, target):
        assert target.dtype == torch.long
        error = target[:, None] - quantiles
        levels = torch.tensor([0.1, 0.5, 0.9])
        return torch.maximum(levels * error, (levels - 1) * error).mean()

    model = nn.Linear(3, 3)
    frames = torch.randn(4, 5, 3)
    target = torch.tensor([-100, 3, 0, 8])
    expected = copy.deepcopy(model)
    pinball_loss(expected(frames).sum(1), target).backward()
    simple.SGD(expected.parameters()).step()
    level = hl.Level("total", pinball_loss, aggregate="sum", align=False)
    hl.Loop(model, simple.SGD, [level], policy).step(hl.Clips(frames, {"total": target}))
    assert_same(simple.flatten_parameters(model), simple.flatten_parameters(expected), 1e-6)


PRECONDITIONS = {
    "gradient": lambda output, target: output.requires_grad,
    "several rows": lambda output, target: len(target) >= 4,
    "both classes": lambda output, target: len(target.unique()) == 2,
    "non-constant output": lambda output, target: len(output.unique()) > 1,
    "equal dtypes": lambda output, target: output.dtype == target.dtype,
}


def train_with_precondition(precondition, class_weights, policy="recompute"):
    def loss(output, target):
        if not precondition(output, target):
            raise ValueError("precondition failed")
        weights = class_weights[target.long()]
        return ((output - target).square() * weights).sum() / weights.sum()

    target = (torch.arange(24).view(4, 6) % 3 == 1).double()
    loop = hl.Loop(simple.create_model(), simple.SGD, [hl.Level("f", loss, span=3)], policy)
    return loop.step(hl.Clips(simple.create_batch().frames, {"f": target}))


@pytest.mark.parametrize("name", PRECONDITIONS)
def test_custom_weights_are_detected_in_loss_with_precondition(name):
    assert train_with_precondition(PRECONDITIONS[name], torch.ones(2))
    with pytest.raises(hl.InputError, match="divides by custom weights"):
        train_with_precondition(PRECONDITIONS[name], CLASS_WEIGHTS)


def test_loss_that_raises_only_in_inspection_does_not_pass():
    def has_unique_rows(output, target):
        return len(output.unique()) == len(output)

    assert train_with_precondition(has_unique_rows, CLASS_WEIGHTS, "joint")
    with pytest.raises(hl.InputError, match=r"precondition failed.*row_weights"):
        train_with_precondition(has_unique_rows, CLASS_WEIGHTS)


def test_loss_error_propagates_from_step_unchanged():
    with pytest.raises(ValueError, match=r"^precondition failed$"):
        train_with_precondition(lambda *_: False, CLASS_WEIGHTS)
