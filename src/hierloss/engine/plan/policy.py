"""Policies, which choose the model calls that the loss of each window is computed on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from hierloss.core.level import Level
from hierloss.engine.plan.grouping import ForwardCall, Grouping
from hierloss.engine.plan.schedule import Timescale, Window, create_timescales


class Policy(ABC):
    """Chooses the calls of each step. The engine computes the exact gradient of any choice within the budget.

    The choice must depend only on the window, because plans are cached and must agree across ranks.
    """

    def get_timescales(self, levels: Sequence[Level]) -> list[Timescale]:
        """Return the sets of `levels` that share a step, shortest span first."""
        return create_timescales(levels)

    @abstractmethod
    def calls(self, window: Window, grouping: Grouping) -> list[ForwardCall]:
        """Return `grouping.fresh(window)` or `grouping.first_pass(window)`."""


class Recompute(Policy):
    """Evaluates each window with the current weights, which gives the true gradient at those weights."""

    def calls(self, window: Window, grouping: Grouping) -> list[ForwardCall]:
        return grouping.fresh(window)


class Snapshot(Policy):
    """Uses each frame's output from the weights on reaching that frame, as predicted while streaming."""

    def calls(self, window: Window, grouping: Grouping) -> list[ForwardCall]:
        return grouping.first_pass(window)


class Joint(Recompute):
    """Takes one step per batch, on the losses of all levels."""

    def get_timescales(self, levels: Sequence[Level]) -> list[Timescale]:
        create_timescales(levels)  # All policies accept the same spans.
        return [Timescale("clip", tuple(range(len(levels))))]


POLICIES: dict[str, Policy] = {"recompute": Recompute(), "snapshot": Snapshot(), "joint": Joint()}
