"""Recording and replay of kernels as CUDA graphs, so that a step takes one launch."""

import gc
import logging
import math
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from hierloss.compiled import torch_internals
from hierloss.compiled.kernel import ErrorHandler, Kernel, gather_rows
from hierloss.compiled.tracing import Program, TensorFunction

_logger = logging.getLogger("hierloss")

# Limits for each kernel. A call that exceeds one is launched without a graph.
_MAX_GRAPH_COUNT = 256
_MAX_TOTAL_BYTES = 2**28  # Inputs and outputs of all graphs.
_MAX_GRAPH_BYTES = 2**23  # Of one graph. A larger call is compute-bound, and would pin its activations.
_MAX_WARMED_UP_SHAPES = 16 * _MAX_GRAPH_COUNT


class _RecordedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Tensor]


class CudaGraphKernel:
    """Wrapper of `Kernel` that records a CUDA graph for each recurring combination of input shapes.

    A graph accesses the static inputs at their addresses. Dynamic inputs are copied, and rows are gathered,
    into the graph's input tensors, so the graph of a frame step is independent of the clip length.
    """

    def __init__(self, program: Program, on_error: ErrorHandler) -> None:
        gather_count = program.gather_count

        def run_on_copies(static_inputs: Sequence[Tensor], dynamic_inputs: Sequence[Tensor]) -> list[Tensor]:
            """Clone the gathered rows: the model may mutate them, but a kernel must not mutate its inputs."""
            copies = [tensor.clone() for tensor in dynamic_inputs[:gather_count]]
            return program.function(static_inputs, [*copies, *dynamic_inputs[gather_count:]])

        self._gather_count = gather_count
        self._kernel = Kernel(program._replace(function=run_on_copies, gather_count=0), on_error)
        self._static_addresses: list[int] = []
        self._graphs: dict[Hashable, _RecordedGraph] = {}
        # For shapes that have run once: the function, and the bytes that its graph would allocate.
        self._warmed_up: dict[Hashable, tuple[TensorFunction, float]] = {}
        self._autotuned_functions: set[TensorFunction] = set()
        self._allocated_bytes = 0.0

    def bind_static(self, static_inputs: list[Tensor]) -> TensorFunction:
        """Return a function of the dynamic inputs. Discard the graphs if a static address has changed."""
        addresses = [tensor.data_ptr() for tensor in static_inputs]
        if addresses != self._static_addresses:
            self._static_addresses = addresses
            self._graphs = {}
            self._allocated_bytes = 0
        return partial(self._run_kernel, static_inputs, self._graphs)

    def _run_kernel(
        self,
        static_inputs: list[Tensor],
        graphs: dict[Hashable, _RecordedGraph],
        dynamic_inputs: list[Tensor],
    ) -> list[Tensor]:
        gather_count = self._gather_count
        copied_inputs = dynamic_inputs[2 * gather_count :]
        shapes = tuple([tensor.shape for tensor in dynamic_inputs[1 : 2 * gather_count : 2] + copied_inputs])
        if shapes not in graphs:
            inputs = gather_rows(dynamic_inputs, gather_count)
            if shapes not in self._warmed_up:
                return self._run_warmup(shapes, static_inputs, inputs)
            function, graph_bytes = self._warmed_up[shapes]
            if (
                graph_bytes > _MAX_GRAPH_BYTES
                or self._allocated_bytes + graph_bytes > _MAX_TOTAL_BYTES
                or len(graphs) == _MAX_GRAPH_COUNT
            ):
                return function(static_inputs + inputs)
            try:
                pool_owner = next(iter(graphs.values()), None)
                graphs[shapes] = _record_graph(function, static_inputs, inputs, pool_owner)
            except RuntimeError:  # Recording executes no kernel, so no tensor has been modified.
                _logger.debug("A kernel could not be recorded as a CUDA graph:", exc_info=True)
                self._warmed_up[shapes] = (function, math.inf)
                return function(static_inputs + inputs)
            self._allocated_bytes += graph_bytes

        graph, inputs, outputs = graphs[shapes]
        for index in range(gather_count):
            torch.index_select(dynamic_inputs[2 * index], 0, dynamic_inputs[2 * index + 1], out=inputs[index])
        for destination, source in zip(inputs[gather_count:], copied_inputs, strict=True):
            destination.copy_(source)
        graph.replay()
        return [output.clone() for output in outputs]

    def _run_warmup(
        self, shapes: Hashable, static_inputs: list[Tensor], inputs: list[Tensor]
    ) -> list[Tensor]:
        """Run the first call with `shapes`, to initialize cuBLAS and cuDNN and to detect synchronization."""
        variant = self._kernel.select_variant(static_inputs, inputs)
        function = variant.function
        if variant.is_single_device and function not in self._autotuned_functions:
            self._autotuned_functions.add(function)  # Autotuning synchronizes during the first call only.
            return function(static_inputs + inputs)
        with _record_synchronizations() as synchronizations:
            outputs = function(static_inputs + inputs)
        # A CUDA graph can neither include host computation nor synchronize with the host.
        is_recordable = variant.is_single_device and not synchronizations
        graph_bytes = sum(tensor.nbytes for tensor in (*inputs, *outputs)) if is_recordable else math.inf
        if len(self._warmed_up) == _MAX_WARMED_UP_SHAPES:
            self._warmed_up.clear()
        self._warmed_up[shapes] = (function, graph_bytes)
        return outputs


def _record_graph(
    function: TensorFunction,
    static_inputs: list[Tensor],
    inputs: list[Tensor],
    pool_owner: _RecordedGraph | None,
) -> _RecordedGraph:
    """Record `function` in the memory pool of `pool_owner`.

    Sharing the pool is safe because replays never overlap and their outputs are cloned immediately.
    """
    graph = torch.cuda.CUDAGraph()
    inputs = [tensor.clone() for tensor in inputs]
    pool = pool_owner.graph.pool() if pool_owner else None
    with _use_side_stream(inputs[0].device), _disable_garbage_collection():
        torch_internals.clear_cublas_workspaces()  # cuBLAS must allocate its workspace in the graph's pool.
        # "thread_local" allows other threads, such as those of a data loader, to use CUDA during capture.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            outputs = function(static_inputs + inputs)
        finally:
            graph.capture_end()
            torch_internals.clear_cublas_workspaces()
    return _RecordedGraph(graph, inputs, outputs)


_get_side_stream = cache(torch.cuda.Stream)


@contextmanager
def _use_side_stream(device: torch.device) -> Iterator[None]:
    """Switch to a non-default stream on `device`, because the default stream cannot be captured."""
    main_stream = torch.cuda.current_stream(device)
    side_stream = _get_side_stream(device)
    side_stream.wait_stream(main_stream)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side_stream):
            yield
    finally:
        main_stream.wait_stream(side_stream)


@contextmanager
def _record_synchronizations() -> Iterator[list[warnings.WarningMessage]]:
    """Yield a list that receives one warning for each host-device synchronization."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*called a synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught_warnings
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector, because destroying a CUDA graph invalidates a running capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
