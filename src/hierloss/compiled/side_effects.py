"""Detection and rollback of the side effects of eager code: tensor mutation and random number generation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hierloss.compiled import torch_internals
from hierloss.engine import random_state
from hierloss.engine.autograd_graph import get_storage_address


@dataclass
class SideEffects:
    mutated_indices: set[int] = field(default_factory=set)  # Indices into the tracked tensors.
    uses_rng: bool = False


@contextmanager
def record_and_roll_back(tensors: Sequence[Tensor], device: torch.device) -> Iterator[SideEffects]:
    """Restore `tensors` and the RNG states on exit, and fill the yielded record with what had changed.

    Raises:
        NotImplementedError: If the block has a side effect that a kernel cannot reproduce.
    """
    effects = SideEffects()
    rng_state = random_state.get_random_states([device])
    original_data = [tensor.data for tensor in tensors]
    recorder = _MutationRecorder(tensors)
    try:
        with recorder if tensors else nullcontext():
            yield effects
    finally:
        used_generators = random_state.find_advanced_generators(rng_state, [device])
        if used_generators:
            random_state.set_random_states(rng_state, [device])
        is_data_replaced = False
        for tensor, data in zip(tensors, original_data, strict=True):
            if get_storage_address(tensor) != get_storage_address(data):
                tensor.data = data
                is_data_replaced = True
        recorder.restore_values()
    if used_generators & {"python", "numpy"}:
        raise NotImplementedError("the model uses the random number generator of Python or NumPy")
    if is_data_replaced:
        raise NotImplementedError("a buffer's .data is reassigned (modify the buffer in place)")
    effects.mutated_indices = {
        index
        for index, tensor in enumerate(tensors)
        if get_storage_address(tensor) in recorder.mutated_addresses
    }
    effects.uses_rng = bool(used_generators)


class _MutationRecorder(torch_internals.TorchDispatchMode):
    """Records all writes to `tensors`, including writes through `.data` and writes of unchanged values."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._tracked_addresses = {*map(get_storage_address, tensors)} - {0}
        self._saved_values: list[tuple[Tensor, Tensor]] = []
        self.mutated_addresses: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in torch_internals.get_mutated_arguments(func, args, kwargs or {}):
            if get_storage_address(tensor) in self._tracked_addresses:
                self.mutated_addresses.add(get_storage_address(tensor))
                self._saved_values.append((tensor, tensor.clone()))
        return func(*args, **kwargs or {})

    def restore_values(self) -> None:
        for tensor, value in reversed(self._saved_values):
            tensor.data.copy_(value)
