"""Deferred handling of SIGTERM and SIGINT, so that training can stop between batches."""

import signal
import threading
import time
from types import FrameType
from typing import Any

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_DEBOUNCE_SECONDS = 1.0  # A launcher may forward a SIGINT that the process group has already received.


class StopRequest:
    """Signal handler that only records the signal, because a collective inside a handler can deadlock.

    A second SIGINT raises `KeyboardInterrupt`.

    Attributes:
        signal_number: The number of the first signal received, or 0.
    """

    def __init__(self) -> None:
        self.signal_number = 0
        self._signal_time = 0.0
        self._previous_handlers: dict[signal.Signals, Any] = {}

    def install_handlers(self) -> None:
        """Reset `signal` and, on the main thread, install the handlers."""
        self.signal_number = 0
        if threading.current_thread() is threading.main_thread():
            for number in _STOP_SIGNALS:
                self._previous_handlers[number] = signal.signal(number, self._handle_signal)

    def close(self) -> None:
        """Restore the previous handlers."""
        while self._previous_handlers:
            number, handler = self._previous_handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if not self.signal_number:
            self.signal_number = number
            self._signal_time = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._signal_time > _DEBOUNCE_SECONDS:
            raise KeyboardInterrupt
