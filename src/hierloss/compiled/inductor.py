"""Code generation for a traced graph with Inductor: C++ for a CPU, Triton for a GPU."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from hierloss.compiled import inductor_workarounds, torch_internals

_MIN_HOISTING_ELEMENTS = 512  # In a shorter loop, recomputing a scalar is cheaper than storing it.
_MAX_DECOMPOSED_MATRIX_ELEMENTS = 256
_COMMON_OPTIONS = {
    "size_asserts": False,
    "comprehensive_padding": False,
    "fallback_random": True,  # Generate the same random numbers as eager execution, to allow verification.
    **inductor_workarounds.OPTIONS,
}
OPTIONS: dict[str, dict[str, Any]] = {
    # `vec_isa_ok` skips a test build that takes seconds. A failed build falls back to eager execution.
    "cpu": _COMMON_OPTIONS | {"cpp_wrapper": True, "cpp.vec_isa_ok": True},
    "cuda": _COMMON_OPTIONS | {"triton.autotune_pointwise": False},
}


def generate_code(
    module: GraphModule, inputs: list[Tensor], device: torch.device
) -> Callable[[list[Tensor]], list[Tensor]]:
    """Compile `module` for the fake tensors `inputs`, and return a function of a list of tensors.

    If lowering preserves the numbers of inputs and outputs, the result is Inductor's generated entry point
    without AOTAutograd's wrappers, which would double the time of a small step.
    """
    arity = _count_inputs_and_outputs(module)
    entry_points = []

    def compile_lowered(lowered: GraphModule, example_inputs: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("get_decomp_fn", None)  # Already applied. Passing it would bypass the disk cache.
        has_same_arity = _count_inputs_and_outputs(lowered) == arity
        if device.type == "cpu":
            _hoist_scalars(lowered)
        with (
            inductor_workarounds.preserve_write_order(),
            inductor_workarounds.preserve_size_guards(example_inputs),
            torch_internals.limit_cpp_kernel_arguments(),
        ):
            compiled_graph: Any = torch_internals.compile_fx_inner(lowered, example_inputs, *args, **kwargs)
        if has_same_arity:
            entry_points.append(compiled_graph.current_callable)
        return compiled_graph

    decompositions = torch_internals.get_decompositions()
    decompositions[torch.ops.aten.mm.default] = _decompose_mm
    decompositions[torch.ops.aten.addmm.default] = _decompose_addmm
    with torch_internals.force_inner_compile():
        wrapped_function: Any = torch_internals.compile_fx(
            module, inputs, compile_lowered, OPTIONS[device.type], decompositions
        )
    return entry_points[0] if entry_points else lambda tensors: wrapped_function(*tensors)


def _count_inputs_and_outputs(module: GraphModule) -> tuple[int, int]:
    outputs = torch_internals.tree_leaves(module.graph.output_node().args)
    return len(module.graph.find_nodes(op="placeholder")), len(outputs)


def _decompose_mm(left: Tensor, right: Tensor) -> Any:
    """Decompose a product with a small matrix into a reduction, which can be fused and needs no BLAS call.

    Inductor's own decomposition would require a second kernel variant for more than 32 rows.
    """
    all_sizes = (*left.shape, right.shape[1])
    sizes = [size for size in all_sizes if isinstance(size, int) or not size.node.expr.is_Symbol]
    is_static = len(sizes) >= 2 and all(isinstance(size, int) for size in sizes)  # Except for the row count.
    is_small = is_static and math.prod(sizes) <= _MAX_DECOMPOSED_MATRIX_ELEMENTS
    if is_small and left.dtype in (torch.float32, torch.float64):
        return (left[:, :, None] * right).sum(1)
    return NotImplemented


def _decompose_addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    product = _decompose_mm(left, right) if beta == alpha == 1 else NotImplemented
    return product if product is NotImplemented else product + bias


def _hoist_scalars(module: GraphModule) -> None:
    """Store scalars that depend on `pow`, or Inductor recomputes Adam's bias corrections for each element."""
    graph = module.graph
    expensive_scalars: set[Node] = set()
    for node in list(graph.nodes):
        if _count_elements(node) != 1:
            continue
        if "aten.pow" in str(node.target) or expensive_scalars.intersection(node.all_input_nodes):
            expensive_scalars.add(node)
            if loop_users := [user for user in node.users if _count_elements(user) >= _MIN_HOISTING_ELEMENTS]:
                with graph.inserting_after(node):
                    realized = graph.call_function(torch_internals.REALIZE_OPERATOR, (node,))
                realized.meta = dict(node.meta)
                for user in loop_users:
                    user.replace_input_with(node, realized)
    module.recompile()


def _count_elements(node: Node) -> int:
    """Return the number of elements of the tensor that `node` computes, or 0 if it is not a constant."""
    value = node.meta.get("val")
    return count if isinstance(value, Tensor) and isinstance(count := value.numel(), int) else 0
