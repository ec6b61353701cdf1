"""The eager backend, which runs the model with torch and keeps its autograd graphs."""

import math
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from hierloss.core import rows, torch_internals
from hierloss.core.rows import Rows
from hierloss.engine.autograd_graph import (
    get_leaf_tensors,
    get_storage_address,
    may_read_parameters,
    summarize_graph,
)
from hierloss.engine.gradient import losses
from hierloss.engine.gradient.backend import BatchContext, Cotangents, ForwardResult, StepGradient
from hierloss.engine.gradient.model_runner import get_state_tensors, is_norm_layer, map_state
from hierloss.engine.gradient.objective import LevelSet, sum_weighted_losses
from hierloss.engine.gradient.parameters import Gradient, ParameterSubstitution
from hierloss.engine.plan.grouping import ForwardCall
from hierloss.engine.plan.planner import Step
from hierloss.engine.state_snapshot import BufferSnapshot, ValueSnapshot, find_mutable_values
from hierloss.errors import InputError

_MAX_SMALL_MODEL_BYTES = 2**20


@dataclass(slots=True)
class _Footprint:
    """The measured memory of a call's graph."""

    row_count: int
    size_bytes: float
    reads_mutable_tensors: bool  # The backward pass may read a tensor that a later call mutates.


@dataclass(eq=False)
class EagerCache:
    """Measurements that stay valid across batches with the same `graph_signature`.

    Attributes:
        graph_signature: The properties of the model and the frames that a call's graph depends on.
        footprints: By bit length of a call's row count, and by whether the call runs on a weight copy.
        attribute_ids: The ids of the modules' attributes when `footprints` were measured.
        mutates_python_state: Whether a call has changed an attribute or a container of the model.
        substitution: Runs the model on a weight copy.
        substitution_key: The ids of the modules and parameters that `substitution` was built for.
        last_gradient: On a CPU, the latest gradient, which is kept until the next backward pass. Freeing it
            earlier lets the allocator return memory to the system, which causes page faults in that pass.
    """

    graph_signature: Hashable = None
    footprints: dict[tuple[int, bool], _Footprint] = field(default_factory=dict)
    attribute_ids: list[object] = field(default_factory=list)
    mutates_python_state: bool = False
    substitution: ParameterSubstitution | None = None
    substitution_key: list[int] = field(default_factory=list)
    last_gradient: object = None


