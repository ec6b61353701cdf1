"""The provenance of a tensor: its source leaves, its non-finite values, and its terms as a sum.

A summand without a gradient only adds a constant to the loss. A detached factor or target still affects the
gradient, as baselines and normalizers do. Loss terms are therefore propagated through sums and constant
factors, and through no other operation.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from hierloss.diagnosis.leaf_masks import GradientCuts, LeafMask, merge_cuts, merge_masks
from hierloss.diagnosis.torch_calls import Operation

_ADDITIONS = {"add", "sub", "rsub", "stack", "cat"}
_PRODUCTS = {"mul", "div", "matmul", "dot"}
_REDUCTIONS = {"sum", "mean"}
_TERM_PRESERVING_OPERATIONS = _ADDITIONS | _PRODUCTS | {"neg", "detach", "data", "clone", "to", "float"}
_TERM_PRESERVING_OPERATIONS |= {"double", "view", "reshape", "squeeze", "unsqueeze"}


class LossTerm(NamedTuple):
    """A summand that depends on some leaves through a gradient cut."""

    added_by: Operation
    reachable_mask: LeafMask
    cuts: tuple[tuple[Operation, LeafMask], ...]
    float_value: float | None = None  # Set for a Python float, whose dependence on the cuts is only inferred.


@dataclass(frozen=True)
class SumDecomposition:
    """The structure of a tensor as a sum.

    Attributes:
        terms: The summands that depend on a cut, or ``None`` if the tensor is a single term.
        summand_tokens: One unique object per summand.
        is_straight_through: Whether the sum contains ``x - x.detach()``, so its constants are intentional.
    """

    terms: frozenset[LossTerm] | None = None
    summand_tokens: frozenset[object] = field(default_factory=lambda: frozenset([object()]))
    is_straight_through: bool = False


class NonFiniteOrigin(NamedTuple):
    """The operation that first produced or received an inf or a NaN."""

    operation: Operation
    input_name: str | None = None  # Set if this input of the operation was already non-finite.
    max_abs_input: float = 0.0
    first_nan_operation: Operation | None = None

    @property
    def is_from_backward(self) -> bool:
        """Whether the value is a gradient, so that the cause is in an earlier backward pass."""
        return self.operation.name in ("grad", "autograd.grad")


@dataclass(frozen=True)
class Provenance:
    """The dependencies of one value.

    Attributes:
        reachable_mask: The leaves that a gradient of the value reaches.
        cuts: The leaves that the value depends on through an operation that passes no gradient.
        decomposition: The structure of the value as a sum.
        non_finite_origin: The origin of the value's inf or NaN entries, if it has any.
        sequence_number: The sequence number of the value's ``grad_fn``, to detect untraced changes.
    """

    reachable_mask: LeafMask = 0
    cuts: GradientCuts = field(default_factory=dict)
    decomposition: SumDecomposition = field(default_factory=SumDecomposition)
    non_finite_origin: NonFiniteOrigin | None = None
    sequence_number: int | None = None

    @property
    def dependency_mask(self) -> LeafMask:
        """All leaves that the value depends on, with or without a gradient."""
        return self.reachable_mask | merge_masks(self.cuts.values())


class Operand(NamedTuple):
    """An argument of a torch call: a tensor, a float, or ``None`` for a value converted from a tensor."""

    value: Tensor | float | None
    provenance: Provenance

    @property
    def is_scalar(self) -> bool:
        return not isinstance(self.value, Tensor) or self.value.numel() == 1


def decompose_output(operation: Operation, operands: list[Operand]) -> SumDecomposition:
    """Return the decomposition of the result of applying ``operation`` to ``operands``."""
    if operation.name in _ADDITIONS and len(operands) > 1:
        return _decompose_addition(operation, operands)
    if operation.name in _PRODUCTS and len(operands) == 2:
        left, right = operands
        if _is_constant_factor(right):
            return left.provenance.decomposition
        if _is_constant_factor(left) and operation.name != "div":
            return right.provenance.decomposition
    if len(operands) == 1:
        decomposition = operands[0].provenance.decomposition
        if operation.name in _TERM_PRESERVING_OPERATIONS:
            return decomposition
        if operation.name in _REDUCTIONS:
            return SumDecomposition(
                decomposition.terms, is_straight_through=decomposition.is_straight_through
            )
    return SumDecomposition()


def _is_constant_factor(operand: Operand) -> bool:
    return not operand.provenance.reachable_mask and (operand.is_scalar or not operand.provenance.cuts)


def _decompose_addition(operation: Operation, operands: list[Operand]) -> SumDecomposition:
    summands = [operand.provenance for operand in operands]
    differentiable_summands = [summand for summand in summands if summand.reachable_mask]
    differentiable_tokens = _merge_tokens(differentiable_summands)
    constant_tokens = _merge_tokens([summand for summand in summands if not summand.reachable_mask])
    tokens = differentiable_tokens | constant_tokens
    has_straight_through_summand = any(summand.decomposition.is_straight_through for summand in summands)
    if differentiable_tokens & constant_tokens or has_straight_through_summand:
        return SumDecomposition(frozenset(), tokens, is_straight_through=True)
    if not differentiable_summands:
        return SumDecomposition(None, tokens)
    subtracts_baseline = operation.name in ("sub", "rsub") and not all(item.is_scalar for item in operands)
    terms: set[LossTerm] = set()
    for value, summand in operands:
        if summand.decomposition.terms is not None and summand.reachable_mask:
            terms |= summand.decomposition.terms
        elif summand.cuts and not subtracts_baseline:
            # A shift that another summand also uses, such as the maximum in log-sum-exp, is not a loss term.
            shared_cuts = merge_cuts(
                *(other.cuts for other in differentiable_summands if other is not summand)
            )
            cuts = tuple((cut, mask) for cut, mask in summand.cuts.items() if mask & ~shared_cuts.get(cut, 0))
            if cuts:
                float_value = value if isinstance(value, float) else None
                terms.add(LossTerm(operation, summand.reachable_mask, cuts, float_value))
    return SumDecomposition(frozenset(terms), tokens)


def _merge_tokens(summands: list[Provenance]) -> frozenset[object]:
    return frozenset().union(*(summand.decomposition.summand_tokens for summand in summands))
