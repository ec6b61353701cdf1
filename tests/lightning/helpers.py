"""Factories for a small regression problem and a Trainer without console output."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import MeanAbsoluteError

import hierloss as hl
from tests.engine.problems import DEVICE

# Some models of `tests.engine.problems` use reentrant checkpointing, which warns under `no_grad`.
ignore_checkpointing_warning = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad=True")


def make_clips(count=10, seed=0, dtype=torch.float32):
    """Return `count` clips of varying length, in which each frame is labelled with probability 0.5."""
    generator = torch.Generator().manual_seed(seed)
    clips = []
    for _ in range(count):
        length = int(torch.randint(2, 6, (), generator=generator))
        frames = torch.randn(length, 3, generator=generator, dtype=dtype)
        frame_targets = frames.sum(1)
        is_labelled = torch.rand(length, generator=generator) < 0.5
        clips.append(
            {
                "frames": frames,
                "targets": {"frame": frame_targets, "clip": frame_targets.sum()},
                "labelled": {"frame": is_labelled},
            }
        )
    return clips


def make_model(dropout=0.0, dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1)).to(dtype)


def make_levels(weight=1.0):
    return [
        hl.Level("frame", F.mse_loss, metrics={"mae": MeanAbsoluteError()}),
        hl.Level("clip", F.mse_loss, aggregate="sum", weight=weight, metrics={"mae": MeanAbsoluteError()}),
    ]


def make_module(
    policy="recompute", *, dropout=0.0, dtype=torch.float32, optimizer=None, weight=1.0, **options
):
    optimizer = optimizer or partial(torch.optim.AdamW, lr=0.02)
    return hl.HierLossModule(make_model(dropout, dtype), optimizer, make_levels(weight), policy, **options)


def make_problem_module(problem, policy):
    return hl.HierLossModule(problem.model, problem.optimizer, problem.levels, policy, **problem.options)


class BatchLoader:
    """Loader over collated `batches`. Lightning would interpret a plain list as several loaders."""

    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


def make_trainer(**arguments):
    callbacks = arguments.get("callbacks", [])
    defaults = {
        "accelerator": DEVICE if arguments.get("devices", 1) == 1 else "cpu",
        "devices": 1,
        "logger": False,
        "enable_checkpointing": any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "max_epochs": 1,
    }
    return pl.Trainer(**defaults | arguments)


def flatten_parameters(module):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in module.parameters()])


def corrupt_checkpoint(path):
    """Zero the bytes of the largest weight in the checkpoint at `path`. `torch.load` still accepts it."""
    state_dict = torch.load(path, map_location="cpu")["state_dict"]
    weight_bytes = max(state_dict.values(), key=torch.numel).numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight_bytes, bytes(len(weight_bytes))))


class CallAtStep(pl.Callback):
    """Callback that calls `action(module)` at the start of the batch where `global_step == step`."""

    def __init__(self, step, action):
        self.step = step
        self.action = action

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == self.step:
            self.action(module)
