_target_: torch.optim.lr_scheduler.StepLR
step_size: 500 # batches
gamma: 0.5
