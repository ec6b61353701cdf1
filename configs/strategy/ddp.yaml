# @package _global_
# One process per device, each with a replica of the model.
strategy: ddp
