# @package _global_
# A coarse step evaluates its frames again, with the current weights.
policy: recompute
