defaults:
  - _self_
  - policy: auto
  - strategy: auto
  - optimizer: adamw
  - scheduler: none
  - combine: sum
  - augment: auto
  - trainer: default
  - logger: csv
  - callbacks: default
  - model: mlp
  - data: digits
  - experiment: null
  - search: null
  - override hydra/job_logging: none

resume: null # a run directory to continue in
seed: 0

loader:
  batch_size: null # clips per batch over all ranks; null uses the data's default
  workers: 0
  mix: null # the proportions of each training batch, such as {strong:1,weak:2}; null uses the data's default

# Overrides of the data's levels, where null keeps the data's value. Others: +levels.day.weight=0.5
levels:
  frame: {weight: null, span: null}
  clip: {weight: null, span: null, aggregate: null}

consistency: 0 # the weight of the mean-teacher consistency loss, such as 1
use_teacher: false # validate, save as best and predict with the teacher
ema: null # the teacher's decay; null derives it from the run's length, if a teacher is needed
compare_gradients_every: null # batches between logs of the levels' gradient norms and cosines

max_grad_norm: null
accumulate: 1 # batches per step, under policy=joint
compile: false
memory_budget: null # bytes; null is a sixteenth of the device's memory
temporal: null # null reads the model's `temporal` attribute
stride: null # the frames for each output of a temporal model; null reads its class's `stride`
temporal_span: 8 # with a temporal model, the span of per-frame levels without an explicit span

monitor: null # the validation metric that selects best.ckpt; null uses the data's default
mode: null # min or max
checkpoint: # when last.ckpt is written; with all three null, after each validation
  every_n_epochs: null
  every_n_batches: null
  every_n_seconds: null

split: {val: 0.15, test: 0.15} # only for a plain data set, which has no predefined split
fold: null # run only this fold of a cross-validation
plots: true
baselines: true # also score the tree and uniform-allocation baselines, on tables and arrays
import_paths: [] # more directories for _target_, after the working directory and --config-dir

hydra:
  output_subdir: null # the run writes config.yaml itself, once it knows that the directory is free
  run:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}_sweep
  callbacks:
    sweep:
      _target_: hierloss.cli.sweep.Sweep
  help:
    app_name: hierloss-train
    template: |
      Train one network from labels at several timescales.

        hierloss-train                                   handwritten digits, nothing to download
        hierloss-train policy=snapshot trainer.devices=2
        hierloss-train data=table data.path=hours.csv data.clip=date data.target=count
        hierloss-train -m policy=recompute,joint seed=0,1
        hierloss-train resume=RUN_DIR
        hierloss-train --config-dir my_configs model=mine

      == Groups (group=option) ==

      $APP_CONFIG_GROUPS
      == Settings (key=value, or +key=value for a new one) ==

      $CONFIG
      Hydra's own flags: --hydra-help
