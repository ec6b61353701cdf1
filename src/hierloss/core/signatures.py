"""Signatures of user-supplied callables."""

import inspect
import sys
from collections.abc import Callable


def get_signature(function: Callable[..., object]) -> inspect.Signature:
    """Return the signature of `function` without evaluating annotations, which may name undefined types."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.STRING)
    return inspect.signature(function)
