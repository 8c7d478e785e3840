"""The callback protocol and the built-in callbacks. They use only what a user's own callback could.

- `base`: the hooks that a callback can have.
- `early_stopping` and `plateau`: acting on a score, which `monitor` follows for them.
- `checkpoint`, `recalibration`, `rollback` and `time_limit`: one callback each.
- `recorder`: the callback that fills the history.
- `display` shows a run's progress, and `logs` writes it to files and trackers.
"""
