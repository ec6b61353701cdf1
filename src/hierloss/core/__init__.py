"""The data types that all other packages use: batches, levels, frame groups and rows of tensors."""
