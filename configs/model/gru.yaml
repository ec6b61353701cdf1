_target_: hierloss.models.GRU
hidden: 64
layers: 1
dropout: 0.0
