"""`ModelRunner`, through which the eager engine makes every call of the user's model."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hierloss.core import rows, torch_internals
from hierloss.core.rows import Rows, describe_value
from hierloss.engine.gradient.signature import get_model_signature
from hierloss.engine.plan.grouping import BatchNormGrouping, ForwardCall, Grouping, RowSet
from hierloss.engine.plan.labels import FlatBatch
from hierloss.errors import InputError

type ForwardKernel = Callable[[ForwardCall], Rows]

_INSTANCE_NORM_TYPES = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


class ModelRunner:
    """Calls a model with independent rows on one batch.

    Args:
        model: The model or its teacher.
        modules: All modules of `model`.
        chunk_rows: The maximum number of rows in one call, or None for the default.

    Attributes:
        is_temporal: Whether the model takes ranges of frames.
        is_sharded: Whether all ranks must call the model equally often.
        depends_on_padding: Whether padding would change the outputs of real frames.
        batch_norms: The BatchNorm layers that use the statistics of each call.
    """

    is_temporal = False
    is_sharded = False
    depends_on_padding = False

    def __init__(
        self, model: nn.Module, modules: list[nn.Module], batch: FlatBatch, chunk_rows: int | None
    ) -> None:
        self.model = model
        self.modules = modules
        self.batch = batch
        self.batch_norms = find_active_batch_norms(modules)
        self.signature = get_model_signature(model, batch.frames, self.is_temporal)
        self._chunk_rows = chunk_rows
        self._uses_cudnn_dropout = batch.device.type == "cuda" and any(
            isinstance(module, nn.RNNBase) and module.training and module.dropout for module in modules
        )

    @property
    def grouping_type(self) -> type[Grouping]:
        return BatchNormGrouping if self.batch_norms else Grouping

    @property
    def max_rows_per_call(self) -> int:
        """By default, a size that fits in a CPU's cache, and 16 times that size on an accelerator."""
        if self._chunk_rows is not None:
            return self._chunk_rows
        frame_size = sum([math.prod(tensor.shape[1:]) for tensor in rows.get_tensors(self.batch.frames)])
        cpu_rows = min(max(2**15 // max(frame_size, 1), 64 if frame_size <= 2048 else 32), 1024)
        return max(cpu_rows if self.batch.device.type == "cpu" else 16 * cpu_rows, len(self.batch.mask))

    def run_call(self, call: ForwardCall, state: Any = None) -> tuple[Rows, Any]:
        """Return the outputs for the rows of `call`, and the output state."""
        if self._uses_cudnn_dropout:
            self._reseed_cudnn()
        return self._run_rows(rows.select_rows(self.batch.frames, call.index), len(call.rows)), None

    def run_clips(self, frames: Rows) -> Rows:
        """Return the outputs `[B, L, ...]` for unpadded `frames [B, L, ...]`."""
        shape = rows.get_tensors(frames)[0].shape[:2]
        outputs = self._run_rows(
            rows.map_tensors(lambda tensor: tensor.flatten(0, 1), frames), math.prod(shape)
        )
        return rows.map_tensors(lambda tensor: tensor.unflatten(0, shape), outputs)

    def run_batch(self, kernel: ForwardKernel | None = None) -> tuple[list[ForwardCall], list[Rows]]:
        """Return calls that cover every real frame, and their outputs. `kernel` replaces the model."""
        calls = self._create_batch_calls()
        return calls, [kernel(call) if kernel else self.run_call(call)[0] for call in calls]

    def get_input_slice(self, call: ForwardCall) -> slice:
        """Return the input frames of `call`."""
        batch = self.batch
        return slice(call.start * batch.stride, min(call.stop * batch.stride, batch.input_length))

    @contextmanager
    def allow_single_rows(self) -> Iterator[None]:
        """Make a BatchNorm use its running statistics in a call that gives it one value per channel."""
        switched_norms: list[nn.Module] = []

        def switch_to_eval(norm: Any, inputs: tuple[Tensor, ...]) -> None:
            if inputs[0].numel() == norm.num_features:
                if norm.running_mean is None:
                    raise InputError(
                        "A BatchNorm without running statistics cannot normalize one row, and a frame of "
                        "this batch has only one. Set track_running_stats=True, or use LayerNorm."
                    )
                norm.training = False
                switched_norms.append(norm)

        def restore_mode(*_: object) -> None:
            while switched_norms:
                switched_norms.pop().training = True

        with ExitStack() as stack:
            for norm in self.batch_norms:
                if not isinstance(norm, torch.jit.ScriptModule):
                    stack.enter_context(norm.register_forward_pre_hook(switch_to_eval))
                    stack.enter_context(norm.register_forward_hook(restore_mode, always_call=True))
            yield

    def _reseed_cudnn(self) -> None:
        """Set the CUDA generator to its own state, which makes cuDNN reseed its dropout generator from it."""
        torch.cuda.set_rng_state(torch.cuda.get_rng_state(self.batch.device), self.batch.device)

    def _run_rows(self, frames: Rows, row_count: int) -> Rows:
        outputs = self.signature.call_model(self.model, frames)
        check_outputs(outputs, row_count)
        return outputs

    def _create_batch_calls(self) -> list[ForwardCall]:
        batch = self.batch
        return RowSet(batch.mask, batch.length, batch.device).create_calls(
            0, batch.length, 0, self.max_rows_per_call
        )


def is_norm_layer(module: Any) -> bool:
    """Return whether `module` is a BatchNorm or an InstanceNorm, whose buffers are running statistics."""
    if isinstance(module, torch.jit.ScriptModule):
        return module.original_name.startswith("BatchNorm")
    return _may_be_norm_type(module.__class__)


@cache
def _may_be_norm_type(module_type: Any) -> bool:
    constants = [name for base in module_type.__mro__ for name in vars(base).get("__constants__", ())]
    return "track_running_stats" in constants or issubclass(module_type, torch.jit.ScriptModule)


def find_active_batch_norms(modules: Iterable[Any]) -> list[Any]:
    """Return the BatchNorm layers among `modules` that use the statistics of each call."""
    return [
        module
        for module in modules
        if _may_be_norm_type(module.__class__)
        and is_norm_layer(module)
        and not isinstance(module, _INSTANCE_NORM_TYPES)
        and (module.training or module.running_mean is None)
    ]


def check_outputs(outputs: Any, row_count: int) -> None:
    """Raise unless `outputs` is a tensor or a dict of tensors with `row_count` rows."""
    if isinstance(outputs, Tensor) and outputs.ndim and outputs.shape[0] == row_count:
        return
    if not rows.is_rows(outputs) or any(
        tensor.shape[:1] != (row_count,) for tensor in rows.get_tensors(outputs)
    ):
        raise InputError(
            f"The model must map rows [N, ...] to [N, ...] or a dict of such; for N = {row_count} it "
            f"returned {describe_value(outputs)}. A model with state needs temporal=True."
        )


def map_state(function: Callable[[Tensor], Tensor], state: Any) -> Any:
    """Apply `function` to each tensor in the pytree `state`."""
    if isinstance(state, Tensor):
        return function(state)
    if not state:
        return state
    return torch_internals.map_tree_leaves(
        lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, state
    )


def get_state_leaves(state: Any) -> list[Any]:
    if isinstance(state, Tensor):
        return [state]
    leaves: list[Any] = []
    torch_internals.map_tree_leaves(leaves.append, state)
    return leaves


def get_state_tensors(state: Any) -> list[Tensor]:
    return [] if state is None else [leaf for leaf in get_state_leaves(state) if isinstance(leaf, Tensor)]
