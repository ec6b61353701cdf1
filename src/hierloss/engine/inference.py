"""Prediction and evaluation, in eval mode and without gradients."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hierloss.core import rows, torch_internals
from hierloss.core.groups import BoolArray, FrameGroups, get_span_groups
from hierloss.core.level import Level
from hierloss.engine.gradient import losses
from hierloss.engine.gradient.model_runner import ForwardKernel, ModelRunner
from hierloss.engine.plan.labels import LevelLabels
from hierloss.engine.plan.terms import Term, TermBuilder
from hierloss.errors import InputError


class _EvaluationTuple(NamedTuple):
    prediction: Tensor
    target: Tensor
    loss: Tensor
    count: int  # type: ignore[assignment]


class EvaluationResult(_EvaluationTuple):
    """The labelled rows of one level. It unpacks as `(prediction, target, loss, count)`.

    Attributes:
        prediction: The predictions, for metrics. Rows whose target is partly NaN are omitted, unless all
            of the level's metrics have `masks_nan = True`.
        target: The targets of the same rows.
        loss: The mean loss over all labelled rows.
        count: The number of labelled rows.
        weight: The total weight of the labelled rows in that mean.
    """

    weight: float


@contextmanager
def evaluation_mode(roots: Sequence[nn.Module]) -> Iterator[None]:
    """Put `roots` in eval mode and disable gradients. On exit, restore the mode of every submodule."""
    modules = [module for root in roots for module in torch_internals.get_modules(root)]
    modes: list[tuple[nn.Module, bool]] = []
    if any([module.training for module in modules]):
        modes = [(module, module.training) for module in modules]
        for root in roots:
            root.eval()
    torch.clear_autocast_cache()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, is_training in modes:  # `train` is recursive, and parents precede their children.
            if module.training != is_training:
                module.train(is_training)
        for module, is_training in modes:  # An override of `train` may have ignored its argument.
            if module.training != is_training:
                module.training = is_training
        torch.clear_autocast_cache()  # Casts made without gradients must not be reused in a training step.


class Inference:
    """Runs the model once on every real frame of a batch, and derives the predictions of `levels`."""

    def __init__(
        self, runner: ModelRunner, levels: Sequence[Level], kernel: ForwardKernel | None = None
    ) -> None:
        self._levels = levels
        self._batch = runner.batch
        self._calls, outputs = runner.run_batch(kernel)
        if outputs:
            self._outputs = rows.concatenate_rows(outputs) if len(outputs) > 1 else outputs[0]

    def predict_levels(self, before_pooling: bool) -> dict[str, Tensor]:
        """Return each level's predictions in its target shape, or as `[B, T, ...]` if `before_pooling`."""
        frame_mask = self._batch.mask
        if not self._calls:
            raise InputError(f"predict needs a real frame; the mask of shape {[*frame_mask.shape]} has none.")
        clip_count, frame_count = frame_mask.shape
        has_only_real_rows = sum([len(call.rows) for call in self._calls]) == np.count_nonzero(frame_mask)
        predictions = {}
        for level in self._levels:
            is_pooled = not (level.per_frame or before_pooling)
            groups = level.get_label_groups(frame_count) if is_pooled else get_span_groups(1, frame_count)
            if has_only_real_rows and not is_pooled:
                index = torch.cat([call.index for call in self._calls])
                values = losses.apply_readout(level, self._outputs)
            else:
                term, values = self._predict_rows(level, groups, groups.reduce_any(frame_mask), is_pooled)
                index = term.label_index
            padded = values.new_zeros(clip_count * groups.group_count, *values.shape[1:])
            predictions[level.name] = padded.index_copy_(0, index, values).unflatten(
                0, groups.get_label_shape(clip_count)
            )
        return predictions

    def evaluate_levels(self, labels: Sequence[LevelLabels | None]) -> dict[str, EvaluationResult]:
        """Return a result for each level that has labelled rows in `labels` and `target="batch"`."""
        return {
            level.name: self._evaluate_level(level, level_labels)
            for level, level_labels in zip(self._levels, labels, strict=True)
            if level_labels is not None and level.target == "batch" and level_labels.mask.any()
        }

    def _evaluate_level(self, level: Level, labels: LevelLabels) -> EvaluationResult:
        term, prediction = self._predict_rows(
            level, labels.groups, labels.mask, is_pooled=not level.per_frame
        )
        row_count = len(term.label_rows)
        total_weight = labels.total_weight
        with losses.disable_autocast(self._batch.device):
            prediction, target = losses.align_shapes(
                level, prediction, labels.targets.index_select(0, term.label_index)
            )
            loss = (
                losses.compute_loss(level, prediction, target) if total_weight else prediction.new_zeros(())
            )
        if _masks_nan(level.loss) and not all(map(_masks_nan, level.metrics.values())):
            is_complete = ~target.isnan().reshape(row_count, -1).any(1)
            prediction = prediction[is_complete]
            target = target[is_complete]
        if not labels.targets.is_floating_point():  # Classification metrics need the original integer dtype.
            target = target.to(labels.targets.dtype)
        result = EvaluationResult(prediction, target, loss, row_count)
        result.weight = total_weight
        return result

    def _predict_rows(
        self, level: Level, groups: FrameGroups, mask: BoolArray, is_pooled: bool
    ) -> tuple[Term, Tensor]:
        """Return the term for the rows in `mask [B, G]`, and the predictions of `level` for those rows."""
        length = self._batch.length
        term = TermBuilder(0, groups, mask, self._batch, length, is_pooled).create_term(
            0, length, self._calls
        )
        assert term is not None
        values = losses.apply_readout(level, self._outputs, term.gather_index)
        with losses.disable_autocast(self._batch.device):
            return term, losses.apply_aggregate(level, values, term)


def _masks_nan(loss_or_metric: object) -> bool:
    return getattr(loss_or_metric, "masks_nan", False)
