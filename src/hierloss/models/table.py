"""The default model for tables."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hierloss.errors import InputError
from hierloss.models.bags import BagNet
from hierloss.models.ensemble import Ensemble
from hierloss.models.mlp import MLP

_KNOT_SPACING_DAYS = (16, 4, 1)
_GATE_PENALTY = 0.1
_TREND_PENALTY = 0.3


def tabular(
    frame_shape: Sequence[int],
    outputs: int,
    *,
    hidden: Sequence[int] | None = None,
    dropout: float | None = None,
    activation: str | None = None,
    members: int | None = None,
    hints: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Build a `BagNet` for bags, and otherwise a `TableNet` or an `Ensemble` of them.

    Args:
        frame_shape: The shape of one frame.
        outputs: The number of outputs per frame.
        hidden: The width of each hidden layer. Default: 64 and 64, and for bags 128.
        dropout: The dropout rate after each hidden layer. Default: none, and for bags 0.3.
        activation: "relu", "gelu", "silu" or "tanh". Default: "gelu", and for bags "relu".
        members: The number of networks. By default it depends on the number of labels.
        hints: Statistics of the data: the number of training `labels` and `clips`, the number of `members`,
            the arguments of the `trend`, and the arguments for pooling `bags`.
    """
    hints = hints or {}
    if "bags" in hints:
        requested = {"hidden": hidden, "dropout": dropout, "activation": activation}
        layers: dict[str, Any] = {name: value for name, value in requested.items() if value is not None}
        return BagNet(frame_shape, outputs, **layers, **hints["bags"])
    member_count = hints.get("members") or members or 1
    networks = [
        TableNet(
            frame_shape,
            outputs,
            hidden=(64, 64) if hidden is None else hidden,
            dropout=dropout or 0.0,
            activation=activation or "gelu",
            # Each member contributes 1 / member_count of the loss, so its penalty is scaled equally.
            penalty=_GATE_PENALTY / math.sqrt(hints.get("labels") or 1000) / member_count,
            trend=Trend(outputs=outputs, **hints["trend"], penalty=_TREND_PENALTY / member_count)
            if "trend" in hints
            else None,
        )
        for _ in range(member_count)
    ]
    return Ensemble(networks) if member_count > 1 else networks[0]


class TableNet(nn.Module):
    """An MLP with a learned multiplicative gate on each input, plus an optional `trend`.

    The gates have an L1 `penalty` (see `with_penalties`), which drives those of uninformative inputs to 0.
    The first layer's units are each multiplied by a linear function of the inputs, so that products, such as
    a daily profile times the season, are easy to learn.
    """

    def __init__(
        self,
        frame_shape: Sequence[int],
        outputs: int,
        *,
        hidden: Sequence[int] = (64, 64),
        penalty: float = 0.0,
        trend: nn.Module | None = None,
        **layers: Any,
    ) -> None:
        super().__init__()
        if not hidden:
            raise InputError("hidden must list at least one width. For a linear model, choose model=mlp.")
        self.gate = nn.Parameter(torch.ones(math.prod(frame_shape)))
        mlp = MLP(frame_shape, outputs, hidden=hidden, **layers)
        first_layer, activation, *other_layers = mlp.layers
        self.first = nn.Sequential(first_layer, activation)
        self.rest = nn.Sequential(*other_layers)
        self.factor = nn.Linear(self.gate.numel(), hidden[0], bias=False)
        nn.init.zeros_(self.factor.weight)
        self.trend = trend
        self.l1_penalties = {"gate": penalty}

    def forward(self, frames: Tensor) -> Tensor:
        gated = frames.reshape(frames.shape[0], len(self.gate)) * self.gate
        hidden = self.first(gated)
        outputs = self.rest(hidden.addcmul(hidden, self.factor(gated)))
        return outputs if self.trend is None else outputs + self.trend(frames)


class Trend(nn.Module):
    """A sum of piecewise-linear functions of the date, from coarse to fine.

    Knots are initialized to zero and have an L1 penalty. Beyond the training days, the trend decays linearly
    to half of its last value over `margin` days, because that level may not persist.

    Args:
        column: The index of the input that has the date, scaled to the range -2 to 2.
        days: The number of days in that range.
        outputs: The number of outputs per frame.
        margin: The number of days at each end of the range that are outside the training days.
        penalty: The strength of the penalty, per day.
    """

    knots_per_unit: Tensor
    knot_offsets: Tensor
    gains: Tensor

    def __init__(
        self, column: int, days: int, outputs: int, *, margin: int = 0, penalty: float = 0.0
    ) -> None:
        super().__init__()
        spacings = torch.tensor(_KNOT_SPACING_DAYS)
        knot_counts = days // spacings + 3
        self.column = column
        self.l1_penalties = {"knots": penalty / days}
        self.limit = 2 - 4 * max(margin - 2, 0) / days
        self.knots = nn.Parameter(torch.zeros(int(knot_counts.sum()), outputs))
        self.register_buffer("knots_per_unit", days / 4 / spacings, persistent=False)
        self.register_buffer("knot_offsets", knot_counts.cumsum(0) - knot_counts, persistent=False)
        self.register_buffer("gains", 2 * (spacings / spacings[0]).sqrt(), persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        dates = frames[:, self.column, None]
        # The offset of half a knot spacing puts each daily knot at noon.
        positions = (dates.clamp(-self.limit, self.limit) + 2) * self.knots_per_unit + 0.5
        left_indices = positions.long() + self.knot_offsets
        fractions = positions.frac()
        indices = torch.cat([left_indices, left_indices + 1], 1)
        weights = torch.cat([(1 - fractions) * self.gains, fractions * self.gains], 1)
        knots = self.knots.index_select(0, indices.flatten()).unflatten(0, indices.shape)
        margin_fractions = (dates.abs() - self.limit) / max(2 - self.limit, 1e-9)
        return (knots * weights[..., None]).sum(1) * (1 - margin_fractions.clamp(0, 1) / 2)
