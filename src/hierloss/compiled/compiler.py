"""Selection of the compiled or the eager backend for each batch, with a warning for each fallback."""

import logging
from collections.abc import Hashable, Sequence

from torch import Tensor
from torch.optim import Optimizer

from hierloss.compiled import inductor, optimizers, torch_internals
from hierloss.compiled.backend import CompiledBackend
from hierloss.compiled.kernel_cache import KernelCache
from hierloss.compiled.model_analysis import has_python_frame_loop
from hierloss.compiled.programs import ProgramBuilder
from hierloss.compiled.state_guard import StateGuard
from hierloss.compiled.teacher import CompiledTeacher
from hierloss.engine.backend_interface import Backend, BatchContext, ForwardKernel, FusedBackend, ModelRunner

_logger = logging.getLogger("hierloss")

_MAX_OPTIMIZER_CONFIGURATIONS = 2  # For each timescale.
_MAX_CPU_PARAMETER_BYTES = 2**25  # Above this size, generated code is slower than eager execution.
_MAX_UNROLLED_FRAMES = 16


class Compiler:
    """Selects the compiled backend for each batch on which it is known to match the eager backend."""

    def __init__(self) -> None:
        self._guard = StateGuard()
        self._kernel_caches: dict[Hashable, KernelCache] = {}
        self._optimizer_configurations: set[Hashable] = set()
        self._logged_reasons: set[str] = set()
        self._is_disabled = False
        self._has_frame_loop: bool | None = None
        self._teacher: CompiledTeacher | None = CompiledTeacher(self._disable_teacher)

    def get_teacher_kernel(self, runner: ModelRunner) -> ForwardKernel | None:
        """Return the compiled forward function of the teacher `runner`, or None if it must run eagerly."""
        if self._is_disabled or not self._teacher or runner.batch.device.type != "cpu":
            return None
        try:
            if torch_internals.is_forced_eager() or self._get_fallback_reason(runner, runner.batch.length):
                return None
            return self._teacher.get_forward_function(runner)
        except Exception as error:
            self._disable_teacher(error)
        return None

    def select_backends(
        self,
        context: BatchContext,
        eager: Backend,
        fusable_optimizers: Sequence[Optimizer],
        max_grad_norm: float | None,
    ) -> tuple[Backend, FusedBackend | None]:
        """Return the backends for the batch of `context`, or `(eager, None)` if it must run eagerly."""
        plan = context.plan
        if self._is_disabled or not any(step.calls for step in plan.steps):
            return eager, None
        try:
            if torch_internals.is_forced_eager():
                return eager, None
            if (
                context.parameters.total_bytes > _MAX_CPU_PARAMETER_BYTES
                and context.runner.batch.device.type == "cpu"
            ):
                self._warn_once("on a CPU, eager execution is faster for over 32 MiB of trained parameters")
            elif reason := self._get_fallback_reason(context.runner, plan.max_call_length):
                self._warn_once(reason)
            elif cache_and_tensors := self._get_kernel_cache(context):
                cache, captured_tensors = cache_and_tensors
                updates = self._get_fused_updates(context, fusable_optimizers, max_grad_norm)
                compiled = CompiledBackend(context, eager, cache, captured_tensors, updates)
                return compiled if cache.builder.can_recompute else eager, compiled
        except Exception as error:  # If the model is at fault, eager execution raises the error again.
            self._disable_compilation(error)
        return eager, None

    def _get_kernel_cache(self, context: BatchContext) -> tuple[KernelCache, list[Tensor]] | None:
        """Return the cache and captured tensors for the model's Python state, or None to run eagerly."""
        runner = context.runner
        objective = context.objective
        plan = context.plan
        if not self._kernel_caches and runner.batch.device.type == "cpu":
            torch_internals.get_cpp_compiler()  # Raises if no C++ compiler is installed.
        example = self._guard.get_example(runner, objective.labels)
        example.add_new_levels(context)
        state = self._guard.get_model_state(runner, objective.levels, context.parameters.trained, example)
        if state.key not in self._kernel_caches:
            if state.is_new and any(
                len(cache.builder.analysis.loss_dependencies) == len(example.terms)
                for cache in self._kernel_caches.values()
            ):
                return None  # The state may be transient. Compile it only if a second batch has it.
            builder = ProgramBuilder(context, example, state.captured_tensors)
            self._kernel_caches[state.key] = KernelCache(builder, self._disable_compilation)

        cache = self._kernel_caches[state.key]
        builder = cache.builder
        builder.analysis.check_call_shapes(runner, plan, state.captured_tensors)
        if any(
            objective.loss_factors[level] and len(parameter_indices) <= builder.levels[level].learns_weight
            for dependencies in builder.analysis.dependencies
            for level, parameter_indices in dependencies.by_level.items()
        ):
            return None  # A loss depends on no model parameter. The eager backend reports that error.
        if not builder.can_recompute and any(step.uses_old_weights for step in plan.steps):
            self._warn_once("on a GPU, stochastic layers are not compiled with weight snapshots")
            return None
        return cache, state.captured_tensors

    def _get_fused_updates(
        self, context: BatchContext, fusable_optimizers: Sequence[Optimizer], max_grad_norm: float | None
    ) -> list[optimizers.FusedUpdate | None]:
        """Return, for each timescale, the update to fuse into the kernels, or None for an eager update."""
        timescale_count = len(context.objective.rate_factors)
        if not fusable_optimizers:
            return [None] * timescale_count
        updates = []
        for optimizer, parameters in zip(fusable_optimizers, context.parameters.by_optimizer, strict=True):
            reason = optimizers.get_fallback_reason(optimizer)
            configuration = optimizers.get_static_hyperparameters(optimizer)
            if len(self._optimizer_configurations) < _MAX_OPTIMIZER_CONFIGURATIONS * timescale_count:
                self._optimizer_configurations.add(configuration)
            if configuration not in self._optimizer_configurations:
                reason = "its Nesterov momentum or weight_decay changes repeatedly"
            if len(parameters) != len(context.parameters.trained):
                reason = "the timescales train different parameters"
            if reason:
                self._warn_once(reason, consequence="the optimizer steps eagerly")
            updates.append(
                None if reason else optimizers.FusedUpdate(optimizer, configuration, max_grad_norm)
            )
        return updates * (timescale_count // len(updates))

    def _get_fallback_reason(self, runner: ModelRunner, max_call_length: int) -> str | None:
        """Return the reason why `runner` cannot be compiled for its current batch, or None."""
        device_type = runner.batch.device.type
        if device_type not in inductor.OPTIONS:
            return f"the device type must be 'cpu' or 'cuda', got {device_type!r}"
        if runner.is_sharded:
            return "the model is sharded"
        if not runner.is_temporal:
            return None
        if device_type != "cpu":
            return "temporal models are compiled only on a CPU"
        if runner.depends_on_padding:
            return "padding would change the model's outputs, so ragged batches are split by length"
        if max_call_length > _MAX_UNROLLED_FRAMES:
            if self._has_frame_loop is None:
                self._has_frame_loop = has_python_frame_loop(runner)
            if self._has_frame_loop:
                return f"the model loops in Python over calls of more than {_MAX_UNROLLED_FRAMES} frames"
        return None

    def _disable_teacher(self, error: Exception) -> None:
        """Run the teacher eagerly. Log no warning, because the trained model usually logs the same one."""
        _logger.debug("The teacher runs eagerly:", exc_info=error)
        self._teacher = None

    def _disable_compilation(self, error: Exception) -> None:
        """Run all later batches eagerly, and log the first line of `error` as the reason."""
        error = getattr(error, "inner_exception", error)
        reason = (str(error).strip().splitlines() or [""])[0]
        if not isinstance(error, NotImplementedError):
            reason = f"{type(error).__name__}: {reason}"
        if "data-dependent" in reason.lower():
            reason = "a branch or a size depends on a tensor's value"
        if not self._is_disabled:
            self._warn_once(reason)
        _logger.debug("Compilation failed:", exc_info=error)
        self._is_disabled = True

    def _warn_once(self, reason: str, consequence: str = "training runs eagerly") -> None:
        if reason not in self._logged_reasons:
            self._logged_reasons.add(reason)
            _logger.warning("compile=True, but %s: %s.", consequence, reason.rstrip("."))
