"""All private torch API that eager training uses.

Each use is an optimization. If torch no longer has the name, the function falls back to the public API.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer
from torch.overrides import has_torch_function

type HookDict = dict[int, Any]


@cache
def _get_torch_attribute(path: str) -> Any:
    """Return the attribute of `torch` at the dotted `path`, or None."""
    attribute: Any = torch
    for name in path.split("."):
        attribute = getattr(attribute, name, None)
    return attribute


def _passes_check(check: Callable[[], object]) -> bool:
    try:
        with torch.inference_mode(False), torch.enable_grad():
            return bool(check())
    except Exception:  # The private function was removed, or its signature changed.
        return False


def _create_scalar(value: float, requires_grad: bool = False) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu", requires_grad=requires_grad)


_ONE = _create_scalar(1)


@cache
def _get_backward_function() -> Any:
    function = _get_torch_attribute("autograd.graph._engine_run_backward")

    def check_function() -> bool:
        output = _create_scalar(1, requires_grad=True).exp()
        return not function((output,), (_create_scalar(1),), False, False, (), True, True)

    return function if _passes_check(check_function) else None


def run_backward(outputs: tuple[Tensor, ...], cotangents: tuple[Tensor, ...], retain_graph: bool) -> None:
    """Run `torch.autograd.backward` without its argument checks, which cost a tenth of a small step."""
    if (function := _get_backward_function()) and not has_torch_function(outputs):
        function(outputs, cotangents, retain_graph, False, (), True, True)
    else:
        torch.autograd.backward(outputs, cotangents, retain_graph)


@cache
def get_non_finite_kernel() -> Any:
    """Return a function `(dense tensors, flag, one)` that sets `flag` on a non-finite value, or None."""
    kernel = _get_torch_attribute("_amp_foreach_non_finite_check_and_unscale_")

    def check_kernel() -> Tensor:
        flag = _create_scalar(0)
        kernel([_create_scalar(torch.inf)], flag, _create_scalar(1))
        return flag

    return kernel if _passes_check(check_kernel) else None


@cache
def can_read_saved_tensors() -> bool:
    def check_records() -> bool:
        output = _create_scalar(1, requires_grad=True).exp()
        (record,) = get_saved_tensor_records([output.grad_fn])
        return isinstance(record.data, Tensor) and record.unpack_hook is None

    return _passes_check(check_records)


def get_saved_tensor_records(nodes: Iterable[Any]) -> list[Any]:
    """Return a record with `data` and `unpack_hook` for each tensor that the autograd `nodes` have saved.

    The public attributes would run the hook, and so recompute a checkpointed block. A record does not keep
    its node alive, so the caller must. Check `can_read_saved_tensors` first.
    """
    records: list[Any] = []
    for node in nodes:
        for name in get_saved_attribute_names(node.__class__):
            value = getattr(node, name)
            records += value if isinstance(value, tuple | list) else [value]
    return records


@cache
def get_saved_attribute_names(node_type: Any) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def foreach_lerp_(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    if tensors and (kernel := _get_torch_attribute("_foreach_lerp_")):
        kernel(tensors, ends, weight)
    else:
        for tensor, end in zip(tensors, ends, strict=True):
            tensor.lerp_(end, weight)


def get_version(tensor: Tensor) -> int:
    """Return the number of in-place writes to `tensor` that autograd has counted, or 0 if it is unknown."""
    return getattr(tensor, "_version", 0)


def get_modules(root: nn.Module) -> list[nn.Module]:
    """Return `root.modules()`, without the cost of building their names."""
    modules: dict[int, nn.Module] = {}
    stack: list[Any] = [root]
    try:
        while stack:
            if (module := stack.pop()) is not None and id(module) not in modules:
                modules[id(module)] = module
                stack += reversed(module._modules.values())
    except (AttributeError, TypeError):
        return list(root.modules())
    return list(modules.values())


def get_direct_parameters(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    """Return the parameters of `modules`, without recursing into submodules."""
    try:
        return [p for module in modules for p in module._parameters.values() if p is not None]
    except AttributeError:
        return [p for module in modules for p in module.parameters(recurse=False)]


def get_direct_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Return the named buffers of `module`, without recursing into submodules."""
    try:
        return [(name, buffer) for name, buffer in module._buffers.items() if buffer is not None]
    except AttributeError:
        return list(module.named_buffers(recurse=False))


def get_hook_dict(register_hook: Callable[..., Any]) -> HookDict:
    """Return the dict in which `register_hook` stores its hooks."""
    with register_hook(lambda *_: None) as handle:
        return handle.hooks_dict_ref()


def get_gradient_hook_dicts(parameters: Iterable[Tensor]) -> list[HookDict]:
    """Return the non-empty dicts that store the gradient hooks of `parameters`."""
    try:
        hook_dicts = [
            hooks for p in parameters for hooks in (p._backward_hooks, p._post_accumulate_grad_hooks)
        ]
    except AttributeError:  # Registering a hook once slows down every later backward pass.
        hook_dicts = [
            get_hook_dict(register_hook)
            for p in parameters
            for register_hook in (p.register_hook, p.register_post_accumulate_grad_hook)
        ]
    return [*filter(None, hook_dicts)]


