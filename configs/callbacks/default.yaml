progress_bar:
  _target_: hierloss.training.progress.ProgressBar
  refresh_rate: 10
