# AdamW with the learning rate and weight decay for model=tabular.
_target_: torch.optim.AdamW
lr: 0.01
weight_decay: 0.1
fused: true
