"""The callbacks that show a run's progress.

- `choose`: picks the display that `progress=` asks for.
- `terminal`: lines on standard output, with the live bar of `bar`.
- `notebook`: one HTML output, updated in place.
- `dashboard`: the sender of events to the full-screen dashboard.
"""
