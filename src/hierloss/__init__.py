"""Train one network from labels at several timescales, without stale-weight gradients.

Names are imported on first use, so `Loop` never loads Lightning and `--help` never loads torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hierloss.core.clips import Clips as Clips
    from hierloss.core.collation import collate as collate
    from hierloss.core.level import Level as Level
    from hierloss.core.level import parameters as parameters
    from hierloss.data import ClipData as ClipData
    from hierloss.data import ClipLoader as ClipLoader
    from hierloss.derived import Derived as Derived
    from hierloss.derived import constrained as constrained
    from hierloss.derived import partly_learnable as partly_learnable
    from hierloss.derived.repair import repair as repair
    from hierloss.diagnosis import Finding as Finding
    from hierloss.diagnosis.run import diagnose as diagnose
    from hierloss.errors import InputError as InputError
    from hierloss.errors import NonFiniteError as NonFiniteError
    from hierloss.lightning import HierLossModule as HierLossModule
    from hierloss.loop import Loop as Loop
    from hierloss.losses import ignore_nan as ignore_nan
    from hierloss.losses import rmse_loss as rmse_loss
    from hierloss.results.totals import split_totals as split_totals
    from hierloss.training.api import train_run as train_run
    from hierloss.training.loading import load_model as load_model
    from hierloss.training.loading import load_run as load_run

_MODULE_BY_NAME = {
    "ClipData": "data",
    "ClipLoader": "data",
    "Clips": "core.clips",
    "Derived": "derived",
    "Finding": "diagnosis",
    "HierLossModule": "lightning",
    "InputError": "errors",
    "Level": "core.level",
    "Loop": "loop",
    "NonFiniteError": "errors",
    "collate": "core.collation",
    "constrained": "derived",
    "diagnose": "diagnosis",
    "ignore_nan": "losses",
    "load_model": "training.loading",
    "load_run": "training.loading",
    "parameters": "core.level",
    "partly_learnable": "derived",
    "repair": "derived",
    "rmse_loss": "losses",
    "split_totals": "results.totals",
    "train_run": "training.api",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name in ("losses", "models", "pooling"):
        return import_module(f"hierloss.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'hierloss' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"hierloss.{_MODULE_BY_NAME[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_BY_NAME})
