"""Tracking of tensors that are converted to Python numbers or NumPy arrays, and then passed back to torch."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hierloss.diagnosis.leaf_masks import GradientCuts, merge_cuts, merge_masks
from hierloss.diagnosis.provenance import Operand, Provenance
from hierloss.diagnosis.registry import TensorRegistry
from hierloss.diagnosis.tensor_values import flatten_values
from hierloss.diagnosis.torch_calls import iter_user_frames

# Method names without underscores: "array" is `__array__`.
CONVERSION_METHODS = {"item", "tolist", "numpy", "array", "float", "int", "index", "bool"}
_FINITENESS_CHECKS = {"isnan", "isinf", "isfinite"}
# Operations that use a float or an array as data, and not as an option.
_DATA_OPERATIONS = {"add", "sub", "rsub", "mul", "div", "rdiv", "pow", "setitem", "fill", "full"}
_DATA_OPERATIONS |= {"tensor", "as_tensor", "asarray", "new_tensor"}


class ConversionTracker:
    """Infers which non-tensor arguments of torch calls were computed from converted tensors.

    Python and NumPy arithmetic cannot be traced. A value that is passed to torch after a conversion is
    assumed to depend on it, unless the value is a literal or existed before the current call of ``step``.

    Attributes:
        pending_cuts: The cuts of all conversions in the current call of ``step``.
        forward_cuts: The cuts of the conversions inside a ``forward`` method that produced a size, an index,
            a branch condition or the value of an entire parameter.
    """

    def __init__(self, registry: TensorRegistry) -> None:
        self.pending_cuts: GradientCuts = {}
        self.forward_cuts: GradientCuts = {}
        self._registry = registry
        self._conversions: list[tuple[float | None, GradientCuts]] = []

    def start_call(self) -> None:
        self._conversions = []
        self.pending_cuts = {}

    def record_conversion(self, result: object, entry_count: int, cuts: GradientCuts) -> None:
        """Record that a tensor with ``entry_count`` entries and ``cuts`` was converted to ``result``."""
        # An entire parameter is converted in order to be used, even if a later value equals a literal.
        parameters = self._registry.iter_parameters(merge_masks(cuts.values()))
        is_entire_parameter = entry_count == sum(parameter.numel() for _, parameter in parameters)
        is_traceable = isinstance(result, float | list | np.ndarray) and not is_entire_parameter
        affects_output = not is_traceable and _FINITENESS_CHECKS.isdisjoint(cut.name for cut in cuts)
        if affects_output and any(frame.f_code.co_name == "forward" for frame in iter_user_frames()):
            self.forward_cuts = merge_cuts(self.forward_cuts, cuts)
        if cuts and not isinstance(result, bool):
            self._conversions.append((result if isinstance(result, float) else None, cuts))
            self.pending_cuts = merge_cuts(self.pending_cuts, cuts)

    def iter_dependent_operands(self, call_name: str, arguments: list[Any]) -> Iterator[Operand]:
        """Yield an operand for each of ``arguments`` that appears to depend on a converted tensor.

        The operand's value is ``None`` if the dependence is certain, and the float itself if it is inferred.
        """
        if not self._conversions:
            return
        is_data = call_name.strip("_") in _DATA_OPERATIONS
        for value in flatten_values(arguments):
            if isinstance(value, np.ndarray) and is_data:
                yield Operand(None, Provenance(cuts=self.pending_cuts))
            elif isinstance(value, float | np.floating):
                constants = self._get_known_constants()
                if cuts := self._find_exact_source(value, constants):
                    yield Operand(None, Provenance(cuts=cuts))
                elif is_data and value not in constants:
                    yield Operand(float(value), Provenance(cuts=self.pending_cuts))

    def _get_known_constants(self) -> set[float]:
        """Return the literals of the calling function, and the floats that predate this call of ``step``."""
        frame = next(iter_user_frames(), None)
        literals = flatten_values(frame.f_code.co_consts if frame else [])
        numbers = {literal for literal in literals if isinstance(literal, int | float)}
        return self._registry.known_floats | numbers | {0, 1}

    def _find_exact_source(self, value: float | np.floating, constants: set[float]) -> GradientCuts | None:
        """Return the cuts of the last conversion whose result is ``value``, or ``value`` over a constant."""
        for result, cuts in reversed(self._conversions):
            if result is value:
                return cuts
        if value not in constants:
            for result, cuts in reversed(self._conversions):
                if result and any(result * constant == value for constant in constants):
                    return cuts
        return None
