defaults: [default, _self_]

# Monitors the metric that selects best.ckpt.
early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  patience: 10 # validations
