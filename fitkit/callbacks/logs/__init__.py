"""The callbacks that write a run's logs, or send its scores to a tracker.

- `run_log`: the logs in a run's directory. `event_source` makes its JSON events, and `application_log` is its text log.
- `tensorboard` and `mlflow`: the trackers. `tracker` has what they share.
- `mlflow_outbox`: what MLflow has yet to receive. `sender` delivers it in a thread, by the requests in `mlflow_store`.
"""
