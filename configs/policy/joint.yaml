# @package _global_
# One step per batch, on all levels together.
policy: joint
