"""All private torch API that compilation uses. If an import fails, training runs eagerly."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._guards import TracingContext, tracing
from torch._inductor.codecache import FxGraphCache
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.dependencies import StarDep, WeakDep
from torch._inductor.inductor_prims import force_stride_order
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.test_operators import realize
from torch._prims_common import make_contiguous_strides_for, suggest_memory_format
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = [
    "CustomGraphPass",
    "DimDynamic",
    "FakeTensorMode",
    "SchedulerNode",
    "ShapeEnv",
    "StarDep",
    "StatelessSymbolicContext",
    "TorchDispatchMode",
    "TracingContext",
    "WeakDep",
    "compile_fx",
    "compile_fx_inner",
    "force_stride_order",
    "get_cpp_compiler",
    "get_hash_for_files",
    "make_contiguous_strides_for",
    "make_fx",
    "realize",
    "suggest_memory_format",
    "tracing",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

REALIZE_OPERATOR = torch.ops._inductor_test.realize.default
create_dynamo_config_patcher = torch._dynamo.config._make_closure_patcher


def is_forced_eager() -> bool:
    """Return whether `torch.compiler.set_stance` has disabled compilation."""
    return bool(torch._dynamo.eval_frame._stance.stance == "force_eager")


def set_is_compiling() -> AbstractContextManager[object]:
    """Return a context in which `torch.compiler.is_compiling()` is true."""
    if hasattr(torch.compiler, "_compile_session_context"):
        return torch.compiler._compile_session_context()
    return patch.object(torch.compiler, "_is_compiling_flag", True)  # Torch 2.11, on which the GPU tests run.


def get_decompositions() -> dict[Any, Callable[..., Any]]:
    """Return Inductor's decompositions, except those of random operators."""
    with torch._inductor.config.patch(fallback_random=True):
        return dict(select_decomp_table())


@contextmanager
def force_inner_compile() -> Iterator[None]:
    """Make `compile_fx` pass every graph to its inner compiler, with unchanged inputs."""
    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        patch.dict(os.environ, TENSORIFY_PYTHON_SCALARS="0"),  # That pass requires each size as an input.
    ):
        yield


def set_cache_guard_symbols(sizes: list[torch.SymInt]) -> AbstractContextManager[object]:
    """Return a context in which Inductor's disk cache stores and restores the guards on `sizes`."""
    return patch.object(FxGraphCache, "_filter_backed_symints", lambda inputs: sizes)


def limit_cpp_kernel_arguments() -> AbstractContextManager[object]:
    """Return a context in which Inductor generates short C++ functions.

    Inductor reuses buffers only between functions, and allocation takes longer than a small step.
    """
    return patch.object(CppScheduling, "MAX_FUSED_KERNEL_ARGS_NUM", 24, create=True)


def get_mutated_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors in `args` and `kwargs` that the ATen `operator` mutates."""
    schema = operator._schema
    if not (schema.is_mutable or "norm" in schema.name):
        return []
    arguments = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    names = [argument.name for argument in schema.arguments if argument.is_write]
    if arguments.get("training") or "update" in schema.name:
        names += ["running_mean", "running_var"]  # The schemas of BatchNorm omit these mutations.
    return [tensor for name in names for tensor in tree_leaves(arguments.get(name)) if tensor is not None]


def update_flat_weights(layer: nn.RNNBase) -> None:
    """Rebuild the weight list that `layer` caches, which may still refer to substituted weights."""
    layer._update_flat_weights()


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()