class EagerBackend:
    """The eager `Backend` for one batch.

    Args:
        cache: Measurements from earlier batches.
        checks_graphs: Whether to verify that each loss depends on a trained parameter, which is slow.
        has_single_row_norms: Whether a BatchNorm may get one row, and then reads its running statistics.
    """

    def __init__(
        self, context: BatchContext, cache: EagerCache, checks_graphs: bool, has_single_row_norms: bool
    ) -> None:
        self._runner = context.runner
        self._objective = context.objective
        self._parameters = context.parameters
        self._scaler = context.scaler
        self._cache = cache
        self._checks_graphs = checks_graphs
        self._has_single_row_norms = has_single_row_norms
        self._full_precision = losses.disable_autocast(self._runner.batch.device)
        self._is_cpu = self._runner.batch.device.type == "cpu"
        self._unit_cotangent: Tensor | None = None
        self._last_saved_state: ValueSnapshot | None = None
        self._pre_call_state: ValueSnapshot | None = None  # Captured before a call that will be measured.
        self._pre_call_versions: list[tuple[Tensor, int]] = []
        self._has_validated_cache = False
        self._has_retained_result = False

    def copy_weights(self) -> list[Tensor]:
        # A clone is differentiable, so its gradient accumulates in the parameter.
        return [parameter.clone() for parameter in self._parameters.trained]

    def unpack_weights(self, weights: list[Tensor]) -> list[Tensor]:
        return weights

    def forward(self, call: ForwardCall, state: Any, weights: list[Tensor] | None) -> ForwardResult:
        if state is not None:
            state = map_state(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), state)
        if weights is None:
            outputs, output_state = self._runner.run_call(call, state)
        else:
            outputs, output_state = self._substitution.call_with_values(
                weights, self._runner.run_call, call, state
            )
        return ForwardResult(call, outputs, weights, state, output_state)

    def detach_outputs(self, result: ForwardResult) -> tuple[Rows, Sequence[int]]:
        indices = [
            index for index, output in enumerate(rows.get_tensors(result.outputs)) if output.requires_grad
        ]
        return rows.map_tensors(lambda output: output.detach().clone(), result.outputs), indices

    def estimate_bytes(self, call: ForwardCall, uses_copy: bool) -> float | None:
        cache = self._cache
        if not self._has_validated_cache:  # A changed attribute may change the graphs.
            self._has_validated_cache = True
            if not cache.mutates_python_state and (ids := self._get_attribute_ids()) != cache.attribute_ids:
                cache.attribute_ids = ids
                cache.footprints = {}
        if footprint := self._get_footprint(call, uses_copy):
            return footprint.size_bytes
        # `measure_bytes` will measure this call, and needs to know which state it mutates.
        self._pre_call_versions = [
            (tensor, torch_internals.get_version(tensor)) for tensor in self._find_mutable_tensors()
        ]
        self._pre_call_state = ValueSnapshot([self._runner.model], previous=self._pre_call_state)
        return None

    def measure_bytes(self, result: ForwardResult) -> float:
        uses_copy = result.weights is not None
        footprint = self._get_footprint(result.call, uses_copy)
        if footprint is None:
            footprint = self._measure_footprint(result)
            self._cache.footprints[len(result.call.rows).bit_length(), uses_copy] = footprint
        return footprint.size_bytes

    def retain_result(self, result: ForwardResult) -> None:
        cache = self._cache
        if not (self._has_retained_result or cache.mutates_python_state):
            self._has_retained_result = True
            cache.mutates_python_state = self._get_attribute_ids() != cache.attribute_ids
        footprint = self._get_footprint(result.call, result.weights is not None)
        if cache.mutates_python_state:  # A hook in the graph could read any attribute.
            self._save_state(result, [self._runner.model])
        elif footprint is None or footprint.reads_mutable_tensors or self._has_single_row_norms:
            graph = summarize_graph(_get_graph_roots(result))
            tensors = [
                tensor for tensor in self._mutable_tensors if graph.runs_python or graph.saves_any([tensor])
            ]
            if tensors or graph.runs_python:  # Updates of running statistics in Python must be undone.
                self._save_state(result, tensors)

    def compute_direct_gradient(self, step: Step, result: ForwardResult) -> StepGradient:
        return self._compute_loss_gradients(step, result.outputs, is_direct=True)

    def differentiate_losses(self, step: Step, outputs: Rows) -> StepGradient:
        return self._compute_loss_gradients(step, outputs, is_direct=False)

    def accumulate_vjp(
        self,
        results: list[ForwardResult],
        cotangents: Sequence[Cotangents],
        gradient: Gradient,
        retain_graph: bool,
    ) -> Gradient:
        self._parameters.set_gradients(gradient)
        loads_weights = self._must_load_weights(results)
        if loads_weights or any([result.saved_state for result in results]):
            self._backpropagate_sequentially(results, cotangents, retain_graph, loads_weights)
        else:
            roots, root_cotangents = _select_differentiable_roots(results, cotangents)
            results.clear()  # The backward pass can then free each weight copy after its last use.
            self._run_backward(roots, root_cotangents, retain_graph)
        return self._parameters.get_gradients()

    def _compute_loss_gradients(self, step: Step, outputs: Rows, is_direct: bool) -> StepGradient:
        objective = self._objective
        retain_graph = step.shares_calls and is_direct
        targets = objective.gather_targets(step.terms)
        level_sets = objective.get_level_sets(step.window)
        term_losses = losses.compute_term_losses(
            objective.levels,
            step.terms,
            outputs,
            targets,
            self._full_precision,
            retain_graph or not is_direct,
        )
        gradients = {}
        for level_set in level_sets:
            self._parameters.set_gradients(None)
            if (loss := self._sum_losses(step, level_set, term_losses, outputs)) is not None:
                loss = self._scaler.scale(loss) if self._scaler else loss
                is_last = level_set is level_sets[-1]
                self._run_backward((loss,), (self._get_unit_cotangent(loss),), retain_graph or not is_last)
            gradients[level_set] = self._parameters.get_gradients()
            if not is_direct:
                leaves = rows.get_tensors(outputs)
                gradients[level_set] = [*gradients[level_set], *[leaf.grad for leaf in leaves]]
                for leaf in leaves:
                    leaf.grad = None
        self._cache.last_gradient = gradients if self._is_cpu and is_direct else None
        return StepGradient(term_losses, gradients)

    def _sum_losses(
        self, step: Step, level_set: LevelSet, term_losses: Sequence[Tensor], outputs: Rows
    ) -> Tensor | None:
        """Return the weighted sum of the `term_losses` of `level_set`, or None if there are none."""
        objective = self._objective
        summands = []
        for term, loss in zip(step.terms, term_losses, strict=True):
            if term.level_index in level_set:
                if not loss.requires_grad or (
                    self._checks_graphs and not self._reaches_trainable_parameter(loss, outputs)
                ):
                    raise objective.create_no_gradient_error([term.level_index])
                level = objective.levels[term.level_index]
                offset_factor = objective.get_offset_factor(step.window, term) if level.learns_weight else 0
                summands.append((level, loss, objective.get_loss_factor(step.window, term), offset_factor))
        return sum_weighted_losses(summands)

    def _reaches_trainable_parameter(self, loss: Tensor, outputs: Rows) -> bool:
        """Return whether `loss` depends on a trained parameter, directly or through the leaves `outputs`."""
        leaves = get_leaf_tensors(loss.grad_fn) or [loss]
        if any(map(self._parameters.is_unregistered, leaves)):
            warnings.warn(
                "A loss depends on a Parameter that belongs to neither the model, the levels nor the "
                "optimizer, so it is not trained. Pass its module as the readout, aggregate or loss, or set "
                "requires_grad=False.",
                stacklevel=1,
            )
        trainable_ids = {*map(id, self._parameters.trained), *map(id, rows.get_tensors(outputs))}
        return any(id(leaf) in trainable_ids for leaf in leaves) or summarize_graph([loss]).runs_python

    def _get_unit_cotangent(self, loss: Tensor) -> Tensor:
        unit = self._unit_cotangent
        if unit is None or unit.dtype is not loss.dtype or torch_internals.get_version(unit):
            unit = self._unit_cotangent = torch.ones_like(loss)
        return unit

    def _run_backward(
        self, roots: tuple[Tensor, ...], cotangents: tuple[Tensor, ...], retain_graph: bool
    ) -> None:
        self._cache.last_gradient = None
        if roots:
            with self._full_precision:
                torch_internals.run_backward(roots, cotangents, retain_graph)

    def _must_load_weights(self, results: list[ForwardResult]) -> bool:
        """Return whether the parameters must hold each result's weight copy during its backward pass."""
        copied_results = [result for result in results if result.weights]
        if not copied_results:
            return False
        if len(results) == 1 and self._parameters.total_bytes < _MAX_SMALL_MODEL_BYTES:
            return True  # Loading the weights is faster than inspecting the graph.
        return may_read_parameters(
            [root for result in copied_results for root in _get_graph_roots(result)],
            self._parameters.trained,
            [copy for result in copied_results for copy in result.weights],
        )

    def _backpropagate_sequentially(
        self,
        results: list[ForwardResult],
        cotangents: Sequence[Cotangents],
        retain_graph: bool,
        loads_weights: bool,
    ) -> None:
        """Backpropagate each of `results` with its saved state and, if `loads_weights`, its weights."""
        saved_states = [result.saved_state for result in results if result.saved_state]
        changed_ids = {value_id for state in saved_states for value_id in state.get_changed_container_ids()}
        if self._cache.mutates_python_state:
            current_state = ValueSnapshot([self._runner.model], previous=self._last_saved_state)
        else:
            current_state = BufferSnapshot(self._runner.modules)
        current_tensors = ValueSnapshot(
            self._mutable_tensors if saved_states else (), previous=self._last_saved_state
        )
        current_weights = self._parameters.copy_values() if loads_weights else None
        try:
            for result_cotangents in reversed(cotangents):
                result = results.pop()
                if result.saved_state:
                    result.saved_state.restore_state(changed_ids)
                if current_weights:
                    self._parameters.load_values(result.weights or current_weights)
                self._run_backward(*_select_differentiable_roots([result], [result_cotangents]), retain_graph)
        finally:
            current_tensors.restore_state()
            current_state.restore_state(changed_ids)
            if current_weights:
                self._parameters.load_values(current_weights)

    def _save_state(self, result: ForwardResult, roots: Sequence[object]) -> None:
        result.saved_state = self._last_saved_state = ValueSnapshot(roots, previous=self._last_saved_state)

    def _get_footprint(self, call: ForwardCall, uses_copy: bool) -> _Footprint | None:
        """Return the footprint of a measured call with one to two times the rows of `call`, or None."""
        footprint = self._cache.footprints.get((len(call.rows).bit_length(), uses_copy))
        return footprint if footprint is not None and footprint.row_count >= len(call.rows) else None

    def _measure_footprint(self, result: ForwardResult) -> _Footprint:
        graph = summarize_graph(_get_graph_roots(result))
        if result.weights and self._has_modified_weights(result.weights):
            raise InputError(
                "The model writes to its parameters in forward (as Embedding's max_norm does), which under "
                "policy='snapshot' would modify only a copy. Move the write to an optimizer step hook, or "
                "use policy='recompute'."
            )
        assert self._pre_call_state is not None
        self._cache.mutates_python_state |= bool(self._pre_call_state.get_changed_container_ids())
        # Autograd rejects a graph whose saved tensors have been modified in place.
        modified = [
            tensor
            for tensor, version in self._pre_call_versions
            if torch_internals.get_version(tensor) != version
        ]
        if result.weights is not None:
            modified += self._parameters.trained
        mutable_tensors = self._find_mutable_tensors()
        model = self._runner.model
        resident_tensors = [*model.parameters(), *model.buffers(), *mutable_tensors, *(result.weights or ())]
        resident_addresses = {*map(get_storage_address, resident_tensors)}
        resident_addresses -= {*map(get_storage_address, self._pre_call_state.get_changed_tensors())}
        size_bytes = graph.overhead_bytes + sum(
            size for address, size in graph.storage_bytes.items() if address not in resident_addresses
        )
        return _Footprint(
            row_count=len(result.call.rows),
            size_bytes=math.inf if graph.saves_any(modified) else size_bytes,
            reads_mutable_tensors=graph.runs_python or bool(mutable_tensors),
        )

    def _get_attribute_ids(self) -> list[object]:
        """Return the ids of the modules' attributes, except in RNNs, which cache their last weights."""
        modules = [module for module in self._runner.modules if not isinstance(module, nn.RNNBase)]
        buffer_names = [name for module in modules for name, _ in torch_internals.get_direct_buffers(module)]
        return [*[[*map(id, vars(module).values())] for module in modules], *buffer_names]

    def _has_modified_weights(self, copies: Sequence[Tensor]) -> bool:
        # cuDNN moves the weights of an RNN into one block, which increments their versions.
        rnn_ids = {
            id(p)
            for module in self._runner.modules
            if isinstance(module, nn.RNNBase)
            for p in module.parameters()
        }
        return any(
            (torch_internals.get_version(copy) and id(parameter) not in rnn_ids)
            or not copy.allclose(parameter, 0, 0, equal_nan=True)
            for parameter, copy in zip(self._parameters.trained, copies, strict=True)
        )

    def _find_mutable_tensors(self) -> list[Tensor]:
        """Return the tensors that a call may mutate and a backward pass may read."""
        excluded = [] if self._has_single_row_norms else [*filter(is_norm_layer, self._runner.modules)]
        return [
            value
            for value in find_mutable_values([self._runner.model], excluded)
            if isinstance(value, Tensor)
        ]

    @cached_property
    def _mutable_tensors(self) -> list[Tensor]:
        return self._find_mutable_tensors()

    @cached_property
    def _substitution(self) -> ParameterSubstitution:
        cache = self._cache
        modules = self._runner.modules
        key = [*map(id, modules), *map(id, torch_internals.get_direct_parameters(modules))]
        if cache.substitution is None or cache.substitution_key != key:
            cache.substitution = ParameterSubstitution(self._runner.model, self._parameters.trained)
            cache.substitution_key = key
        return cache.substitution


def _get_graph_roots(result: ForwardResult) -> list[Tensor]:
    return rows.get_tensors(result.outputs) + get_state_tensors(result.output_state)


def _select_differentiable_roots(
    results: Sequence[ForwardResult], cotangents: Sequence[Cotangents]
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Return the outputs of `results` that have both a graph and a cotangent, and those cotangents."""
    pairs = [
        (root, cotangent)
        for result, result_cotangents in zip(results, cotangents, strict=True)
        for root, cotangent in zip(_get_graph_roots(result), result_cotangents, strict=False)
        if cotangent is not None and root.requires_grad
    ]
    return tuple([root for root, _ in pairs]), tuple([cotangent for _, cotangent in pairs])
