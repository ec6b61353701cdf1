"""Validation of the model and the levels against the options, before the first batch."""

import warnings
from collections.abc import Sequence

from torch import nn
from torch.nn.parameter import is_lazy

from hierloss.core.groups import Span
from hierloss.core.level import named_parameters
from hierloss.engine.config import EngineConfig
from hierloss.engine.gradient.signature import TEMPORAL_SIGNATURE
from hierloss.engine.plan.schedule import Timescale
from hierloss.errors import InputError


def check_model(config: EngineConfig, timescales: Sequence[Timescale]) -> None:
    """Raise if `config.model` has a module or a parameter that the engine does not support."""
    model = config.model
    for name, module in model.named_modules(prefix="model"):
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise InputError(
                f"{name} is a {type(module).__name__}. Pass the unwrapped model: under torch.distributed, "
                "hierloss sums the gradients itself."
            )
        if isinstance(module, nn.SyncBatchNorm):
            raise InputError(
                f"{name} is a SyncBatchNorm, which would deadlock if ranks make unequal numbers of calls. "
                "Use BatchNorm, whose running statistics are averaged over ranks after each batch."
            )
    for name, parameter in named_parameters(model, config.levels):
        if is_lazy(parameter):
            raise InputError(f"{name} is still lazy. Call its module once before training, to initialize it.")
    if not config.temporal:
        if getattr(model, "temporal", False) is True:
            raise InputError(f"{type(model).__name__} is a temporal model; pass temporal=True.")
        return
    for timescale in timescales:
        for level in [config.levels[index] for index in timescale.level_indices]:
            if timescale.span != "clip" and not level.has_explicit_span:
                check_look_ahead(model, level.span)
                raise InputError(
                    f"Level {level.name!r} must state its span, as in Level(name, loss, span=16): "
                    f"it is the length L of truncated backpropagation in {TEMPORAL_SIGNATURE}."
                )


def check_look_ahead(model: nn.Module, span: Span) -> None:
    """Raise if `model` declares `looks_ahead`. Call this if `span` is shorter than the clips."""
    if getattr(model, "looks_ahead", False):
        raise InputError(
            f"{type(model).__name__} is non-causal, so it needs policy='joint', or a span "
            f"that covers the full clip on every level, such as span='clip'; got span={span}."
        )


def warn_about_unshared_steps(config: EngineConfig, timescales: Sequence[Timescale]) -> None:
    """Warn if `combine` or a learned weight has no effect, because it needs levels that share a step."""
    shared_indices = {
        index
        for timescale in timescales
        if len(timescale.level_indices) > 1
        for index in timescale.level_indices
    }
    options = ["combine"] if config.combine is not None and not shared_indices else []
    for index, level in enumerate(config.levels):
        if level.learns_weight and index not in shared_indices:
            options.append(f"weight='learned' on level {level.name!r}")
    for option in options:
        warnings.warn(
            f"{option} has no effect: it requires two levels with equal span, or policy='joint'; "
            f"got spans={[level.span for level in config.levels]}, policy={config.policy!r}.",
            stacklevel=4,
        )
