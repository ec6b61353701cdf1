"""The validation stage, which rejects an unsupported model or batch before any weight changes.

`model` validates the model at construction. `batch` validates each batch, and runs a `probe` of the model on
the first one.
"""
