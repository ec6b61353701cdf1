"""Data sets of clips and the loader that batches them. This package imports neither Lightning nor Hydra.

A `Source` lists and reads clips, and an `Encoder` converts their frames to the model's input. `SourceData`
combines them with `label_reading`, `validation`, `splits`, `tasks` and `plan`. Its subclasses in `table`,
`arrays`, `media` and `custom` are imported separately, so that a run loads only the libraries that it needs.
"""

from hierloss.data.augment import Noise
from hierloss.data.base import ClipData, ClipSet, FrameShape
from hierloss.data.encoders import Encoder, StatelessEncoder
from hierloss.data.loader import ClipLoader
from hierloss.data.mixing import label_kinds
from hierloss.data.source import Source

__all__ = [
    "ClipData",
    "ClipLoader",
    "ClipSet",
    "Encoder",
    "FrameShape",
    "Noise",
    "Source",
    "StatelessEncoder",
    "label_kinds",
]
