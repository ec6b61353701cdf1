"""Registration of Python functions as operators that are opaque to tracing."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("hierloss", "FRAGMENT")


def register_cpu_operator(fake_implementation: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator like `torch.library.custom_op`, without the call overhead of its wrappers.

    `fake_implementation` returns empty tensors with the shapes and dtypes of the operator's outputs.
    """

    def register_function(function: Callable[..., Any]) -> Any:
        name = function.__name__.lstrip("_")
        _library.define(torch.library.infer_schema(function, mutates_args=(), op_name=name))
        _library.impl(name, function, "CPU")
        torch.library.register_fake(f"hierloss::{name}", fake_implementation, lib=_library)
        return getattr(torch.ops.hierloss, name).default

    return register_function
