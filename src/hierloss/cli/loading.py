"""A public import path of `load_run` and `load_model`."""

from hierloss.training.loading import load_model, load_run

__all__ = ["load_model", "load_run"]
