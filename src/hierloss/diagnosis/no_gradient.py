"""``no-gradient`` findings for parameters and loss terms that affect the loss only through a gradient cut."""

from collections import defaultdict
from collections.abc import Iterator

import torch

from hierloss.diagnosis.backward_pass import BackwardPass
from hierloss.diagnosis.finding import Finding, format_names, format_site
from hierloss.diagnosis.gradient_history import GradientHistory
from hierloss.diagnosis.leaf_masks import GradientCuts, LeafMask, merge_cuts, merge_masks
from hierloss.diagnosis.provenance import LossTerm
from hierloss.diagnosis.registry import TensorRegistry
from hierloss.diagnosis.torch_calls import Operation
from hierloss.diagnosis.training_state import TrainingState

_DISCONNECTED_GRAPH_ERRORS = ("does not require grad", "not have been used in the graph")
_MAX_LISTED_CUTS = 3
_MAX_RELATIVE_COPY_DISTANCE = 0.5
_FIX_BY_OPERATION = {
    **dict.fromkeys(
        ["item", "float", "int", "tolist", "numpy", "array"],
        "use the tensor itself with torch functions, and convert it only for logging.",
    ),
    **dict.fromkeys(
        ["tensor", "as_tensor", "new_tensor"],
        "this copies values only. Build it with torch.stack or torch.cat, or use hl.partly_learnable.",
    ),
    **dict.fromkeys(
        ["sample", "normal", "bernoulli", "multinomial", "poisson"],
        "sample with rsample() or mean + std * torch.randn_like(std). For a discrete distribution, put "
        "log_prob in the loss or use F.gumbel_softmax.",
    ),
    **dict.fromkeys(
        ["detach", "data"],
        "remove it from this path. If it was added to avoid an in-place error, recompute the outputs after "
        "the update instead; hl.Loop does so for a clip loss. Freeze parameters with requires_grad_(False).",
    ),
    **dict.fromkeys(
        ["Parameter(...)", "Tensor(...)"],
        "the constructor creates a new leaf. Use the computed tensor directly.",
    ),
    "no_grad": "move this out of torch.no_grad(). If these parameters must stay constant, call "
    "requires_grad_(False) on them.",
    "checkpoint": "pass use_reentrant=False: the reentrant form needs an input that requires grad.",
    "autograd.grad": "pass create_graph=True, so that the gradient is differentiable.",
    "grad": "compute the gradient with torch.autograd.grad(..., create_graph=True).",
}
_DEFAULT_FIX = (
    "its derivative is zero or undefined. Use a smooth approximation (softmax or sigmoid), or a "
    "straight-through estimator: soft + (hard - soft).detach()."
)


def explain_backward_error(backward_pass: BackwardPass, cuts: GradientCuts, message: str) -> Finding | None:
    """Return the cause of the torch error ``message``, if it reports that a loss is not differentiable."""
    registry = backward_pass.registry
    backward = backward_pass.operation
    if "derivative for" in message and "is not implemented" in message:
        node = backward_pass.current_node
        cuts = {backward_pass.get_operation(node): registry.get_reachable_mask(node)}
        return _create_cut_finding(registry, cuts, f"Torch has no derivative for it, so {backward} fails.")
    if not any(text in message for text in _DISCONNECTED_GRAPH_ERRORS):
        return None
    if cuts:
        return _create_cut_finding(registry, cuts, f"{backward} has no graph to differentiate, and fails.")
    problem = f"{backward} fails, because the output does not depend on a tensor that it must differentiate."
    if frozen_mask := registry.filter_parameters(lambda tensor: not tensor.requires_grad):
        problem += f" Note requires_grad=False on {format_names(registry.get_names(frozen_mask))}."
    fix = "call requires_grad_(True) on each tensor that needs a gradient, before the forward pass uses it."
    return Finding("no-gradient", problem, fix, backward.site)


def explain_inference_tensor(registry: TensorRegistry, operation: Operation, cuts: GradientCuts) -> Finding:
    """Report that ``operation`` failed on an inference tensor with ``cuts``."""
    names = format_names(registry.get_names(merge_masks(cuts.values())))
    return Finding(
        "no-gradient",
        f"{operation} fails, because its input was computed under torch.inference_mode()"
        f"{f' from {names}' if names else ''}, and autograd cannot save an inference tensor.",
        "move that computation out of inference_mode. If it needs no gradient, use torch.no_grad() instead.",
        operation.site,
    )


