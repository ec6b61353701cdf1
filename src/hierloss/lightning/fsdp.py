"""A Lightning strategy based on `fully_shard`, for models that exceed the memory of one device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from hierloss.engine.update.shards import shard_like
from hierloss.errors import InputError

_NON_CALLABLE_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


class FSDP2Strategy(DDPStrategy):
    """Strategy that shards the parameters, gradients and optimizer state of a `HierLossModule`'s model.

    Checkpoints contain full tensors, as under every other strategy. `optimizer` must be a factory.

    Args:
        min_parameters: A child of a `Sequential` or `ModuleList` with at least this many parameters is
            gathered separately, for the duration of its `forward`. The remaining parameters are gathered
            for the duration of the model's `forward`.
        **options: Arguments of Lightning's `DDPStrategy`, such as `timeout`.
    """

    def __init__(self, *, min_parameters: int = 1_000_000, **options: Any) -> None:
        if (start_method := options.get("start_method", "popen")) != "popen":
            raise InputError(f"FSDP2Strategy requires start_method='popen', got {start_method!r}")
        super().__init__(**options)
        self.min_parameters = min_parameters

    def setup(self, trainer: pl.Trainer) -> None:
        module: Any = self.lightning_module
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        if not isinstance(module.model, FSDPModule):
            self.precision_plugin.convert_module(module)
            self._shard_model(module)
        self.model_to_device()
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def _shard_model(self, module: Any) -> None:
        if module.has_optimizer_instance:
            raise InputError(
                "FSDP2Strategy replaces the parameters with shards, so optimizer must be a factory such as "
                "partial(AdamW, lr=1e-3); got an instance."
            )
        # Broadcast one tensor at a time, because the full model may not fit on the device.
        for tensor in chain(module.parameters(), module.buffers()):
            device_tensor = tensor.detach().to(self.root_device).contiguous()
            dist.broadcast(device_tensor, 0)
            tensor.detach().copy_(device_tensor)
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        for block in [*_find_shardable_blocks(module.model, self.min_parameters), module.model]:
            fully_shard(block, mesh=mesh, reshard_after_forward=True)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._gather_full_state(super().lightning_module_state_dict())

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._gather_full_state(super().optimizer_state(optimizer))

    def _gather_full_state(self, state: Any) -> Any:
        """Replace each `DTensor` in `state` with a full CPU tensor on rank 0, and `None` on other ranks."""
        if isinstance(state, DTensor):
            full_tensor = state.full_tensor()
            return full_tensor.cpu() if self.is_global_zero else None
        if isinstance(state, dict):
            return {key: self._gather_full_state(value) for key, value in state.items()}
        return list(map(self._gather_full_state, state)) if isinstance(state, list) else state

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        current_state = self.lightning_module.state_dict()
        sharded_state = {
            key: shard_like(current_state.get(key), value) for key, value in checkpoint["state_dict"].items()
        }
        self.lightning_module.load_state_dict(sharded_state, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state_dict in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            sharded_state = {
                index: {key: shard_like(parameters[index], value) for key, value in values.items()}
                for index, values in state_dict["state"].items()
            }
            optimizer.load_state_dict({**state_dict, "state": sharded_state})

    def teardown(self) -> None:
        """Tear down the plugins. Unlike `Strategy.teardown`, do not move the model to the CPU."""
        assert self.cluster_environment is not None and self.accelerator is not None
        for plugin in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            plugin.teardown()


def _find_shardable_blocks(model: nn.Module, min_parameters: int) -> Iterator[nn.Module]:
    """Yield the submodules to shard separately, innermost first.

    A submodule with a parameter that is tied to one outside it is sharded with its parent.
    """
    model_references = _count_parameter_references(model)
    for parent in reversed(list(model.modules())):
        if not isinstance(parent, nn.Sequential | nn.ModuleList):
            continue
        for block in parent.children():
            parameter_count = sum(parameter.numel() for parameter in block.parameters())
            if parameter_count < max(min_parameters, 1) or isinstance(block, _NON_CALLABLE_CONTAINERS):
                continue
            if _count_parameter_references(block).items() <= model_references.items():
                yield block


def _count_parameter_references(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
