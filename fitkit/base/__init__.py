"""Small tools with no JAX: argument checks, text, JSON, files and the names of a run's parts.

- `arguments`: checks of what users pass. `extras` imports optional packages.
- `text`, `jsontext` and `files`: safe plain text, strict JSON and atomic writes.
- `run_files` and `eventlog`: the names in a run's directory, and the line format of its event log.
- `scores`, `tasks` and `trees`: how scores are keyed, what outputs mean, and the names of nested arrays.
- `lists`: whether a user's list holds several arrays, or the rows of one.
- `interrupt`: asking runs to end, from any thread.
"""
