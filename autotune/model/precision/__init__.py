"""Conversion of a model to FP16 or BF16, and the range analysis that guides it."""
