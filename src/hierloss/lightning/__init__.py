"""Lightning integration: the module, a callback for exact resumption, and an FSDP2 strategy."""

from hierloss.lightning.checkpoint_file import read_checkpoint
from hierloss.lightning.checkpoints import Checkpoints
from hierloss.lightning.fsdp import FSDP2Strategy
from hierloss.lightning.module import HierLossModule

__all__ = ["Checkpoints", "FSDP2Strategy", "HierLossModule", "read_checkpoint"]
