"""Default dataset: clips of handwritten digits, with sparse frame labels and per-clip digit counts.

The images are the UCI "Optical Recognition of Handwritten Digits" dataset (E. Alpaydin and C. Kaynak), as
bundled with scikit-learn.
"""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torchmetrics import MeanAbsoluteError
from torchmetrics.classification import MulticlassAccuracy, MulticlassHammingDistance

from hierloss.data.base import ClipData
from hierloss.data.plan import Plan, RunContext
from hierloss.errors import InputError

_CLASS_COUNT = 10
_TRAIN_FRACTION = 0.6
_VAL_FRACTION = 0.15
_MIN_DENSE_LABEL_FRACTION = 0.5


class Digits(ClipData):
    """Clips of 8 x 8 images. The frame label is the digit, and the clip label is the count of each digit.

    Training, validation and test images are disjoint. Every validation and test image occurs exactly once
    and is labelled, so that the frame error can be measured.

    Args:
        labelled_share: Fraction of the training images that are labelled, with an equal count per digit.
        clips: Number of training clips to sample.
        min_length: Minimum number of frames per clip.
        max_length: Maximum number of frames per clip.
        label_smoothing: Label smoothing of the frame loss, which limits overfitting to the sparse labels.
        seed: Seed for the split, the selection of labelled images and the sampling of clips.
        auto_plan: Whether to give the frame level `span=4` and `weight=0.3` if `labelled_share` < 0.5.
        run_context: Context of the training run, which includes the stored state when the run is resumed.
    """

    config_group = "digits"

    monitor = "val/frame/error"

    def __init__(
        self,
        *,
        labelled_share: float = 0.03,
        clips: int = 1024,
        min_length: int = 4,
        max_length: int = 12,
        label_smoothing: float = 0.1,
        seed: int = 0,
        auto_plan: bool = True,
        run_context: RunContext | None = None,
    ) -> None:
        if not 0 <= labelled_share <= 1:
            raise InputError(f"labelled_share must be between 0 and 1, got {labelled_share}")
        if not 1 <= min_length <= max_length:
            raise InputError(f"min_length must be between 1 and max_length={max_length}, got {min_length}")
        if not 0 <= label_smoothing < 1:
            raise InputError(f"label_smoothing must be at least 0 and below 1, got {label_smoothing}")
        pixels, digits = load_digits(return_X_y=True)
        images = torch.tensor(pixels / 16, dtype=torch.float32).view(-1, 1, 8, 8)
        classes = torch.tensor(digits, dtype=torch.int64)
        rng = np.random.default_rng(seed)
        split_boundaries = (len(digits) * np.cumsum([_TRAIN_FRACTION, _VAL_FRACTION])).astype(int)
        train_indices, val_indices, test_indices = np.split(rng.permutation(len(digits)), split_boundaries)

        labels_per_digit = round(labelled_share * len(train_indices) / _CLASS_COUNT)
        is_labelled = torch.ones(len(digits), dtype=torch.bool)
        for digit in range(_CLASS_COUNT):
            digit_indices = train_indices[digits[train_indices] == digit]
            is_labelled[torch.from_numpy(digit_indices[labels_per_digit:])] = False
        if labelled_share == 1:
            is_labelled[train_indices] = True

        def make_clip(indices: np.ndarray) -> dict[str, Any]:
            counts = torch.bincount(classes[indices], minlength=_CLASS_COUNT).float()
            return {
                "frames": images[indices],
                "targets": {"frame": classes[indices].where(is_labelled[indices], -100), "clip": counts},
            }

        def sample_lengths(count: int) -> np.ndarray:
            return rng.integers(min_length, max_length + 1, count)

        def split_into_clips(indices: np.ndarray) -> list[dict[str, Any]]:
            chunks = np.split(indices, sample_lengths(len(indices)).cumsum())
            return [make_clip(chunk) for chunk in chunks if len(chunk)]

        super().__init__(
            val=split_into_clips(val_indices),
            test=split_into_clips(test_indices),
            train=[
                make_clip(rng.choice(train_indices, length))
                for length in sample_lengths(max(clips, 0)).tolist()
            ],
            outputs=_CLASS_COUNT,
        )
        self.label_smoothing = label_smoothing
        if run_context is not None and run_context.resumed:
            self.plan = Plan(**run_context.resumed["plan"])
        elif auto_plan and labelled_share < _MIN_DENSE_LABEL_FRACTION:
            self.plan = Plan(levels={"frame": {"span": 4, "weight": 0.3}})

    def state_dict(self) -> dict[str, Any]:
        return {"plan": asdict(self.plan), "label_smoothing": self.label_smoothing}

    def levels(self) -> dict[str, dict[str, Any]]:
        return self.levels_from_state(self.state_dict())

    @classmethod
    def levels_from_state(cls, state: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        frame_metrics = {
            "error": MulticlassHammingDistance(_CLASS_COUNT, average="micro"),
            "accuracy": MulticlassAccuracy(_CLASS_COUNT, average="micro"),
        }
        frame_loss = partial(F.cross_entropy, label_smoothing=state["label_smoothing"])
        levels: dict[str, dict[str, Any]] = {
            "frame": {"loss": frame_loss, "metrics": frame_metrics},
            "clip": {
                "loss": F.mse_loss,
                "readout": partial(torch.softmax, dim=-1),
                "aggregate": "sum",
                "metrics": {"mae": MeanAbsoluteError()},
            },
        }
        return Plan(**state["plan"]).merge_levels(levels)
