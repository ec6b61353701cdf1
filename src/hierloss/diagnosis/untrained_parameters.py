"""``unregistered`` and ``not-optimized`` findings: parameters that get a gradient but do not change."""

from collections.abc import Iterator

import torch
from torch import nn

from hierloss.diagnosis.finding import (
    DISTRIBUTION_FIX,
    Finding,
    create_container_finding,
    create_stale_tensor_finding,
    format_names,
)
from hierloss.diagnosis.gradient_history import GradientHistory
from hierloss.diagnosis.leaf_masks import LeafMask, merge_masks
from hierloss.diagnosis.tensor_values import get_max_abs
from hierloss.diagnosis.torch_calls import Operation

_MAX_PRECISE_MAGNITUDE = 1e4  # Above this, float32 cannot represent an update of 1e-3.
_MIN_SIGNIFICANT_GRADIENT = 1e-4  # A smaller gradient may be rounding error, as for a bias before BatchNorm.
_HALF_PRECISION_DTYPES = (torch.bfloat16, torch.float16)


def find_unregistered_sources(history: GradientHistory) -> Iterator[Finding]:
    """Yield a finding for attributes such as ``nn.Parameter(...).repeat(2)``, whose reuse raises no error."""
    registry = history.registry
    known_mask = registry.registered_mask | history.optimized_mask | history.inspected_mask
    paths = [
        path
        for path, node in registry.derived_attributes.items()
        if registry.get_node_info(node).has_run and registry.get_reachable_mask(node) & ~known_mask
    ]
    if paths:
        yield create_stale_tensor_finding(
            paths,
            is_registered=False,
            in_distribution=registry.is_in_distribution(paths),
            kind="unregistered",
        )


def find_parameters_without_optimizer(
    history: GradientHistory, changed_mask: LeafMask, rewrapped_mask: LeafMask
) -> Iterator[Finding]:
    """Yield findings for the parameters that have a gradient and belong to no optimizer.

    Args:
        history: The observations from all calls of ``step``.
        changed_mask: The parameters whose values changed, which are not reported.
        rewrapped_mask: The leaves that wrap a computed tensor, which a ``no-gradient`` finding reports.
    """
    registry = history.registry
    unregistered_mask = ~registry.registered_mask
    excluded_mask = history.optimized_mask | history.written_mask | changed_mask | registry.eval_mode_mask
    excluded_mask |= registry.get_reachable_mask(*registry.derived_attributes.values()) & unregistered_mask
    excluded_mask |= history.inspected_mask & unregistered_mask  # These are differentiated, not trained.
    container_paths: list[str] = []
    distribution_paths: list[str] = []
    plain_tensor_names = []
    temporary_mask = 0
    omitted_mask = 0
    for bit, parameter in registry.iter_parameters(history.nonzero_mask & ~excluded_mask):
        container_path = registry.container_paths.get(bit) if bit & unregistered_mask else None
        if container_path and isinstance(parameter, nn.Parameter):
            in_distribution = registry.is_in_distribution([registry.get_name(parameter)])
            (distribution_paths if in_distribution else container_paths).append(container_path)
        elif container_path:
            plain_tensor_names.append(registry.get_name(parameter))
        elif bit & (registry.registered_mask | registry.persistent_mask):
            omitted_mask |= bit
        elif not bit & rewrapped_mask:
            temporary_mask |= bit
    if container_paths:
        yield create_container_finding(container_paths)
    if distribution_paths:
        yield create_container_finding(distribution_paths, in_distribution=True)
    # A repeated name belongs to a tensor that each step creates again, which is an input.
    if names := [name for name in plain_tensor_names if plain_tensor_names.count(name) == 1]:
        tensor_fix = "make it an nn.Parameter. If it is a constant, remove requires_grad."
        yield Finding(
            "unregistered",
            f"A gradient reaches {format_names(names)}, but a plain tensor with requires_grad=True is not in "
            "model.parameters(), and is never trained.",
            DISTRIBUTION_FIX if registry.is_in_distribution(names) else tensor_fix,
        )
    if temporary_mask:
        first_bit = temporary_mask & -temporary_mask
        yield Finding(
            "unregistered",
            f"A gradient reaches {format_names(registry.get_names(temporary_mask))}, which no module of the "
            "model references. A layer or Parameter that is created inside forward() is initialized again "
            "on each call, and is never trained.",
            "create it once, in __init__, and assign it to self.",
            registry.first_uses[first_bit].site,
        )
    if omitted_mask:
        names = registry.get_names(omitted_mask)
        problem = f"A gradient reaches {format_names(names)}, but no optimizer contains these parameters."
        if history.optimized_mask & ~history.reachable_mask & ~registry.get_mask(registry.model.parameters()):
            problem += (
                " The optimizer contains others, so they may have been replaced or copied after it was built."
            )
        yield Finding(
            "not-optimized",
            problem,
            "build the optimizer after all parameters exist (run one batch first if forward creates some) "
            "and include these. If they must stay constant, call requires_grad_(False) on them.",
        )


