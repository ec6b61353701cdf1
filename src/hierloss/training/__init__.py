"""Training runs, as both `train_run` and `hierloss-train` perform them.

`composition` converts settings to a config, and `launch` starts the ranks. On each rank, `fit` builds the
objects with `factories`, trains them, and writes the results with `report`. `run` loads a finished run.

Importing `composition`, `config`, `launch`, `metrics` or `run_directory` does not import torch, so that
`--help` and config errors are immediate.
"""
