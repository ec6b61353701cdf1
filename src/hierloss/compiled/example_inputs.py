"""Example frames and targets on which the model and the losses are traced and analyzed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hierloss.core import rows
from hierloss.core.level import Level
from hierloss.core.rows import Rows
from hierloss.engine.backend_interface import (
    BatchContext,
    ModelRunner,
    Term,
    compute_term_losses,
    disable_autocast,
    sum_weighted_losses,
)


@dataclass
class ExampleBatch:
    """Inputs of one model call and of its losses."""

    frames: Rows
    mask: Tensor | None  # None unless the model is temporal.
    terms: list[Term]
    targets: list[Tensor | None]


class ExampleInputs:
    """One unpadded frame of the data, and one target for each level that has had a label.

    Attributes:
        frame: The frame, without batch and time dimensions.
        terms: One loss term for each level that has had a label.
        targets: For each level, the targets of its term, or None.
        batches: The same values, repeated to several sizes.
        tensor_ids: The `id` of each tensor in `batches`.
    """

    def __init__(self, runner: ModelRunner, level_count: int) -> None:
        self.frame = get_first_unpadded_frame(runner)
        self.terms: list[Term] = []
        self.targets: list[Any] = [None] * level_count
        self.batches: list[ExampleBatch] = []
        self.tensor_ids: set[int] = set()

    def add_new_levels(self, context: BatchContext) -> None:
        """Add a term and a target for each level that has its first label in the plan of `context`."""
        previous_term_count = len(self.terms)
        if previous_term_count == len(self.targets):
            return
        row_count = 4 if context.runner.is_temporal else 2
        for term in (term for step in context.plan.steps for term in step.terms):
            if self.targets[term.level_index] is None:
                repeated_term = term._replace(label_index=term.label_index[:1].repeat(row_count))
                (self.targets[term.level_index],) = context.objective.gather_targets([repeated_term])
                self.terms.append(_resize_term(term, row_count))
        if len(self.terms) > previous_term_count:
            self.build_batches(context.runner, context.plan.max_call_length)

    def build_batches(self, runner: ModelRunner, max_call_length: int) -> None:
        """Set `batches` to small and large sizes, so that tracing covers both sides of a branch on a size."""
        stride = runner.batch.stride
        max_length = min(max_call_length * stride, runner.batch.input_length)
        shapes = [(1, 1), (2, 2 * stride), (128, max_length)] if runner.is_temporal else [(1,), (2,), (8192,)]
        if runner.batch_norms:  # BatchNorm rejects a single row in training mode.
            shapes = shapes[1:]
        self.batches = [self._build_batch(runner, shape) for shape in shapes]
        self.tensor_ids = set()
        for batch in self.batches:
            layouts = [tensor for term in batch.terms for tensor in term.layout]
            self.tensor_ids.update(
                map(id, [*rows.get_tensors(batch.frames), batch.mask, *batch.targets, *layouts])
            )

    def _build_batch(self, runner: ModelRunner, shape: tuple[int, ...]) -> ExampleBatch:
        row_count = shape[0] * math.ceil(math.prod(shape[1:]) / runner.batch.stride)
        return ExampleBatch(
            expand_frame(self.frame, shape),
            torch.ones(shape, dtype=torch.bool, device=runner.batch.device) if runner.is_temporal else None,
            [_resize_term(term, row_count) for term in self.terms],
            [
                None if target is None else target[0].expand(row_count, *target.shape[1:])
                for target in self.targets
            ],
        )


def get_first_unpadded_frame(runner: ModelRunner) -> Rows:
    """Return a copy of the first frame in the batch of `runner` that is not padding."""
    row_index = int(runner.batch.input_mask.argmax())
    return rows.map_tensors(lambda tensor: tensor[row_index].clone(), runner.batch.frames)


def expand_frame(frame: Rows, shape: tuple[int, ...]) -> Rows:
    """Return a view that repeats `frame` along the leading dimensions `shape`."""
    return rows.map_tensors(lambda tensor: tensor.expand(*shape, *tensor.shape), frame)


def compute_example_losses(
    levels: Sequence[Level],
    terms: Sequence[Term],
    targets: Sequence[Any],
    outputs: Rows,
    device: torch.device,
) -> list[Tensor]:
    """Return the weighted loss of each of `terms`. `targets` is indexed by level."""
    term_targets = [targets[term.level_index].clone() for term in terms]
    term_losses = compute_term_losses(levels, terms, outputs, term_targets, disable_autocast(device))
    return [
        sum_weighted_losses([(levels[term.level_index], loss, 1.0, 1.0)])
        for term, loss in zip(terms, term_losses, strict=True)
    ]


def _resize_term(term: Term, row_count: int) -> Term:
    """Return a term of the same level with `row_count` labels, each of which covers one frame."""
    label_indices = torch.arange(row_count, device=term.label_index.device)
    if term.mask is None:
        return Term(term.level_index, term.label_rows, label_indices)
    length = term.mask.shape[1]
    mask = (torch.arange(length, device=label_indices.device) == 0).expand(row_count, length)
    return Term(term.level_index, term.label_rows, label_indices, None, label_indices * length, mask)