def find_ineffective_updates(
    history: GradientHistory, changed_mask: LeafMask, call_count: int
) -> Iterator[Finding]:
    """Yield findings for the gradients that an optimizer does not apply, or applies without effect.

    One parameter can be constant by design, such as a group with a learning rate of 0. Most of these checks
    therefore require that all parameters of an optimizer are affected.
    """
    registry = history.registry

    def create_finding(mask: LeafMask, cause: str, fix: str, operation: Operation | None = None) -> Finding:
        names = format_names(registry.get_names(mask))
        problem = f"A gradient reaches {names}, but {cause}, so these parameters are not trained."
        return Finding("not-optimized", problem, fix, operation.site if operation else None)

    candidate_mask = merge_masks(history.optimizer_masks) & history.nonzero_mask & ~history.written_mask
    stepped_mask = merge_masks(history.step_counts)
    if mask := candidate_mask & ~stepped_mask & ~changed_mask:
        fix = "call optimizer.step() after backward, for every optimizer."
        yield create_finding(mask, f"the optimizer did not step in {call_count} calls", fix)

    unapplied_mask = history.get_inactive_optimizer_mask(history.applied_mask)
    unapplied_mask |= history.cleared_mask & ~(history.defined_mask | registry.eval_mode_mask)
    if mask := candidate_mask & stepped_mask & unapplied_mask:
        cause = "it is always cleared before the optimizer steps"
        yield create_finding(
            mask, cause, "keep the order zero_grad(), backward(), step().", history.last_zero_grad
        )

    unchanged_optimizer_mask = history.get_inactive_optimizer_mask(changed_mask)
    unchanged_mask = candidate_mask & history.applied_mask & ~changed_mask
    rates_by_bit = {bit: rates for bit, rates in history.learning_rates.items() if bit & unchanged_mask}
    zero_rate_mask = merge_masks(bit for bit, rates in rates_by_bit.items() if not any(rates))
    if mask := zero_rate_mask & unchanged_optimizer_mask:
        fix = "set lr above zero. A warm-up that starts at 0 needs scheduler.step() after each update."
        yield create_finding(mask, "the learning rate stays at 0", fix, history.last_optimizer_step)

    warm_up_mask = merge_masks(bit for bit, rates in rates_by_bit.items() if rates[-1] > rates[0])
    magnitudes = history.last_gradient_magnitudes.items()
    significant_mask = merge_masks(
        bit for bit, magnitude in magnitudes if magnitude > _MIN_SIGNIFICANT_GRADIENT
    )
    half_precision_mask = registry.filter_parameters(lambda tensor: tensor.dtype in _HALF_PRECISION_DTYPES)
    rounded_mask = unchanged_mask & significant_mask & ~(zero_rate_mask | warm_up_mask)
    rounded_mask &= ~(half_precision_mask & history.custom_optimizer_mask)
    large_mask = registry.filter_parameters(
        lambda tensor: get_max_abs(tensor) > _MAX_PRECISE_MAGNITUDE, rounded_mask
    )
    if mask := rounded_mask & (half_precision_mask | large_mask | unchanged_optimizer_mask):
        dtype = next(parameter.dtype for _, parameter in registry.iter_parameters(mask))
        cause = f"each update is below the precision of {dtype} at the current values"
        fix = "keep the parameters in float32 and use torch.autocast for speed, or raise the learning rate."
        yield create_finding(mask, cause, fix, history.last_optimizer_step)

    reset_mask = merge_masks(
        bit
        for bit, checksums in history.pre_step_checksums.items()
        if len(checksums) > 2 and len(set(checksums)) == 1 and all(history.learning_rates[bit])
    )
    if mask := reset_mask & significant_mask & ~half_precision_mask:
        cause = "each update is overwritten with the same values before the next pass"
        fix = "initialize or load these parameters once, outside the step."
        yield create_finding(mask, cause, fix, history.last_write)
