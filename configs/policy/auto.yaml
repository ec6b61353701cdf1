# @package _global_
# joint if the data's labels train best in one step per batch, and otherwise recompute.
policy: auto
