"""Only `internals.py` accesses private library attributes, and training works if they are renamed."""

import ast
import os
import signal
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

import hierloss
from hierloss.lightning import internals
from tests.lightning.helpers import CallAtStep, make_trainer
from tests.lightning.test_resume import assert_runs_equal, run_training

PACKAGE_ROOT = Path(hierloss.__file__).parent
LIBRARY_INSTANCES = (
    pl.LightningModule(),
    pl.callbacks.TQDMProgressBar(),
    pl.strategies.DDPStrategy(),
    nn.Module(),
)


def test_lightning_training_and_cli_access_no_private_attribute():
    inherited_names = {name for instance in LIBRARY_INSTANCES for name in dir(instance)}
    violations = set()
    paths = {path for name in ("lightning", "training", "cli") for path in PACKAGE_ROOT.glob(f"{name}/*.py")}
    for path in paths - {Path(internals.__file__)}:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
            elif isinstance(node, ast.Attribute):
                owner = ast.unparse(node.value)
                is_allowed = owner in ("os", "atexit") or (
                    owner == "self" and node.attr not in inherited_names
                )
                names = [] if is_allowed else [node.attr]
            else:
                continue
            violations |= {f"{path.name}: {name}" for name in names if name[0] == "_" and name[1] != "_"}
    assert not violations


def test_signal_saves_and_resumes_without_private_attributes(tmp_path, monkeypatch):
    def get_public_attribute(owner, name, default):
        return default if name.startswith("_") else getattr(owner, name, default)

    run_training(tmp_path / "reference")
    monkeypatch.setattr(internals, "getattr", get_public_attribute, raising=False)
    previous_handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        run_training(tmp_path / "resumed", CallAtStep(4, lambda _: os.kill(os.getpid(), signal.SIGTERM)))
    assert signal.getsignal(signal.SIGTERM) is previous_handler
    run_training(tmp_path / "resumed", resume=True)
    assert_runs_equal(tmp_path / "resumed", tmp_path / "reference")


def test_unknown_loop_progress_layout_is_saved_unchanged():
    checkpoint = {"loops": {"fit_loop": {"progress": torch.tensor(3)}}}
    internals.normalize_loop_progress(checkpoint, make_trainer())
    assert checkpoint == {"loops": {"fit_loop": {"progress": 3}}}
