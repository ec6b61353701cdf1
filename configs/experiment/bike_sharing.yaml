# @package _global_
# Hourly rentals from every day's total and 2% of the hours. See docs/comparison.md.
defaults:
  - override /data: table

data:
  dir: ??? # the directory with hour.csv and day.csv
  path: hour.csv
  clip: dteday
  time: hr
  frequency: 1
  target: cnt
  labelled_share: 0.02
  coarse:
    clip: {path: day.csv, column: cnt, aggregate: sum, holes: zero} # an hour without rentals has no row
  exclude: [instant, casual, registered] # the row's number, and the two parts of cnt
  split: {method: periodic, test: 0.2}
