"""The training loop, and what it needs to stop, save and resume."""
