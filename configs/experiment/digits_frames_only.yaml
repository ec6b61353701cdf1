# @package _global_
# The default job without its clip labels, as a baseline.
levels:
  clip: {weight: 0}
