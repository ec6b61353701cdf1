# A direction with the same projection on each gradient.
_target_: torchjd.aggregation.IMTLG
