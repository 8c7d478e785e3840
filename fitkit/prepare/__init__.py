"""Preparing raw data for a module, by what was learned from the training rows. `fk.compile(prepare=...)` uses it.

- `base`: what every preparation offers, and its stored form.
- `standardize`: `fk.Standardize`, for arrays. `moments` finds their means and deviations, and `rescaling` applies them.
- `output_scaling`: which losses learn a scaled target, and the way from the module's outputs to the target's units.
"""
