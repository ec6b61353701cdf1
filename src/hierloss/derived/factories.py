"""Factories for two common ``Derived`` values: ``constrained`` and ``partly_learnable``."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.distributions import constraints, transform_to

from hierloss.derived.core import Derived
from hierloss.errors import InputError


def constrained(initial: Tensor | ArrayLike, constraint: constraints.Constraint) -> Derived:
    """Return a learnable value that starts at ``initial`` and always satisfies ``constraint``.

    The value is ``torch.distributions.transform_to(constraint)`` applied to an unconstrained parameter.

    Args:
        initial: A tensor, a number or nested lists of numbers, strictly inside ``constraint``.
        constraint: One of ``torch.distributions.constraints``, such as ``positive`` or ``interval(2, 5)``.
    """
    value = _to_floating_tensor("initial", initial)
    try:
        transform = transform_to(constraint)
    except NotImplementedError:
        raise InputError(
            f"constraint must be a continuous one from torch.distributions.constraints, got {constraint!r}"
        ) from None
    bounds = _get_bounds(constraint)
    if any(getattr(bound, "requires_grad", False) for bound in bounds.values()):
        raise InputError(
            f"constraint must have fixed bounds, got {constraint}. For a learnable bound, write the "
            "transform as an hl.Derived: Derived(lambda raw, low: low + raw.exp(), raw, low)"
        )
    unconstrained = transform.inv(value) if value.is_meta else _invert_initial_value(value, constraint)
    tensor_bounds = {name: nn.Buffer(bound) for name, bound in bounds.items() if isinstance(bound, Tensor)}
    return Derived(
        _ConstraintTransform(constraint, list(tensor_bounds)), unconstrained, *tensor_bounds.values()
    )


def partly_learnable(values: Tensor | ArrayLike, learnable_mask: Tensor | ArrayLike) -> Derived:
    """Return a tensor that starts at ``values``, and is trained only where ``learnable_mask`` is true.

    The parameter contains only the learnable entries, so weight decay does not change the other entries.
    """
    fixed_values = _to_floating_tensor("values", values)
    # A list or an array is converted on the CPU, so that its values are readable under the meta device.
    with torch.device(getattr(learnable_mask, "device", "cpu")):
        mask = _to_floating_tensor("learnable_mask", learnable_mask)
    if mask.shape != fixed_values.shape:
        raise InputError(
            f"learnable_mask must have the shape of values, {tuple(fixed_values.shape)}, "
            f"got {tuple(mask.shape)}"
        )
    if mask.is_meta:
        indices = mask.flatten().long()
    elif ((mask == 0) | (mask == 1)).all():
        indices = mask.flatten().nonzero().flatten().to(fixed_values.device)
    else:
        raise InputError(f"learnable_mask must contain only True and False, got {mask}")
    derived = Derived(_scatter_entries, fixed_values.flatten()[indices], nn.Buffer(fixed_values), indices)
    if mask.is_meta:
        derived.register_load_state_dict_pre_hook(_resize_sources)
    return derived


class _ConstraintTransform:
    """Applies ``transform_to(constraint)``. The bounds in ``bound_names`` are passed as buffers."""

    def __init__(self, constraint: constraints.Constraint, bound_names: list[str]) -> None:
        self.constraint = constraint
        self.bound_names = bound_names
        self.transform: Callable[[Tensor], Tensor] = transform_to(constraint)
        if not bound_names and constraint in (constraints.positive, constraints.nonnegative):
            self.transform = torch.exp  # This omits the identity affine step of torch's transform.

    def __call__(self, unconstrained: Tensor, *tensor_bounds: Tensor) -> Tensor:
        if not tensor_bounds:
            return self.transform(unconstrained)
        bounds = _get_bounds(self.constraint)
        bounds.update(zip(self.bound_names, tensor_bounds, strict=True))
        return transform_to(type(self.constraint)(**bounds))(unconstrained)

    def __repr__(self) -> str:
        return repr(self.constraint)


def _get_bounds(constraint: constraints.Constraint) -> dict[str, Tensor | float]:
    return {
        name: getattr(constraint, name)
        for name in ("lower_bound", "upper_bound")
        if hasattr(constraint, name)
    }


def _invert_initial_value(value: Tensor, constraint: constraints.Constraint) -> Tensor:
    """Return the unconstrained preimage of ``value``, which must be strictly inside ``constraint``."""
    try:
        is_valid = value.dim() >= constraint.event_dim and constraint.check(value).all()
        unconstrained = transform_to(constraint).inv(value) if is_valid else None
    except RuntimeError as error:  # The shape does not match the bounds, or the matrix is singular.
        raise InputError(f"initial value must lie inside {constraint}, got {value}: {error}") from error
    if unconstrained is None:
        raise InputError(f"initial value must satisfy the constraint {constraint}, got {value}")
    is_on_bound = any((value == bound).any() for bound in _get_bounds(constraint).values())
    if is_on_bound or not unconstrained.isfinite().all():
        raise InputError(
            f"initial value must be finite and strictly inside the constraint {constraint}, "
            f"because the gradient is zero on the boundary, got {value}"
        )
    return unconstrained


def _resize_sources(derived: nn.Module, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    """Resize the learnable entries and their indices to ``state_dict``, since a meta mask has no values."""
    for name in ("source0", "source2"):
        source = getattr(derived, name)
        if prefix + name in state_dict and source.shape != state_dict[prefix + name].shape:
            source.data = source.new_empty(state_dict[prefix + name].shape)


def _scatter_entries(learnable_entries: Tensor, fixed_values: Tensor, indices: Tensor) -> Tensor:
    return fixed_values.flatten().scatter(0, indices, learnable_entries).view(fixed_values.shape)


def _to_floating_tensor(argument_name: str, values: object) -> Tensor:
    try:
        tensor = torch.as_tensor(values).detach().clone()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{argument_name} must be a tensor or nested lists of numbers, got {values!r}"
        ) from error
    return (
        tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.to(torch.get_default_dtype())
    )
