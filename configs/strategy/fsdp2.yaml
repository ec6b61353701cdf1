# One process per device, each with a shard of the model.
_target_: hierloss.lightning.FSDP2Strategy
min_parameters: 1000000 # a block with at least this many parameters is a separate FSDP unit
