"""Data sets, their checks, class labels and the cutting of batches."""
