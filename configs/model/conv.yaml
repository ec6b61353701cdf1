_target_: hierloss.models.ConvNet
channels: [16, 32]
hidden: 64
dropout: 0.0
