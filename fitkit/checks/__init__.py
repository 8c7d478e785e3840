"""The questions that are asked of a model's trace before step 1, to find mistakes that would raise no error.

Each file holds one question. `runtime/preflight.py` makes the trace, and asks them.
"""
