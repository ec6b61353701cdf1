"""Saving and restoring a run."""

from types import SimpleNamespace

import torch

import hierloss as hl
from hierloss.engine import random_state
from tests.engine import simple
from tests.engine.problems import assert_same


def test_random_state_is_saved_per_device(monkeypatch):
    states = {torch.device(name): torch.tensor([i]) for i, name in enumerate(["cuda:0", "cuda:1", "mps:0"])}
    module = SimpleNamespace(
        get_rng_state=states.get, set_rng_state=lambda state, device: states.update({device: state})
    )
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    first, second, mps_device = states
    saved = random_state.get_random_states([torch.device("cpu"), second])
    random_state.set_random_states(saved, [mps_device])
    assert [int(state) for state in states.values()] == [0, 1, 2]
    random_state.set_random_states(saved, [first])
    assert [int(state) for state in states.values()] == [1, 1, 2]


def test_version_0_1_state_resumes_during_accumulation():
    def create_loop():
        return hl.Loop(
            simple.create_model(), simple.SGD, simple.create_levels(weight=3), "joint", accumulate=3
        )

    uninterrupted = create_loop()
    resumed = create_loop()
    model = simple.create_model()
    batch = simple.create_batch(seed=0)
    outputs = model(batch.frames)[..., 0]
    errors = outputs - batch.targets["frame"], outputs.sum(1) - batch.targets["clip"]
    (errors[0].square().mean() + 3 * errors[1].square().mean()).backward()
    legacy_state = {key: value for key, value in resumed.state_dict().items() if not key.startswith("held_")}
    legacy_state |= {
        "batches_done": 1,
        "pending": 1,
        "held": {name: p.grad for name, p in model.named_parameters()},
    }
    legacy_state["random"][0]["accelerator"] = torch.zeros(16, dtype=torch.uint8)
    resumed.load_state_dict(legacy_state)
    for seed in range(3):
        uninterrupted.step(simple.create_batch(seed=seed))
        if seed:
            resumed.load_state_dict(resumed.state_dict())
            resumed.step(simple.create_batch(seed=seed))
    assert not torch.equal(simple.flatten_parameters(uninterrupted.model), simple.flatten_parameters(model))
    assert_same(
        simple.flatten_parameters(resumed.model), simple.flatten_parameters(uninterrupted.model), 1e-6
    )
