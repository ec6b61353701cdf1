# Needs the tensorboard package.
tensorboard:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  name: logs
