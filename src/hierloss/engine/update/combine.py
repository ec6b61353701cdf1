"""`Combiner`, which applies the user's `combine` function to the levels' gradients in place of their sum."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hierloss.core import torch_internals
from hierloss.core.rows import describe_value
from hierloss.engine.gradient.parameters import Gradient
from hierloss.errors import InputError, NonFiniteError

_SERIALIZABLE_TYPES = (Tensor, bool, int, float, str, type(None), torch.dtype, torch.device)


def sum_gradients(gradients: Sequence[Gradient]) -> Gradient:
    columns = [[grad for grad in column if grad is not None] for column in zip(*gradients, strict=True)]
    return [sum(grads[1:], grads[0]) if grads else None for grads in columns]


class Combiner:
    """Adapts `function(rows [levels, n]) -> [n]` to lists of gradients, and saves its state."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function
        self._initial_attributes = {name: {*vars(module)} for name, module in self._get_modules().items()}

    @torch.no_grad()
    def __call__(
        self, parameters: Sequence[Tensor], gradients: Sequence[Gradient], factor: Tensor | float
    ) -> Gradient:
        """Return `function(factor * gradients) / factor`, with one entry for each of `parameters`."""
        dtype = reduce(torch.promote_types, {p.dtype for p in parameters}, torch.float32)
        device = parameters[0].device
        sizes = [p.numel() for p in parameters]
        flat_grads = [
            torch.zeros(size, dtype=dtype, device=device)
            if grad is None
            else grad.to_dense().reshape(-1).to(device)
            for gradient in gradients
            for size, grad in zip(sizes, gradient, strict=True)
        ]
        jacobian = torch.cat(flat_grads).to(dtype).view(len(gradients), -1)
        is_scaled = isinstance(factor, Tensor) or factor != 1
        if is_scaled:
            jacobian.mul_(factor)
        if not jacobian.sum().isfinite():  # The sum is non-finite too, and the updater handles that.
            return sum_gradients(gradients)
        flat_result = self._call_function(jacobian)
        if is_scaled:
            flat_result = flat_result / factor

        combined: Gradient = []
        for parameter, values, *column in zip(parameters, flat_result.split(sizes), *gradients, strict=True):
            if level_grads := [grad for grad in column if grad is not None]:
                result = torch.empty_like(parameter).copy_(values.view(parameter.shape))
                combined.append(
                    result.to_sparse(1) if all([grad.is_sparse for grad in level_grads]) else result
                )
            else:
                combined.append(None)
        return combined

    def state_dict(self) -> dict[str, Any]:
        """Return the buffers and attributes of `function`. TorchJD's aggregators keep state in both."""
        values: dict[tuple[str, str], Any] = {}
        unsaved = []
        for name, module in self._get_modules().items():
            for key, value in [*vars(module).items(), *torch_internals.get_direct_buffers(module)]:
                items = value if type(value) is tuple else [value]
                if isinstance(value, np.ndarray):
                    values[name, key] = {"array": torch.tensor(value)}
                elif all(isinstance(item, _SERIALIZABLE_TYPES) for item in items):
                    values[name, key] = value
                elif key not in self._initial_attributes.get(name, ()):
                    unsaved.append(key)
        # `torch.load(map_location=...)` moves every tensor, so the devices are recorded separately.
        on_cpu = {key: value.is_cpu for key, value in values.items() if isinstance(value, Tensor)}
        return {"values": values, "unsaved": unsaved, "on_cpu": on_cpu}

    def load_state_dict(self, state: Mapping[str, Any], device: torch.device) -> None:
        """Restore `state`. Tensors that were saved from an accelerator are moved to `device`."""
        if state["unsaved"]:
            raise InputError(
                f"combine={self.function!r} keeps state that a checkpoint cannot hold, in "
                f"{', '.join(state['unsaved'])}, so this run cannot be resumed exactly."
            )
        modules = self._get_modules()
        for (name, key), value in state["values"].items():
            if name not in modules:
                continue
            if isinstance(value, dict):
                value = value["array"].numpy(force=True).copy()
            elif isinstance(value, Tensor):
                current = getattr(modules[name], key, None)
                default = current.is_cpu if isinstance(current, Tensor) else value.is_cpu
                on_cpu = state.get("on_cpu", {}).get((name, key), default)
                value = value.to("cpu" if on_cpu else device, copy=True)
            setattr(modules[name], key, value)

    def _get_modules(self) -> dict[str, nn.Module]:
        return dict(self.function.named_modules()) if isinstance(self.function, nn.Module) else {}

    def _call_function(self, jacobian: Tensor) -> Tensor:
        rule = f"combine must map rows {list(jacobian.shape)}, one for each level, to [{jacobian.shape[1]}]"
        try:
            result = self.function(jacobian)
        except ValueError as error:
            raise InputError(f"{rule}; it raised {error!r}.") from error
        if not isinstance(result, Tensor) or result.shape != jacobian.shape[1:]:
            raise InputError(f"{rule}; got {describe_value(result)}.")
        if not result.sum().isfinite():
            raise NonFiniteError(
                f"combine={self.function!r} returned a non-finite value for finite gradients."
            )
        return result