def get_step_hook_dicts(optimizer: Optimizer) -> list[HookDict]:
    """Return the dicts that store the step hooks of `optimizer`."""
    try:
        return [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    except AttributeError:
        return [*map(get_hook_dict, (optimizer.register_step_pre_hook, optimizer.register_step_post_hook))]


def get_unwrapped_step(optimizer: Optimizer) -> Callable[[Optimizer], Any] | None:
    """Return the class's `step` without torch's hook and profiler wrapper, or None if others wrap it."""
    is_profiling = _get_torch_attribute("autograd._profiler_enabled")
    instance_step = vars(optimizer).get("step")
    is_patched = instance_step and not hasattr(instance_step, "_wrapped_by_lr_sched")
    if not is_profiling or is_profiling() or is_patched:
        return None
    step = type(optimizer).step
    return getattr(step, "__wrapped__", None) if getattr(step, "__code__", 0) is _get_wrapper_code() else None


@cache
def _get_wrapper_code() -> object:
    """Return the code object of the function in which torch wraps `Optimizer.step`, or None."""
    wrap_step = getattr(Optimizer, "profile_hook_step", None)
    return wrap_step(print).__code__ if wrap_step else None


def get_fused_adam_step(optimizer: Optimizer) -> Callable[[], Any] | None:
    """Return a step function for fused Adam on a CPU, or None for any other `optimizer`.

    It skips the grouping of tensors by device and dtype, which takes half of the time of a small step.
    """
    groups = optimizer.param_groups
    if type(optimizer) not in (Adam, AdamW):
        return None
    if not all([group["fused"] and not group["differentiable"] for group in groups]):
        return None
    tensor_types = {(type(p), p.dtype, p.is_cpu) for group in groups for p in group["params"]}
    is_uniform = tensor_types in (
        {(nn.Parameter, torch.float32, True)},
        {(nn.Parameter, torch.float64, True)},
    )
    return partial(_step_fused_adam, optimizer) if is_uniform and _matches_public_adam() else None


def _step_fused_adam(optimizer: Optimizer) -> None:
    updates = []
    for group in optimizer.param_groups:
        weights = [p for p in group["params"] if p.grad is not None]
        grads = [p.grad for p in weights]
        states = [optimizer.state[p] for p in weights]
        if not all(states) or any([grad.is_sparse for grad in grads]) or hasattr(optimizer, "found_inf"):
            optimizer.step()
            return
        if weights:
            updates.append((group, weights, grads, states))
    with torch.no_grad():
        for group, weights, grads, states in updates:
            step_counts = [state["step"] for state in states]
            beta1, beta2 = group["betas"]
            _get_torch_attribute("_foreach_add_")(step_counts, [_ONE] * len(step_counts))
            _get_torch_attribute("_fused_adamw_" if group["decoupled_weight_decay"] else "_fused_adam_")(
                weights,
                grads,
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [state["max_exp_avg_sq"] for state in states if group["amsgrad"]],
                step_counts,
                lr=float(group["lr"]),
                beta1=float(beta1),
                beta2=float(beta2),
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=group["amsgrad"],
                maximize=group["maximize"],
            )


@cache
def _matches_public_adam() -> bool:
    """Return whether `_step_fused_adam` gives the same weight as `step`, for Adam and AdamW."""

    def train_scalar(optimizer_type: type[Adam], second_step: Callable[[Any], Any]) -> float:
        weight = _create_scalar(1, requires_grad=True)
        optimizer = optimizer_type([weight], lr=0.1, weight_decay=0.1, fused=True)
        for grad, step in ((1, optimizer_type.step), (-3, second_step)):
            weight.grad = _create_scalar(grad)
            step(optimizer)
        return weight.item()

    return _passes_check(
        lambda: all(
            train_scalar(cls, _step_fused_adam) == train_scalar(cls, cls.step) for cls in (Adam, AdamW)
        )
    )


def mark_optimizer_stepped(optimizer: Any) -> None:
    """Suppress the warning that a scheduler ran before `optimizer`, whose steps may have been skipped."""
    optimizer._opt_called = True


def disable_donated_buffers() -> Callable[[], object]:
    """Allow `retain_graph=True` on a `torch.compile` graph. Return a function that restores the setting."""
    patch_config = _get_donated_buffer_patcher()
    return patch_config() if patch_config else lambda: None


@cache
def _get_donated_buffer_patcher() -> Any:
    create_patcher = _get_torch_attribute("_functorch.config._make_closure_patcher")
    is_available = _passes_check(lambda: create_patcher(donated_buffer=False)()() is None)
    return create_patcher(donated_buffer=False) if is_available else None


def map_tree_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to the leaves of tuples, lists, dicts and other registered pytree nodes."""
    if type(tree) is tuple and all([type(leaf) is Tensor for leaf in tree]):  # A fast path for LSTM state.
        return (*map(function, tree),)
    if tree_map := _get_torch_attribute("utils._pytree.tree_map"):
        return tree_map(function, tree)
    if isinstance(tree, dict):
        return {key: map_tree_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))([map_tree_leaves(function, value) for value in tree])
    return function(tree)
