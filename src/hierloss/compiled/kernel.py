"""Compiled form of a `Program`, with one variant for each class of input shapes.

`torch.compile` evaluates its guards in every call, which takes longer than a small step. Here `StateGuard`
evaluates them once per batch, and a kernel checks only the dynamic sizes.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter

import torch
from torch import Tensor

from hierloss.compiled import tracing
from hierloss.compiled.tracing import KernelVariant, Program, TensorFunction

type ErrorHandler = Callable[[Exception], None]

# A step with several levels has many rare combinations of sizes that equal 1. The excess runs eagerly.
_MAX_VARIANT_COUNT = 16
_MAX_BRANCH_COUNT = 8  # Variants in which the same sizes equal 1.
_INITIAL_VERIFICATION_COUNT = 4
# Verification on later shapes detects indexing errors. A strict tolerance would eventually fail by chance.
_REVERIFICATION_TOLERANCE = 5e-3
_MAX_CACHED_SHAPES = 4096
_get_shape = attrgetter("shape")


class Kernel:
    """Runs `program` as generated code. If compilation fails, calls `on_error` and runs it eagerly."""

    def __init__(self, program: Program, on_error: ErrorHandler) -> None:
        self._program = program
        self._on_error = on_error
        self._variants: list[KernelVariant] = []
        self._unit_size_flags: list[list[bool]] = []  # For each variant, which dynamic sizes equal 1.
        self._shape_counts: Counter[int] = Counter()  # For each variant, the number of shapes selected.
        self._functions_by_shape: dict[tuple[torch.Size, ...], TensorFunction] = {}

    def bind_static(self, static_inputs: list[Tensor]) -> TensorFunction:
        """Return the kernel as a function of the dynamic inputs."""
        return partial(self.run_kernel, static_inputs)

    def run_kernel(self, static_inputs: list[Tensor], dynamic_inputs: list[Tensor]) -> list[Tensor]:
        shapes = (*map(_get_shape, dynamic_inputs),)
        function = self._functions_by_shape.get(shapes)
        if function is None:
            if len(self._functions_by_shape) == _MAX_CACHED_SHAPES:
                self._functions_by_shape.clear()
            function = self.select_variant(static_inputs, dynamic_inputs).function
            self._functions_by_shape[shapes] = function
        return function(static_inputs + dynamic_inputs)

    def select_variant(
        self, static_inputs: Sequence[Tensor], dynamic_inputs: Sequence[Tensor]
    ) -> KernelVariant:
        """Return a variant that is valid for the shapes of `dynamic_inputs`, and compile it if necessary.

        Sizes are symbolic, but a size of 1 and each branch on a size need a separate variant. A variant is
        verified on its first shapes, and then whenever its number of shapes reaches a power of two.
        """
        program = self._program
        static_count = len(static_inputs)

        def run_eagerly(inputs: list[Tensor]) -> list[Tensor]:
            gathered_inputs = gather_rows(inputs[static_count:], program.gather_count)
            return program.function(inputs[:static_count], gathered_inputs)

        eager_variant = KernelVariant(
            run_eagerly, accepts_shapes=lambda _: True, matches_eager=lambda *_: True, is_single_device=False
        )
        index = next(
            (index for index, variant in enumerate(self._variants) if variant.accepts_shapes(dynamic_inputs)),
            len(self._variants),
        )
        if index == _MAX_VARIANT_COUNT:
            return eager_variant
        try:
            if index == len(self._variants):
                self._variants.append(eager_variant)
                unit_size_flags = [size == 1 for size in program.get_dynamic_sizes(dynamic_inputs)]
                self._unit_size_flags.append(unit_size_flags)
                if self._unit_size_flags.count(unit_size_flags) > _MAX_BRANCH_COUNT:
                    raise NotImplementedError("the model specializes on each number of rows or frames")
                self._variants[index] = tracing.compile_variant(
                    run_eagerly, static_inputs, dynamic_inputs, program
                )
            self._shape_counts[index] += 1
            shape_count = self._shape_counts[index]
            if shape_count <= _INITIAL_VERIFICATION_COUNT or shape_count.bit_count() == 1:
                min_tolerance = 0 if shape_count == 1 else _REVERIFICATION_TOLERANCE
                if not self._variants[index].matches_eager(static_inputs, dynamic_inputs, min_tolerance):
                    raise NotImplementedError("the generated code does not match eager execution")
        except Exception as error:  # If the program is at fault, eager execution raises the error again.
            self._variants[index] = eager_variant
            self._functions_by_shape.clear()
            self._on_error(error)
        return self._variants[index]


def gather_rows(dynamic_inputs: list[Tensor], gather_count: int) -> list[Tensor]:
    """Replace each of the first `gather_count` (source, index) pairs with the rows that it selects."""
    end = 2 * gather_count
    pairs = zip(dynamic_inputs[:end:2], dynamic_inputs[1:end:2], strict=True)
    return [source.index_select(0, index) for source, index in pairs] + dynamic_inputs[end:]
