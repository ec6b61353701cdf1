"""Analysis of a model's gradient dependencies and side effects by eager execution on example inputs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hierloss.compiled.example_inputs import (
    ExampleInputs,
    compute_example_losses,
    expand_frame,
    get_first_unpadded_frame,
)
from hierloss.compiled.model_call import ModelCaller
from hierloss.compiled.side_effects import SideEffects, record_and_roll_back
from hierloss.core import rows
from hierloss.core.rows import Rows
from hierloss.core.torch_internals import get_version
from hierloss.engine.autograd_graph import get_leaf_tensors, get_storage_address, summarize_graph
from hierloss.engine.backend_interface import (
    BatchContext,
    ForwardCall,
    ModelRunner,
    StepPlan,
    disable_autocast,
)
from hierloss.engine.state_snapshot import StateSnapshot

type Indices = tuple[int, ...]
type CallShape = tuple[int, ...]  # (rows,), or (clips, frames) for a temporal model.
type StateSpec = tuple[tuple[torch.Size, torch.dtype], ...]

_MAX_EXAMPLE_ROWS = 64


class Dependencies(NamedTuple):
    """Indices of the leaves that receive a gradient, among the parameters followed by the input state."""

    by_level: dict[int, Indices]  # Parameters only: a single-call step does not backpropagate into the state.
    by_output: list[Indices]  # For the model outputs followed by the tensors of the next state.


class _CallObservation(NamedTuple):
    effects: SideEffects
    graph_signature: object  # The structure of the outputs, and the autograd leaves of each output.
    next_state: StateSpec


class ModelAnalysis:
    """Properties of a model and its losses that determine the inputs and outputs of the kernels.

    Attributes:
        dependencies: The dependencies of a call without input state and, for a stateful model, with one.
        loss_dependencies: For each level, the leaves on which its loss depends without passing through the
            model, as indices into the parameters followed by the model outputs.
        example_outputs: Outputs of the model, which give their structure.
        differentiable_output_indices: Indices of the outputs that require a gradient.
        mutated_indices: Indices of the `captured_tensors` that a call mutates.
        uses_rng: Whether torch's random number generator is used.
        has_float64_loss: Whether any loss has dtype float64.

    Raises:
        NotImplementedError: If kernels cannot reproduce the behavior of the model.
    """

    def __init__(
        self,
        context: BatchContext,
        caller: ModelCaller,
        example: ExampleInputs,
        captured_tensors: Sequence[Tensor],
    ) -> None:
        runner = context.runner
        self._levels = context.objective.levels
        self._parameters = context.parameters.trained
        self._caller = caller
        self._example = example
        self._device = runner.batch.device
        # The next state for each (shape, input state) that `check_call_shapes` has accepted.
        self._checked_calls: dict[tuple[CallShape, StateSpec], StateSpec] = {}
        self._checked_plans: WeakSet[StepPlan] = WeakSet()
        if len({parameter.dtype for parameter in self._parameters}) != 1 or self._parameters[0].is_complex():
            raise NotImplementedError("the trained parameters do not share one real dtype")
        if any(tensor.requires_grad for tensor in captured_tensors):
            raise NotImplementedError("a tensor with requires_grad=True is in no optimizer (freeze it)")
        addresses = [*map(get_storage_address, captured_tensors)]
        if {*map(get_storage_address, self._parameters)} & {*addresses}:
            raise NotImplementedError("the model reads a stored view of a parameter")

        max_shape = max([_get_call_shape(runner, call) for call in _get_calls(context.plan)], key=math.prod)
        shape = (2, max_shape[1]) if runner.is_temporal else (min(max(max_shape[0], 2), _MAX_EXAMPLE_ROWS),)
        with StateSnapshot([runner.model, *self._levels], [self._device]), runner.allow_single_rows():
            with record_and_roll_back(captured_tensors, self._device) as effects:
                weights = [parameter.detach().clone() for parameter in self._parameters]
                has_python_backward = caller.call_with_weights(
                    weights, self._analyze_dependencies, shape, captured_tensors
                )
            first_call = self._observe_call(shape, (), captured_tensors)
            self._graph_signatures = [first_call.graph_signature]
            if first_call.next_state:
                second_call = self._observe_call(shape, first_call.next_state, captured_tensors)
                self._graph_signatures.append(second_call.graph_signature)
        self.mutated_indices = sorted(effects.mutated_indices)
        self.uses_rng = effects.uses_rng
        # Tracing a recomputation in the backward pass would repeat these side effects.
        if has_python_backward and (self.uses_rng or self.mutated_indices):
            raise NotImplementedError(
                "stochastic layers or mutated buffers are combined with activation checkpointing "
                "or a custom autograd.Function"
            )
        if any(addresses.count(addresses[index]) > 1 for index in self.mutated_indices):
            raise NotImplementedError("a mutated buffer is also read through a stored view")

    def check_call_shapes(
        self, runner: ModelRunner, plan: StepPlan, captured_tensors: Sequence[Tensor]
    ) -> None:
        """Check that the analysis holds for each new call shape in `plan`: a model may branch on a size."""
        if plan in self._checked_plans:
            return
        next_states: dict[ForwardCall | None, StateSpec] = {None: ()}
        for call in _get_calls(plan):
            shape = _get_call_shape(runner, call)
            state = next_states[call.previous_call]
            if (shape, state) not in self._checked_calls:
                with runner.allow_single_rows():
                    effects, graph_signature, next_state = self._observe_call(shape, state, captured_tensors)
                if (
                    graph_signature != self._graph_signatures[bool(state)]
                    or not effects.mutated_indices.issubset(self.mutated_indices)
                    or (effects.uses_rng and not self.uses_rng)
                ):
                    raise NotImplementedError(
                        "the model's used parameters, mutated buffers or use of random numbers depend on "
                        "the number of rows or frames"
                    )
                self._checked_calls[shape, state] = next_state
            next_states[call] = self._checked_calls[shape, state]
        if runner.batch.stride == 1:  # With a larger stride, `plan` does not determine the input lengths.
            self._checked_plans.add(plan)

    def create_output_leaves(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        return [
            output.detach().requires_grad_(index in self.differentiable_output_indices)
            for index, output in enumerate(outputs)
        ]

    def _observe_call(
        self, shape: CallShape, state: StateSpec, captured_tensors: Sequence[Tensor]
    ) -> _CallObservation:
        with record_and_roll_back(captured_tensors, self._device) as effects:
            outputs, next_state, state_leaves = self._call_on_example(shape, state)
        index_by_id = {id(leaf): index for index, leaf in enumerate([*self._parameters, *state_leaves])}
        leaf_indices = [
            {index_by_id.get(id(leaf)) for leaf in get_leaf_tensors(root.grad_fn) or [root]} - {None}
            for root in (*rows.get_tensors(outputs), *next_state)
        ]
        return _CallObservation(
            effects, (rows.get_row_shapes(outputs), leaf_indices), _get_state_spec(next_state)
        )

    def _call_on_example(self, shape: CallShape, state: StateSpec) -> tuple[Rows, list[Tensor], list[Tensor]]:
        """Call the model on the example frame. Return the outputs, the next state and the input state."""
        frames = expand_frame(self._example.frame, (math.prod(shape),))
        inputs = [tensor.contiguous().clone() for tensor in rows.get_tensors(frames)]
        if self._caller.is_temporal:
            inputs.append(torch.ones(shape, dtype=torch.bool, device=self._device))
        zeros = [torch.zeros(size, dtype=dtype, device=self._device) for size, dtype in state]
        state_leaves = create_state_leaves(zeros)
        outputs, next_state = self._caller.call_and_flatten_state(inputs + state_leaves, bool(state))
        return outputs, next_state, state_leaves

    def _analyze_dependencies(
        self, leaves: list[Tensor], shape: CallShape, captured_tensors: Sequence[Tensor]
    ) -> bool:
        """Set the attributes that describe gradients. Return whether the backward pass runs Python code."""
        versions = _get_versions(leaves)
        has_python_backward = False
        next_state: list[Tensor] = []
        self.dependencies: list[Dependencies] = []
        for _ in range(2):  # The second call has the first call's next state as its input state.
            outputs, next_state, state_leaves = self._call_on_example(shape, _get_state_spec(next_state))
            by_output = [
                self._find_dependencies(root, leaves + state_leaves)
                for root in (*rows.get_tensors(outputs), *next_state)
            ]
            # Take one output row for each label.
            outputs = rows.select_rows(outputs, torch.zeros_like(self._example.terms[0].label_index))
            with record_and_roll_back(captured_tensors, self._device) as loss_effects:
                level_losses = self._compute_losses(outputs)
            if loss_effects.mutated_indices:
                raise NotImplementedError("a readout, an aggregate or a loss mutates its buffers")
            by_level = {level: self._find_dependencies(loss, leaves) for level, loss in level_losses.items()}
            self.dependencies.append(Dependencies(by_level, by_output))
            roots = [*level_losses.values(), *rows.get_tensors(outputs), *next_state]
            has_python_backward |= summarize_graph(roots).runs_python
            if not next_state:
                break
        if versions != _get_versions(leaves):
            raise NotImplementedError("the model mutates its parameters")
        self.example_outputs: Rows = rows.map_tensors(Tensor.detach, outputs)
        self.differentiable_output_indices = [
            index
            for index in range(len(rows.get_tensors(outputs)))
            if any(dependencies.by_output[index] for dependencies in self.dependencies)
        ]
        output_leaves = self.create_output_leaves(rows.get_tensors(outputs))
        level_losses = self._compute_losses(rows.pack_tensors(outputs, output_leaves))
        self.loss_dependencies = {
            level: self._find_dependencies(loss, leaves + output_leaves)
            for level, loss in level_losses.items()
        }
        self.has_float64_loss = any(loss.dtype == torch.float64 for loss in level_losses.values())
        return has_python_backward

    def _compute_losses(self, outputs: Rows) -> dict[int, Tensor]:
        """Return the loss on the example targets for each level that has had a label."""
        terms = self._example.terms
        term_losses = compute_example_losses(
            self._levels, terms, self._example.targets, outputs, self._device
        )
        return {term.level_index: loss for term, loss in zip(terms, term_losses, strict=True)}

    def _find_dependencies(self, root: Tensor, leaves: list[Tensor]) -> Indices:
        """Return the indices of the `leaves` that receive a gradient from `root`."""
        if not root.requires_grad:
            return ()
        gradients = compute_leaf_gradients(
            [root.sum()], None, [*leaves, *self._parameters], retain_graph=True
        )
        if any(gradient is not None for gradient in gradients[len(leaves) :]):
            raise NotImplementedError("a parameter is read through a list or a closure instead of its module")
        if any(gradient is not None and gradient.is_sparse for gradient in gradients):
            raise NotImplementedError("a gradient is sparse")
        return tuple(index for index, gradient in enumerate(gradients) if gradient is not None)


def has_python_frame_loop(runner: ModelRunner) -> bool:
    """Return whether the model's operator count grows with the number of frames, as its kernels would."""
    batch = runner.batch
    frame = get_first_unpadded_frame(runner)
    operator_counts = []
    for length in (2 * batch.stride, 3 * batch.stride):
        frames = expand_frame(frame, (2, length))
        with StateSnapshot([runner.model], [batch.device]), torch.no_grad():
            runner.run_clips(rows.map_tensors(Tensor.clone, frames))  # The first call may fill a cache.
            frames = rows.map_tensors(Tensor.clone, frames)
            with _OperatorCounter() as counter:
                runner.run_clips(frames)
        operator_counts.append(counter.count)
    return operator_counts[0] < operator_counts[1]


