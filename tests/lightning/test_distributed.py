"""Distributed training must match training in a single process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hierloss as hl
from hierloss.data import ClipLoader
from tests.lightning.distributed_scenarios import SCENARIOS
from tests.lightning.helpers import (
    flatten_parameters,
    ignore_checkpointing_warning,
    make_clips,
    make_levels,
    make_model,
    make_trainer,
)

LOOPBACK_ENVIRONMENT = {"MASTER_ADDR": "127.0.0.1"}
if sys.platform == "linux":
    LOOPBACK_ENVIRONMENT["GLOO_SOCKET_IFNAME"] = "lo"


@ignore_checkpointing_warning
@pytest.mark.parametrize("world_size", [2, 3])
def test_every_rank_matches_single_process(world_size, tmp_path):
    process = subprocess.run(
        [sys.executable, "-m", "tests.lightning.distributed_scenarios", str(world_size), str(tmp_path)],
        cwd=Path(__file__).parents[2],
        env=os.environ | LOOPBACK_ENVIRONMENT | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stderr[-5000:]
    expected = {name: scenario(1, tmp_path / "reference" / name) for name, scenario in SCENARIOS.items()}
    for rank in range(world_size):
        torch.testing.assert_close(torch.load(tmp_path / f"rank_{rank}.pt"), expected, rtol=0, atol=1e-9)


def test_ddp_spawn_supports_optimizer_with_initial_state():
    def run_training(**arguments):
        model = make_model(dtype=torch.float64)
        module = hl.HierLossModule(model, torch.optim.Adagrad(model.parameters(), lr=0.1), make_levels())
        make_trainer(**arguments).fit(module, ClipLoader(make_clips(dtype=torch.float64), batch_size=3))
        return flatten_parameters(module)

    os.environ.update(LOOPBACK_ENVIRONMENT)
    torch.testing.assert_close(
        run_training(devices=2, strategy="ddp_spawn"), run_training(), rtol=0, atol=1e-9
    )


PENDING_ALL_REDUCE_SCRIPT = """
import atexit, sys, time, torch, torch.distributed as dist
from hierloss.engine.update import gloo

def start_all_reduce_and_hold_gil():
    sys.setswitchinterval(0.5)
    dist.all_reduce(torch.ones(3_000_000), async_op=True)
    start = time.time()
    while time.time() - start < 0.1:
        pass

dist.init_process_group("gloo", sys.argv[1], rank=0, world_size=1)
atexit._clear()  # Other exit handlers could release the GIL and mask the failure.
gloo.register_exit_delay()
atexit.register(start_all_reduce_and_hold_gil)
"""


def test_pending_gloo_operation_does_not_abort_interpreter_exit(tmp_path):
    arguments = [sys.executable, "-c", PENDING_ALL_REDUCE_SCRIPT, (tmp_path / "store").as_uri()]
    process = subprocess.run(arguments, env=os.environ | LOOPBACK_ENVIRONMENT, capture_output=True)
    assert process.returncode == 0
