"""Diagnosis of autograd faults: ``check_model`` inspects a model, and ``diagnose`` traces a training step."""

from typing import Any

from hierloss.diagnosis.finding import Finding
from hierloss.diagnosis.model_check import check_model

__all__ = ["Finding", "check_model", "diagnose"]


def __getattr__(name: str) -> Any:
    """Import ``diagnose`` lazily, so that training does not depend on ``torch_internals``."""
    if name != "diagnose":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from hierloss.diagnosis.run import diagnose

    return diagnose
