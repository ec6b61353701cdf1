"""Traceable SGD and Adam updates, which apply torch's functional API to the user's optimizer state."""

from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from hierloss.engine.backend_interface import clip_gradients_, get_unhooked_step

type ParameterGroup = dict[str, Any]

# Changing one of these requires a new kernel. Schedulers change `lr` and the momenta, so those are inputs.
_STATIC_KEYS = ("eps", "weight_decay", "amsgrad", "maximize", "decoupled_weight_decay", "nesterov")


class FusedUpdate(NamedTuple):
    """Optimizer update to include in a step kernel."""

    optimizer: Optimizer
    static_hyperparameters: Hashable
    max_grad_norm: float | None


def get_fallback_reason(optimizer: Optimizer) -> str | None:
    """Return the reason why the step of `optimizer` cannot be included in a kernel, or None."""
    if type(optimizer) not in (SGD, Adam, AdamW):
        return f"{type(optimizer).__name__} is not SGD, Adam or AdamW"
    if get_unhooked_step(optimizer) is None:
        return "the optimizer has step hooks, or its step method has been replaced"
    for group in optimizer.param_groups:
        if group.get("dampening") or group.get("differentiable") or isinstance(group["weight_decay"], Tensor):
            return "dampening, differentiable and a tensor weight_decay are not supported"
    return None


def get_static_hyperparameters(optimizer: Optimizer) -> Hashable:
    """Return a key with the settings of `optimizer` that are compile-time constants."""

    def get_group_key(group: ParameterGroup) -> Hashable:
        momentum = group.get("momentum") if group.get("nesterov") else bool(group.get("momentum"))
        return momentum, *map(group.get, _STATIC_KEYS), *map(id, group["params"])

    return type(optimizer), *map(get_group_key, optimizer.param_groups)


def get_dynamic_hyperparameters(optimizer: Optimizer, rate_factor: float) -> list[list[float]]:
    """Return, for each parameter group, `lr * rate_factor` and then Adam's betas or SGD's momentum and 0."""
    return [
        [float(group["lr"] * rate_factor), *map(float, group.get("betas") or (group["momentum"], 0))]
        for group in optimizer.param_groups
    ]


class _ParameterConfig(NamedTuple):
    parameter: Tensor
    group_index: int
    group: ParameterGroup
    state_keys: tuple[str, ...]
    step_dtype: torch.dtype


