"""Cache of the kernels for one Python state of the model, and of their persistent input tensors."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hierloss.compiled.cuda_graphs import CudaGraphKernel
from hierloss.compiled.kernel import ErrorHandler, Kernel
from hierloss.compiled.model_analysis import Indices
from hierloss.compiled.optimizers import FusedUpdate, UpdateRule
from hierloss.compiled.programs import ProgramBuilder
from hierloss.compiled.step_groups import StepGroup, find_step_groups, should_group_steps
from hierloss.compiled.tracing import Program
from hierloss.engine.backend_interface import LevelSet, Step, StepPlan

type DeviceKernel = Kernel | CudaGraphKernel


class ScalarBuffer:
    """Tensor that passes Python scalars to a kernel. Its address is constant, as CUDA graphs require."""

    def __init__(self, device: torch.device) -> None:
        self._tensor = torch.empty(0, dtype=torch.float64, device=device)
        self._values: Sequence[Sequence[float]] | None = None

    def set_values(self, values: Sequence[Sequence[float]]) -> Tensor:
        """Copy `values` to the tensor if they have changed, and return the tensor."""
        if values != self._values:
            host_tensor = torch.tensor(values, dtype=torch.float64)
            self._tensor.resize_(host_tensor.shape).copy_(host_tensor, non_blocking=True)
            self._values = values
        return self._tensor


class StepKernel(NamedTuple):
    kernel: DeviceKernel
    rule: UpdateRule | None
    gradient_indices: list[int]  # Indices of the parameters that receive a gradient.
    hyperparameter_buffer: ScalarBuffer


class LossKernel(NamedTuple):
    kernel: DeviceKernel
    gradient_indices: list[int]  # Indices into the parameters followed by the model outputs.


class VjpKernel(NamedTuple):
    kernel: DeviceKernel
    gradient_indices: list[int]  # Indices into the parameters followed by the input state tensors.
    gradient_sums: list[Tensor]  # One accumulator for each parameter in `gradient_indices`.


class VjpSignature(NamedTuple):
    """Properties of a vector-Jacobian product that select its kernel."""

    output_indices: Indices  # Indices of the outputs that have a cotangent.
    state_signature: Hashable
    cotangent_signature: Hashable


class KernelCache:
    """Creates each kernel on first use. `ProgramBuilder` documents the inputs and outputs of the kernels."""

    def __init__(self, builder: ProgramBuilder, on_error: ErrorHandler) -> None:
        self.builder = builder
        self._on_error = on_error
        self._device = builder.device
        self.accumulator = torch.zeros(len(builder.levels) + 2, dtype=torch.float64, device=self._device)
        self.factors = ScalarBuffer(self._device)
        self.loss_scale = torch.ones((), dtype=torch.float64, device=self._device)  # Set from `GradScaler`.
        # Calls cannot be grouped if each needs its initial recurrent state or RNG state.
        has_call_state = builder.caller.is_temporal or builder.analysis.uses_rng
        self.groups_steps = not has_call_state and should_group_steps(builder.parameters)
        self._step_groups: WeakKeyDictionary[StepPlan, dict[int, StepGroup]] = WeakKeyDictionary()
        self._forward_kernels: dict[Hashable, DeviceKernel] = {}
        self._step_kernels: dict[Hashable, StepKernel] = {}
        self._loss_kernels: dict[Hashable, LossKernel] = {}
        self._vjp_kernels: dict[Hashable, VjpKernel] = {}

    def get_step_groups(self, plan: StepPlan) -> dict[int, StepGroup]:
        """Return the step groups of `plan`, which are cached for as long as `plan` exists."""
        groups = self._step_groups.get(plan)
        if groups is None:
            groups = find_step_groups(plan.steps, self.builder.caller.frame_tensor_count)
            self._step_groups[plan] = groups
        return groups

    def get_forward_kernel(self, state_signature: Hashable) -> DeviceKernel:
        """Return the forward kernel for calls whose input state has `state_signature`."""
        if state_signature not in self._forward_kernels:
            program = self.builder.build_forward_program(bool(state_signature))
            self._forward_kernels[state_signature] = self._create_kernel(program)
        return self._forward_kernels[state_signature]

    def get_step_kernel(
        self,
        step: Step,
        step_signature: Hashable,
        state_signature: Hashable,
        level_set: LevelSet,
        update: FusedUpdate | None,
        step_count: int,
    ) -> StepKernel:
        """Return the kernel for `step_count` consecutive single-call steps with `step_signature`."""
        active_levels = _get_active_levels(step, level_set)
        update_key = update and (update.static_hyperparameters, update.max_grad_norm)
        key = (step_signature, state_signature, step_count, step.shares_calls, active_levels, update_key)
        if key not in self._step_kernels:
            builder = self.builder
            has_state = bool(state_signature)
            indices = _merge_indices(builder.analysis.dependencies[has_state].by_level, active_levels)
            rule = UpdateRule(update, [builder.parameters[index] for index in indices]) if update else None
            program = builder.build_step_program(
                step.terms, active_levels, indices, rule, step.shares_calls, has_state, step_count
            )
            kernel = self._create_kernel(program)
            self._step_kernels[key] = StepKernel(kernel, rule, indices, ScalarBuffer(self._device))
        return self._step_kernels[key]

    def get_loss_kernel(self, step: Step, step_signature: Hashable, level_set: LevelSet) -> LossKernel:
        """Return the kernel that computes and differentiates the losses of steps with `step_signature`."""
        active_levels = _get_active_levels(step, level_set)
        key = (step_signature, active_levels)
        if key not in self._loss_kernels:
            indices = _merge_indices(self.builder.analysis.loss_dependencies, active_levels)
            program = self.builder.build_loss_program(step.terms, active_levels, indices)
            self._loss_kernels[key] = LossKernel(self._create_kernel(program), indices)
        return self._loss_kernels[key]

    def get_vjp_kernel(self, signature: VjpSignature, call_count: int) -> VjpKernel:
        """Return the kernel that backpropagates `call_count` model calls with `signature`."""
        key = (signature, call_count)
        if key not in self._vjp_kernels:
            parameters = self.builder.parameters
            has_state = bool(signature.state_signature)
            dependencies = self.builder.analysis.dependencies[has_state].by_output
            indices = _merge_indices(dependencies, signature.output_indices)
            sums = [torch.empty_like(parameters[index]) for index in indices if index < len(parameters)]
            program = self.builder.build_vjp_program(signature.output_indices, indices, has_state)
            self._vjp_kernels[key] = VjpKernel(
                self._create_kernel(program.repeat_calls(call_count)), indices, sums
            )
        return self._vjp_kernels[key]

    def _create_kernel(self, program: Program) -> DeviceKernel:
        kernel_class = CudaGraphKernel if self._device.type == "cuda" else Kernel
        return kernel_class(program, self._on_error)


def _get_active_levels(step: Step, level_set: LevelSet) -> Indices:
    return tuple([term.level_index for term in step.terms if term.level_index in level_set])


def _merge_indices(dependencies: Mapping[int, Indices] | Sequence[Indices], keys: Indices) -> list[int]:
    """Return the sorted union of `dependencies[key]` over `keys`."""
    return sorted({index for key in keys for index in dependencies[key]})
