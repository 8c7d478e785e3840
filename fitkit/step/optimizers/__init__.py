"""Optimizers: the built-in ones, and all that it takes to run any of Optax's as a plain loop would."""