class UpdateRule:
    """Applies `update` to `parameters`, the parameters that receive a gradient in a step."""

    def __init__(self, update: FusedUpdate, parameters: Sequence[Tensor]) -> None:
        self._optimizer = update.optimizer
        self._max_grad_norm = update.max_grad_norm
        groups = update.optimizer.param_groups
        group_index_by_id = {
            id(parameter): index for index, group in enumerate(groups) for parameter in group["params"]
        }
        self._configs = []
        for parameter in parameters:
            group_index = group_index_by_id[id(parameter)]
            group = dict(groups[group_index])
            # Unless it is fused, Adam stores `step` in float64 if that is the default dtype.
            has_float64_step = torch.get_default_dtype() == torch.float64 and not group["fused"]
            step_dtype = torch.float64 if has_float64_step else torch.float32
            config = _ParameterConfig(parameter, group_index, group, _get_state_keys(group), step_dtype)
            self._configs.append(config)

    def get_state_tensors(self) -> list[Tensor]:
        """Return the optimizer's state tensors. Missing ones are initialized as in its first step."""
        tensors = []
        for parameter, _, _, state_keys, step_dtype in self._configs:
            state = self._optimizer.state[parameter] if state_keys else {}
            for key in state_keys:
                value = state.get(key)
                if key == "step":
                    if value is None:
                        state[key] = torch.zeros((), dtype=step_dtype, device=parameter.device)
                    elif value.dtype is not step_dtype or value.device != parameter.device:
                        state[key] = value.to(parameter.device, step_dtype)
                elif value is None:
                    state[key] = torch.zeros_like(parameter)
                elif value.stride() != parameter.stride():
                    state[key] = torch.empty_like(parameter).copy_(value)
                tensors.append(state[key])
        return tensors

    def prepare_verification(
        self, hyperparameters: Tensor, state_tensors: Sequence[Tensor], learning_rate: float
    ) -> None:
        """Set `learning_rate`, and increase `exp_avg_sq` so that Adam does not amplify rounding error."""
        hyperparameters[:, 0] = learning_rate
        keys = chain.from_iterable(config.state_keys for config in self._configs)
        for key, tensor in zip(keys, state_tensors, strict=False):
            if key == "exp_avg_sq":
                tensor.add_(1e-4)

    @torch.no_grad()
    def apply_gradients(
        self,
        weights: Sequence[Tensor],
        gradients: Sequence[Tensor],
        state_tensors: Sequence[Tensor],
        hyperparameters: Tensor,
        should_apply: Tensor,
    ) -> None:
        """Update `weights` and `state_tensors` in place if the Boolean scalar `should_apply` is true.

        `hyperparameters` contains the result of `get_dynamic_hyperparameters`.
        """
        if self._max_grad_norm is not None:
            gradients = [gradient.clone() for gradient in gradients]  # Two gradients may be aliases.
            clip_gradients_(gradients, self._max_grad_norm)
        state_iterator = iter(state_tensors)
        for weight, gradient, config in zip(weights, gradients, self._configs, strict=True):
            dtype = torch.promote_types(weight.dtype, torch.float32)
            originals = [weight, *(next(state_iterator) for _ in config.state_keys)]
            updated = [tensor.to(dtype, copy=True) for tensor in originals]
            learning_rate, *betas = hyperparameters[config.group_index].to(dtype)
            state = dict(zip(config.state_keys, updated[1:], strict=True))
            _update_parameter(config.group, state, updated[0], gradient.to(dtype), learning_rate, betas)
            updated[0] = torch.where(learning_rate != 0, updated[0], weight)
            for original, value in zip(originals, updated, strict=True):
                original.copy_(torch.where(should_apply, value, original))


def _get_state_keys(group: ParameterGroup) -> tuple[str, ...]:
    if "betas" not in group:
        return ("momentum_buffer",) if group["momentum"] else ()
    keys = ("step", "exp_avg", "exp_avg_sq")
    return (*keys, "max_exp_avg_sq") if group["amsgrad"] else keys


def _update_parameter(
    group: ParameterGroup,
    state: dict[str, Tensor],
    weight: Tensor,
    gradient: Tensor,
    learning_rate: Tensor,
    betas: Sequence[Tensor],
) -> None:
    # Torch calls item() on a tensor hyperparameter unless it requires a gradient.
    # Adam's differentiable implementation divides by the learning rate, which must therefore be nonzero.
    learning_rate = learning_rate.clamp(min=1e-30).detach().requires_grad_()
    beta1, beta2 = (beta.detach().requires_grad_() for beta in betas)
    options = {"lr": learning_rate, "weight_decay": group["weight_decay"], "maximize": group["maximize"]}
    options |= {"foreach": False, "fused": False}
    if "betas" not in group:
        options |= {"momentum": group["momentum"], "nesterov": group["nesterov"], "dampening": 0}
        if group["momentum"] and not group["nesterov"]:  # `sgd` accepts no tensor as `momentum`.
            state["momentum_buffer"].mul_(beta1)
            options["momentum"] = 1
        sgd([weight], [gradient], [state.get("momentum_buffer")], **options)
        return
    state_keys = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
    state_lists: Any = [[state[key]] if key in state else [] for key in state_keys]
    options |= {key: group[key] for key in ("amsgrad", "eps", "decoupled_weight_decay")}
    options |= {"beta1": beta1, "beta2": beta2, "capturable": False, "differentiable": True}
    adam([weight], [gradient], *state_lists, **options)
