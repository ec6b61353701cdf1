"""The default memory budget."""

import pytest
import torch

from hierloss.engine.gradient import memory


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "4096"}),
        ("0::/seen/from/the/host", {"memory.max": "4096"}),
        ("3:cpu:/other\n2:memory:/job", {"memory/job/memory.limit_in_bytes": "4096"}),
    ],
)
def test_cgroup_limits_are_read(groups, files, tmp_path):
    files = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(memory.read_cgroup_limits(tmp_path)) == [4096]


def test_local_ranks_divide_memory_limit(monkeypatch):
    get_budget = memory.get_default_budget.__wrapped__
    cpu = torch.device("cpu")
    monkeypatch.setattr(memory, "read_cgroup_limits", lambda: [6400])
    assert (get_budget(cpu, 1), get_budget(cpu, 4)) == (400, 100)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert get_budget(cpu, 4) == 200
