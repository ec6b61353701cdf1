"""Definitions of the functions that are compiled, built on the engine's own loss and clipping code."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hierloss.compiled.example_inputs import ExampleInputs
from hierloss.compiled.model_analysis import ModelAnalysis, compute_leaf_gradients, create_state_leaves
from hierloss.compiled.model_call import ModelCaller
from hierloss.compiled.optimizers import UpdateRule
from hierloss.compiled.tracing import Program, Tensors
from hierloss.core import rows
from hierloss.core.rows import Rows
from hierloss.engine.backend_interface import (
    BatchContext,
    Term,
    are_all_finite,
    compute_term_losses,
    disable_autocast,
    sum_weighted_losses,
)


class ProgramBuilder:
    """Builds the programs for one Python state of the model.

    The static inputs of every program end with `captured_tensors`. `ModelCaller` defines the frames and the
    temporal inputs of a call. Its saved buffers are the values that the captured tensors which it mutates had
    before the call.
    """

    def __init__(self, context: BatchContext, example: ExampleInputs, captured_tensors: Tensors) -> None:
        self.levels = context.objective.levels
        self.parameters = context.parameters.trained
        self.device = context.runner.batch.device
        self.caller = ModelCaller(context.runner, self.levels, self.parameters)
        self.analysis = ModelAnalysis(context, self.caller, example, captured_tensors)
        # Recomputing a call for its backward pass restores the RNG state of the CPU only.
        self.can_recompute = self.device.type == "cpu" or not self.analysis.uses_rng
        self._captured_count = len(captured_tensors)

    def build_step_program(
        self,
        terms: Sequence[Term],
        active_levels: Sequence[int],
        gradient_indices: Sequence[int],
        rule: UpdateRule | None,
        is_shared: bool,
        has_state: bool,
        step_count: int,
    ) -> Program:
        """Build the program for `step_count` steps, each with one model call.

        Static inputs:
            - The accumulator: the loss sum of each level, then the counts of applied and of skipped steps.
              A step is skipped if its gradient, or an earlier one, is not finite.
            - The factors: for each level, `factor`, `offset_factor` and the mean weight of its rows.
            - The optimizer's dynamic hyperparameters or, if `rule` is None, the `GradScaler` scale.
            - The parameters, then the optimizer state.

        Dynamic inputs: the frames, the targets of each term, the layout of each term, the temporal inputs.

        Outputs: the next state; if `is_shared`, the model outputs, the saved buffers and the flattened
        weights before the update; if `rule` is None, the losses and the gradients.
        """
        compute_losses = self._build_loss_function(terms, active_levels)
        term_levels = [term.level_index for term in terms]
        weights_end = 3 + len(self.parameters)
        caller = self.caller

        def differentiate_step(
            leaves: list[Tensor], factors: Tensor, dynamic_inputs: Tensors
        ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
            outputs, next_state = caller.call_and_flatten_state(dynamic_inputs, has_state)
            call_outputs = _clone_tensors([*next_state, *(rows.get_tensors(outputs) if is_shared else ())])
            term_inputs = dynamic_inputs[caller.frame_tensor_count :]
            total_loss, term_losses = compute_losses(outputs, factors, term_inputs)
            return call_outputs, term_losses, _compute_gradients([total_loss], None, leaves, gradient_indices)

        def run_step(static_inputs: Tensors, dynamic_inputs: Tensors) -> list[Tensor]:
            accumulator, factors, scalars = static_inputs[:3]
            weights = static_inputs[3:weights_end]
            saved_tensors = []
            if is_shared:
                saved_buffers = _clone_tensors(self._get_mutated_tensors(static_inputs))
                saved_tensors = [*saved_buffers, flatten_weights(weights)]
            call_outputs, term_losses, gradients = caller.call_with_weights(
                weights, differentiate_step, factors if rule else factors * scalars, dynamic_inputs
            )
            if not rule:
                return call_outputs + saved_tensors + _clone_tensors([*term_losses, *gradients])
            should_apply = (accumulator[-1] == 0) & are_all_finite(gradients)
            updated_weights = [weights[index] for index in gradient_indices]
            rule.apply_gradients(
                updated_weights, gradients, static_inputs[weights_end:], scalars, should_apply
            )
            # torch.stack would allocate a buffer for each element, so the increment is built with where().
            indices = torch.arange(len(accumulator), device=accumulator.device)
            increment = (indices == len(accumulator) - 1 - should_apply.long()).double()
            targets = dynamic_inputs[caller.frame_tensor_count :]
            for level, loss, target in zip(term_levels, term_losses, targets, strict=False):
                increment = increment.where(
                    indices != level, loss.double() * target.shape[0] * factors[level, 2]
                )
            accumulator.add_(increment)
            return call_outputs + saved_tensors

        def prepare_verification(static_inputs: Tensors, dynamic_inputs: Tensors) -> Tensors:
            if rule:
                accumulator, _, hyperparameters = static_inputs[:3]
                accumulator.zero_()
                # A large learning rate exposes gradient errors, but makes a group of steps diverge.
                rule.prepare_verification(hyperparameters, static_inputs[weights_end:], step_count**-2)
            return static_inputs[3:weights_end]

        program = Program(
            run_step,
            gather_count=caller.frame_tensor_count + len(terms),
            captured_count=self._captured_count,
            fully_dynamic_count=caller.count_temporal_inputs(has_state),
            prepare_verification=prepare_verification,
        )
        return program.repeat_calls(step_count)

    def build_loss_program(
        self, terms: Sequence[Term], active_levels: Sequence[int], gradient_indices: Sequence[int]
    ) -> Program:
        """Build the program that differentiates the losses of `terms` for given model outputs.

        Static inputs: the factors, the `GradScaler` scale, the parameters.
        Dynamic inputs: the targets of each term, the layout of each term, the model outputs.
        Outputs: the losses, and the gradients at `gradient_indices` (see `ModelAnalysis.loss_dependencies`).
        """
        compute_losses = self._build_loss_function(terms, active_levels)
        example_outputs = self.analysis.example_outputs
        output_count = len(rows.get_tensors(example_outputs))

        def differentiate_losses(
            leaves: list[Tensor], factors: Tensor, dynamic_inputs: Tensors
        ) -> list[Tensor]:
            output_leaves = self.analysis.create_output_leaves(dynamic_inputs[-output_count:])
            outputs = rows.pack_tensors(example_outputs, output_leaves)
            total_loss, term_losses = compute_losses(outputs, factors, dynamic_inputs)
            return term_losses + _compute_gradients(
                [total_loss], None, leaves + output_leaves, gradient_indices
            )

        def run_losses(static_inputs: Tensors, dynamic_inputs: Tensors) -> list[Tensor]:
            factors, loss_scale, *weights = static_inputs[: 2 + len(self.parameters)]
            return _clone_tensors(
                self.caller.call_with_weights(
                    weights, differentiate_losses, factors * loss_scale, dynamic_inputs
                )
            )

        return Program(
            run_losses,
            gather_count=len(terms),
            captured_count=self._captured_count,
            prepare_verification=lambda _, dynamic_inputs: dynamic_inputs[-output_count:],
        )

    def build_forward_program(self, has_state: bool) -> Program:
        """Build the program for one model call.

        Dynamic inputs: the frames, the flattened weights, the temporal inputs.
        Outputs: the next state, the model outputs, the saved buffers.
        """
        caller = self.caller
        temporal_count = caller.count_temporal_inputs(has_state)

        def run_forward(static_inputs: Tensors, dynamic_inputs: Tensors) -> list[Tensor]:
            saved_buffers = _clone_tensors(self._get_mutated_tensors(static_inputs))
            weights = unflatten_weights(dynamic_inputs[caller.frame_tensor_count], self.parameters)
            outputs, next_state = caller.call_with_weights(
                weights, lambda _: caller.call_and_flatten_state(dynamic_inputs, has_state)
            )
            return _clone_tensors([*next_state, *rows.get_tensors(outputs)]) + saved_buffers

        return Program(
            run_forward,
            gather_count=caller.frame_tensor_count,
            captured_count=self._captured_count,
            fully_dynamic_count=temporal_count,
            prepare_verification=lambda _, dynamic_inputs: [dynamic_inputs[-1 - temporal_count]],
        )

    def build_vjp_program(
        self, output_indices: Sequence[int], gradient_indices: Sequence[int], has_state: bool
    ) -> Program:
        """Build the program that recomputes a call and backpropagates the cotangents of `output_indices`.

        The program leaves the captured tensors unchanged.

        Static inputs: the gradient sums of the parameters in `gradient_indices`, which are updated in place.
        Dynamic inputs: the frames, the flattened weights, the saved buffers, the cotangents, the temporal
        inputs.
        Outputs: the gradients of the input state tensors in `gradient_indices`.
        """
        caller = self.caller
        temporal_count = caller.count_temporal_inputs(has_state)
        parameter_count = sum([index < len(self.parameters) for index in gradient_indices])
        output_count = len(rows.get_tensors(self.analysis.example_outputs))
        buffer_count = len(self.analysis.mutated_indices)
        cotangent_start = caller.frame_tensor_count + 1 + buffer_count

        def differentiate_call(leaves: list[Tensor], dynamic_inputs: Tensors) -> list[Tensor]:
            state_start = len(dynamic_inputs) - (caller.state_tensor_count if has_state else 0)
            state_leaves = create_state_leaves(dynamic_inputs[state_start:])
            call_inputs = [*dynamic_inputs[:state_start], *state_leaves]
            outputs, next_state = caller.call_and_flatten_state(call_inputs, has_state)
            all_outputs = [*rows.get_tensors(outputs), *next_state]
            roots = [all_outputs[index] for index in output_indices]
            cotangents = dynamic_inputs[cotangent_start : cotangent_start + len(output_indices)]
            return _compute_gradients(roots, cotangents, leaves + state_leaves, gradient_indices)

        def run_vjp(static_inputs: Tensors, dynamic_inputs: Tensors) -> list[Tensor]:
            buffers = self._get_mutated_tensors(static_inputs)
            flat_weights, *saved_buffers = dynamic_inputs[caller.frame_tensor_count : cotangent_start]
            current_buffers = _clone_tensors(buffers)
            _copy_values(buffers, saved_buffers)
            weights = unflatten_weights(flat_weights, self.parameters)
            gradients = caller.call_with_weights(weights, differentiate_call, dynamic_inputs)
            _copy_values(buffers, current_buffers)
            for gradient_sum, gradient in zip(static_inputs[:parameter_count], gradients, strict=False):
                gradient_sum.add_(gradient)
            return _clone_tensors(gradients[parameter_count:])

        def prepare_verification(static_inputs: Tensors, dynamic_inputs: Tensors) -> Tensors:
            # The frames have not been gathered yet, so the offsets are counted from the end.
            end = len(dynamic_inputs) - temporal_count
            start = end - len(output_indices)
            flat_weights = dynamic_inputs[start - buffer_count - 1]
            return [flat_weights, *dynamic_inputs[start:end]]

        state_cotangent_count = sum([index >= output_count for index in output_indices])
        return Program(
            run_vjp,
            gather_count=caller.frame_tensor_count,
            captured_count=self._captured_count,
            fully_dynamic_count=temporal_count + state_cotangent_count,
            prepare_verification=prepare_verification,
        )

    def _get_mutated_tensors(self, static_inputs: Tensors) -> list[Tensor]:
        return [static_inputs[index - self._captured_count] for index in self.analysis.mutated_indices]

    def _build_loss_function(
        self, example_terms: Sequence[Term], active_levels: Sequence[int]
    ) -> Callable[[Rows, Tensor, Tensors], tuple[Tensor, list[Tensor]]]:
        """Return a function that computes the weighted sum over `active_levels`, and each term's loss.

        The function accepts any terms with the same levels and layout fields as `example_terms`.
        """
        signatures = [
            (term.level_index, term.gather_index is not None, term.mask is not None) for term in example_terms
        ]
        unused: Any = None  # For `label_rows` and `label_index`, because the targets are already gathered.

        def compute_losses(
            outputs: Rows, factors: Tensor, term_inputs: Tensors
        ) -> tuple[Tensor, list[Tensor]]:
            targets = term_inputs[: len(signatures)]
            layout = iter(term_inputs[len(signatures) :])
            terms = []
            for level, has_gather_index, is_pooled in signatures:
                gather_index = next(layout) if has_gather_index else None
                scatter_index = next(layout) if is_pooled else None
                mask = next(layout) if is_pooled else None
                terms.append(Term(level, unused, unused, gather_index, scatter_index, mask))
            precision_context = disable_autocast(self.device)
            term_losses = compute_term_losses(self.levels, terms, outputs, targets, precision_context)
            summands = []
            for term, loss in zip(terms, term_losses, strict=True):
                if term.level_index in active_levels:
                    factor = factors[term.level_index, 0].to(loss.dtype)
                    offset_factor = factors[term.level_index, 1].to(loss.dtype)
                    summands.append((self.levels[term.level_index], loss, factor, offset_factor))
            return sum_weighted_losses(summands), [loss.detach() for loss in term_losses]

        return compute_losses


def flatten_weights(weights: Tensors) -> Tensor:
    """Concatenate `weights` into one vector, each in its memory order."""
    return torch.cat([weight.permute(_get_memory_order(weight)).reshape(-1) for weight in weights])


def unflatten_weights(flat_weights: Tensor, parameters: Tensors) -> list[Tensor]:
    """Split `flat_weights` into views with the strides of `parameters`, on which `view` calls may depend."""
    weights = []
    chunks = flat_weights.split_with_sizes([parameter.numel() for parameter in parameters])
    for chunk, parameter in zip(chunks, parameters, strict=True):
        order = _get_memory_order(parameter)
        inverse_order = [order.index(axis) for axis in range(parameter.ndim)]
        weights.append(chunk.view([parameter.shape[axis] for axis in order]).permute(inverse_order))
    return weights


def _get_memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=lambda axis: (-tensor.stride()[axis], tensor.shape[axis] == 1))


def _clone_tensors(tensors: Tensors) -> list[Tensor]:
    """Return detached copies, because kernel outputs must not alias each other or an input."""
    return [tensor.detach().clone() for tensor in tensors]


def _copy_values(destinations: Tensors, sources: Tensors) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)


def _compute_gradients(
    roots: Tensors, cotangents: Tensors | None, leaves: Tensors, expected_indices: Sequence[int]
) -> list[Tensor]:
    """Return the gradients of `leaves` at `expected_indices`, and check that no other leaf has one."""
    gradients = compute_leaf_gradients(roots, cotangents, leaves, retain_graph=False)
    defined = {index: gradient for index, gradient in enumerate(gradients) if gradient is not None}
    if list(defined) != list(expected_indices):
        raise RuntimeError(
            "The set of parameters that the model uses depends on the number of rows; set compile=False."
        )
    return list(defined.values())
