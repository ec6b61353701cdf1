"""``diagnose``: trace several calls of a training step, collect the findings, and restore the state."""

from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.optim import Optimizer

from hierloss.diagnosis import no_gradient, non_finite, stale_graphs, untrained_parameters
from hierloss.diagnosis.finding import Finding, format_names
from hierloss.diagnosis.leaf_masks import merge_masks
from hierloss.diagnosis.tracer import StepTracer
from hierloss.diagnosis.training_state import TrainingState
from hierloss.errors import InputError, NonFiniteError

_CONFIRMATION_CALLS = 2
# Gradient accumulation, delayed updates and a GradScaler's skipped steps all postpone an optimizer's step.
_MAX_CALLS_WITHOUT_STEP = 65
_NAN_INPUT_ERRORS = (
    "but found invalid values",
    "probability tensor contains",
    "should be between 0 and 1",
    "contained non-finite values",
    "failed to converge",
    "is not positive-definite",
)


def diagnose(
    model: nn.Module,
    optimizer: Optimizer | Iterable[Optimizer],
    step: Callable[[], object],
    *,
    calls: int = 4,
) -> list[Finding]:
    """Run ``step`` several times, and return one finding per fault, or an empty list if there is none.

    Parameters, gradients, buffers, random state, and the optimizers with their schedulers and their ``Loop``
    are restored afterwards, also if ``step`` raises. State outside these, such as a data iterator, is not.

    Args:
        model: The module that ``step`` trains. Wrap several modules in an ``nn.ModuleDict``.
        optimizer: The optimizer of ``model``, or a list of optimizers.
        step: A function without arguments that runs one training iteration: forward, backward and update.
        calls: The minimum number of calls of a correct ``step``. Two more calls confirm that a parameter is
            not trained. Calls continue until each optimizer has stepped twice, up to 65 calls.

    Raises:
        Exception: Any exception from ``step``, except an autograd error that a finding explains.
    """
    optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be an nn.Module, got a {type(model).__name__}")
    if not optimizers or not all(isinstance(item, Optimizer) for item in optimizers):
        raise InputError(f"optimizer must be a torch.optim instance or a list of them, got {optimizer!r}")
    if not callable(step):
        raise InputError(f"step must be a function that runs one training iteration, got {step!r}")
    if not isinstance(calls, int) or calls < 2:
        raise InputError(f"calls must be an integer of at least 2, got {calls!r}")

    state = TrainingState(model, optimizers)
    try:
        # The tracer cannot intercept compiled operations, and Dynamo must not trace the tracer.
        with torch.compiler.set_stance("force_eager"):
            return _trace_calls(StepTracer(model, optimizers, state), step, calls)
    finally:
        state.restore_state()


def _trace_calls(tracer: StepTracer, step: Callable[[], object], min_calls: int) -> list[Finding]:
    history = tracer.history
    while True:
        try:
            tracer.trace_step(step)
        except Exception as error:
            if isinstance(error, StopIteration) and tracer.call_count > 2:  # The data iterator is exhausted.
                return _collect_findings(tracer)
            if (cause := _explain_error(tracer, error)) is None:
                raise
            return [cause, *_collect_partial_findings(tracer)]
        if cause := tracer.fatal_finding or tracer.stale_finding:
            return [cause, *_collect_partial_findings(tracer)]
        has_manual_updates = history.written_mask & merge_masks(history.optimizer_masks)
        awaits_step = history.get_min_step_count() < 2 and not has_manual_updates
        if tracer.call_count >= min_calls and not (
            awaits_step and tracer.call_count < _MAX_CALLS_WITHOUT_STEP
        ):
            findings = _collect_findings(tracer)
            if not findings or tracer.call_count >= min_calls + _CONFIRMATION_CALLS:
                return findings


def _explain_error(tracer: StepTracer, error: Exception) -> Finding | None:
    if finding := tracer.finding_by_error.get(error) or tracer.fatal_finding or tracer.loss_finding:
        return finding
    if isinstance(error, NonFiniteError) or "is non-finite, so it cannot be clipped" in str(error):
        return _get_non_finite_finding(tracer)
    origin = tracer.dataflow.last_non_finite_origin
    if origin and origin.first_nan_operation and any(text in str(error) for text in _NAN_INPUT_ERRORS):
        return non_finite.explain_forward_value(origin, "Torch then raises an error on the NaN.")
    return None


def _get_non_finite_finding(tracer: StepTracer) -> Finding | None:
    if finding := tracer.loss_finding or tracer.gradient_finding:
        return finding
    origin = tracer.dataflow.last_non_finite_origin
    return non_finite.explain_forward_value(origin) if origin else None


def _collect_partial_findings(tracer: StepTracer) -> list[Finding]:
    """Return the findings that are valid although a fault ended the run early."""
    changed_mask = tracer.registry.filter_parameters(tracer.state.has_changed)
    findings = untrained_parameters.find_parameters_without_optimizer(
        tracer.history, changed_mask, tracer.dataflow.rewrapped_mask
    )
    # If the first call did not complete, a manual update or another optimizer's step may not have run.
    return [finding for finding in findings if tracer.call_count > 1 or finding.kind == "unregistered"]


def _collect_findings(tracer: StepTracer) -> list[Finding]:
    history = tracer.history
    registry = tracer.registry
    dataflow = tracer.dataflow
    changed_mask = registry.filter_parameters(tracer.state.has_changed)
    if not changed_mask and not history.applied_mask:
        # A GradScaler or a check in user code may have skipped every update.
        may_have_skipped = tracer.loss_finding or tracer.gradient_finding or not tracer.backward_count
        if may_have_skipped and (cause := _get_non_finite_finding(tracer)):
            return [cause]
        if not tracer.backward_count:
            names = format_names(registry.get_names(merge_masks(history.optimizer_masks)))
            problem = f"The step never calls backward, so no gradient reaches {names}."
            return [Finding("no-gradient", problem, "call loss.backward() before optimizer.step().")]
    # If forward() replaces a parameter with a new one of the same name, only the new one is reported.
    unoptimized_names = set(registry.get_names(history.nonzero_mask & ~history.optimized_mask))
    replaced_mask = registry.filter_parameters(lambda tensor: registry.get_name(tensor) in unoptimized_names)
    candidate_mask = history.optimized_mask & ~registry.eval_mode_mask
    blocked_counts = tracer.clamped_entries.count_blocked_entries(
        candidate_mask & merge_masks(history.step_counts) & ~history.written_mask
    )
    clamped_mask = merge_masks(blocked_counts)
    zeroed_mask = merge_masks(history.zero_gradient_cuts.values()) & ~history.nonzero_mask
    return [
        *filter(None, [tracer.clamp_bound_finding]),
        *stale_graphs.find_graph_leaks(registry),
        *tracer.stale_gradients.iter_findings(),
        *untrained_parameters.find_unregistered_sources(history),
        *untrained_parameters.find_parameters_without_optimizer(
            history, changed_mask, dataflow.rewrapped_mask
        ),
        *untrained_parameters.find_ineffective_updates(history, changed_mask, tracer.call_count),
        *tracer.clamped_entries.iter_findings(blocked_counts),
        *no_gradient.iter_findings(
            history,
            tracer.state,
            changed_mask=changed_mask,
            excluded_mask=replaced_mask | clamped_mask,
            target_only_mask=dataflow.target_only_mask,
        ),
        *tracer.cancellations.iter_findings(candidate_mask & ~(zeroed_mask | clamped_mask), tracer.state),
    ]
