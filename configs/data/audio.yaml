# @package _global_
# A directory of audio files in any format. See docs/audio.md.
defaults:
  - /data/shared/labels@data
  - /data/shared/media@data
  - override /model: crnn
  - override /optimizer: audio
  - override /scheduler: cosine
  - override /augment: spectrum

baselines: false # the tree baseline uses single frames, which is uninformative for audio

data:
  _target_: hierloss.data.media.AudioData
  rate: null # sample rate in Hz; null is the most common one, at most 16000
  hop: 0.02 # frame period in seconds
  features: log_mel # or samples
  bands: 48
  clip_seconds: 10 # longer recordings are split into clips
