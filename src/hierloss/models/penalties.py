"""L1 penalties on selected parameters, which are added to the gradients before each optimizer step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer


def with_penalties(optimizer: Callable[..., Optimizer], model: nn.Module) -> Callable[..., Optimizer]:
    """Wrap the factory `optimizer`, so that its steps also minimize `strength * parameter.abs().sum()`.

    Any submodule of `model` may define `l1_penalties`, a dict from parameter name to strength.
    """
    has_penalties = any(hasattr(module, "l1_penalties") for module in model.modules())
    return partial(_create_penalized_optimizer, optimizer, model) if has_penalties else optimizer


def _create_penalized_optimizer(
    factory: Callable[..., Optimizer], model: nn.Module, parameters: Any
) -> Optimizer:
    optimizer = factory(parameters)
    penalties = [
        (module.get_parameter(name), strength)
        for module in model.modules()
        for name, strength in getattr(module, "l1_penalties", {}).items()
    ]
    optimizer.register_step_pre_hook(partial(_add_penalty_gradients, penalties))
    return optimizer


@torch.no_grad()
def _add_penalty_gradients(
    penalties: list[tuple[nn.Parameter, float]], optimizer: Optimizer, *_: Any
) -> None:
    # Under a GradScaler, the gradients of a fused optimizer are still scaled at this point.
    scale = getattr(optimizer, "grad_scale", None)
    for parameter, strength in penalties:
        if parameter.grad is not None:
            parameter.grad.add_(parameter.sign() * (strength if scale is None else strength * scale))
