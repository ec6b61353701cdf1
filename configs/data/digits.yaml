# @package _global_
# scikit-learn's handwritten digits, in clips. Each clip is labelled with how often each digit occurs.
defaults:
  - override /optimizer: digits

data:
  _target_: hierloss.data.digits.Digits
  labelled_share: 0.03 # of the training images
  clips: 1024
  min_length: 4
  max_length: 12
  label_smoothing: 0.1 # of the frame loss
  auto_plan: true # sparse frame labels get a step every four frames; false gives every frame a step
