"""Audio and video: recordings in a directory, with labels in tables that name them."""

from hierloss.data.media.audio import AudioData
from hierloss.data.media.augment import Jitter, SpectrumMasks
from hierloss.data.media.mel import LogMel
from hierloss.data.media.video import VideoData

__all__ = ["AudioData", "Jitter", "LogMel", "SpectrumMasks", "VideoData"]
