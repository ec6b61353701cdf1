defaults:
  - inference
  - _self_
  - override hydra/job_logging: none

totals: # known totals or means to split over their frames; null follows the run's level
  path: null # a separate table of totals
  column: null
  key: null
  time: null
  span: null
  aggregate: null # sum or mean
  holes: null # `zero` also splits the total of a window that lacks rows
  unmatched: null # error or ignore
  level: null # which level, if the run has several
  method: null # proportional, or additive if the training labels had negative values

interval: null # such as 0.9, for lower_ and upper_ columns
format: csv # or parquet

hydra:
  help:
    app_name: hierloss-predict
    template: |
      Predict with a trained run.

        hierloss-predict run=RUN_DIR data.path=new.csv
        hierloss-predict run=RUN_DIR data.path=new.csv totals.path=days.csv totals.column=count

      == Settings (key=value) ==

      $CONFIG
