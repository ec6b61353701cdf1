"""The role of this process in a distributed job, read from its launcher's environment variables."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LaunchEnvironment:
    """How this process was started.

    Attributes:
        launcher: "torchrun", "slurm" or "environment" if the process is a rank, and otherwise None.
        is_global_zero: Whether the process is, or will start, rank 0, the only writer of the run directory.
        device_count: The number of ranks on each node, if the launcher provides it.
        node_count: The number of nodes, if the launcher provides it.
    """

    launcher: str | None
    is_global_zero: bool
    device_count: int | None = None
    node_count: int | None = None


def detect_launch_environment() -> LaunchEnvironment:
    variables = os.environ
    if "TORCHELASTIC_RUN_ID" in variables:
        device_count = int(variables["LOCAL_WORLD_SIZE"])
        node_count = int(variables["WORLD_SIZE"]) // device_count
        return LaunchEnvironment("torchrun", variables["RANK"] == "0", device_count, node_count)
    task_count = int(variables.get("SLURM_STEP_NUM_TASKS", 1))  # srun sets it, and sbatch alone does not.
    if task_count > 1 and not _is_interactive_shell():
        node_count = int(variables["SLURM_STEP_NUM_NODES"])
        return LaunchEnvironment(
            "slurm", variables["SLURM_PROCID"] == "0", task_count // node_count, node_count
        )
    is_first_node = variables.get("NODE_RANK", variables.get("GROUP_RANK", "0")) == "0"
    if "LOCAL_RANK" in variables:
        return LaunchEnvironment("environment", is_first_node and variables["LOCAL_RANK"] == "0")
    return LaunchEnvironment(None, is_first_node)


def _is_interactive_shell() -> bool:
    """Return whether the command was started from `srun --pty bash`, where no other task runs it."""
    variables = os.environ
    if "SLURM_PTY_PORT" not in variables and variables.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        return False
    # The tasks of a nested srun inherit both variables, but are the task process or have no terminal.
    task_pid = variables.get("SLURM_TASK_PID")
    return task_pid is None or (task_pid != str(os.getpid()) and _has_terminal())


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True
