"""Saving and in-place restoration of the state that a training step modifies."""

import gc
from copy import deepcopy
from itertools import compress
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hierloss.diagnosis.tensor_values import compute_checksum
from hierloss.diagnosis.torch_internals import get_base_tensor
from hierloss.engine.state_snapshot import StateSnapshot, ValueSnapshot


class TrainingState:
    """Saves parameters, gradients, buffers, modes, random state, optimizers, schedulers and loops.

    The engine's snapshots store the values. This class adds what a training step can rebind: the tensor
    under each name, and the storage, ``.grad`` and ``requires_grad`` of each tensor.
    """

    def __init__(self, model: nn.Module, optimizers: list[Optimizer]) -> None:
        self._model = model
        self._modes = {module: module.training for module in model.modules()}
        self._named_tensors = [
            (module, name, tensor)
            for module in model.modules()
            for get_named_tensors in (module.named_parameters, module.named_buffers)
            for name, tensor in get_named_tensors(recurse=False, remove_duplicate=False)
        ]
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        parameters = [*model.parameters(), *(parameter for group in groups for parameter in group["params"])]
        self._gradients = {parameter: parameter.grad for parameter in parameters}
        self._bindings: dict[Tensor, tuple[Tensor, bool]] = {}  # The `.data` and `requires_grad`, by tensor.
        tensors = self._save_bindings([*parameters, *model.buffers(), *self._gradients.values()])
        schedulers, loops = _find_schedulers_and_loops(optimizers)
        roots = [tensors, optimizers, [vars(scheduler) for scheduler in schedulers]]
        devices = [parameter.device for parameter in model.parameters()]
        self._snapshots: list[ValueSnapshot] = [
            StateSnapshot(roots, devices, exclude=model.modules(), include_parameters=True)
        ]
        self._loop_states = [(loop, deepcopy(loop.state_dict())) for loop in loops]

    def save_new_tensors(self) -> None:
        """Save the parameters and buffers that were created after construction, as by a lazy module."""
        if tensors := self._save_bindings([*self._model.parameters(), *self._model.buffers()]):
            self._snapshots.append(ValueSnapshot(tensors, include_parameters=True))
            for tensor in tensors:
                if isinstance(tensor, nn.Parameter):
                    self._gradients.setdefault(tensor, None)

    def get_initial_value(self, tensor: Tensor) -> Tensor:
        """Return the saved value of ``tensor``, or its current value if none was saved."""
        for snapshot in self._snapshots:
            if (saved_value := snapshot.get_saved_tensor(tensor)) is not None:
                return saved_value
        return tensor.detach()

    def has_changed(self, tensor: Tensor) -> bool:
        return compute_checksum(tensor) != compute_checksum(self.get_initial_value(tensor))

    def restore_state(self) -> None:
        for module, training in self._modes.items():
            module.training = training
        for module, name, tensor in self._named_tensors:
            if getattr(module, name, tensor) is not tensor:
                setattr(module, name, tensor)
        for tensor, (data, requires_grad) in self._bindings.items():
            if not requires_grad and tensor.grad_fn is not None and get_base_tensor(tensor) is tensor:
                tensor.detach_()
            tensor.data = data
            if tensor.is_leaf:
                tensor.requires_grad_(requires_grad)
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient
        for snapshot in self._snapshots:
            snapshot.restore_state()
        for loop, state_dict in self._loop_states:
            loop.load_state_dict(state_dict)

    def _save_bindings(self, tensors: list[Tensor | None]) -> list[Tensor]:
        """Save the bindings of the initialized ``tensors`` that have none yet, and return those tensors."""
        new_tensors = [
            tensor
            for tensor in tensors
            if tensor is not None and tensor not in self._bindings and not is_lazy(tensor)
        ]
        self._bindings.update({tensor: (tensor.data, tensor.requires_grad) for tensor in new_tensors})
        return new_tensors


def _find_schedulers_and_loops(optimizers: list[Optimizer]) -> tuple[list[LRScheduler], list[Any]]:
    """Search all live objects for the schedulers and loops of ``optimizers``, which do not reference them."""
    objects = gc.get_objects()
    classes = {cls for cls in set(map(type, objects)) if issubclass(cls, LRScheduler) or _is_loop_class(cls)}
    schedulers = []
    loops = []
    for instance in compress(objects, map(classes.__contains__, map(type, objects))):
        if isinstance(instance, LRScheduler):
            if getattr(instance, "optimizer", None) in optimizers:
                schedulers.append(instance)
        elif any(optimizer in optimizers for optimizer in getattr(instance, "optimizers", ())):
            loops.append(instance)
    return schedulers, loops


def _is_loop_class(cls: type) -> bool:
    """Identify ``Loop`` and its subclasses by name, because ``hierloss.loop`` imports this package."""
    return any(base.__name__ == "Loop" and base.__module__.startswith("hierloss") for base in cls.__mro__)
