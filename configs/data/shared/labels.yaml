# The options that all readers of files share.
target: null # the frame labels
target_path: null # a separate table of frame labels
missing: null # values that mean "missing", such as [-200]; [] disables them
task: auto # regression, count, proportion, binary, multiclass or multilabel
classes: null # in order; of two, the second is the positive one
robust: true # Huber's loss for numbers; false is a squared or Poisson loss
auto_plan: true # the number of labels sets the frame span, the weights, the batch size and the epochs
labelled_share: 1.0 # keep only this fraction of the frame labels outside the test clips
seed: ${seed} # the seed of the split and of that sample
level_overrides: ${levels} # only checked against the labels
group: null # a label of each clip, such as its speaker; a split keeps each group together
group_path: null # a separate table with the group column

coarse: # add further levels like this one: +data.coarse.shift={column:total,span:8}
  clip:
    column: null
    path: null # a separate table with the column
    key: null # the column(s) that join it; by default the clip's
    time: null # its column of times, if a clip has several labels
    unmatched: error # or ignore, for its rows that match no clip
    from_frames: false # pool the frame labels, where all of a window's are known
    aggregate: null # null selects it from the task
    span: clip # or a number of frames, or a duration such as 1d
    holes: unknown # or zero, if a total applies although its window has missing rows

split:
  method: random # or shuffle, time, periodic, kfold
  val: null # a fraction of the clips, or a list of their keys; null depends on the number of labels
  test: 0.15
  folds: 5
  repeats: 1
