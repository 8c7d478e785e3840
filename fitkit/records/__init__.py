"""The plain values that fits and evaluations report."""
