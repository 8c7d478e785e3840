"""The callbacks that write a run's logs, or send its scores to a tracker."""
