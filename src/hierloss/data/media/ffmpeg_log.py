"""Capture FFmpeg's log, which reports damage that its decoders do not raise."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from hierloss.data.media.recordings import import_optional


@contextmanager
def capture_ffmpeg_log(min_level: Literal["INFO", "ERROR"]) -> Iterator[list[Any]]:
    """Yield a list that receives this thread's FFmpeg records of `min_level` or above, repeats included."""
    logging = import_optional("av", "av").logging
    previous_level = logging.get_level()
    previous_skip_repeated = logging.get_skip_repeated()
    logging.set_level(getattr(logging, min_level))
    logging.set_skip_repeated(False)
    try:
        with logging.Capture() as records:
            yield records
    finally:
        logging.set_level(previous_level)
        logging.set_skip_repeated(previous_skip_repeated)
