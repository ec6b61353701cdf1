"""The planning stage, which turns the masks and labels of a batch into an immutable `StepPlan`.

`labels` finds the labelled rows, using `loss_inspection` to learn how a loss interprets its target.
`schedule` derives the optimizer steps from the levels' frame groups. A `policy` chooses the model calls of
each step from those that a `grouping` offers, and `terms` locates each level's rows in their outputs.
`planner` combines these and caches the result.
"""
