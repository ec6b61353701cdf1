"""The training engine, in plain torch. Each batch passes through four stages in one direction:

    check -> plan (steps and model calls) -> for each step: gradient -> update

`Engine` runs the first two, and `StepExecutor` the last two. `Loop` and `HierLossModule` are the public APIs
on `Engine`. To add a policy, subclass `Policy`.
"""

from hierloss.engine.config import EngineConfig
from hierloss.engine.engine import Engine
from hierloss.engine.inference import EvaluationResult
from hierloss.engine.plan.grouping import ForwardCall, Grouping
from hierloss.engine.plan.policy import Joint, Policy, Recompute, Snapshot
from hierloss.engine.plan.schedule import Timescale, Window

__all__ = [
    "Engine",
    "EngineConfig",
    "EvaluationResult",
    "ForwardCall",
    "Grouping",
    "Joint",
    "Policy",
    "Recompute",
    "Snapshot",
    "Timescale",
    "Window",
]
