# @package _global_
# A user-defined hierloss.data.Source. See docs/sources.md.
defaults:
  - /data/shared/labels@data

data:
  _target_: hierloss.data.custom.CustomData
  source: ??? # such as {_target_:my_module.JsonSource,path:clips}
