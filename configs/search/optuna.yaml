# @package _global_
# Needs the `optuna` extra: hierloss-train search=optuna
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    direction: minimize
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0
    params:
      optimizer.lr: tag(log, interval(0.0001, 0.01))
      optimizer.weight_decay: tag(log, interval(0.0001, 0.1))
