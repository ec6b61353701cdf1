"""Atomic file writes, signal handling and import tuning. This package does not import torch."""
