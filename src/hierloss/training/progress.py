"""The progress display and the log messages of a running job."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from hierloss.training.launch_environment import detect_launch_environment
from hierloss.training.metrics import select_main_keys


class ProgressBar(TQDMProgressBar):
    """Show each level's loss in a progress bar or, if stdout is not a terminal, in one line per validation.

    A run without validation clips prints the line at the same epochs.
    """

    _prints_lines = False

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if not sys.stdout.isatty():
            self._prints_lines = trainer.is_global_zero
            self.disable()

    def get_metrics(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> dict[str, Any]:
        return {
            key: value for key, value in super().get_metrics(trainer, pl_module).items() if key != "v_num"
        }

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._print_line(trainer)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        is_due = (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1) == 0
        if is_due and not trainer.enable_validation:
            self._print_line(trainer)

    def _print_line(self, trainer: pl.Trainer) -> None:
        if not self._prints_lines:
            return
        metrics = trainer.callback_metrics
        keys = [key for key in metrics if key.startswith("train/") and key.endswith("/loss")]
        keys += select_main_keys(key for key in metrics if key.startswith("val/"))
        max_epochs = trainer.max_epochs or -1
        epoch = f"{trainer.current_epoch + 1}/{max_epochs}" if max_epochs > 0 else trainer.current_epoch + 1
        cells = "  ".join(f"{key}={float(metrics[key]):.4g}" for key in keys)
        print(f"Epoch {epoch}, batch {trainer.global_step}: {cells}", flush=True)

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        for stage in ("val", "test", "train"):
            with suppress(TypeError):  # This stage has no bar yet.
                getattr(self, f"{stage}_progress_bar").close()


@contextmanager
def configure_logging() -> Iterator[None]:
    """Print hierloss's messages on rank 0, and suppress Lightning's info messages and usage warnings."""
    package_logger = logging.getLogger("hierloss")
    levels = {
        package_logger: logging.INFO if detect_launch_environment().is_global_zero else logging.ERROR,
        logging.getLogger("lightning.pytorch"): logging.WARNING,
        logging.getLogger("lightning.fabric"): logging.WARNING,
    }
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", message=".*LeafSpec.*")  # Lightning uses a deprecated torch class.
        for logger, level in levels.items():
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        package_logger.addHandler(handler := logging.StreamHandler())
        stack.callback(package_logger.removeHandler, handler)
        stack.callback(setattr, package_logger, "propagate", package_logger.propagate)
        package_logger.propagate = False
        yield
