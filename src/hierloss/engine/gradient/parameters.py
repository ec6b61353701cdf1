"""The trained parameters: their gradients and hooks, and calls of a model on substituted values."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.optim import Optimizer

from hierloss.core import torch_internals
from hierloss.core.torch_internals import HookDict

type Gradient = list[Tensor | None]  # By trained parameter. None if the loss does not depend on it.


class HookSuspension:
    """A context in which the hooks in `hook_dicts` do not run."""

    def __init__(self, hook_dicts: Sequence[HookDict]) -> None:
        self._hook_dicts = hook_dicts
        self.has_hooks = any(hook_dicts)
        self.suspended_hooks: list[HookDict] = []

    def suspend_hooks(self) -> None:
        self.suspended_hooks = [dict(hooks) for hooks in self._hook_dicts]
        for hooks in self._hook_dicts:
            hooks.clear()

    def resume_hooks(self, *_: object) -> None:
        for hooks in reversed(self._hook_dicts):
            hooks.update(self.suspended_hooks.pop())

    __enter__ = suspend_hooks
    __exit__ = resume_hooks


class ParameterSet:
    """The parameters of `modules` and `optimizers` during one batch.

    Attributes:
        trained: The parameters that require a gradient and belong to an optimizer.
        by_optimizer: The trained parameters of each optimizer.
        hooks: Their gradient hooks. A step's gradient may be a sum over several calls and ranks, so the
            engine suspends the hooks until the sum is complete.
    """

    def __init__(self, modules: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        optimized = [
            [p for group in optimizer.param_groups for p in group["params"]] for optimizer in optimizers
        ]
        self.by_optimizer = [[p for p in parameters if p.requires_grad] for parameters in optimized]
        self.trained = [*{id(p): p for parameters in self.by_optimizer for p in parameters}.values()]
        self.hooks = HookSuspension(torch_internals.get_gradient_hook_dicts(self.trained))
        module_parameters = torch_internals.get_direct_parameters(modules)
        self._registered = {id(p): p for parameters in (module_parameters, *optimized) for p in parameters}
        self._current_gradient: Gradient | None = None  # The list that `.grad` is known to match.

    @cached_property
    def total_bytes(self) -> int:
        return sum([p.numel() * p.element_size() for p in self.trained])

    def is_unregistered(self, leaf: Tensor) -> bool:
        """Return whether `leaf` is a parameter of neither the modules nor the optimizers."""
        return isinstance(leaf, nn.Parameter) and id(leaf) not in self._registered

    def get_gradients(self) -> Gradient:
        """Return each `.grad`. They stay set, so that passing the result to `set_gradients` costs nothing."""
        self._current_gradient = [p.grad for p in self.trained]
        return self._current_gradient

    def set_gradients(self, gradient: Gradient | None) -> None:
        """Set each `.grad` to its entry of `gradient`, or to None."""
        if gradient is not self._current_gradient:
            for parameter, grad in zip(self.trained, gradient or repeat(None), strict=False):
                parameter.grad = grad
        self._current_gradient = None

    def set_gradients_with_hooks(self, gradient: Gradient) -> None:
        """Set each `.grad` through a backward pass from `gradient`, which runs the suspended hooks once."""
        pairs = [(p, grad) for p, grad in zip(self.trained, gradient, strict=True) if grad is not None]
        self.set_gradients(None)
        self.hooks.resume_hooks()
        try:
            torch.autograd.backward([p for p, _ in pairs], [grad for _, grad in pairs])
        finally:
            self.hooks.suspend_hooks()

    def clear_gradients(self) -> None:
        self._current_gradient = None
        for parameter in self._registered.values():
            parameter.grad = None

    def copy_values(self) -> list[Tensor]:
        return [p.detach().clone() for p in self.trained]

    def load_values(self, values: Sequence[Tensor]) -> None:
        """Copy `values` into the trained parameters, without incrementing their version counters."""
        for parameter, value in zip(self.trained, values, strict=True):
            parameter.data.copy_(value.detach())
        torch.clear_autocast_cache()


class ParameterSubstitution(nn.Module):
    """Runs any function, including a backward pass, while `root` holds other tensors as its `parameters`.

    Each `(module, attribute)` slot is named once. Torch's weight tying fails to restore a submodule that is
    registered twice.
    """

    def __init__(self, root: nn.Module, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self.root = root
        indices_by_id = {id(parameter): index for index, parameter in enumerate(parameters)}
        self._indices_by_name = {
            name: indices_by_id[id(parameter)]
            for prefix, module in root.named_modules(prefix="root")
            for name, parameter in module.named_parameters(prefix, recurse=False, remove_duplicate=False)
            if id(parameter) in indices_by_id
        }

    def call_with_values(self, values: Sequence[Tensor], function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args)`, with each parameter replaced by its entry of `values`."""
        weights = {name: values[index] for name, index in self._indices_by_name.items()}
        return functional_call(self, weights, (function, *args), tie_weights=False)

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)
