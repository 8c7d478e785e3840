"""Preparing raw data for a module, by what was learned from the training rows. `fk.compile(prepare=...)` uses it.

- `base`: what every preparation offers, and its stored form.
"""
