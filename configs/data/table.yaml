# @package _global_
# CSV, TSV, Excel or Parquet with a row for each frame. See docs/tables.md.
defaults:
  - /data/shared/labels@data
  - override /model: tabular
  - override /optimizer: tabular
  - override /scheduler: cosine
  - override /augment: none # noise would corrupt the date features

data:
  _target_: hierloss.data.table.TableData
  path: ??? # a file, a directory, a glob pattern, or a list
  dir: null # the base directory of relative paths
  clip: null # the column(s) that identify a clip; `file` is each row's file name
  period: null # such as 1d: a clip for each day of the timestamps in `clip`
  clip_length: null # divide clips into segments of this many frames
  time: null # the column that orders a clip's rows
  frequency: null # its step, such as 1 or 1h; missing rows then become holes
  duplicates: error # or first, mean or keep, for rows at the same time

  features: null # by default, every column but keys, labels and `exclude`
  exclude: []
  categorical: [] # numeric columns to encode as categories
  cyclic: null # periods, such as {hour:24}
  max_categories: 300
  limit_inputs: true # clip inputs to an extended training range
  calendar: true # cycles, a weekend flag and a trend from the rows' dates
  context: true # each feature's means over the clip and over nearby frames

  header: true # without one, columns are named 1, 2, ...
  separator: null
  decimal: null # point or comma
  encoding: null
  day_first: null # whether 01/02/2024 is the 1st of February
  numeric_dates: null # columns of serial dates (45292) or YYYYMMDD integers; null detects them
