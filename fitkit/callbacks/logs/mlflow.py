"""Logging a fit to MLflow, by MLflow's own conventions."""

import math
import os
import re

from fitkit.base.extras import import_optional
from fitkit.callbacks.logs.mlflow_outbox import Destination, Outbox, OutboxState
from fitkit.callbacks.logs.tracker import Point, Tracker, safe_name
from fitkit.records.events import Run

_OBJECT_STORE = re.compile(r"(gs|gcs|s3a?|r2|b2|az|abfss?|wasbs?|hdfs|s?ftp|dbfs):/", re.IGNORECASE)
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_WAIT_WHEN_KILLED_SECONDS = 2.0


class _Default(str):
    """A default that can be told from the same string passed by the user."""


_DEFAULT_EXPERIMENT = _Default("fitkit")


class MLflow(Tracker):
    """Log the scores, the settings and the status to an MLflow run. Needs the `mlflow` extra.

    A trainer's later fits and evaluations, and a resumed fit, go on in the same run; `run_id` names it. If MLflow
    has an active run and neither `experiment` nor `run_name` is given, that run is used and is left open.

    Requests are made in a background thread. A store that is down, slow or deleted gives one `FitWarning`, and
    training and saving go on. What was missed is kept, in checkpoints too, and is sent when the store is back.

    Args:
        tracking_uri: A tracking server or a database, such as "sqlite:///mlflow.db". The default is MLflow's own.
        experiment: The experiment's name, which is created if it is missing. If it is not given, MLflow's active
            experiment is used, and "fitkit" if there is none.
        run_name: The name of a new run. The default is the trainer's label, or else a name that MLflow makes up.
        log_every: Log the loss and the learning rate of every step whose number is a multiple of this.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        experiment: str = _DEFAULT_EXPERIMENT,
        run_name: str | None = None,
        log_every: int = 1,
    ) -> None:
        super().__init__(log_every)
        if tracking_uri is not None and _OBJECT_STORE.match(str(tracking_uri)):
            raise ValueError(
                f"tracking_uri is {tracking_uri!r}, where MLflow can keep artifacts but not runs. Give a tracking "
                'server, such as "http://localhost:5000", or a database, such as "sqlite:///mlflow.db".'
            )
        self.tracking_uri = tracking_uri
        self.experiment = experiment
        self.run_name = run_name
        self._mlflow = import_optional("mlflow", "mlflow")
        self._outbox: Outbox | None = None
        self._earlier_outboxes: list[Outbox] = []
        self._chosen_run_id: str | None = None
        self._resuming: Run | None = None
        self._has_trained = False
        self._active_at_begin: str | None = None
        self._last_fit_status: str | None = None

    @property
    def run_id(self) -> str | None:
        """The id of the MLflow run. It is None until the store has created the run."""
        return self._chosen_run_id if self._outbox is None else self._outbox.run_id

    @run_id.setter
    def run_id(self, run_id: str | None) -> None:
        if run_id != self.run_id:
            self._leave_run()
            self._chosen_run_id = run_id

    @property
    def _sets_status(self) -> bool:
        """The status of an active run is left to whoever started it."""
        return self._active_at_begin is None or self._active_at_begin != self.run_id

    def _begin(self, run: Run) -> None:
        is_new_trainer = run.step == 0 and self._has_trained
        self._has_trained = run.kind == "fit" or run.step > 0
        if is_new_trainer or run.resumed:
            self._leave_run()
        # Only `set_state` can name the run of a resumed fit, and it is not called if this callback is new to the fit.
        self._resuming = run if run.resumed else None
        if not run.resumed:
            self._wait_until_begun(self._open(run))

    def get_state(self) -> OutboxState | None:
        outbox = self._current_outbox()
        return None if outbox is None else outbox.get_state()

    def set_state(self, state: OutboxState | str | None) -> None:
        if (run := self._resuming) is not None:
            if state is not None:
                self._outbox = Outbox.from_state(self._destination(run), state)
            self._wait_until_begun(self._open(run))

    def _log(self, run: Run, points: list[Point]) -> None:
        outbox = self._current_outbox() or self._open(run)
        if points:
            outbox.add_points(points, is_evaluation=run.kind == "evaluation")
        self._warn_of_problems(outbox)

    def _end(self, run: Run, error: BaseException | None) -> None:
        if self._resuming is not None and error is not None:
            self._resuming = None  # The fit failed before it was restored, so its run is unknown.
            return
        outbox = self._current_outbox() or self._open(run)
        is_killed = error is not None and not isinstance(error, Exception)  # Ctrl-C, SIGTERM or `sys.exit`.
        if error is not None:
            status = "KILLED" if is_killed else "FAILED"
        elif run.kind == "fit":
            status = "FINISHED"
        else:
            status = self._last_fit_status or "FINISHED"
        if run.kind == "fit":
            self._last_fit_status = status
        if self._sets_status:
            outbox.set_status(status)
        outbox.sender.flush(timeout=_WAIT_WHEN_KILLED_SECONDS if is_killed else math.inf)
        if not is_killed and not outbox.has_unsent():
            for earlier in self._earlier_outboxes:
                earlier.sender.flush()
        self._warn_of_problems(outbox)

    def _flush(self) -> None:
        if self._outbox is not None:
            self._outbox.sender.flush()
            self._warn_of_problems(self._outbox)

    def _current_outbox(self) -> Outbox | None:
        return self._outbox if self._resuming is None else self._open(self._resuming)

    def _open(self, run: Run) -> Outbox:
        """Choose the MLflow run, and queue what a fit or an evaluation begins with."""
        self._resuming = None
        destination = self._destination(run)
        active_run_id = self._active_run_id() if self._is_global_store(destination.uri) else None
        if self._outbox is not None and self._outbox.store.uri != destination.uri:
            self._leave_run()
        if active_run_id and isinstance(self.experiment, _Default) and self.run_name is None:
            self.run_id = active_run_id
        self._active_at_begin = active_run_id

        is_new = self._outbox is None
        outbox = self._outbox or Outbox(destination, self._chosen_run_id)
        self._outbox = outbox
        outbox.sender.forget_problem()
        outbox.store.rejection = None
        if run.kind == "fit" and self._sets_status:
            outbox.set_status("RUNNING")
        if run.kind == "fit" or is_new:
            settings = {**run.settings, "model": run.model}
            outbox.add_settings(run.first_step, {safe_name(name): str(value) for name, value in settings.items()})

        self._earlier_outboxes = [earlier for earlier in self._earlier_outboxes if earlier.has_unsent()]
        for earlier in self._earlier_outboxes:
            earlier.sender.notify()
        return outbox

    def _leave_run(self) -> None:
        if self._outbox is not None:
            self._earlier_outboxes.append(self._outbox)
        self._outbox = None
        self._chosen_run_id = None
        self._last_fit_status = None

    def _destination(self, run: Run) -> Destination:
        uri = str(self.tracking_uri or self._mlflow.get_tracking_uri())
        name = str(self.experiment)
        experiment_id = None
        if isinstance(self.experiment, _Default):
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or name
            if self._is_global_store(uri):  # `mlflow.set_experiment` sets this id, which means nothing elsewhere.
                experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
        return Destination(uri, name, experiment_id, self.run_name or run.label)

    def _is_global_store(self, uri: str) -> bool:
        return uri.rstrip("/") == str(self._mlflow.get_tracking_uri()).rstrip("/")

    def _active_run_id(self) -> str | None:
        active = self._mlflow.active_run()
        return active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID") or None

    def _wait_until_begun(self, outbox: Outbox) -> None:
        """Give a healthy store the time to create the run, so that later hooks can read `run_id`."""
        outbox.sender.flush(until=outbox.has_begun)
        self._warn_of_problems(outbox)

    def _warn_of_problems(self, outbox: Outbox) -> None:
        if self._has_warned:
            return
        if problem := outbox.sender.problem:
            message = (
                f"MLflow cannot log to {outbox.store.uri}: {problem.rstrip('.')}. Training and saving go on. The "
                "points are kept, in checkpoints too, and are sent later. If this process ends first, run it again "
                'with if_exists="resume" to send them.'
            )
        elif outbox.store.rejection:
            message = f"MLflow at {outbox.store.uri} refused {outbox.store.rejection}. Everything else is logged."
        else:
            return
        self._warn_once(_CREDENTIALS.sub("", message))
