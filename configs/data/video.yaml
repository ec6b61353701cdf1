# @package _global_
# A directory of video files, image stacks or image directories. See docs/video.md.
defaults:
  - /data/shared/labels@data
  - /data/shared/media@data
  - override /model: image
  - override /scheduler: cosine
  - override /augment: jitter

data:
  _target_: hierloss.data.media.VideoData
  fps: null # the frames per second to keep, and the rate of frames without timestamps
  size: null # [height,width] or the longer side; null is the most common size, reduced to fit in 224
  clip_length: 16 # longer recordings are split into clips of this many frames
  frame_numbers: null # index or filename, for the images in a directory; null is index unless that is ambiguous
  value_range: null # the [low,high] that maps to 0 and 1 in frames of more than 8 bits; null is their full range
