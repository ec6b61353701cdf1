"""Backend that runs the engine's model calls, losses and fused steps as generated kernels."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hierloss.compiled import step_groups
from hierloss.compiled.kernel_cache import KernelCache, VjpSignature
from hierloss.compiled.model_call import BatchInputs, get_tensor_signature
from hierloss.compiled.optimizers import FusedUpdate, get_dynamic_hyperparameters
from hierloss.compiled.programs import flatten_weights, unflatten_weights
from hierloss.compiled.tracing import TensorFunction
from hierloss.core import rows
from hierloss.core.rows import Rows
from hierloss.engine.backend_interface import (
    Backend,
    BatchContext,
    ForwardCall,
    ForwardResult,
    Gradient,
    LossRecorder,
    Step,
    StepGradient,
    Window,
    get_state_tensors,
)
from hierloss.errors import InputError


class _VjpRequest(NamedTuple):
    """Kernel selection and inputs for the vector-Jacobian product of one model call."""

    signature: VjpSignature
    is_single_row: bool  # A call with one row needs a separate kernel variant.
    result: ForwardResult
    gather_inputs: list[Tensor]
    other_inputs: list[Tensor]


class CompiledBackend:
    """Implementation of `Backend` and `FusedBackend` for one batch.

    A `ForwardResult` stores the weights of its call instead of activations, so backward recomputes the call.

    Args:
        context: The batch and its plan.
        eager: The eager backend of the same batch.
        cache: The kernels for the model's current Python state.
        captured_tensors: The tensors that the model reads, other than its trained parameters.
        updates: For each timescale, the optimizer update to fuse into the step's kernel, or None.
    """

    def __init__(
        self,
        context: BatchContext,
        eager: Backend,
        cache: KernelCache,
        captured_tensors: list[Tensor],
        updates: Sequence[FusedUpdate | None],
    ) -> None:
        objective = context.objective
        self._context = context
        self._eager = eager
        self._objective = objective
        self._cache = cache
        self._analysis = cache.builder.analysis
        self._caller = cache.builder.caller
        self._generators = [torch.default_generator] if self._analysis.uses_rng else []
        self._captured_tensors = captured_tensors
        self._updates = updates
        self._inputs = BatchInputs(context.runner)
        self._targets: list[Any] = [labels and labels.targets.contiguous() for labels in objective.labels]
        self._weights = [parameter.detach() for parameter in context.parameters.trained]
        mutated_tensors = [captured_tensors[index] for index in self._analysis.mutated_indices]
        self._result_bytes = sum([tensor.nbytes for tensor in (*self._get_rng_states(), *mutated_tensors)])
        self._accumulator = cache.accumulator.zero_()
        self._factors = cache.factors.set_values([(factor, factor, 1.0) for factor in objective.loss_factors])
        self._has_step_factors = not objective.is_uniform or context.scaler is not None
        self._applied_windows: list[Window] = []  # One for each step that `_accumulator` counts.
        self._bound_kernels: dict[Hashable, tuple[TensorFunction, list[int]]] = {}
        self._step_groups: dict[int, step_groups.StepGroup] = {}
        if cache.groups_steps and all(updates) and not (self._has_step_factors or objective.separates_levels):
            self._step_groups = cache.get_step_groups(context.plan)

    def copy_weights(self) -> Tensor:
        return flatten_weights(self._weights)

    def unpack_weights(self, weights: Tensor) -> list[Tensor]:
        return unflatten_weights(weights, self._weights)

    def forward(self, call: ForwardCall, state: Any, weights: Tensor | None) -> ForwardResult:
        flat_weights = self.copy_weights() if weights is None else weights
        frame_inputs, temporal_inputs, state_signature = self._inputs.get_call_inputs(call, state)
        rng_states = self._get_rng_states()
        run_kernel = self._cache.get_forward_kernel(state_signature).bind_static(self._captured_tensors)
        kernel_outputs = run_kernel([*frame_inputs, flat_weights, *temporal_inputs])
        return self._create_result(call, state, weights, rng_states, kernel_outputs)

    def detach_outputs(self, result: ForwardResult) -> tuple[Rows, Sequence[int]]:
        return result.outputs, self._analysis.differentiable_output_indices

    def estimate_bytes(self, call: ForwardCall, uses_copy: bool) -> float:
        return self._result_bytes

    def measure_bytes(self, result: ForwardResult) -> float:
        return self._result_bytes

    def retain_result(self, result: ForwardResult) -> None:
        pass

    def differentiate_losses(self, step: Step, outputs: Rows) -> StepGradient:
        if self._applied_windows and self._accumulator.is_cpu:  # On a GPU, the check would synchronize.
            self._read_accumulator(synchronize=True)
        level_sets = self._objective.get_level_sets(step.window)
        output_tensors = rows.get_tensors(outputs)
        gradients = {
            level_set: self._scatter_gradients((), (), len(output_tensors)) for level_set in level_sets
        }
        labelled_level_sets = [
            level_set
            for level_set in level_sets
            if any([term.level_index in level_set for term in step.terms])
        ]
        if not labelled_level_sets:  # The losses are reported but not optimized.
            return StepGradient(self._eager.differentiate_losses(step, outputs).losses, gradients)
        step_signature, target_inputs, layout = self._get_term_inputs(step)
        term_count = len(step.terms)
        rng_states = self._get_rng_states()
        self._update_factors(step)
        static_inputs = [self._factors, self._cache.loss_scale, *self._weights, *self._captured_tensors]
        for level_set in labelled_level_sets:
            self._set_rng_states(rng_states)  # All level sets must differentiate the same loss values.
            kernel, gradient_indices = self._cache.get_loss_kernel(step, step_signature, level_set)
            run_kernel = kernel.bind_static(static_inputs)
            kernel_outputs = run_kernel([*target_inputs, *layout, *map(Tensor.detach, output_tensors)])
            gradients[level_set] = self._scatter_gradients(
                gradient_indices, kernel_outputs[term_count:], len(output_tensors)
            )
        return StepGradient(kernel_outputs[:term_count], gradients)

    def compute_direct_gradient(self, step: Step, result: ForwardResult) -> StepGradient:
        losses, loss_gradients = self.differentiate_losses(step, result.outputs)
        parameter_count = len(self._weights)
        gradients = {
            level_set: self.accumulate_vjp(
                [result], [gradient[parameter_count:]], gradient[:parameter_count], True
            )
            for level_set, gradient in loss_gradients.items()
        }
        return StepGradient(losses, gradients)

    def accumulate_vjp(
        self,
        results: list[ForwardResult],
        cotangents: Sequence[Sequence[Tensor | None]],
        gradient: Gradient,
        retain_graph: bool,
    ) -> Gradient:
        parameter_count = len(self._weights)
        rng_states = self._get_rng_states()
        live_weights = self.copy_weights() if any([result.weights is None for result in results]) else None
        requests = [
            self._create_vjp_request(result, result_cotangents, live_weights)
            for result, result_cotangents in zip(results, cotangents, strict=True)
        ]
        results.clear()
        bound_kernels: dict[Hashable, tuple[TensorFunction, list[int], list[Tensor]]] = {}
        for (signature, _), similar_requests in groupby(requests, attrgetter("signature", "is_single_row")):
            if not signature.output_indices:
                continue
            for group in step_groups.split_into_groups([*similar_requests], self._cache.groups_steps):
                key = (signature, len(group))
                if key not in bound_kernels:
                    kernel, gradient_indices, sums = self._cache.get_vjp_kernel(signature, len(group))
                    run_kernel = kernel.bind_static([*map(Tensor.zero_, sums), *self._captured_tensors])
                    bound_kernels[key] = (run_kernel, gradient_indices, sums)
                run_kernel, gradient_indices, sums = bound_kernels[key]
                result = group[0].result
                self._set_rng_states(result.replay_inputs[0])
                state_gradients = run_kernel(
                    [tensor for request in group for tensor in request.gather_inputs]
                    + [tensor for request in group for tensor in request.other_inputs]
                )
                for index, grad in zip(gradient_indices[len(sums) :], state_gradients, strict=True):
                    get_state_tensors(result.input_state)[index - parameter_count].grad = grad
        self._set_rng_states(rng_states)
        for _, gradient_indices, sums in bound_kernels.values():
            for index, gradient_sum in zip(gradient_indices, sums, strict=False):
                previous = gradient[index]
                gradient[index] = gradient_sum.clone() if previous is None else previous.add_(gradient_sum)
        return gradient

    def fuses_gradient(self, step: Step) -> bool:
        if not (self._has_step_factors or self._objective.separates_levels):
            return step.window.updates_weights
        level_sets = self._objective.get_level_sets(step.window)  # This rank may have no optimized term.
        return len(level_sets) == 1 and any([term.level_index in level_sets[0] for term in step.terms])

    def compute_fused_gradient(self, step: Step, state: Any) -> tuple[ForwardResult, StepGradient]:
        result, kernel_outputs, gradient_indices = self._run_step_kernel(step, state, None)
        (level_set,) = self._objective.get_level_sets(step.window)
        gradient = self._scatter_gradients(gradient_indices, kernel_outputs[len(step.terms) :])
        return result, StepGradient(kernel_outputs[: len(step.terms)], {level_set: gradient})

    def fuses_update(self, step: Step) -> bool:
        return self._updates[step.window.timescale] is not None and self.fuses_gradient(step)

    def apply_step(self, step: Step, state: Any) -> ForwardResult:
        result, _, _ = self._run_step_kernel(step, state, self._updates[step.window.timescale])
        self._applied_windows.append(step.window)
        return result

    def _run_step_kernel(
        self, step: Step, state: Any, update: FusedUpdate | None
    ) -> tuple[ForwardResult, Sequence[Tensor], list[int]]:
        """Return the call's result, the losses and gradients unless `update` is given, and their indices."""
        call = step.calls[0]
        is_shared = step.shares_calls
        step_signature, target_inputs, layout = self._get_term_inputs(step)
        frame_inputs, temporal_inputs, state_signature = self._inputs.get_call_inputs(call, state)
        run_kernel, gradient_indices = self._bind_step_kernel(step, step_signature, state_signature, 1)
        if self._has_step_factors:
            self._update_factors(step)
        rng_states = self._get_rng_states() if is_shared else ()
        kernel_outputs = run_kernel(frame_inputs + target_inputs + layout + temporal_inputs)
        loss_start = len(kernel_outputs)
        if not update:
            loss_start -= len(step.terms) + len(gradient_indices)
        if is_shared:
            flat_weights = kernel_outputs[loss_start - 1]
            call_outputs = kernel_outputs[: loss_start - 1]
            result = self._create_result(call, state, flat_weights, rng_states, call_outputs)
        else:  # No other step reads the outputs.
            result = ForwardResult(call, {})
            if temporal_inputs:
                result.output_state = self._caller.unflatten_state(kernel_outputs)
        return result, kernel_outputs[loss_start:], gradient_indices

    def get_step_group(self, step: Step) -> Sequence[Step]:
        group = self._step_groups.get(step.window.step_index)
        return group.steps if group else ()

    def apply_step_group(self, step: Step) -> list[ForwardResult]:
        steps, gather_indices, layout = self._step_groups[step.window.step_index]
        step_signature = self._get_term_inputs(step)[0]
        run_kernel, _ = self._bind_step_kernel(step, step_signature, (), len(steps))
        sources = [*self._inputs.frame_tensors, *[self._targets[term.level_index] for term in step.terms]]
        gather_inputs = gather_indices * 2  # Filled with alternating source and index tensors.
        gather_inputs[::2] = sources * len(steps)
        gather_inputs[1::2] = gather_indices
        kernel_outputs = run_kernel(gather_inputs + layout)
        self._applied_windows += [member.window for member in steps]
        if not step.shares_calls:
            return []
        output_count = len(kernel_outputs) // len(steps)
        results = []
        for member, start in zip(steps, range(0, len(kernel_outputs), output_count), strict=True):
            *call_outputs, flat_weights = kernel_outputs[start : start + output_count]
            results.append(self._create_result(member.calls[0], None, flat_weights, (), call_outputs))
        return results

    @contextmanager
    def record_losses(self, recorder: LossRecorder) -> Iterator[None]:
        self._recorder = recorder
        try:
            yield
        except RuntimeError as error:
            if "index out of bounds" not in str(error):
                raise
            raise InputError(
                "A class index in the targets, or an index in the frames, is out of range. "
                f"Set compile=False to locate the operation. {str(error).splitlines()[0][-120:]}"
            ) from error
        finally:
            # Generated code mutates the parameters without incrementing their version counters.
            torch.autograd.graph.increment_version(self._context.parameters.trained)
            recorder.add_loss_sums(self._read_accumulator(synchronize=False), self._analysis.has_float64_loss)

    @contextmanager
    def discard_losses(self) -> Iterator[None]:
        self._read_accumulator(synchronize=True)
        loss_sums = self._accumulator[:-2].clone()
        self._bound_kernels.clear()  # Restoring a snapshot deletes optimizer state that was created later.
        yield
        self._accumulator[:-2] = loss_sums

    def _read_accumulator(self, synchronize: bool) -> list[float]:
        """Return the loss sums, and report the first non-finite gradient, which kernels only count."""
        *loss_sums, finite_step_count, non_finite_count = self._accumulator.tolist()
        if non_finite_count:
            window = self._applied_windows[int(finite_step_count)]
            self._recorder.add_non_finite_flag(window, torch.ones(()), synchronize)
        return loss_sums

    def _bind_step_kernel(
        self, step: Step, step_signature: Hashable, state_signature: Hashable, step_count: int
    ) -> tuple[TensorFunction, list[int]]:
        """Return the step kernel bound to this batch's tensors, and the indices of its parameters."""
        key = (step_signature, state_signature, step.shares_calls, step_count)
        if bound_kernel := self._bound_kernels.get(key):
            return bound_kernel
        timescale = step.window.timescale
        (level_set,) = self._objective.get_level_sets(step.window)
        update = self._updates[timescale]
        kernel, rule, gradient_indices, hyperparameter_buffer = self._cache.get_step_kernel(
            step, step_signature, state_signature, level_set, update, step_count
        )
        scalars = self._cache.loss_scale
        if update:
            hyperparameters = get_dynamic_hyperparameters(
                update.optimizer, self._objective.rate_factors[timescale]
            )
            scalars = hyperparameter_buffer.set_values(hyperparameters)
        optimizer_state = rule.get_state_tensors() if rule else []
        run_kernel = kernel.bind_static(
            [
                self._accumulator,
                self._factors,
                scalars,
                *self._weights,
                *optimizer_state,
                *self._captured_tensors,
            ]
        )
        self._bound_kernels[key] = (run_kernel, gradient_indices)
        return run_kernel, gradient_indices

    def _update_factors(self, step: Step) -> None:
        """Write the loss factors of `step` and the `GradScaler` scale to the kernels' input tensors."""
        objective = self._objective
        if not objective.is_uniform:
            factors = [(0.0, 0.0, 1.0)] * len(objective.levels)
            for term in step.terms:
                factors[term.level_index] = (
                    objective.get_loss_factor(step.window, term),
                    objective.get_offset_factor(step.window, term),
                    objective.get_term_weight(term) / len(term.label_rows),
                )
            self._cache.factors.set_values(factors)
        if scaler := self._context.scaler:
            self._cache.loss_scale.copy_(scaler.scale(self._accumulator.new_ones((), dtype=torch.float32)))

    def _get_term_inputs(self, step: Step) -> tuple[Hashable, list[Tensor], list[Tensor]]:
        """Return the signature of `step`, the gather inputs for its targets, and its terms' layouts."""
        signature: tuple[int, ...] = (step.window.timescale,)
        target_inputs: list[Tensor] = []
        layout: list[Tensor] = []
        for term in step.terms:
            signature += (term.level_index, term.gather_index is None)
            target_inputs += (self._targets[term.level_index], term.label_index)
            if term.gather_index is not None or term.mask is not None:
                layout += term.layout
        return signature, target_inputs, layout

    def _create_vjp_request(
        self, result: ForwardResult, cotangents: Sequence[Tensor | None], live_weights: Tensor | None
    ) -> _VjpRequest:
        call = result.call
        frame_inputs, temporal_inputs, state_signature = self._inputs.get_call_inputs(
            call, result.input_state
        )
        dependencies = self._analysis.dependencies[bool(state_signature)].by_output
        used_cotangents = {
            index: cotangent.contiguous()
            for index, cotangent in enumerate(cotangents)
            if cotangent is not None and dependencies[index]
        }
        cotangent_signature = get_tensor_signature(used_cotangents.values()) if temporal_inputs else ()
        signature = VjpSignature(tuple(used_cotangents), state_signature, cotangent_signature)
        flat_weights = live_weights if result.weights is None else result.weights
        assert flat_weights is not None
        other_inputs = [flat_weights, *result.replay_inputs[1], *used_cotangents.values(), *temporal_inputs]
        return _VjpRequest(signature, len(call.rows) == 1, result, frame_inputs, other_inputs)

    def _create_result(
        self,
        call: ForwardCall,
        state: Any,
        flat_weights: Tensor | None,
        rng_states: Sequence[Tensor],
        kernel_outputs: Sequence[Tensor],
    ) -> ForwardResult:
        """Build the result from `kernel_outputs`: the next state, the model outputs and saved buffers."""
        output_start = self._caller.state_tensor_count
        output_end = len(kernel_outputs) - len(self._analysis.mutated_indices)
        outputs = rows.pack_tensors(self._analysis.example_outputs, kernel_outputs[output_start:output_end])
        saved_buffers = [buffer.contiguous() for buffer in kernel_outputs[output_end:]]
        next_state = self._caller.unflatten_state(kernel_outputs) if output_start else None
        return ForwardResult(call, outputs, flat_weights, state, next_state, (rng_states, saved_buffers))

    def _get_rng_states(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators]

    def _set_rng_states(self, rng_states: Sequence[Tensor]) -> None:
        for generator, rng_state in zip(self._generators, rng_states, strict=True):
            generator.set_state(rng_state)

    def _scatter_gradients(
        self, indices: Sequence[int], values: Sequence[Tensor], output_count: int = 0
    ) -> Gradient:
        """Return a list for all parameters and `output_count` outputs, with `values` at `indices`."""
        weights = self._weights
        gradient: Gradient = [None] * (len(weights) + output_count)
        for index, value in zip(indices, values, strict=True):
            # Fused optimizers require a gradient to have the strides of its parameter.
            has_valid_strides = index >= len(weights) or value.stride() == weights[index].stride()
            gradient[index] = value if has_valid_strides else torch.empty_like(weights[index]).copy_(value)
        return gradient
