# @package _global_
defaults:
  - override /data: sums
  - override /model: net

loader: {batch_size: 5}
optimizer: {lr: 0.05}
levels:
  frame:
    loss: mse_loss
    metrics:
      mae: {_target_: torchmetrics.MeanAbsoluteError}
  clip: {loss: torch.nn.functional.l1_loss, aggregate: sum}
