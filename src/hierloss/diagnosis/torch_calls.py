"""Properties of a torch call that a ``TorchFunctionMode`` intercepts: name, side effects and call site."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from hierloss.diagnosis.finding import SourceLocation, format_site

_IN_PLACE_OPERATORS = {
    f"__i{name}__"
    for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
}
_LIBRARY_PATHS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,
)


class Operation(NamedTuple):
    """The name of a torch operation, and the line of user code that called it."""

    name: str
    site: SourceLocation | None = None

    def __str__(self) -> str:
        return f"`{self.name}`{format_site(self.site)}"


def get_call_name(func: Callable[..., Any]) -> str:
    """Return the name of ``func``: ``"data"`` for reading ``x.data``, and ``"data="`` for assigning it."""
    name = getattr(func, "__name__", str(func))
    if name in ("__get__", "__set__"):
        descriptor = getattr(func, "__self__", None)
        return getattr(descriptor, "__name__", name) + ("=" if name == "__set__" else "")
    return name


def normalize_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Move the ``tensor`` keyword argument of ``nn.init`` functions from ``kwargs`` to ``args``."""
    kwargs = dict(kwargs or {})
    if not args and "tensor" in kwargs:
        args = (kwargs.pop("tensor"),)
    return args, kwargs


def is_in_place_call(name: str, kwargs: dict[str, Any]) -> bool:
    """Return whether the function ``name``, called with ``kwargs``, overwrites its first argument."""
    if name.endswith("__"):
        return name == "__setitem__" or name in _IN_PLACE_OPERATORS
    return (name.endswith("_") and name not in ("requires_grad_", "detach_")) or bool(kwargs.get("inplace"))


def uses_only_metadata(name: str) -> bool:
    """Return whether the function ``name`` reads only the shape, dtype and device of its first argument."""
    return name.endswith("_like") or (name.startswith("new_") and name != "new_tensor")


def iter_step_frames() -> Iterator[FrameType]:
    """Yield the stack frames below ``diagnose``, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != "hierloss.diagnosis.run":
        yield frame
        frame = frame.f_back


def iter_user_frames() -> Iterator[FrameType]:
    """Yield the stack frames below ``diagnose`` that are outside torch and hierloss, innermost first."""
    return (frame for frame in iter_step_frames() if not frame.f_code.co_filename.startswith(_LIBRARY_PATHS))


def locate_operation(name: str) -> Operation:
    """Return the operation ``name`` with the line of user code that is currently executing."""
    frame = next(iter_user_frames(), None)
    return Operation(name, SourceLocation(frame.f_code.co_filename, frame.f_lineno) if frame else None)
