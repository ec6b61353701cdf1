"""`OptimizerSet`, with one optimizer that all timescales share or one for each, and their schedulers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import LBFGS, SGD, Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hierloss.core import torch_internals
from hierloss.core.level import Level, named_parameters
from hierloss.errors import InputError

type OptimizerSpec = Optimizer | Callable[[list[tuple[str, nn.Parameter]]], Optimizer]
type SchedulerFactory = Callable[[Optimizer], LRScheduler]

_GLOBAL_HOOK_DICTS = [
    torch_internals.get_hook_dict(register_optimizer_step_pre_hook),
    torch_internals.get_hook_dict(register_optimizer_step_post_hook),
]


class OptimizerSet:
    """The optimizers of a run, with their schedulers and the gradient scaler.

    Attributes:
        is_shared: Whether all timescales use one optimizer.
        optimizers: The distinct optimizers, shortest span first.
        by_timescale: The optimizer of each timescale.
        schedulers: The scheduler of each optimizer, or an empty list.
        plateau_schedulers: The schedulers that step on a validation metric.
        scaler: The gradient scaler, or None if it is disabled.
    """

    def __init__(
        self,
        model: nn.Module,
        levels: Sequence[Level],
        timescale_count: int,
        optimizer: OptimizerSpec,
        scheduler: SchedulerFactory | None,
        scaler: GradScaler | None,
    ) -> None:
        self.is_shared = isinstance(optimizer, Optimizer)
        if isinstance(optimizer, Optimizer):
            self.optimizers = [optimizer]
            self.by_timescale = [optimizer] * timescale_count
        else:
            self.optimizers = [optimizer(named_parameters(model, levels)) for _ in range(timescale_count)]
            self.by_timescale = self.optimizers
        for instance in self.optimizers:
            check_optimizer(instance, model, levels)
        if not self.is_shared:
            _separate_optimizers(self.optimizers)
        self.schedulers = [*map(scheduler, self.optimizers)] if scheduler else []
        for instance_scheduler in self.schedulers:
            if not hasattr(instance_scheduler, "step"):
                raise InputError(
                    f"scheduler must return a scheduler; got a {type(instance_scheduler).__name__}."
                )
        self.plateau_schedulers = [item for item in self.schedulers if isinstance(item, ReduceLROnPlateau)]
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None

    def step_batch_schedulers(self) -> None:
        """Step the schedulers after a batch, unless they need a validation metric."""
        if self.plateau_schedulers:
            return
        for scheduler in self.schedulers:
            if optimizer := getattr(scheduler, "optimizer", None):
                torch_internals.mark_optimizer_stepped(optimizer)
            scheduler.step()

    def get_step_hook_dicts(self) -> list[torch_internals.HookDict]:
        """Return the dicts of the global step hooks and of those of each optimizer."""
        hook_dicts = [
            hooks for optimizer in self.optimizers for hooks in torch_internals.get_step_hook_dicts(optimizer)
        ]
        return [*_GLOBAL_HOOK_DICTS, *hook_dicts]


def _separate_optimizers(optimizers: Sequence[Optimizer]) -> None:
    """Give each of `optimizers` its own tensor hyperparameters, which schedulers modify in place."""
    if len({*map(id, optimizers)}) < len(optimizers):
        raise InputError("optimizer, as a factory, must return a new optimizer each time it is called.")
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group.update({key: value.clone() for key, value in group.items() if isinstance(value, Tensor)})


def get_unhooked_step(optimizer: Optimizer) -> Callable[[Optimizer], Any] | None:
    """Return the unwrapped `step` of `optimizer`, or None if a hook, a wrapper or a profiler observes it."""
    if any(torch_internals.get_step_hook_dicts(optimizer)) or any(_GLOBAL_HOOK_DICTS):
        return None
    return torch_internals.get_unwrapped_step(optimizer)


def get_step_function(optimizer: Optimizer) -> Callable[[], Any]:
    """Return the fastest function that is equivalent to `optimizer.step`."""
    if not (step := get_unhooked_step(optimizer)):
        return optimizer.step
    return torch_internals.get_fused_adam_step(optimizer) or partial(step, optimizer)


def supports_found_inf(optimizer: Optimizer, device: torch.device) -> bool:
    """Return whether a set `found_inf` tensor makes `optimizer` skip its step on `device`."""
    is_fused = all(group.get("fused") for group in optimizer.param_groups) and device.type in ("cuda", "cpu")
    has_hooks = any(torch_internals.get_step_hook_dicts(optimizer))
    return is_fused and type(optimizer) in (SGD, Adam, AdamW) and not has_hooks


@torch.no_grad()
def initialize_momentum(optimizer: SGD) -> None:
    """Create the missing momentum buffers of fused SGD, with values that make the next step a first step.

    Fused SGD raises if only some parameters have a buffer, as happens with a head that one level trains.
    """
    for group in optimizer.param_groups:
        if not (group["fused"] and group["momentum"]):
            continue
        for p in group["params"]:
            if p.grad is not None and optimizer.state[p].get("momentum_buffer") is None:
                first_grad = (-p.grad if group["maximize"] else p.grad) + group["weight_decay"] * p
                momentum = first_grad.nan_to_num(0, 0, 0) * (group["dampening"] / group["momentum"])
                optimizer.state[p]["momentum_buffer"] = torch.empty_like(p).copy_(momentum)


def check_optimizer(optimizer: object, model: nn.Module, levels: Sequence[Level]) -> None:
    """Raise unless `optimizer` needs no closure, and has the parameters of `levels` and some of `model`."""
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"optimizer, as a factory, must return a torch optimizer; got {optimizer!r}.")
    if isinstance(optimizer, LBFGS):
        raise InputError("optimizer must step without a closure; got LBFGS, which needs one.")
    optimized = {p for group in optimizer.param_groups for p in group["params"]}
    model_parameters = set(model.parameters())
    trainable = [(name, p) for name, p in named_parameters(model, levels) if p.requires_grad]
    missing_names = [name for name, p in trainable if p not in model_parameters and p not in optimized]
    if missing_names:
        raise InputError(
            f"optimizer must contain the parameters of the levels; it lacks {', '.join(missing_names)}. "
            "Build it on hierloss.parameters(model, levels)."
        )
    if trainable and not any(p in optimized for _, p in trainable):
        raise InputError(
            "optimizer must contain parameters of this model; it has none of the trainable ones."
        )
