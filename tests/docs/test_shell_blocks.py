"""The docs' shell blocks run, shortened to one epoch of two batches on at most two local ranks.

Bash runs each block with stub programs that record their arguments, so its quoting and variables are real.
The recorded commands then run here. Benchmarks, which take minutes and need public data sets, only parse
their arguments, and `pip install` checks that it names installed packages or extras of this project.
"""

import argparse
import importlib.metadata
import os
import re
import runpy
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.docs.input_files import write_input_files
from tests.docs.pages import PAGES, ROOT, get_code_blocks

PROGRAMS = ["hierloss-train", "hierloss-predict", "hierloss-evaluate", "python", "pip", "torchrun", "srun"]
STUB = """#!/bin/bash
printf '%s\\0' "${0##*/}" "$@" >> commands; echo >> commands
"""
SHORT_RUN = ["++trainer.limit_train_batches=2", "plots=false", "trainer.accelerator=cpu"]
#: Regular expressions for arguments, and their replacements.
ARGUMENT_REPLACEMENTS = {
    r"(trainer\.devices|--nproc-per-node)=4": r"\1=1",
    r"(trainer\.num_nodes|--nnodes)=2": r"\1=1",
    r"(trainer\.max_epochs|hydra\.sweeper\.n_trials)=\d+": r"\1=2",
    r"seed=(\d+,\d+),.*": r"seed=\1",
    r"(.*)/shared/(.*)": r"\1\2",
}
#: The arguments that create RUN_DIR for a block without a training command, keyed by a pattern in the block.
PREVIOUS_RUNS = {
    r"resume=": ["data.clips=32"],
    r"data\.size": ["--config-dir", "mine", "experiment=sums"],
    r"data\.events": ["data=audio", "data.path=wavs", "data.events=strong.tsv"],
    r"": [
        *("data=table", "data.path=hours.csv", "data.clip=date", "data.target=count"),
        *("data.coarse.clip.path=days.csv", "data.coarse.clip.column=total"),
    ],
}
BLOCKS = [
    pytest.param(page, block, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, block in enumerate(get_code_blocks(page, "bash"))
]


class ArgumentsParsed(Exception):
    pass


def record_commands(block):
    """Return the arguments, program name first, of each command that bash runs for `block`."""
    Path("stubs").mkdir()
    for program in PROGRAMS:
        Path("stubs", program).write_text(STUB)
        Path("stubs", program).chmod(0o755)
    variables = {"NODE": "0", "FIRST_HOST": "127.0.0.1", "WHERE": "hydra.run.dir=run"}
    environment = os.environ | variables | {"PATH": f"{Path('stubs').absolute()}:{os.environ['PATH']}"}
    subprocess.run(["bash", "-euc", block], env=environment, check=True)
    return [line.split("\0")[:-1] for line in Path("commands").read_text().splitlines()]


def shorten_arguments(arguments):
    for pattern, replacement in ARGUMENT_REPLACEMENTS.items():
        arguments = [re.sub(f"^{pattern}$", replacement, argument) for argument in arguments]
    if any(argument.startswith(("resume=", "--help", "--cfg")) for argument in arguments):
        return arguments
    extra_arguments = [*SHORT_RUN, "trainer.max_epochs=1"]
    if "model=timm" in arguments:
        extra_arguments.append("model.pretrained=false")
    if "search=optuna" in arguments:
        extra_arguments.append("hydra.sweeper.n_trials=1")
    return arguments + extra_arguments


def run_script(path, arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [str(path), *arguments])
        patch.setattr(sys, "path", [str((ROOT / path).parent), *sys.path])
        try:
            runpy.run_path(str(ROOT / path), run_name="__main__")
        except SystemExit as error:
            assert not error.code


def run_training(arguments):
    """Run the training command, and return the directory of the newest run that has metrics."""
    previous_metrics = set(Path().rglob("metrics.json"))
    run_script("scripts/train.py", shorten_arguments(arguments))
    new_metrics = set(Path().rglob("metrics.json")) - previous_metrics
    assert new_metrics or shorten_arguments(arguments)[-1] != "trainer.max_epochs=1"
    return str(max(new_metrics).parent) if new_metrics else None


def run_torchrun(arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    arguments = [re.sub(r"(--master-port)=.*", rf"\1={port}", argument) for argument in arguments]
    subprocess.run([sys.executable, "-m", "torch.distributed.run", *shorten_arguments(arguments)], check=True)
    assert Path("runs/first/metrics.json").exists()


def check_requirements(arguments):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for requirement in arguments[1:]:
        if requirement.startswith("."):
            assert set(re.findall(r"\w+", requirement)) <= set(extras)
        elif requirement != "-e":
            assert importlib.metadata.version(requirement)


def check_benchmark_arguments(path, arguments):
    def parse_and_stop(parser):
        assert not parser.parse_known_args()[1]
        raise ArgumentsParsed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ArgumentsParsed):
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        run_script(path, arguments)


@pytest.mark.parametrize(("page", "block"), BLOCKS)
def test_shell_block_runs(page, block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_input_files(page, block)
    run_directories = []
    for command in record_commands(block):
        if any("RUN_DIR" in argument for argument in command):
            if not run_directories:
                pattern = next(pattern for pattern in PREVIOUS_RUNS if re.search(pattern, block))
                run_directories.append(run_training(PREVIOUS_RUNS[pattern]))
            command = [argument.replace("RUN_DIR", run_directories[-1]) for argument in command]
        match command[1:] if command[0] == "srun" else command:
            case ["hierloss-train", *arguments] | ["python", "scripts/train.py", *arguments]:
                run_directories += filter(None, [run_training(arguments)])
            case ["hierloss-predict", *arguments] | ["python", "scripts/predict.py", *arguments]:
                run_script("scripts/predict.py", arguments)
            case ["hierloss-evaluate", *arguments] | ["python", "scripts/evaluate.py", *arguments]:
                run_script("scripts/evaluate.py", arguments)
            case ["torchrun", *arguments]:
                run_torchrun(arguments)
            case ["pip", *arguments]:
                check_requirements(arguments)
            case ["python", "-m", "pytest", *_]:
                assert " ".join(command) in (ROOT / ".ci/run").read_text()
            case ["python", path, *arguments]:
                check_benchmark_arguments(path, arguments)
            case _:
                pytest.fail(f"No rule runs {command}")
