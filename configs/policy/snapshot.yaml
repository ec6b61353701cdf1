# @package _global_
# A coarse step uses the outputs that its frames had while streaming.
policy: snapshot
