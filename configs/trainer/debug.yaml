# One short epoch, to see that a config runs.
defaults: [default, _self_]

max_epochs: 1
limit_train_batches: 3
log_every_n_steps: 1
