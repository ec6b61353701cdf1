import pytest
import torch

from hierloss.errors import InputError
from hierloss.results.totals import split_rows, split_totals
from tests.engine.problems import DEVICE

NAN = torch.nan


def test_known_frames_are_kept_and_unknown_frames_sum_to_the_remainder():
    predictions = torch.tensor([[1.0, 50, 3, NAN]])
    known = torch.tensor([[NAN, 2, NAN, 99]])
    options = {"known": known, "mask": torch.tensor([[True, True, True, False]])}
    assert split_totals(predictions, torch.tensor([10.0]), **options).tolist() == [[2, 2, 6, 0]]
    assert split_totals(predictions, torch.tensor([10.0]), method="additive", **options).tolist() == [
        [3, 2, 5, 0]
    ]


def test_windows_without_a_total_or_without_a_positive_prediction():
    split = split_totals(torch.tensor([[0.0, -1, 3, 4, 7]])[..., None], torch.tensor([[6, NAN, 2]]), span=2)
    assert split.flatten().tolist() == [3, 3, 3, 4, 2]


@pytest.mark.parametrize("method", ["proportional", "additive"])
def test_every_window_and_column_sums_to_its_total(method):
    labels = torch.rand(5, 12, 2, dtype=torch.float64)
    mask = torch.rand(5, 12) < 0.7
    totals = (labels * mask[..., None]).view(5, 3, 4, 2).sum(2)
    known = labels.where(torch.rand(5, 12, 2) < 0.5, NAN)
    split = split_totals(torch.rand(5, 12, 2), totals, span=4, mask=mask, known=known, method=method)
    torch.testing.assert_close(split.view(5, 3, 4, 2).sum(2), totals)
    is_known = ~known.isnan() & mask[..., None]
    assert torch.equal(split[is_known], labels[is_known])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"known": torch.tensor([[9.0, NAN]])},
            "total of clip 0 is 5, but its known frames add up to 9.*negative",
        ),
        ({"known": torch.tensor([[1.0, 1]])}, "it has no unknown frame"),
        ({"span": 1}, r"totals must have the shape \[1, 2\]"),
        ({"method": "equal"}, "method must be"),
    ],
)
def test_invalid_argument_raises(options, message):
    with pytest.raises(InputError, match=message):
        split_totals(torch.tensor([[1.0, 1]]), torch.tensor([5.0]), **options)


def test_result_is_on_the_device_of_the_predictions():
    predictions = torch.tensor([[1.0, 5, 3, 9]], device=DEVICE)
    split = split_totals(
        predictions,
        torch.tensor([10.0]),
        known=torch.tensor([[NAN, 2, NAN, NAN]]),
        mask=torch.tensor([[1, 1, 1, 0]]).bool(),
    )
    assert split.device == predictions.device and split.tolist() == [[2, 2, 6, 0]]


def test_excess_above_the_maximum_goes_to_the_other_rows():
    predictions = torch.tensor([0.9, 0.5, 0.1, 0.1])
    actual = split_rows(predictions, torch.tensor([3.0]), torch.zeros(4, dtype=torch.long), maximum=1)
    assert actual.tolist() == pytest.approx([1, 1, 0.5, 0.5])
