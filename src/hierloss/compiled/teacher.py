"""Kernel for the forward pass of the EMA teacher, whose weights are passed as captured tensors."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from hierloss.compiled.kernel import ErrorHandler, Kernel
from hierloss.compiled.model_call import BatchInputs, ModelCaller
from hierloss.compiled.state_guard import StateGuard
from hierloss.compiled.tracing import Program
from hierloss.core import rows
from hierloss.core.rows import Rows
from hierloss.engine.backend_interface import ForwardCall, ForwardKernel, ModelRunner


class CompiledTeacher:
    """Creates one forward kernel for each Python state of the teacher."""

    def __init__(self, on_error: ErrorHandler) -> None:
        self._guard = StateGuard()
        self._on_error = on_error
        self._kernels: dict[Hashable, tuple[Kernel, list[str]]] = {}

    def get_forward_function(self, runner: ModelRunner) -> ForwardKernel:
        """Return a function that computes the outputs for a call on the batch of `runner`."""
        example = self._guard.get_example(runner)
        if not example.batches:
            example.build_batches(runner, runner.batch.length)
        state = self._guard.get_model_state(runner, (), (), example)
        if state.key not in self._kernels:
            self._kernels[state.key] = self._create_kernel(runner, len(state.captured_tensors))
        kernel, output_keys = self._kernels[state.key]
        run_kernel = kernel.bind_static(state.captured_tensors)
        batch_inputs = BatchInputs(runner)

        def compute_outputs(call: ForwardCall) -> Rows:
            frame_inputs, temporal_inputs, _ = batch_inputs.get_call_inputs(call, None)
            outputs = run_kernel(frame_inputs + temporal_inputs)
            return dict(zip(output_keys, outputs, strict=True)) if output_keys else outputs[0]

        return compute_outputs

    def _create_kernel(self, runner: ModelRunner, captured_count: int) -> tuple[Kernel, list[str]]:
        """Return the kernel, and a list that its first call fills with the keys of a dict output."""
        caller = ModelCaller(runner, (), ())
        output_keys: list[str] = []

        @torch.no_grad()
        def run_forward(static_inputs: Sequence[Tensor], dynamic_inputs: Sequence[Tensor]) -> list[Tensor]:
            outputs, _ = caller.call_model(dynamic_inputs, has_state=False)
            output_keys[:] = [] if isinstance(outputs, Tensor) else outputs
            return [tensor.clone() for tensor in rows.get_tensors(outputs)]

        program = Program(
            run_forward,
            gather_count=caller.frame_tensor_count,
            captured_count=captured_count,
            fully_dynamic_count=caller.count_temporal_inputs(has_state=False),
        )
        return Kernel(program, self._on_error), output_keys
