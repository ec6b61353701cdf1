"""`EngineConfig`, which declares the type, default and constraint of each training option."""

# ruff: noqa: RUF009 (`declare_option` returns a dataclass field)

import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Real
from typing import Any, Concatenate

from torch import Tensor, nn
from torch.optim import Optimizer

from hierloss.core.clips import Clips
from hierloss.core.level import Level, is_function, is_positive_integer
from hierloss.core.rows import describe_value
from hierloss.engine.plan.policy import POLICIES, Joint, Policy
from hierloss.engine.update.optimizers import OptimizerSpec, SchedulerFactory
from hierloss.errors import InputError


def declare_option[T](default: T, is_valid: Callable[[Any], bool], rule: str) -> T:
    """Return a dataclass field whose value must be `default` or satisfy `is_valid`, as `rule` states."""
    return field(default=default, metadata={"is_valid": is_valid, "rule": rule})


def _is_bool(value: object) -> bool:
    return isinstance(value, bool)


def _is_non_negative(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and float(value) >= 0


def _is_policy(value: object) -> bool:
    return isinstance(value, Policy) or (isinstance(value, str) and value in POLICIES)


@dataclass(eq=False)
class EngineConfig:
    """The arguments that `Loop` and `HierLossModule` have in common.

    Args:
        model: Maps rows `[N, ...]` to `[N, ...]` or a dict of such tensors. It needs no wrapper under
            `torch.distributed`.
        optimizer: A torch optimizer on `hierloss.parameters(model, levels)`, which all timescales share; or a
            factory such as `partial(AdamW, lr=1e-3)`, which is called with `(name, parameter)` pairs once per
            timescale.
        levels: The levels to train on.
        policy: `"recompute"`, `"snapshot"`, `"joint"`, or a `Policy`.
        scheduler: A factory that is called with each optimizer. Schedulers step once per batch, except for
            `ReduceLROnPlateau`, which steps in `step_schedulers(metric)`.
        max_grad_norm: The norm to which the gradient of each step is clipped.
        temporal: Whether the model is called as `model(frames [B, L, ...], mask [B, L], state)` and returns
            `(outputs, state)`, or has a stateless `forward(frames, mask)` or `forward(frames)`.
        stride: The number of input frames per output of a temporal model. Targets and spans count outputs.
        compile: Whether to compile complete steps, including the optimizer. Unsupported steps run eagerly.
        memory_budget: The bytes of activations and weight copies that may be kept for coarser levels.
            Default: a sixteenth of the device's memory.
        accumulate: The number of batches per step. Values above 1 require `policy="joint"`.
        chunk_rows: The maximum number of rows in one model call. Default: by frame size and device.
        combine: Maps the levels' gradients `[levels, n]` to `[n]`, instead of their sum, in a step that
            several levels share. TorchJD's aggregators have this interface.
        ema: The decay of `teacher`, an exponential moving average of the model that is updated per batch.
        use_teacher: Whether `predict` and `evaluate` use the teacher instead of the model.
        augment: Maps a batch to the batch that is trained on. The teacher and `predict` get the original.
    """

    model: nn.Module
    optimizer: OptimizerSpec
    levels: Sequence[Level]
    policy: str | Policy = declare_option(
        "recompute", _is_policy, f"one of {', '.join(POLICIES)}, or a Policy"
    )
    _: KW_ONLY
    scheduler: SchedulerFactory | None = declare_option(
        None, callable, "a factory such as partial(StepLR, step_size=100)"
    )
    max_grad_norm: float | None = declare_option(
        None, lambda norm: _is_non_negative(norm) and norm > 0, "a positive number or None"
    )
    temporal: bool = declare_option(False, _is_bool, "True or False")
    stride: int = declare_option(1, is_positive_integer, "a positive integer")
    compile: bool = declare_option(False, _is_bool, "True or False")
    memory_budget: float | None = declare_option(None, _is_non_negative, "a number of bytes or None")
    accumulate: int = declare_option(1, is_positive_integer, "a positive integer")
    chunk_rows: int | None = declare_option(None, is_positive_integer, "a positive integer or None")
    combine: Callable[[Tensor], Tensor] | None = declare_option(
        None, is_function, "a function or a module, such as UPGrad()"
    )
    ema: float | None = declare_option(
        None, lambda decay: _is_non_negative(decay) and decay < 1, "from 0 to below 1, such as 0.99"
    )
    use_teacher: bool = declare_option(False, _is_bool, "True or False")
    augment: Callable[[Clips], Clips] | None = declare_option(
        None, is_function, "a function from a batch to a batch"
    )

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise InputError(f"model must be a torch.nn.Module; got {describe_value(self.model)}.")
        is_valid = isinstance(self.optimizer, Optimizer) or callable(self.optimizer)
        rule = "a torch optimizer, or a factory such as partial(AdamW, lr=1e-3)"
        _check_value("optimizer", self.optimizer, is_valid, rule)
        self._check_levels()
        for option in fields(self):
            value = getattr(self, option.name)
            if option.metadata and value is not option.default:
                _check_value(option.name, value, option.metadata["is_valid"](value), option.metadata["rule"])

        _check_value("stride", self.stride, self.temporal or self.stride == 1, "1 without temporal=True")
        if self.accumulate > 1 and not isinstance(self.get_policy(), Joint):
            raise InputError(
                f"accumulate={self.accumulate} needs policy='joint', because other policies step inside each "
                f"batch; got policy={self.policy!r}."
            )
        if self.ema is None:
            teacher_consumers = [
                f"Level {level.name!r} with target='teacher'"
                for level in self.levels
                if level.target == "teacher"
            ]
            if teacher_consumers or self.use_teacher:
                raise InputError(
                    f"{teacher_consumers[0] if teacher_consumers else 'use_teacher=True'} needs a teacher. "
                    "Pass ema, as in ema=0.99."
                )

    def get_policy(self) -> Policy:
        return POLICIES[self.policy] if isinstance(self.policy, str) else self.policy

    def _check_levels(self) -> None:
        levels = list(self.levels) if isinstance(self.levels, Sequence | nn.ModuleList) else []
        is_valid = bool(levels) and all(isinstance(level, Level) for level in levels)
        _check_value("levels", self.levels, is_valid, "a list of Level")
        names = [level.name for level in levels]
        _check_value("The levels' names", names, len(set(names)) == len(names), "different")
        self.levels = levels


def _check_value(name: str, value: object, is_valid: bool, rule: str) -> None:
    if not is_valid:
        raise InputError(f"{name} must be {rule}; got {value!r}.")


def copy_init_signature[**P](
    config_type: Callable[P, EngineConfig],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Give an `__init__(self, *args, **kwargs)` the signature of `config_type`, also for type checkers."""

    def set_signature(init: Any) -> Any:
        init.__signature__ = inspect.signature(config_type.__init__)  # type: ignore[misc]
        return init

    return set_signature
