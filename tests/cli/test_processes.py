"""Jobs with several processes, which communicate over the loopback interface."""

import multiprocessing.process
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.cli.helpers import DIGITS, SCRIPTS, SUMS, load_saved_weights, read_metrics

TRAIN_SCRIPT = str(SCRIPTS / "train.py")
FLOAT64_JOB = [*SUMS, "trainer.precision=64-true", "trainer.accelerator=cpu"]
ENVIRONMENT = (
    os.environ | {"OMP_NUM_THREADS": "1"} | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
)


def run_concurrently(*commands):
    """Run each `(Python arguments, environment variables)` pair as a process, and return their outputs."""
    processes = [
        subprocess.Popen(
            [sys.executable, *arguments],
            env=ENVIRONMENT | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for arguments, variables in commands
    ]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "\n".join(outputs)
    return outputs


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def assert_same_run(directory, reference):
    torch.testing.assert_close(
        load_saved_weights(directory), load_saved_weights(reference), rtol=0, atol=1e-9
    )
    assert read_metrics(directory) == pytest.approx(read_metrics(reference), abs=1e-9)


def test_help_and_config_errors_import_no_torch(tmp_path):
    for argument in ("--help", "+typo=1", "resume=nowhere"):
        result = subprocess.run(
            [sys.executable, "-X", "importtime", TRAIN_SCRIPT, argument],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == (argument != "--help")
        assert "hierloss.cli.train" in result.stderr and " torch\n" not in result.stderr


def test_sweep_runs_each_job_once_and_ranks_match_one_process(train):
    train("-m", *FLOAT64_JOB, "policy=snapshot", "trainer.devices=1,2", "hydra.sweep.dir=sweep")
    assert sorted(str(path.parent) for path in Path().rglob("metrics.json")) == ["sweep/0", "sweep/1"]
    assert_same_run("sweep/1", "sweep/0")


def test_mix_and_teacher_on_three_ranks_match_one_process(train):
    overrides = [*DIGITS, "trainer.precision=64-true", "trainer.accelerator=cpu", "trainer.max_epochs=3"]
    overrides += ["loader.mix={strong:1,weak:2}", "consistency=1", "augment=none", "combine=upgrad"]
    train("-m", *overrides, "trainer.devices=1,3", "hydra.sweep.dir=sweep")
    torch.testing.assert_close(
        load_saved_weights("sweep/1"), load_saved_weights("sweep/0"), rtol=0, atol=1e-9
    )


def test_fsdp2_matches_one_process(train):
    train(*FLOAT64_JOB, "hydra.run.dir=one")
    train(*FLOAT64_JOB, "strategy=fsdp2", "trainer.devices=2", "plots=true", "hydra.run.dir=sharded")
    assert_same_run("sharded", "one")


@pytest.mark.parametrize("launcher", ["torchrun", "environment", "slurm"])
def test_two_nodes_use_config_of_rank_zero_and_match_one_process(train, launcher):
    train(*FLOAT64_JOB, "hydra.run.dir=one")
    port = find_free_port()
    commands = []
    for node in (0, 1):
        overrides = [TRAIN_SCRIPT, *FLOAT64_JOB, *["optimizer.lr=1.0"] * node]
        if launcher == "torchrun":
            launch_options = [
                "--nnodes=2",
                f"--node-rank={node}",
                "--master-addr=127.0.0.1",
                f"--master-port={port}",
            ]
            commands.append((["-m", "torch.distributed.run", *launch_options, *overrides], {}))
        elif launcher == "slurm":  # Only its environment variables are simulated.
            counts = dict.fromkeys(["SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES"], "2")
            ranks = {"SLURM_PROCID": str(node), "SLURM_NODEID": str(node), "SLURM_LOCALID": "0"}
            counts["SLURM_NTASKS_PER_NODE"] = "1"
            commands.append((overrides, counts | ranks | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}))
        else:
            launch_options = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "NODE_RANK": str(node)}
            commands.append(([*overrides, "trainer.num_nodes=2"], launch_options))
    run_concurrently(*commands)
    (directory,) = Path("runs").iterdir()
    assert_same_run(directory, "one")


@pytest.mark.parametrize(("fault", "message"), [("raise", "error in user code"), ("die", "exit code 7")])
def test_crash_on_one_rank_terminates_other_rank(train, fault, message):
    output = train(*SUMS, "trainer.devices=2", f"model.fault={fault}", fails=True)
    assert "Rank 1" in output and message in output


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
def test_sigint_saves_checkpoint_when_terminate_is_uncatchable(train, monkeypatch):
    process = multiprocessing.process.BaseProcess
    monkeypatch.setattr(process, "terminate", process.kill)  # Simulate Windows.
    unlimited_run = ["trainer.max_epochs=-1", "checkpoint.every_n_epochs=null", "model.fault=interrupt"]
    train(*SUMS, *unlimited_run, "trainer.devices=2", "hydra.run.dir=run", fails=True, code=130)
    assert load_saved_weights("run")


def test_ranks_start_from_joblib_worker_and_report_divergence(train):
    search = ["search=optuna", "hydra.sweeper.n_trials=1", "optimizer.lr=1e30", "trainer.devices=2"]
    result = subprocess.run(
        [sys.executable, TRAIN_SCRIPT, *SUMS, *search, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"],
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert "This trial diverged" in result.stderr and "Every trial diverged" in result.stderr, result.stderr


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize(
    "options",
    [[], ["consistency=1", "use_teacher=true", "levels.clip.weight=learned", "loader.mix={strong:1,weak:1}"]],
    ids=["plain", "teacher"],
)
def test_killed_runs_resume_bit_for_bit(options):
    soak_command = [str(SCRIPTS / "soak.py"), "--kills=4", "data.clips=96", "trainer.max_epochs=6", *options]
    assert "4 of 4" in run_concurrently((soak_command, {}))[0]
