# The mean of the gradients, each projected onto the dual cone of all, so that no level's loss increases.
_target_: torchjd.aggregation.UPGrad
projector:
  _target_: torchjd.linalg.QuadprogProjector
  norm_eps: 1.0e-30 # TorchJD skips the projection when the squared norms sum to less than this.
