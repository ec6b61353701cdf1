# @package _global_
# A directory with one .npz file for each clip. See docs/arrays.md.
defaults:
  - /data/shared/labels@data

data:
  _target_: hierloss.data.arrays.ArrayData
  path: ???
  frames: frames # the key of the model's input, [T, ...]
  standardise: true
  limit_inputs: true # clip inputs to an extended training range
