# The minimum-norm point in the convex hull of the gradients.
_target_: torchjd.aggregation.MGDA
