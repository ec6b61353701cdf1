"""Prediction, evaluation and plots for a trained model.

`inference` has the loop that runs the model. `predictions` converts its outputs to tables, with the help of
`totals`, `intervals` and `events`. `evaluation` scores them against labels, `constant_baseline` and
`tree_baseline` score simpler methods, and `plots` draws a run.
"""
