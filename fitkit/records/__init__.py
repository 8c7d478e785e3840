"""The plain values that fits and evaluations report.

- `events`: what callbacks are told while a run goes on. `eta` and `usage` measure its progress and its speed.
- `results`: what fits and evaluations return. `summary` tabulates their scores.
- `config`: the settings of a compiled model.
"""
