"""Selection of the validation method and the ensemble size, and the strata of a split."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from hierloss.data.labels import Label
from hierloss.data.layout import Layout
from hierloss.data.plan import RunContext
from hierloss.data.splits import Split

_MAX_ENSEMBLE_LABELS = 3000
_DEFAULT_MEMBER_COUNT = 5
_MIN_CROSS_FIT_GROUPS = 4  # A validation split of fewer groups could have a single label.
_MIN_LEGACY_CROSS_FIT_GROUPS = 10


@dataclass(frozen=True)
class ValidationScheme:
    """The validation method of a run.

    Attributes:
        split: The split to apply, which has no validation clips under cross-fitting.
        member_count: The number of networks in the ensemble.
        is_cross_fitted: Whether each member is validated on a fold of the training clips that it skips.
        needs_state_flag: Whether the data's state must record ``cross_fitted``. A state without that key
            is cross-fitted only if it has many groups.
    """

    split: Split
    member_count: int
    is_cross_fitted: bool
    needs_state_flag: bool


def select_validation(
    split: Split,
    labels: dict[str, Label],
    context: RunContext,
    *,
    labelled_share: float,
    group_count: int,
    has_bags: bool,
) -> ValidationScheme:
    """Select cross-fitting for few labels, no validation for few bags, and otherwise a validation split."""
    name, finest = next(iter(labels.items()))
    label_count = finest.labelled_mask.sum() * (labelled_share if name == "frame" else 1)
    has_few_labels = label_count < _MAX_ENSEMBLE_LABELS
    # Attention reads an embedding, which cannot be averaged over independently trained members.
    uses_attention = any("attention" in (label.aggregate or "") for label in labels.values())
    member_count = 1
    if context.takes_hints and not (has_bags or uses_attention):
        member_count = context.members or (_DEFAULT_MEMBER_COUNT if has_few_labels else 1)
    has_many_groups = group_count >= max(_MIN_LEGACY_CROSS_FIT_GROUPS, 2 * member_count)
    if context.resumed:
        can_cross_fit = has_many_groups or context.resumed.get("cross_fitted", False)
        skips_validation = context.resumed["validated"] is False
    else:
        can_cross_fit = group_count >= _MIN_CROSS_FIT_GROUPS
        skips_validation = has_bags and has_few_labels and not context.needs_validation
    is_cross_fitted = bool(split.val is None and member_count > 1 and can_cross_fit)
    if split.val is None and (skips_validation or is_cross_fitted):
        split = replace(split, val=0)
    return ValidationScheme(split, member_count, is_cross_fitted, is_cross_fitted and not has_many_groups)


def compute_strata(layout: Layout, labels: dict[str, Label], has_classes: bool) -> np.ndarray:
    """Return each group's most frequent class on its coarsest level, 0 for numbers, or -1 if unlabelled."""
    strata = np.full(layout.group.max() + 1, -1)
    for label in labels.values():
        groups = layout.group[layout.get_window_clips(label.span)][label.labelled_mask]
        if not has_classes:
            strata[groups] = 0
            continue
        values = np.nan_to_num(label.values[label.labelled_mask])
        class_indices = values.argmax(1) if values.shape[1] > 1 else values[:, 0].round().astype(int)
        class_count = class_indices.max(initial=0) + 1
        pairs, counts = np.unique(groups * class_count + class_indices, return_counts=True)
        pairs = pairs[np.argsort(counts, kind="stable")]  # The most frequent class is assigned last.
        strata[pairs // class_count] = pairs % class_count
    return strata
