"""Tracing and compilation of a tensor function, including its backward passes and in-place updates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hierloss.compiled import inductor, torch_internals
from hierloss.compiled.operator_rewrites import OperatorRewriteMode
from hierloss.compiled.torch_internals import DimDynamic, StatelessSymbolicContext, TracingContext, make_fx
from hierloss.compiled.verification import verify_kernel

type Tensors = Sequence[Tensor]
type TensorFunction = Callable[[list[Tensor]], list[Tensor]]  # On a GPU, the result is a tuple.


class Program(NamedTuple):
    """A function of static and dynamic input tensors, none of which requires a gradient.

    Static inputs have constant shapes and strides, and only they may be mutated. Dynamic inputs are
    contiguous, and their first dimension (both dimensions of a mask) may change between calls.

    Attributes:
        function: Maps the static inputs and the dynamic inputs to the outputs.
        gather_count: The number of leading dynamic inputs that a kernel receives as a (source, index) pair.
        captured_count: The number of trailing static inputs that `function` reads from a module or a closure.
        fully_dynamic_count: The number of trailing dynamic inputs that may change in every dimension.
        prepare_verification: Modifies copies of the static and dynamic inputs for `verify_kernel`, and
            returns those whose values may be perturbed.
    """

    function: Callable[[Tensors, Tensors], list[Tensor]]
    gather_count: int = 0
    captured_count: int = 0
    fully_dynamic_count: int = 0
    prepare_verification: Callable[[Tensors, Tensors], Tensors] = lambda static_inputs, dynamic_inputs: ()

    def repeat_calls(self, call_count: int) -> Program:
        """Return a program that runs this one on `call_count` sets of dynamic inputs in sequence.

        The gathered inputs of all sets precede the other inputs.
        """
        if call_count == 1:
            return self

        def split_inputs(dynamic_inputs: Tensors, leading_count: int) -> list[list[Tensor]]:
            trailing_count = len(dynamic_inputs) // call_count - leading_count
            leading = dynamic_inputs[: call_count * leading_count]
            trailing = dynamic_inputs[call_count * leading_count :]
            return [
                [
                    *leading[index * leading_count : (index + 1) * leading_count],
                    *trailing[index * trailing_count : (index + 1) * trailing_count],
                ]
                for index in range(call_count)
            ]

        def run_repeatedly(static_inputs: Tensors, dynamic_inputs: Tensors) -> list[Tensor]:
            input_sets = split_inputs(dynamic_inputs, self.gather_count)
            return [output for inputs in input_sets for output in self.function(static_inputs, inputs)]

        def prepare_verification(static_inputs: Tensors, dynamic_inputs: Tensors) -> Tensors:
            input_sets = split_inputs(dynamic_inputs, 2 * self.gather_count)  # Sources and indices.
            tensors_by_id = {
                id(tensor): tensor
                for inputs in input_sets
                for tensor in self.prepare_verification(static_inputs, inputs)
            }
            return list(tensors_by_id.values())

        return Program(
            run_repeatedly,
            gather_count=call_count * self.gather_count,
            captured_count=self.captured_count,
            prepare_verification=prepare_verification,
        )

    def count_dynamic_dimensions(self, dynamic_inputs: Tensors) -> list[int]:
        """Return, for each of `dynamic_inputs`, the number of leading dimensions that may change."""
        fully_dynamic_start = len(dynamic_inputs) - self.fully_dynamic_count
        counts = []
        for index, tensor in enumerate(dynamic_inputs):
            is_mask = tensor.dtype == torch.bool and tensor.ndim == 2
            counts.append(tensor.ndim if is_mask or index >= fully_dynamic_start else 1)
        return counts

    def get_dynamic_sizes(self, dynamic_inputs: Tensors) -> list[Any]:
        """Return the sizes of all dimensions that may change. They are symbolic for fake tensors."""
        pairs = zip(dynamic_inputs, self.count_dynamic_dimensions(dynamic_inputs), strict=True)
        return [size for tensor, dimension_count in pairs for size in tensor.shape[:dimension_count]]


class KernelVariant(NamedTuple):
    """Code for a `Program` that is valid for one class of input shapes."""

    function: TensorFunction  # Takes the static inputs followed by the dynamic inputs.
    accepts_shapes: Callable[[Tensors], bool]  # Evaluates the shape guards on the dynamic inputs.
    matches_eager: Callable[[Tensors, Tensors, float], bool]  # See `verify_kernel`.
    is_single_device: bool  # Whether all inputs and intermediate tensors are on one device.


def compile_variant(
    eager_function: TensorFunction, static_inputs: Tensors, dynamic_inputs: Tensors, program: Program
) -> KernelVariant:
    """Compile `eager_function([*static_inputs, *dynamic_inputs])`, which runs `program`."""
    device = dynamic_inputs[0].device
    shape_env = torch_internals.ShapeEnv()
    fake_mode = torch_internals.FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
    captured_slice = slice(len(static_inputs) - program.captured_count, len(static_inputs))

    def create_fake_tensor(tensor: Tensor, dynamic_count: int) -> Tensor:
        sizes = [
            DimDynamic.DYNAMIC if axis < dynamic_count else DimDynamic.STATIC for axis in range(tensor.ndim)
        ]
        # Allocate a new storage. Otherwise, inputs that share one would be compiled as aliases.
        if dynamic_count:
            placeholder = tensor.new_empty(tensor.shape)
        else:
            placeholder = tensor.new_empty_strided(tensor.shape, tensor.stride())
        return fake_mode.from_tensor(
            placeholder, symbolic_context=StatelessSymbolicContext(dynamic_sizes=sizes)
        )

    def run_traced(*inputs: Tensor) -> list[Tensor]:
        with (
            _CapturedTensorMode(static_inputs[captured_slice], inputs[captured_slice]),
            OperatorRewriteMode(),
            torch_internals.set_is_compiling(),  # The model must take the same branches as in `StateGuard`.
        ):
            return eager_function(list(inputs))

    fake_static = [create_fake_tensor(tensor, 0) for tensor in static_inputs]
    fake_dynamic = [
        *map(create_fake_tensor, dynamic_inputs, program.count_dynamic_dimensions(dynamic_inputs))
    ]
    module = make_fx(run_traced, tracing_mode="symbolic")(*fake_static, *fake_dynamic)
    node_values = torch_internals.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    with (
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch_internals.tracing(TracingContext(fake_mode)),
    ):
        generated_function = inductor.generate_code(module, fake_static + fake_dynamic, device)
    guards = shape_env.produce_guards_expression(program.get_dynamic_sizes(fake_dynamic), ignore_static=False)

    def run_without_autocast(inputs: list[Tensor]) -> list[Tensor]:
        with torch.autocast(device.type, enabled=False):  # The generated code contains the casts.
            return generated_function(inputs)

    def accepts_shapes(inputs: Tensors) -> bool:
        return not guards or bool(
            shape_env.evaluate_guards_expression(guards, program.get_dynamic_sizes(inputs))
        )

    function = run_without_autocast if torch.is_autocast_enabled(device.type) else generated_function
    matches_eager = partial(
        verify_kernel,
        function,
        eager_function,
        prepare_inputs=program.prepare_verification,
        captured_count=program.captured_count,
    )
    is_single_device = all(value.device == device for value in node_values if isinstance(value, Tensor))
    return KernelVariant(function, accepts_shapes, matches_eager, is_single_device)


class _CapturedTensorMode(torch_internals.TorchDispatchMode):
    """Replaces `captured_tensors` with `graph_inputs`, so that they are not traced as constants."""

    def __init__(self, captured_tensors: Tensors, graph_inputs: Tensors) -> None:
        super().__init__()
        self._input_by_id = dict(zip(map(id, captured_tensors), graph_inputs, strict=True))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = torch_internals.tree_map_only(
            Tensor, lambda tensor: self._input_by_id.get(id(tensor), tensor), (args, kwargs or {})
        )
        return func(*args, **kwargs)
