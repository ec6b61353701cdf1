"""Data, a small network, and factories for the arguments of `diagnose`."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

_generator = torch.Generator().manual_seed(0)
INPUTS = torch.randn(8, 3, generator=_generator)
TARGETS = torch.randn(8, 1, generator=_generator)
CLASSES = torch.arange(8) % 3


class Network(nn.Module):
    """A two-layer perceptron, `head(body(inputs))`, with the additional `attributes`."""

    def __init__(self, output_count=1, **attributes):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 6), nn.Tanh())
        self.head = nn.Linear(6, output_count)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, inputs):
        return self.head(self.body(inputs))


def compute_mse(prediction):
    return F.mse_loss(prediction, TARGETS)


def create_scalar(value):
    return nn.Parameter(torch.tensor(value))


def create_sgd(module, lr=0.05, **options):
    return torch.optim.SGD(module.parameters(), lr=lr, **options)


def run_update(optimizer, loss, **backward_options):
    optimizer.zero_grad()
    loss.backward(**backward_options)
    optimizer.step()


def build_case(model, compute_loss=None, optimizer=None, **backward_options):
    """Return `model`, an optimizer, and a standard training step on `compute_loss(model)`."""
    optimizer = optimizer or create_sgd(model)
    compute_loss = compute_loss or (lambda model: compute_mse(model(INPUTS)))
    return model, optimizer, lambda: run_update(optimizer, compute_loss(model), **backward_options)


def build_loss_case(compute_loss, output_count, attributes):
    """Call `build_case` on a `Network` with copies of `attributes`, reinitialized from the current seed."""
    copies = {}
    model = Network(output_count, **copy.deepcopy(attributes, copies))
    for value in copies.values():
        if hasattr(value, "reset_parameters"):
            value.reset_parameters()
    return build_case(model, compute_loss)
