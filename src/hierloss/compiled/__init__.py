"""Implementation of `compile=True`, which runs each training step as one generated kernel.

`Compiler` selects the compiled or the eager backend for each batch, and `state_guard` detects changes in
the Python state that the model reads. `backend` executes steps with kernels from `kernel_cache`. `programs`
defines the functions to compile, using the results of `model_analysis` and the update rules in `optimizers`.

A `kernel` is built by `tracing` and `inductor`, and `verification` compares it with eager execution before
use. On a GPU, `cuda_graphs` records and replays it. All private torch API is imported by `torch_internals`.
"""

from hierloss.compiled.compiler import Compiler

__all__ = ["Compiler"]
