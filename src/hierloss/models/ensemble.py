"""An ensemble whose members train independently within one run."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn


class Ensemble(nn.Module):
    """The mean of several per-frame models.

    If the input is a dict of `frames` and each row's `member` index, a row is passed only to that member.
    Members then train independently, and a clip can be validated by a member that has not trained on it.
    """

    chunk_rows = 16_384  # Each call has a fixed cost per member, which large chunks amortize.

    def __init__(self, members: Iterable[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, frames: Tensor | Mapping[str, Tensor]) -> Tensor:
        if isinstance(frames, Tensor):
            return torch.stack([member(frames) for member in self.members]).mean(0)
        order = frames["member"].argsort(stable=True)
        row_counts = frames["member"].bincount(minlength=len(self.members)).tolist()
        shards = frames["frames"].index_select(0, order).split(row_counts)
        outputs = torch.cat([member(rows) for member, rows in zip(self.members, shards, strict=True)])
        return outputs.index_select(0, order.argsort())
