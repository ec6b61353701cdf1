# @package _global_
# Gesture phases from 1% of the frames and each window's class proportions.
# See docs/comparison.md.
defaults:
  - override /data: table
  - override /model: gru
  - override /optimizer: adamw
  - override /scheduler: cosine

data:
  dir: ??? # the directory with a1_va3.csv and the other six recordings
  path: "*_va3.csv"
  clip: file
  clip_length: 128
  target: Phase
  labelled_share: 0.01
  coarse:
    window: {from_frames: true, aggregate: mean, span: 64}
  split: {val: [a2_va3], test: [a3_va3, c3_va3]}

levels:
  frame: {span: 32}
  window: {weight: 1.0}
optimizer:
  lr: 0.003
loader:
  batch_size: 8
trainer:
  max_epochs: 30