def iter_findings(
    history: GradientHistory,
    state: TrainingState,
    *,
    changed_mask: LeafMask,
    excluded_mask: LeafMask,
    target_only_mask: LeafMask,
) -> Iterator[Finding]:
    """Yield one finding per operation that cuts the gradient of parameters or of a loss term.

    Parameters that the loss does not depend on are not reported.

    Args:
        history: The observations from all calls of ``step``.
        state: The state before the first call.
        changed_mask: The parameters whose values differ from ``state``.
        excluded_mask: The parameters that another finding reports.
        target_only_mask: The parameters whose detached outputs were used only as targets of a loss.
    """
    registry = history.registry
    trainable_mask = registry.filter_parameters(lambda tensor: tensor.requires_grad, history.optimized_mask)
    excluded_mask |= history.nonzero_mask | history.written_mask | registry.eval_mode_mask
    unexplained_mask = trainable_mask & ~excluded_mask

    parameter_cuts: GradientCuts = {}
    for cut, cut_mask in history.cuts.items():
        if mask := cut_mask & unexplained_mask & ~history.reachable_mask:
            unexplained_mask &= ~mask
            # A single parameter, such as a codebook, is not a teacher network.
            provides_targets = changed_mask and mask.bit_count() > 1 and not mask & ~target_only_mask
            is_teacher = provides_targets or _is_copy_of_trained(registry, state, mask, changed_mask)
            if not (is_teacher and cut.name in ("no_grad", "detach")):
                parameter_cuts[cut] = mask
    for addition, cuts in _find_constant_terms(history, trainable_mask).items():
        if parameter_cuts.keys().isdisjoint(cuts):
            consequence = (
                f"The loss term added{format_site(addition.site)} changes the reported loss, but has no "
                "effect on training."
            )
            yield _create_cut_finding(registry, cuts, consequence)
    cuts_by_cause: dict[Operation, GradientCuts] = defaultdict(dict)
    for cut, mask in parameter_cuts.items():
        # All no_grad blocks are reported together, and so are all checkpointed blocks.
        cause = Operation(cut.name) if cut.name in ("no_grad", "checkpoint") else cut
        cuts_by_cause[cause][cut] = mask
    for cuts in cuts_by_cause.values():
        yield _create_cut_finding(registry, cuts, "These parameters affect the loss, but are not trained.")

    for cut, cut_mask in history.zero_gradient_cuts.items():
        if mask := cut_mask & unexplained_mask:
            unexplained_mask &= ~mask
            yield Finding(
                "no-gradient",
                f"{cut} mapped the gradient to all zeros in every step, so no gradient reaches "
                f"{format_names(registry.get_names(mask))}.",
                "check for an input where the derivative is zero (a dead ReLU, a saturated clamp or "
                "sigmoid), a softmax over an axis of size 1, weights that are all initialized to zero, or a "
                "custom backward that returns None. Change the initial values, the scale or the operation.",
                cut.site,
            )

    unexplained_mask &= history.get_inactive_optimizer_mask(history.nonzero_mask | changed_mask)
    unexplained_mask &= history.reachable_mask
    if mask := registry.filter_parameters(lambda tensor: tensor.grad is None, unexplained_mask):
        yield Finding(
            "no-gradient",
            f"The loss depends on {format_names(registry.get_names(mask))}, but .grad is never set.",
            "torch.autograd.grad returns gradients without setting .grad, and backward(inputs=...) sets it "
            "only for those inputs. Call loss.backward(), or assign .grad explicitly.",
        )


def _create_cut_finding(registry: TensorRegistry, cuts: GradientCuts, consequence: str) -> Finding:
    operations = list(cuts)[:_MAX_LISTED_CUTS]
    names = format_names(registry.get_names(merge_masks(cuts.values()))) or "its inputs"
    problem = f"No gradient passes through {' and '.join(map(str, operations))} to {names}. {consequence}"
    fix = _FIX_BY_OPERATION.get(operations[0].name, _DEFAULT_FIX)
    return Finding("no-gradient", problem, fix, operations[0].site)


def _find_constant_terms(history: GradientHistory, trainable_mask: LeafMask) -> dict[Operation, GradientCuts]:
    """Return the cuts of the loss terms whose gradient was never applied, by the operation that adds them."""
    externally_used_mask = history.registry.parameter_mask & ~history.optimized_mask
    externally_used_mask |= history.inspected_mask | history.written_mask
    # `None` marks an occurrence of the term whose gradient was used.
    occurrences_by_key: dict[tuple[Operation, ...], list[LossTerm | None]] = defaultdict(list)
    for loss in history.losses:
        for term in loss.terms:
            key = (term.added_by, *(cut for cut, _ in term.cuts))
            was_discarded = loss.applied_mask and not term.reachable_mask & loss.pending_mask
            if term.reachable_mask & (loss.applied_mask | externally_used_mask):
                occurrences_by_key[key].append(None)
            elif was_discarded or not term.reachable_mask & trainable_mask:
                occurrences_by_key[key].append(term)
    cuts_by_addition: dict[Operation, GradientCuts] = {}
    for (addition, *_), occurrences in occurrences_by_key.items():
        terms = [term for term in occurrences if term is not None]
        float_values = {term.float_value for term in terms}
        is_fixed_float = None not in float_values and len(float_values) == 1
        if len(terms) < len(occurrences) or is_fixed_float:
            continue
        cuts = merge_cuts(
            *({cut: mask for cut, mask in term.cuts if mask & trainable_mask} for term in terms)
        )
        if cuts:
            overlapping_additions = (
                key for key, other in cuts_by_addition.items() if other.keys() & cuts.keys()
            )
            addition = next(overlapping_additions, addition)
            cuts_by_addition[addition] = merge_cuts(cuts_by_addition.get(addition, {}), cuts)
    return cuts_by_addition


def _is_copy_of_trained(
    registry: TensorRegistry, state: TrainingState, mask: LeafMask, changed_mask: LeafMask
) -> bool:
    """Return whether each weight matrix in ``mask`` was initially close to one in ``changed_mask``."""
    originals = [state.get_initial_value(tensor) for _, tensor in registry.iter_parameters(changed_mask)]
    copies = [
        state.get_initial_value(tensor) for _, tensor in registry.iter_parameters(mask) if tensor.dim() > 1
    ]
    return bool(copies) and all(
        any(
            copy.shape == original.shape
            and torch.dist(copy, original) < _MAX_RELATIVE_COPY_DISTANCE * copy.norm()
            for original in originals
        )
        for copy in copies
    )
