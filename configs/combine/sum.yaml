# @package _global_
# The weighted sum of the losses, in one backward pass. The other options need the `torchjd` extra.
combine: null
