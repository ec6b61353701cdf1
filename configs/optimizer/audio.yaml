# AdamW with the learning rate and weight decay for model=crnn.
_target_: torch.optim.AdamW
lr: 0.0025
weight_decay: 0.05
fused: true
