"""Comparison of generated code with eager execution before its first use, to detect miscompilation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hierloss.engine.state_snapshot import StateSnapshot

# Rounding can flip a ReLU in some attempts, whereas a miscompilation causes a mismatch in all of them.
_MAX_ATTEMPTS = 6


@torch.no_grad()
def verify_kernel(
    compiled_function: Callable[[list[Tensor]], Sequence[Tensor]],
    eager_function: Callable[[list[Tensor]], Sequence[Tensor]],
    static_inputs: Sequence[Tensor],
    dynamic_inputs: Sequence[Tensor],
    min_tolerance: float,
    prepare_inputs: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]],
    captured_count: int,
) -> bool:
    """Return whether both functions give the same outputs and the same updates of `static_inputs`.

    The functions run on copies of the inputs. The allowed difference is a relative tolerance that depends on
    the dtype, plus the change in the eager result when its inputs are perturbed by a rounding error.

    Args:
        compiled_function: The generated code, which takes the static inputs followed by the dynamic inputs.
        eager_function: The reference, with the same inputs.
        static_inputs: The inputs that the functions may mutate.
        dynamic_inputs: The other inputs.
        min_tolerance: A lower bound on the relative tolerance.
        prepare_inputs: Modifies the copies of the inputs, and returns those that may be perturbed.
        captured_count: The number of trailing static inputs that `eager_function` reads from a module. They
            cannot be replaced by copies, so they are restored after each call.
    """
    device = dynamic_inputs[0].device
    generator = torch.Generator().manual_seed(0)
    captured_start = len(static_inputs) - captured_count
    captured_tensors = static_inputs[captured_start:]
    static_copies = [tensor.clone() for tensor in static_inputs]
    dynamic_copies = [
        tensor.nan_to_num(0, 0, 0) if tensor.is_floating_point() else tensor for tensor in dynamic_inputs
    ]
    perturbable = [
        tensor for tensor in prepare_inputs(static_copies, dynamic_copies) if tensor.is_floating_point()
    ]

    def sample_uniform(tensor: Tensor) -> Tensor:
        return torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor)

    def compute_results(function: Callable[[list[Tensor]], Sequence[Tensor]]) -> list[Tensor]:
        """Return the change in each static input followed by the outputs, in float64."""
        mutable_inputs = [*(tensor.clone() for tensor in static_copies[:captured_start]), *captured_tensors]
        with StateSnapshot(captured_tensors, [device]):
            outputs = function([*mutable_inputs, *dynamic_copies])
            pairs = zip(mutable_inputs, static_copies, strict=True)
            updates = [updated.double() - original.double() for updated, original in pairs]
        return updates + [output.double() for output in outputs]

    for tensor in perturbable:  # A zero-initialized layer would hide the gradients of the preceding layers.
        tensor.add_(0.01 * sample_uniform(tensor) * (tensor == 0))
    if torch.is_autocast_enabled(device.type):
        dtypes = [torch.get_autocast_dtype(device.type)]
    else:
        tensors = perturbable or static_copies + dynamic_copies
        dtypes = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    epsilon = max(torch.finfo(dtype).eps for dtype in dtypes)
    perturbation = min(16 * epsilon, max(epsilon, 1e-4))
    tolerance = max(min_tolerance, min(1000 * epsilon, max(1e-4, epsilon)))
    for _ in range(_MAX_ATTEMPTS):
        actual = compute_results(compiled_function)
        expected = compute_results(eager_function)
        storage_errors = [
            torch.finfo(tensor.dtype).eps * float(tensor.norm()) if tensor.is_floating_point() else 0
            for tensor in static_copies
        ]
        for tensor in perturbable:
            tensor.mul_(1 + perturbation * (2 * sample_uniform(tensor) - 1))
        if _are_results_close(actual, expected, compute_results(eager_function), storage_errors, tolerance):
            return True
        for tensor in perturbable:
            tensor.mul_(1 - 0.01 * sample_uniform(tensor))
    return False


def _are_results_close(
    actual_results: list[Tensor],
    expected_results: list[Tensor],
    perturbed_results: list[Tensor],
    storage_errors: list[float],
    tolerance: float,
) -> bool:
    """Compare the results by norm. `storage_errors` has the rounding error of each static input's dtype."""
    results = zip(actual_results, expected_results, perturbed_results, strict=True)
    for index, (actual, expected, perturbed) in enumerate(results):
        storage_error = storage_errors[index] if index < len(storage_errors) else 0
        max_error = tolerance * expected.norm() + 4 * (perturbed - expected).norm() + 4 * storage_error
        if max_error.isfinite() and not (actual - expected).norm() <= max_error:
            return False
    return True
