"""`Loop`, the plain-torch API on the engine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.amp import GradScaler

from hierloss.diagnosis import check_model
from hierloss.engine import Engine, EngineConfig
from hierloss.engine.config import copy_init_signature


@dataclass(eq=False, kw_only=True)
class LoopConfig(EngineConfig):
    """The arguments of `Loop`."""

    scaler: GradScaler | None = None


class Loop(Engine):
    """Trains one model on labels at several timescales.

    `hierloss.engine.EngineConfig` documents the arguments other than `scaler`.

    Args:
        scaler: A `GradScaler`, for float16 autocast.

    Example:
        ```python
        levels = [Level("frame", F.mse_loss), Level("clip", F.mse_loss, aggregate="sum")]
        loop = Loop(model, partial(AdamW, lr=1e-3), levels, policy="recompute")
        for batch in loader:
            losses = loop.step(batch)
        ```
    """

    @copy_init_signature(LoopConfig)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        config = LoopConfig(*args, **kwargs)
        check_model(config.model)  # Before `Engine`, which reports an unregistered layer with a vaguer error.
        super().__init__(config)
        check_model(self.levels)
        self.setup(config.scaler)

    def state_dict(self) -> dict[str, Any]:
        """Return the state for an exact resume: weights, optimizers, schedulers, scaler and random states.

        The result loads with `weights_only=True`. As in torch, its tensors are references and not copies. The
        random states are those of this rank.
        """
        return self.state.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state`. If it is incompatible, raise `InputError` and leave this loop unchanged."""
        self.state.load_state_dict(state)
