# The default for data=table. Its architecture depends on the data: see docs/tables.md.
_target_: hierloss.models.tabular
hidden: null # null is [64, 64], and [128] for bags
dropout: null # null is none, and 0.3 for bags
activation: null # null is gelu, and relu for bags
members: null # networks in the ensemble; null is five if labels are few, and otherwise one
