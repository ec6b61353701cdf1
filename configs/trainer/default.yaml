# Any other argument of Lightning's Trainer can be added: +trainer.overfit_batches=2
_target_: lightning.pytorch.Trainer
max_epochs: null # null lets the data choose, unless max_steps is set
max_steps: -1 # batches
max_time: null # DD:HH:MM:SS
accelerator: auto # GPUs if there are enough, else the CPU
devices: 1
num_nodes: 1
precision: 32-true # or bf16-mixed, 16-mixed, 64-true
check_val_every_n_epoch: null # null is every epoch, or about ten times in a run of over 30
val_check_interval: null
limit_train_batches: null
log_every_n_steps: 20
enable_progress_bar: true
enable_model_summary: false
deterministic: null
