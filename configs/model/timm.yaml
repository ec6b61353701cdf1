# @package _global_
# Any image network of timm: pip install timm. See docs/video.md.
model:
  _target_: hierloss.models.Timm
  name: resnet18.a1_in1k
  pretrained: true
  freeze: null # a number of stages, a list of submodule names, or all; null is 2 if pretrained
  freeze_norm: null # whether BatchNorm keeps its statistics; null is true if pretrained
  dropout: 0.0

optimizer: {lr: 0.0002}
