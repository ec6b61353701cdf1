# @package _global_
# The same as ddp: the command line always spawns its ranks.
strategy: ddp_spawn
