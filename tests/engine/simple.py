"""A small problem with a frame level and a summed clip level, for tests of single rules."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import hierloss as hl

SGD = partial(torch.optim.SGD, lr=0.02, momentum=0.5)


def create_model(*middle_layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), *middle_layers, nn.Tanh(), nn.Linear(8, 1))


def create_levels(**clip_options):
    return [
        hl.Level("frame", F.mse_loss),
        hl.Level("clip", **{"loss": F.mse_loss, "aggregate": "sum"} | clip_options),
    ]


def create_batch(clip_count=4, length=6, seed=0, **fields):
    generator = torch.Generator().manual_seed(seed)
    frames = torch.randn(clip_count, length, 3, generator=generator)
    return hl.Clips(frames, {"frame": frames[..., 0].clone(), "clip": frames[..., 0].sum(1)}, **fields)


def flatten_parameters(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach().to("cpu", copy=True)


def record_row_counts(module):
    """Return a list that receives the row count of each later call of `module`."""
    row_counts = module.row_counts = []  # As module state, it omits probes and replays.
    module.register_forward_pre_hook(lambda _, inputs: row_counts.append(len(inputs[0])))
    return row_counts
