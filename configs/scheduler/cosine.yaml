# Decays over the run, whose length is passed as total_batches.
_target_: hierloss.training.schedulers.create_cosine_scheduler
warmup_batches: 0
floor: 0.0 # the final fraction of the learning rate
