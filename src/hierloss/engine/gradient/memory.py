"""The default memory budget, which is a fixed fraction of the memory that this process may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

_BUDGET_FRACTION = 1 / 16
_DEFAULT_PHYSICAL_BYTES = 2**33  # For systems without `os.sysconf`.


@cache
def get_default_budget(device: torch.device, world_size: int) -> int:
    """Return the budget in bytes. The CPU ranks of one machine divide its memory equally."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory * _BUDGET_FRACTION)
    physical_bytes = _DEFAULT_PHYSICAL_BYTES
    if hasattr(os, "sysconf"):
        physical_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    local_size = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_NTASKS_PER_NODE") or ""
    local_rank_count = min(world_size, int(local_size)) if local_size.isdigit() else world_size
    return int(min([physical_bytes, *read_cgroup_limits()]) * _BUDGET_FRACTION / local_rank_count)


def read_cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield the memory limits, in bytes, of the cgroups of this process and of their ancestors."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                file_name = "memory.limit_in_bytes" if controllers else "memory.max"
                cgroup = Path(path.lstrip("/"))
                for directory in (cgroup, *cgroup.parents):
                    with suppress(OSError, ValueError):  # The cgroup is not mounted, or its limit is "max".
                        yield int((root / "sys/fs/cgroup" / controllers / directory / file_name).read_text())
