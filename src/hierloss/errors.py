"""Exception types of hierloss. The command line prints these without a traceback."""


class HierLossError(Exception):
    """Base class of all hierloss exceptions."""


class InputError(HierLossError, ValueError):
    """An argument, batch, file or config is invalid. The message states the constraint and the value."""


class OtherRankError(InputError):
    """Another rank raised an exception, so this rank cannot continue."""


class NonFiniteError(HierLossError, FloatingPointError, RuntimeError):
    """A loss, gradient or weight is NaN or infinite. The message names the level or the tensor."""
