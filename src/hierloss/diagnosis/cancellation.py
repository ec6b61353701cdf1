"""``no-gradient`` findings for a connected graph whose gradient cancels to zero or to rounding noise."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from hierloss.diagnosis.backward_pass import BackwardPass
from hierloss.diagnosis.finding import Finding, format_names
from hierloss.diagnosis.gradient_probe import Attenuation, GradientProbe
from hierloss.diagnosis.leaf_masks import GradientCuts, LeafMask, merge_cuts
from hierloss.diagnosis.node_kinds import get_node_kind, is_linear_node
from hierloss.diagnosis.registry import TensorRegistry
from hierloss.diagnosis.tensor_values import get_max_abs, has_nonzero
from hierloss.diagnosis.torch_calls import Operation
from hierloss.diagnosis.training_state import TrainingState
from hierloss.engine.autograd_graph import Node, collect_nodes, get_children, is_custom_node, is_leaf_node

type _TermKey = tuple[Operation, int]  # The operation that computed a loss term, and the occurrence index.

_ADDITION_KINDS = {"Add", "Sub", "Stack", "Cat"}
_MAX_TERMS_PER_OPERATION = 8  # Bounds the cost of a sum over frames or layers.
_MIN_DISPLACEMENT = 1e-4  # Below this, the distance from a parameter to its initial copy may round to zero.
_DEFAULT_FIX = (
    "make the result depend on these parameters. Look for a value that is divided by itself or compared with "
    "itself (an anchor or a teacher needs a separate copy: .detach().clone(), or copy.deepcopy), a softmax "
    "or a normalization over one entry, and a sum, mean or norm of a normalized value."
)
_CTC_FIX = (
    "zero_infinity=True drops each target that is too long for its input, which here is every target. "
    "Give the model more output frames, and check input_lengths."
)


class CancellationDetector:
    """Probes each parameter and each loss term in every backward pass, until its gradient is significant."""

    def __init__(self, registry: TensorRegistry) -> None:
        self._registry = registry
        self._significant_mask: LeafMask = 0
        self._redundant_mask: LeafMask = 0
        self._cancels_across_rows_mask: LeafMask = 0  # Every gradient does this at an optimum.
        self._parameter_cuts: GradientCuts = {}
        self._significant_terms: set[_TermKey] = set()
        self._cuts_by_term: dict[_TermKey, GradientCuts] = defaultdict(dict)

    def record_pass(
        self, backward_pass: BackwardPass, losses: list[Tensor], reachable_mask: LeafMask
    ) -> None:
        """Probe the graph of ``losses``. Call this before ``backward_pass`` frees that graph."""
        has_scalar_loss = len(losses) == len(backward_pass.roots) == losses[0].numel() == 1
        # A custom backward may have side effects, or may be able to run only once.
        if has_scalar_loss and not any(map(is_custom_node, backward_pass.nodes)):
            # Either the user's backward pass raises the same error next, or the graph cannot run twice.
            with contextlib.suppress(Exception):
                return self._probe_loss(backward_pass, losses[0], reachable_mask)
        self._significant_mask |= reachable_mask

    def _probe_loss(self, backward_pass: BackwardPass, loss: Tensor, reachable_mask: LeafMask) -> None:
        terms = _find_loss_terms(backward_pass)
        terms = {node: key for node, key in terms.items() if key not in self._significant_terms}
        unclassified_mask = self._registry.parameter_mask & ~(self._significant_mask | self._redundant_mask)
        if not terms and not reachable_mask & unclassified_mask:
            return
        loss_seeds = [None] * loss.output_nr + [torch.ones_like(loss)]
        loss_probe = GradientProbe(self._registry, loss.grad_fn, loss_seeds, terms)
        self._significant_mask |= loss_probe.significant_mask
        self._parameter_cuts = merge_cuts(self._parameter_cuts, _get_cuts(backward_pass, loss_probe))
        for bit, attenuation in loss_probe.cancellations.items():
            if self._is_redundant(bit, attenuation):
                self._redundant_mask |= bit
            if attenuation.is_reduction:
                self._cancels_across_rows_mask |= bit
        for node, seeds in loss_probe.captured_gradients.items():
            if any(map(has_nonzero, seeds)):  # A term with a loss weight of 0 is intentionally disabled.
                key = terms[node]
                term_probe = GradientProbe(self._registry, node, seeds)
                if term_probe.significant_mask:
                    self._significant_terms.add(key)
                self._cuts_by_term[key] = merge_cuts(
                    self._cuts_by_term[key], _get_cuts(backward_pass, term_probe)
                )

    def _is_redundant(self, bit: LeafMask, attenuation: Attenuation) -> bool:
        """Return whether the parameter ``bit`` is a bias or a scale that a later normalization removes."""
        parameter = self._registry.parameters[bit]
        name = self._registry.get_name(parameter)
        is_single_output_weight = parameter.dim() > 1 and len(parameter) == 1 and name.endswith("weight")
        is_vector = "bias" in name or (parameter.squeeze().dim() == 1 and not is_single_output_weight)
        return is_vector and (
            attenuation.is_reduction or self._registry.get_reachable_mask(attenuation.node) != bit
        )

    def iter_findings(self, candidate_mask: LeafMask, state: TrainingState) -> Iterator[Finding]:
        """Yield one finding per line that cancels the gradient of a loss term or of ``candidate_mask``."""
        registry = self._registry
        reported_sites = set()
        cancelled_mask = candidate_mask & ~(self._significant_mask | self._redundant_mask)
        if not self._significant_mask:
            cancelled_mask &= ~self._cancels_across_rows_mask
        for operation, mask in _group_cuts_by_site(self._parameter_cuts, cancelled_mask).items():
            if mask := mask & cancelled_mask:
                cancelled_mask &= ~mask
                reported_sites.add(operation.site)
                yield _create_finding(
                    operation,
                    f"The gradient of {format_names(registry.get_names(mask))} cancels at {operation}. It is "
                    "zero or rounding noise in every step, so updates do not reduce the loss.",
                )
        if not self._cuts_by_term:
            return
        displaced_mask = registry.filter_parameters(
            lambda tensor: get_max_abs(tensor.detach() - state.get_initial_value(tensor)) > _MIN_DISPLACEMENT,
            candidate_mask & self._significant_mask,
        )
        term_cuts = [cuts for key, cuts in self._cuts_by_term.items() if key not in self._significant_terms]
        for operation, mask in _group_cuts_by_site(merge_cuts(*term_cuts), displaced_mask).items():
            if operation.site not in reported_sites:
                yield _create_finding(
                    operation,
                    f"A term of the loss has no effect on training: its gradient cancels at {operation} in "
                    f"every step, although {format_names(registry.get_names(mask))} changed between steps.",
                )


def _create_finding(operation: Operation, problem: str) -> Finding:
    fix = _CTC_FIX if operation.name == "ctc_loss" else _DEFAULT_FIX
    return Finding("no-gradient", problem, fix, operation.site)


def _get_cuts(backward_pass: BackwardPass, probe: GradientProbe) -> GradientCuts:
    cancellations = probe.cancellations.items()
    return merge_cuts(
        *({backward_pass.get_operation(attenuation.node): bit} for bit, attenuation in cancellations)
    )


def _find_loss_terms(backward_pass: BackwardPass) -> dict[Node, _TermKey]:
    """Return the node of each summand of the loss, with a key that is stable across passes."""
    summands = [
        child
        for node in collect_nodes(backward_pass.roots, is_linear_node)
        if get_node_kind(node) in _ADDITION_KINDS
        for child in get_children(node)
        if not is_leaf_node(child)
    ]
    term_counts: Counter[Operation] = Counter()
    keys = {}
    for node in dict.fromkeys(summands):
        operation = backward_pass.get_operation(node)
        if term_counts[operation] < _MAX_TERMS_PER_OPERATION:
            keys[node] = (operation, term_counts[operation])
            term_counts[operation] += 1
    return keys


def _group_cuts_by_site(cuts: GradientCuts, mask: LeafMask) -> GradientCuts:
    """Restrict ``cuts`` to ``mask``, and merge the cuts of each source line into the first one."""
    restricted_cuts = {cut: cut_mask & mask for cut, cut_mask in cuts.items() if cut_mask & mask}
    first_cut_by_site = {cut.site: cut for cut in reversed(restricted_cuts)}
    return merge_cuts(*({first_cut_by_site[cut.site]: cut_mask} for cut, cut_mask in restricted_cuts.items()))
