"""The states of the global random generators: torch's, Python's, NumPy's, and those of accelerators."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

type RandomStates = dict[str, Any]  # By generator name.


def get_random_states(devices: Iterable[torch.device]) -> RandomStates:
    """Return the states as tensors and primitives, which load with `weights_only=True`."""
    numpy_state: Any = np.random.get_state()
    states = {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": (numpy_state[0], numpy_state[1].tobytes(), *numpy_state[2:]),
    }
    for name, device in _name_accelerators(devices).items():
        states[name] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_random_states(states: RandomStates, devices: Iterable[torch.device]) -> None:
    """Restore `states`. The generator of a device whose type is not in `states` is unchanged."""
    torch.set_rng_state(states["torch"].cpu())
    random.setstate(states["python"])
    algorithm, keys, position, has_gauss, cached_gaussian = states["numpy"]
    np.random.set_state((algorithm, np.frombuffer(keys, np.uint32), position, has_gauss, cached_gaussian))
    for name, device in _name_accelerators(devices).items():
        if name in states:
            torch.get_device_module(device).set_rng_state(states[name].cpu(), device)


def find_advanced_generators(states: RandomStates, devices: Iterable[torch.device]) -> set[str]:
    """Return the names of the generators that have been used since `states` was captured."""
    current_states = get_random_states(devices)
    return {name for name, state in states.items() if not is_same_state(state, current_states[name])}


def is_same_state(first: Any, second: Any) -> bool:
    """Return whether two states of one generator are equal."""
    return torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second


def _name_accelerators(devices: Iterable[torch.device]) -> dict[str, torch.device]:
    """Name each accelerator by its type and its position in `devices`, so a run can resume on another GPU."""
    accelerators = dict.fromkeys(device for device in devices if device.type not in ("cpu", "meta"))
    return {f"{device.type}/{position}": device for position, device in enumerate(accelerators)}
