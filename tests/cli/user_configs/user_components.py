"""User-defined data and models, which the configs in this directory name."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

from hierloss.data import ClipData


class Sums(torch.utils.data.Dataset):
    def __init__(self, size=20):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        frames = torch.randn(2 + index % 3, 3, generator=torch.Generator().manual_seed(index))
        return {"frames": frames, "targets": {"frame": frames.sum(1), "clip": frames.sum()}}


class Folded(ClipData):
    """Data with three folds, whose fitted state is the number in the file at `path`."""

    folds = 3

    def __init__(self, path, index=0):
        self.path = path
        clips = Sums(12)
        parts = [[clips[row] for row in range((index + part) % 3, 12, 3)] for part in range(3)]
        levels = {"frame": {"loss": nn.MSELoss()}, "clip": {"loss": nn.MSELoss(), "aggregate": "sum"}}
        super().__init__(*parts, outputs=1, levels=levels)

    def fold(self, index):
        return Folded(self.path, index)

    def state_dict(self):
        return {"scale": float(Path(self.path).read_text())}


class Net(nn.Linear):
    """A linear model. `fault` makes rank 1 "raise", "die", or send SIGINT ("interrupt")."""

    def __init__(self, frame_shape, outputs=1, fault=None):
        super().__init__(frame_shape[0], outputs)
        self.fault = fault

    def forward(self, frames):
        is_training = torch.is_grad_enabled()  # False in validation and in the engine's probes.
        if self.fault == "interrupt":
            if is_training and os.environ.get("LOCAL_RANK") == "1":
                os.kill(os.getppid(), signal.SIGINT)
                self.fault = None
        elif self.fault and is_training:
            if self.fault == "die":  # Rank 0 blocks, so only the supervisor can detect the exit.
                time.sleep(100) if os.environ["LOCAL_RANK"] == "0" else os._exit(7)
            elif os.environ["LOCAL_RANK"] == "1":
                raise ZeroDivisionError("error in user code")
        return super().forward(frames)
