# The mean of the gradients, after they are orthogonalized and scaled to equal norm.
_target_: torchjd.aggregation.AlignedMTL
