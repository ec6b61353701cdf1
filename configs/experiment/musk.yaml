# @package _global_
# MUSK1: molecules as bags of conformations, in five repeats of 10-fold cross-validation.
# See docs/comparison.md.
defaults:
  - override /data: table
  - override /model: mlp
  - override /optimizer: adamw
  - override /scheduler: cosine

data:
  dir: ??? # the directory with clean1.data
  path: clean1.data
  header: false
  clip: 1 # the molecule
  exclude: [2] # the conformation's name
  coarse:
    clip: {column: 169, aggregate: gated_attention}
  split: {method: kfold, folds: 10, repeats: 5, val: 0.05}

model:
  hidden: [512]
  dropout: 0.5
optimizer:
  lr: 0.003
  weight_decay: 6.0
loader:
  batch_size: 16
trainer:
  max_epochs: 30
  check_val_every_n_epoch: 15
  enable_progress_bar: false
checkpoint:
  every_n_epochs: 30
