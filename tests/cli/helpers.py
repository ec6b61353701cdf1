"""Overrides for short jobs, and readers of a run directory."""

import json
from pathlib import Path

import torch

SCRIPTS = Path(__file__).parents[2] / "scripts"
USER_CONFIGS = ["--config-dir", str(Path(__file__).with_name("user_configs"))]
QUIET = ["plots=false", "trainer.enable_progress_bar=false"]
DIGITS = ["data.clips=24", "loader.batch_size=16", "trainer.max_epochs=1", *QUIET]
SUMS = [*USER_CONFIGS, "experiment=sums", "trainer.max_epochs=2", *QUIET]


def read_metrics(directory):
    return json.loads(Path(directory, "metrics.json").read_text())


def load_saved_weights(directory, name="last"):
    return torch.load(Path(directory, "checkpoints", f"{name}.ckpt"), map_location="cpu", weights_only=True)[
        "state_dict"
    ]


def read_file_contents(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}
