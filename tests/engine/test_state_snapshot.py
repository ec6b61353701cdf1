"""A snapshot restores the state of modules, and writes nowhere else."""

import logging
import queue
from collections import OrderedDict

import pytest
import torch
from torch import nn

import hierloss as hl
from hierloss.engine.state_snapshot import StateSnapshot
from tests.engine import simple

CALL_LOG = []


class Registry(OrderedDict):
    """Returns an instance of the stored class, as the activation registry of `transformers` does."""

    def __getitem__(self, key):
        return super().__getitem__(key)()


@pytest.mark.parametrize("budget", [None, 0])
def test_registry_on_module_keeps_its_stored_classes(budget):
    class Model(nn.Linear):
        def forward(self, frames):
            self.registry["last"] = nn.ReLU if len(frames) % 2 else nn.Identity
            return super().forward(self.registry["tanh"](frames))

    model = Model(3, 1)
    model.registry = Registry(tanh=nn.Tanh)
    hl.Loop(model, simple.SGD, simple.create_levels(), "snapshot", memory_budget=budget).step(
        simple.create_batch()
    )
    assert dict.__getitem__(model.registry, "tanh") is nn.Tanh
    assert isinstance(dict.__getitem__(model.registry, "last"), type)


def test_globals_closures_classes_and_services_are_not_restored():
    class Model(nn.Module):
        call_count = 0

        def forward(self):
            Model.call_count += 1
            CALL_LOG.append(1)
            closure_log.append(1)
            self.module_log.append(1)
            self.queue.put(1)
            self.logger.setLevel(logging.ERROR)

    closure_log = []
    model = Model()
    model.module_log = []
    model.queue = queue.Queue()
    model.logger = logging.getLogger(__name__)
    CALL_LOG.clear()
    with StateSnapshot([model], []):
        model()
    assert model.module_log == []
    assert (Model.call_count, CALL_LOG, closure_log, model.queue.qsize()) == (1, [1], [1], 1)
    assert model.logger.level == logging.ERROR


def test_replay_raises_if_outputs_depend_on_global_state():
    class Model(nn.Linear):
        def forward(self, frames):
            CALL_LOG.append(1)
            return super().forward(frames) * len(CALL_LOG) / 100

    CALL_LOG.clear()
    loop = hl.Loop(Model(3, 1), simple.SGD, simple.create_levels(), "joint", memory_budget=0, chunk_rows=4)
    with pytest.raises(hl.InputError, match="attributes of the modules"):
        loop.step(simple.create_batch())


def test_parameters_are_restored_on_request():
    model = nn.Linear(3, 1)
    expected = model.weight.detach().clone()
    with StateSnapshot([model], [], include_parameters=True) as snapshot:
        model.weight.data.add_(1)
        assert torch.equal(snapshot.get_saved_tensor(model.weight), expected)
        assert [*map(id, snapshot.get_changed_tensors())] == [id(model.weight)]
    assert torch.equal(model.weight, expected)
