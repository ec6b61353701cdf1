import importlib

import pytest

import hierloss as hl


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize(
    ("name", "expected_kind", "step_count"),
    [
        ("exponential", "stale-graph", 1000),
        ("repeated_projection", "unregistered", 600),
        ("positive_coefficient", "stale-graph", 600),
        ("matrix_entry", "no-gradient", 200),
        ("clip_loss", "stale-weights", 200),
    ],
)
def test_faulty_example_is_diagnosed_and_fixed_example_converges(name, expected_kind, step_count):
    build_training = importlib.import_module(f"examples.{name}").build_training
    assert [finding.kind for finding in hl.diagnose(*build_training(fixed=False))] == [expected_kind]
    model, optimizer, run_step = build_training(fixed=True)
    assert hl.diagnose(model, optimizer, run_step) == []
    losses = [run_step() for _ in range(step_count)]
    assert losses[-1] < 1e-3 * min(1, losses[0])
