"""The update stage, which applies the gradient of one step to the weights.

`distributed` sums the gradient over ranks. `updater` then adds it to the `accumulator`, or it applies
`combine`, checks that the result is `finite`, clips it and steps one of the `optimizers`. `report` collects
the losses.
"""
