"""Analysis of a constructor's conversions of tensors to Python values, as with ``item``, ``float`` or ``if``.

A replay would keep such a value constant. Python arithmetic cannot be recorded, so the effect of the value is
estimated from the bytecode of the calling functions. In an ambiguous case, ``repair`` raises an error.
"""

import dis
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

import torch
from torch import Tensor

from hierloss.diagnosis import conversions
from hierloss.diagnosis.tensor_values import flatten_values
from hierloss.diagnosis.torch_calls import Operation, locate_operation

CONVERSION_METHODS = conversions.CONVERSION_METHODS | {"dlpack", "complex", "contains", "format"}
CONVERSION_METHODS |= {"equal", "allclose", "is_nonzero"}
SIZE_METHODS = {"shape", "size", "len", "numel", "nelement"}  # Conversions, if the shape depends on values.
_ROUNDING_FUNCTIONS = {"int", "round", "floor", "ceil", "trunc"}
_COMPARING_BUILTINS = {"min", "max", "sorted"}
_STATEMENT_END_OPNAMES = ("RAISE_VARARGS", "STORE_", "RETURN_", "POP_TOP", "YIELD_")
_DISPATCH_MODULES = (__name__, "hierloss.derived.recorder", Tensor.__array__.__module__, "torch.overrides")
_TORCH_DIRECTORY = os.path.dirname(torch.__file__) + os.sep


@dataclass(frozen=True)
class Conversion:
    """A call that converted a parameter-dependent tensor to a Python or NumPy value."""

    operation: Operation
    may_affect_control_flow: bool


def analyze_conversion(method_name: str, result: object) -> Conversion | None:
    """Classify the current call of ``method_name``, which returned ``result``.

    Returns:
        ``None`` if torch made the call, or if ``result`` is only validated or formatted.
    """
    frames = list(_iter_constructor_frames())
    if not frames or frames[0].f_code.co_filename.startswith(_TORCH_DIRECTORY):
        return None
    global_names: set[str] = set()
    remaining_instructions = []
    for frame in frames:
        instructions = list(dis.get_instructions(frame.f_code))
        global_names.update(item.argval for item in instructions if item.opname == "LOAD_GLOBAL")
        remaining_instructions.append([item for item in instructions if item.offset > frame.f_lasti])
    if _is_validation(remaining_instructions[0]) or (method_name == "format" and "float" not in global_names):
        return None
    may_affect_control_flow = (
        any(map(_has_branch, remaining_instructions))
        or any(_ROUNDING_FUNCTIONS.intersection(frame.f_code.co_names) for frame in frames)
        or any(isinstance(value, int) for value in flatten_values([result]))
        or not _COMPARING_BUILTINS.isdisjoint(global_names)
    )
    return Conversion(locate_operation(method_name), may_affect_control_flow)


def is_literal(number: object) -> bool:
    """Return whether the object ``number`` is a constant of a running function, or a default in torch."""
    frames = list(_iter_constructor_frames())
    constants = [frame.f_code.co_consts for frame in frames]
    torch_globals = [
        frame.f_globals for frame in frames if frame.f_code.co_filename.startswith(_TORCH_DIRECTORY)
    ]
    torch_functions = [namespace.get(frame.f_code.co_name) for namespace in torch_globals for frame in frames]
    defaults = [getattr(function, "__defaults__", None) or () for function in torch_functions]
    return any(number is literal for literal in flatten_values([*constants, *defaults]))


def _has_branch(instructions: list[dis.Instruction]) -> bool:
    """Return whether ``instructions`` contain a loop, a comparison or a jump that is not a validation."""
    return any(
        (instruction.opname in ("FOR_ITER", "COMPARE_OP") or "_IF_" in instruction.opname)
        and not _is_validation(instructions[index:])
        for index, instruction in enumerate(instructions)
    )


def _is_validation(instructions: list[dis.Instruction]) -> bool:
    """Return whether ``instructions`` start inside an ``assert``, or inside an ``if`` that only raises."""
    statement_ends = (item.opname for item in instructions if item.opname.startswith(_STATEMENT_END_OPNAMES))
    return next(statement_ends, "") == "RAISE_VARARGS"


def _iter_constructor_frames() -> Iterator[FrameType]:
    """Yield the stack frames below ``repair``, innermost first, except those that dispatch the recording."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and (module_name := frame.f_globals.get("__name__")) != "hierloss.derived.repair":
        if module_name not in _DISPATCH_MODULES and frame.f_code.co_name != "__torch_function__":
            yield frame
        frame = frame.f_back
