_target_: hierloss.models.MLP
hidden: [128, 128]
dropout: 0.0
activation: relu
