defaults:
  - inference
  - _self_
  - override hydra/job_logging: none

data:
  target: null # the frame label columns; null is the run's
  events: null # a table of filename, onset, offset and event_label
  coarse: null # data.coarse.NAME.path, and any of column, key, time, holes, unmatched and from_frames

hydra:
  help:
    app_name: hierloss-evaluate
    template: |
      Score a trained run on labelled files, and write metrics.json.

        hierloss-evaluate run=RUN_DIR data.path=test.csv data.coarse.clip.path=test_days.csv
        hierloss-evaluate run=RUN_DIR data.path=test data.events=test.tsv output=DIRECTORY

      == Settings (key=value) ==

      $CONFIG
