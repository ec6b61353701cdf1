"""Launcher detection under simulated SLURM environment variables."""

import os

import pytest

from hierloss.training import launch_environment
from hierloss.training.launch_environment import LaunchEnvironment, detect_launch_environment

STEP = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2", "SLURM_PROCID": "0"}
SHELL = STEP | {"SLURM_PTY_PORT": "40000", "SLURM_JOB_NAME": "bash", "SLURM_TASK_PID": "1"}
NO_LAUNCHER = LaunchEnvironment(None, True)
SLURM_RANK_ZERO = LaunchEnvironment("slurm", True, 4, 2)
CASES = {
    "sbatch without srun": ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, False, NO_LAUNCHER),
    "srun": (STEP | {"SLURM_PROCID": "5"}, False, LaunchEnvironment("slurm", False, 4, 2)),
    "interactive srun shell": (SHELL, True, NO_LAUNCHER),
    "interactive srun shell in a named job": (SHELL | {"SLURM_JOB_NAME": "trial"}, True, NO_LAUNCHER),
    "rank spawned from an interactive srun shell": (
        SHELL | {"LOCAL_RANK": "1"},
        True,
        LaunchEnvironment("environment", False),
    ),
    "nested srun": (SHELL | {"SLURM_TASK_PID": "current pid"}, False, SLURM_RANK_ZERO),
    "nested srun through a wrapper": (SHELL, False, SLURM_RANK_ZERO),
    "srun --pty on the command itself": (SHELL | {"SLURM_TASK_PID": "current pid"}, True, SLURM_RANK_ZERO),
}


@pytest.mark.parametrize("case", CASES)
def test_slurm_is_a_launcher_only_where_it_starts_the_command_on_each_task(monkeypatch, case):
    environment, has_terminal, expected = CASES[case]
    monkeypatch.setattr(launch_environment, "_has_terminal", lambda: has_terminal)
    for name, value in environment.items():
        monkeypatch.setenv(name, str(os.getpid()) if value == "current pid" else value)
    assert detect_launch_environment() == expected
