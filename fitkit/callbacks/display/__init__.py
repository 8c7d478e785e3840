"""The callbacks that show a run's progress."""
