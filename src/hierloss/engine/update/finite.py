"""Gradient norms, clipping, and checks for non-finite values that avoid synchronizing with a GPU."""

import math
from collections.abc import Sequence
from functools import cache, reduce

import torch
from torch import Tensor

from hierloss.core import torch_internals
from hierloss.engine.update import shards

_MAX_CPU_CACHE_ELEMENTS = 2**20
_FUSED_CHECK_DTYPES = {torch.float16, torch.float32, torch.float64}
_FLAGS_PER_ALLOCATION = 32


def is_host_device(device: torch.device) -> bool:
    """Return whether values on `device` can be read without synchronizing, and so after every step."""
    return device.type == "cpu"


@cache
def get_unit_tensor(device: torch.device) -> Tensor:
    """Return a float32 scalar 1 on `device`, which must not be modified."""
    with torch.inference_mode(False):
        return torch.ones((), dtype=torch.float32, device=device)


def compute_norm(grads: Sequence[Tensor]) -> Tensor:
    """Return the 2-norm of `grads`, which may be dense, sparse or sharded."""
    values = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
    groups = [[grad for grad in values if shards.is_shard(grad) == is_shard] for is_shard in (False, True)]
    norms = [shards.gather_full_tensor(torch.nn.utils.get_total_norm(group)) for group in groups if group]
    return norms[0] if len(norms) == 1 else torch.hypot(*norms)


@torch.no_grad()
def clip_gradients_(grads: Sequence[Tensor], max_norm: float) -> None:
    """Scale `grads` in place like `clip_grad_norm_`. They may be dense, sparse or sharded."""
    factor = (max_norm / (compute_norm(grads) + 1e-6)).clamp(max=1.0)
    for grad in grads:
        shards.get_local_tensor(grad).mul_(factor.to(grad.device))


def are_all_finite(grads: Sequence[Tensor]) -> Tensor:
    """Return whether the dense `grads` are finite, as a bool tensor. A kernel can trace this function."""
    return reduce(torch.logical_and, [grad.isfinite().all() for grad in grads])


class NonFiniteDetector:
    """Checks the gradients of `parameters` during one batch."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        device = parameters[0].device
        # Torch's fused check requires one device, and does not support bfloat16 on a GPU.
        is_uniform = all([p.device == device and type(p) is torch.nn.Parameter for p in parameters])
        is_supported = is_uniform and {p.dtype for p in parameters} <= _FUSED_CHECK_DTYPES
        self._kernel = torch_internals.get_non_finite_kernel() if is_supported else None
        self.is_on_host = is_host_device(device)
        self._checks_sums_first = (
            self.is_on_host and sum(map(torch.numel, parameters)) > _MAX_CPU_CACHE_ELEMENTS
        )
        self._unit = get_unit_tensor(device)
        self._unused_flags: list[Tensor] = []

    def compute_flag(self, grads: list[Tensor]) -> Tensor:
        """Return a scalar that is non-zero if `grads` have a non-finite value."""
        if not self._kernel or any([grad.is_sparse for grad in grads]):
            return compute_norm(grads).isfinite().logical_not().float()
        if self.is_on_host:  # A set flag ends the batch immediately, so one flag is reused.
            if not self._unused_flags:
                self._unused_flags = [torch.zeros_like(self._unit)]
            flag = self._unused_flags[0]
        else:
            if not self._unused_flags:
                self._unused_flags = [*self._unit.new_zeros(_FLAGS_PER_ALLOCATION).unbind()]
            flag = self._unused_flags.pop()
        # The kernel also writes the gradients, which takes twice as long as a sum outside the CPU's cache.
        if not (self._checks_sums_first and math.isfinite(sum([grad.sum().item() for grad in grads]))):
            self._kernel(grads, flag, self._unit)
        return flag
