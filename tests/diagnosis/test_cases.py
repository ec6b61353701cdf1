import pytest
import torch

from hierloss.diagnosis import diagnose
from tests.diagnosis.faulty_cases import FAULTY_CASES
from tests.diagnosis.valid_cases import VALID_CASES


# Torch issues its own warnings for some of these faults.
@pytest.mark.filterwarnings(
    "ignore:Converting a tensor with requires_grad=True to a scalar",
    "ignore:None of the inputs have requires_grad=True",
    "ignore:std.* degrees of freedom is <= 0",
)
@pytest.mark.parametrize("name", FAULTY_CASES)
def test_faulty_step_gives_one_finding_with_expected_text(name):
    torch.manual_seed(0)
    build, expected_kind, expected_fragments = FAULTY_CASES[name]
    findings = diagnose(*build())
    assert [finding.kind for finding in findings] == [expected_kind], "\n".join(map(str, findings))
    for fragment in expected_fragments:
        assert fragment in str(findings[0])


@pytest.mark.parametrize("name", VALID_CASES)
def test_valid_step_gives_no_finding(name):
    torch.manual_seed(0)
    findings = diagnose(*VALID_CASES[name]())
    assert not findings, "\n".join(map(str, findings))
