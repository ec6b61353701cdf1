# The default for data=audio. It gives one output for four frames.
_target_: hierloss.models.CRNN
channels: 16
hidden: 48
dropout: 0.2
