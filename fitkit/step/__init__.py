"""The maths of one step, as pure functions: no thread, clock, file or other process."""
