"""Tensor-like values that are recomputed from parameters on every use."""

from hierloss.derived.core import Derived
from hierloss.derived.factories import constrained, partly_learnable
from hierloss.derived.repair import repair

__all__ = ["Derived", "constrained", "partly_learnable", "repair"]
