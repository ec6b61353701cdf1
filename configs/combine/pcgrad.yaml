# Each gradient is projected onto the normal plane of every gradient that it conflicts with.
_target_: torchjd.aggregation.PCGrad
