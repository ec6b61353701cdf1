"""`LossReport`, which averages the losses of a batch and raises if a loss or a gradient is not finite."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hierloss.engine.gradient.objective import Objective
from hierloss.engine.plan.schedule import Window
from hierloss.engine.plan.terms import Term
from hierloss.engine.update import finite
from hierloss.errors import NonFiniteError

_MAX_PENDING_LOSSES = 1024


class NonFiniteGradientInterrupt(Exception):
    """Ends a batch before a non-finite gradient is applied. `LossReport.get_mean_losses` then raises."""


class LossReport:
    """Sums the loss of each level over rows. Losses on an accelerator are read once per batch."""

    def __init__(self, objective: Objective, device: torch.device) -> None:
        self._objective = objective
        self._device = device
        self._is_on_host = finite.is_host_device(device)
        self._loss_sums = [0.0] * len(objective.levels)
        self._is_float64 = False
        self._pending_losses: list[tuple[int, Tensor, float]] = []  # (level index, loss, weight)
        self._non_finite_flags: list[tuple[Window, Tensor]] = []

    def add_losses(self, terms: Sequence[Term], losses: Sequence[Tensor]) -> None:
        """Add the unweighted loss of each of `terms`."""
        for term, loss in zip(terms, losses, strict=True):
            self._is_float64 = self._is_float64 or loss.dtype is torch.float64
            weight = self._objective.get_term_weight(term)
            if self._is_on_host:
                self._loss_sums[term.level_index] += loss.item() * weight
            else:
                self._pending_losses.append((term.level_index, loss.detach(), weight))
                if len(self._pending_losses) == _MAX_PENDING_LOSSES:
                    self._read_pending_losses()

    def add_loss_sums(self, loss_sums: Sequence[float], is_float64: bool) -> None:
        """Add, for each level, a sum of losses times the weights of their terms."""
        self._loss_sums = [total + value for total, value in zip(self._loss_sums, loss_sums, strict=True)]
        self._is_float64 |= is_float64

    def add_non_finite_flag(self, window: Window, flag: Tensor, synchronize: bool) -> None:
        """Record `flag`, which is non-zero if the gradient for `window` is not finite.

        With `synchronize`, read `flag` now, and raise `NonFiniteGradientInterrupt` if it is set.
        """
        if not synchronize:
            self._non_finite_flags.append((window, flag))
        elif flag.item():
            self._non_finite_flags.append((window, flag))
            raise NonFiniteGradientInterrupt

    def get_totals(self) -> list[float]:
        """Return this rank's loss sum for each level, followed by 1 if a loss was float64 and 0 otherwise."""
        self._read_pending_losses()
        return [*self._loss_sums, float(self._is_float64)]

    def get_mean_losses(self, totals: Sequence[float]) -> dict[str, Tensor]:
        """Return the mean loss of each labelled level. `totals` is the sum of `get_totals` over ranks.

        Raises:
            NonFiniteError: A loss or a gradient was not finite.
        """
        *loss_sums, is_float64 = totals
        levels = self._objective.levels
        window = self._find_non_finite_window() if self._non_finite_flags else None
        level_indices = [*window.label_counts] if window else range(len(levels))
        non_finite_indices = [index for index in level_indices if not math.isfinite(loss_sums[index])]
        if non_finite_indices or window:
            names = " and ".join(repr(levels[index].name) for index in non_finite_indices or level_indices)
            location = (
                f", in the step on frames {window.start} to {window.stop - 1}"
                if window and window.stop
                else ""
            )
            raise NonFiniteError(
                f"Non-finite {'loss' if non_finite_indices else 'gradient'} at level {names}{location}. "
                "Check the real frames and labelled targets for NaN and inf, lower the learning rate, or use "
                "hierloss.diagnose to locate the operation."
            )
        dtype = torch.float64 if is_float64 else torch.float32
        return {
            level.name: torch.scalar_tensor(loss_sum / weight, dtype=dtype, device=self._device)
            for level, loss_sum, weight in zip(levels, loss_sums, self._objective.total_weights, strict=True)
            if weight
        }

    def _find_non_finite_window(self) -> Window | None:
        """Return the first window whose flag is set, or None."""
        values = torch.stack([flag.to(self._device) for _, flag in self._non_finite_flags]).tolist()
        windows = [window for (window, _), value in zip(self._non_finite_flags, values, strict=True) if value]
        return min(windows, key=lambda window: window.step_index, default=None)

    def _read_pending_losses(self) -> None:
        if self._pending_losses:
            values = torch.stack([loss for _, loss, _ in self._pending_losses]).tolist()
            for (level_index, _, weight), value in zip(self._pending_losses, values, strict=True):
                self._loss_sums[level_index] += value * weight
            self._pending_losses = []