class _OperatorCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **kwargs or {})


def create_state_leaves(state: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in state]


def compute_leaf_gradients(
    roots: Sequence[Tensor], cotangents: Sequence[Tensor] | None, leaves: Sequence[Tensor], retain_graph: bool
) -> list[Tensor | None]:
    """Return the same as `torch.autograd.grad`, which reentrant activation checkpointing does not support."""
    for leaf in leaves:
        leaf.grad = None
    with disable_autocast(leaves[0].device):
        torch.autograd.backward(roots, cotangents, retain_graph)
    gradients = [leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    return gradients


def _get_calls(plan: StepPlan) -> list[ForwardCall]:
    return [scheduled.call for step in plan.steps for scheduled in step.scheduled_calls]


def _get_call_shape(runner: ModelRunner, call: ForwardCall) -> CallShape:
    if not runner.is_temporal:
        return (len(call.rows),)
    window = runner.get_input_slice(call)
    return len(runner.batch.input_mask), window.stop - window.start


def _get_state_spec(state: Sequence[Tensor]) -> StateSpec:
    return tuple([(tensor.shape, tensor.dtype) for tensor in state])


def _get_versions(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """Return the version counter and the address of each tensor. A mutation changes one of them."""
    return [(get_version(tensor), tensor.data_ptr()) for tensor in tensors]
