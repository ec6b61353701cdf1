"""Modules and functions that the tests of this package share."""

import torch
from torch import nn


class Scale(nn.Module):
    """Multiplies its input by `factor`, which may be a tensor or a `Derived`."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, inputs):
        return inputs * self.factor


class DoubleFunction(torch.autograd.Function):
    forward = staticmethod(lambda ctx, inputs: 2 * inputs)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def square_with_offset(raw):
    return raw**2 + 0.1
