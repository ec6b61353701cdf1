"""Workarounds for Inductor bugs that give wrong results without an error.

Only `preserve_size_guards` is active on torch 2.16. The others exist for CUDA compilation on torch 2.11, on
which the GPU tests run.
"""

import operator
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch.fx import Graph, Node

from hierloss.compiled.torch_internals import (
    CustomGraphPass,
    SchedulerNode,
    StarDep,
    WeakDep,
    get_hash_for_files,
    set_cache_guard_symbols,
)

aten = torch.ops.aten


class RestoreClonesPass(CustomGraphPass):
    """Reinserts the clones that prevent outputs from aliasing, which Inductor before 2.16 removes."""

    def __call__(self, graph: Graph) -> None:
        inputs = graph.find_nodes(op="placeholder")

        def insert_clone(node: Any) -> Node:
            with graph.inserting_after(inputs[-1] if node.op == "placeholder" else node):
                clone = graph.call_function(aten.clone.default, (node,))
            clone.meta["val"] = node.meta["val"].clone()
            return clone

        for copy_node in graph.find_nodes(op="call_function", target=aten.copy_.default):
            if _get_view_base(copy_node.args[1]) in inputs:
                copy_node.update_arg(1, insert_clone(copy_node.args[1]))
        output_node: Any = graph.output_node()
        used_bases = set(inputs)
        outputs = []
        for output in output_node.args[0]:
            outputs.append(insert_clone(output) if _get_view_base(output) in used_bases else output)
            used_bases.add(_get_view_base(output))
        output_node.args = (tuple(outputs),)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def _get_view_base(node: Any) -> Node:
    source = node.args[0] if node.target is operator.getitem else node
    return _get_view_base(source.args[0]) if getattr(source.target, "is_view", False) else node


OPTIONS: dict[str, object] = {}
if torch.__version__ < "2.16":
    # The pattern matcher ignores arguments that a pattern omits, such as `k` in `(a @ b).add(w, alpha=k)`.
    OPTIONS["pattern_matcher"] = False
    OPTIONS["post_grad_custom_post_pass"] = RestoreClonesPass()


def preserve_size_guards(inputs: Sequence[Any]) -> AbstractContextManager[object]:
    """Return a context in which the disk cache keeps the guards on the symbolic sizes of `inputs`.

    By default, it keeps only the guards on sizes that are separate graph inputs.
    """
    sizes = [size for value in inputs for size in getattr(value, "shape", [value])]
    return set_cache_guard_symbols([size for size in sizes if isinstance(size, torch.SymInt)])


def preserve_write_order() -> AbstractContextManager[object]:
    """Return a context in which an in-place write is scheduled after all reads of the previous value.

    Inductor before 2.13 drops those dependencies when it reshapes the loops of the write for fusion.
    """
    if torch.__version__ >= "2.13":
        return nullcontext()
    original_method = SchedulerNode.recompute_size_and_body

    def recompute_size_and_body(node: SchedulerNode, *args: Any, **kwargs: Any) -> None:
        dependencies = [read for read in node.read_writes.reads if isinstance(read, WeakDep | StarDep)]
        original_method(node, *args, **kwargs)
        for dependency in dependencies:
            node.add_fake_dep(dependency)
        node.set_read_writes(node.read_writes.rename(node.mutation_renames))

    return patch.object(SchedulerNode, "recompute_size_and_body", recompute_size_and_body)
