# @package _global_
model:
  _target_: hierloss.models.ClipAttention
  hidden: 64
  layers: 1
  heads: 4
  dropout: 0.0

temporal_span: clip # the model is non-causal, so it needs the full clip in one call
