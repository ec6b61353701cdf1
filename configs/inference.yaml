# The options that predict.yaml and evaluate.yaml share.
run: ??? # a run directory
checkpoint: best # or last

data:
  path: null # the new file or files. For a user-defined data set, data.NAME= replaces any of its arguments
  target_path: null # a separate table of frame labels
  # Parsing options, where they differ from the run's:
  header: null
  separator: null
  decimal: null
  encoding: null
  day_first: null
  missing: null
  duplicates: null
  new_categories: null # `ignore` allows a column in which no category is known
  frame_numbers: null # index or filename, for directories of images
  value_range: null # [low,high], for frames of more than 8 bits

output: null # a directory; by default a new one in the run directory
batch_size: 64
device: cpu

hydra:
  output_subdir: null
  run:
    dir: .
