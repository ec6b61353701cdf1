"""Sets of autograd leaf tensors, represented as bit masks. ``TensorRegistry`` assigns the bits."""

import functools
import operator
from collections.abc import Iterable

from hierloss.diagnosis.torch_calls import Operation

type LeafMask = int

# A cut is an operation that passes no gradient, such as `detach` or `round`. This maps each cut to the
# leaves that its input depends on.
type GradientCuts = dict[Operation, LeafMask]

ALL_LEAVES: LeafMask = -1


def merge_masks(masks: Iterable[LeafMask]) -> LeafMask:
    return functools.reduce(operator.or_, masks, 0)


def merge_cuts(*all_cuts: GradientCuts) -> GradientCuts:
    merged_cuts: GradientCuts = {}
    for cuts in all_cuts:
        for operation, mask in cuts.items():
            merged_cuts[operation] = merged_cuts.get(operation, 0) | mask
    return merged_cuts
