"""The data of a trainer: its training set with the place reached in it, and its validation sets."""
