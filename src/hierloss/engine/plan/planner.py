"""`Planner`, which combines the schedule and the policy into an immutable plan for a batch."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hierloss.core.groups import FloatArray
from hierloss.core.level import Level
from hierloss.engine.plan.grouping import ForwardCall, Grouping, RowSet
from hierloss.engine.plan.labels import FlatBatch, LevelLabels
from hierloss.engine.plan.policy import Policy
from hierloss.engine.plan.schedule import Window, count_labels, schedule_windows
from hierloss.engine.plan.terms import Term, TermBuilder

_MAX_CACHED_PLANS = 64
_MAX_CACHED_LENGTH = 256  # The plan of a longer clip is large, and cheap relative to its steps.
_MAX_CACHED_ROWS = 16_384


class ScheduledCall(NamedTuple):
    """A call and the users of its result."""

    call: ForwardCall
    consumer_indices: Sequence[int]  # The indices of the steps that read its outputs.
    successor_count: int  # The number of calls that start from its output state.


class Step(NamedTuple):
    """One optimizer step, and this rank's work for it.

    Attributes:
        window: The frames of the step.
        calls: The calls whose outputs the losses read.
        terms: One term for each level that has labels on this rank.
        scheduled_calls: The calls to run after the previous step, for this step or a later one.
        starting_step_indices: The steps that are not direct and whose first call may be in `scheduled_calls`.
        uses_old_weights: Whether `calls` may use earlier weights on any rank.
        is_direct: Whether the step's only call is the last to run, so that one backward pass is enough.
        shares_calls: Whether a later step also reads one of `calls`.
    """

    window: Window
    calls: Sequence[ForwardCall]
    terms: Sequence[Term]
    scheduled_calls: Sequence[ScheduledCall]
    starting_step_indices: Sequence[int]
    uses_old_weights: bool
    is_direct: bool
    shares_calls: bool


@dataclass(frozen=True, eq=False)
class StepPlan:
    """The steps of a batch. A plan hashes by identity, so a backend can use it as a weak cache key."""

    steps: Sequence[Step]
    label_counts: Sequence[int]  # By level, the number of labelled rows on all ranks.
    has_single_row_call: bool
    max_call_length: int  # In frames.


class Planner:
    """Creates plans. A plan depends only on the masks of frames and labels, so recurring ones are cached."""

    def __init__(self, levels: Sequence[Level], policy: Policy) -> None:
        self._levels = levels
        self.policy = policy
        self.timescales = policy.get_timescales(levels)
        self._plans: OrderedDict[Hashable, StepPlan] = OrderedDict()
        self._last_builders: dict[int, tuple[Hashable, TermBuilder]] = {}

    def __getstate__(self) -> dict[str, Any]:
        # Pickling a long chain of calls would exceed the recursion limit.
        return vars(self) | {"_plans": OrderedDict(), "_last_builders": {}}

    def get_plan(
        self,
        batch: FlatBatch,
        labels: Sequence[LevelLabels | None],
        level_weights: Sequence[float],
        global_counts: FloatArray | None,
        grouping_type: type[Grouping],
        max_rows: int,
    ) -> StepPlan:
        """Return the plan for `batch`.

        Args:
            batch: The frames on this rank.
            labels: The labels of each level on this rank.
            level_weights: The weight of each level.
            global_counts: The result of `count_labels` summed over ranks, or None for a single process.
            grouping_type: The grouping of rows that the model requires.
            max_rows: The maximum number of rows in one call.
        """
        is_active = (*map(bool, level_weights),)
        masks = [batch.mask.tobytes(), *[level_labels and level_labels.cache_key for level_labels in labels]]
        if global_counts is not None:
            masks += global_counts[0].tobytes(), (global_counts[1] > 0).tobytes()
        key: Any = (batch.mask.shape, batch.device, is_active, grouping_type, max_rows, *masks)
        if key in self._plans:
            self._plans.move_to_end(key)
            return self._plans[key]

        counts = count_labels(labels, batch.length) if global_counts is None else global_counts
        windows = schedule_windows(self.timescales, counts, is_active)
        steps = self._create_steps(batch, labels, windows, counts.shape[2], grouping_type, max_rows)
        calls = [scheduled.call for step in steps for scheduled in step.scheduled_calls]
        plan = StepPlan(
            steps,
            label_counts=[int(sum(level_counts)) for level_counts in counts[0].tolist()],
            has_single_row_call=1 in [len(call.rows) for call in calls],
            max_call_length=max([call.stop - call.start for call in calls], default=0),
        )
        if batch.mask.shape[1] <= _MAX_CACHED_LENGTH and batch.mask.size <= _MAX_CACHED_ROWS:
            self._plans[key] = plan
            if len(self._plans) > _MAX_CACHED_PLANS:
                self._plans.popitem(last=False)
        return plan

    def _get_term_builder(
        self, level_index: int, labels: LevelLabels, batch: FlatBatch, length: int
    ) -> TermBuilder:
        """Reuse the level's last builder if its masks are unchanged, as they often are when others change."""
        key = batch.mask.shape, batch.device, length, batch.mask.tobytes(), labels.mask.tobytes()
        if level_index in self._last_builders and self._last_builders[level_index][0] == key:
            return self._last_builders[level_index][1]
        is_pooled = not self._levels[level_index].per_frame
        builder = TermBuilder(level_index, labels.groups, labels.mask, batch, length, is_pooled)
        if batch.mask.size <= _MAX_CACHED_ROWS:
            self._last_builders[level_index] = key, builder
        return builder

    def _create_steps(
        self,
        batch: FlatBatch,
        labels: Sequence[LevelLabels | None],
        windows: Sequence[Window],
        length: int,
        grouping_type: type[Grouping],
        max_rows: int,
    ) -> list[Step]:
        if not windows:
            return []
        builders = {
            level_index: self._get_term_builder(level_index, level_labels, batch, length)
            for level_index, level_labels in enumerate(labels)
            if level_labels
        }
        required_rows = [
            RowSet.compute_union(
                [builders[index].frame_rows for index in timescale.level_indices if index in builders]
                or [RowSet(np.zeros_like(batch.mask), length, batch.device)]
            )
            for timescale in self.timescales
        ]
        grouping = grouping_type(batch, self.timescales, windows, required_rows, length, max_rows)
        calls_by_step = [self.policy.calls(window, grouping) for window in windows]
        consumers: dict[ForwardCall, list[int]] = {call: [] for call in grouping.get_unconditional_calls()}
        for step_index, calls in enumerate(calls_by_step):
            for call in calls:
                consumers.setdefault(call, []).append(step_index)
        scheduled_by_step = _schedule_calls(consumers, len(windows))

        starting_by_step: list[list[int]] = [[] for _ in windows]
        steps = []
        for window, calls, scheduled, starting in zip(
            windows, calls_by_step, scheduled_by_step, starting_by_step, strict=True
        ):
            terms = [
                term
                for index in window.label_counts
                if index in builders
                and (term := builders[index].create_term(window.start, window.stop, calls))
                and _has_weight(labels[index], term)
            ]
            uses_old_weights = window.step_index in grouping.old_weight_steps
            is_direct = (
                not uses_old_weights
                and len(calls) == 1
                and bool(scheduled)
                and scheduled[-1].call is calls[0]
            )
            if not is_direct:
                starting_by_step[window.first_step_index].append(window.step_index)
            shares_calls = any([consumers[call][-1] != window.step_index for call in calls])
            steps.append(
                Step(window, calls, terms, scheduled, starting, uses_old_weights, is_direct, shares_calls)
            )
        return steps


def _schedule_calls(consumers: dict[ForwardCall, list[int]], step_count: int) -> list[list[ScheduledCall]]:
    """Return, for each step, the calls to run before it."""
    successor_counts: dict[ForwardCall | None, int] = {}
    for call in consumers:
        successor_counts[call.previous_call] = successor_counts.get(call.previous_call, 0) + 1
    scheduled_by_step: list[list[ScheduledCall]] = [[] for _ in range(step_count)]
    for call in sorted(consumers, key=_get_sort_key) if len(consumers) > 1 else consumers:
        scheduled_by_step[call.step_index].append(
            ScheduledCall(call, consumers[call], successor_counts.get(call, 0))
        )
    return scheduled_by_step


def _get_sort_key(call: ForwardCall) -> tuple[bool, int, list[int]]:
    return call.is_repeat, call.start, call.rows[:1].tolist()


def _has_weight(labels: Any, term: Term) -> bool:
    """Return False if all rows of `term` have weight zero, because their mean would divide by zero."""
    return labels.row_weights is None or bool(labels.row_weights.ravel()[term.label_rows].any())
