"""The gradient stage, which computes the gradient of one step of the plan. It never updates the weights.

`computer` runs the step's calls on a `backend`, which is `eager` unless the model is compiled. `model_runner`
calls the model, `losses` compares its outputs with the targets, and `objective` weights the losses. A step
with several calls has an `activation_store`, which keeps or replays each call within the `memory` budget.
"""
