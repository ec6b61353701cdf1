"""Encoding of integer constants in floating buffers, with one hexadecimal digit per entry.

A moving average of a model's buffers computes ``d * x + (1 - d) * x`` in floating point and truncates the
result, which can change an index from 7 to 6. Rounding recovers a digit exactly, even from bfloat16. The
``state_dict`` contains the decoded integers.
"""

from typing import Any

import torch
from torch import Tensor, nn


def encode_integers(integers: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the hexadecimal digits of ``integers``, after a cast to ``dtype``, as a float tensor."""
    if integers.is_floating_point():  # An average of state dicts has floating values.
        integers = integers.round()
    octets = integers.to(dtype).contiguous().unsqueeze(-1).view(torch.uint8)
    return torch.stack([octets // 16, octets % 16]).float()


def decode_integers(digits: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the integers of type ``dtype`` that ``digits`` encodes."""
    if not digits.is_floating_point():  # `functional_call` substituted a value from a state dict.
        return digits
    high_digits, low_digits = digits.round().to(torch.uint8)
    return low_digits.add(high_digits, alpha=16).contiguous().view(dtype).squeeze(-1)


def decode_state_dict(derived: nn.Module, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    """Decode the integer sources of ``derived`` in ``state_dict``. This is a ``state_dict`` post-hook."""
    for name, dtype in vars(derived)["_integer_dtypes"].items():
        state_dict[prefix + name] = decode_integers(state_dict[prefix + name], dtype)


def encode_state_dict(derived: nn.Module, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    """Encode the integer sources of ``derived`` in ``state_dict``. This is a ``load_state_dict`` pre-hook."""
    for name, dtype in vars(derived)["_integer_dtypes"].items():
        if prefix + name in state_dict:
            state_dict[prefix + name] = encode_integers(state_dict[prefix + name], dtype)
