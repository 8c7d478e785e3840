"""Sending scores to TensorBoard and MLflow."""

import os
import re
import time
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fitkit.arguments import whole_number
from fitkit.callbacks.base import Callback
from fitkit.events import Run, Steps
from fitkit.extras import optional
from fitkit.results import Evaluation, FitResult, Scores
from fitkit.scoring import TRAIN

Point = tuple[str, Any, int]


def _safe(name: str) -> str:
    """A name that is harmless as a file's, which MLflow makes of it, and that stays distinct."""
    kept = re.sub(r"[^A-Za-z0-9_ -]+", "_", name)[:80]
    return kept if kept == name else f"{kept}-{zlib.crc32(name.encode(errors='replace')):08x}"


class _Tracker(Callback):
    """Epoch scores go by their history keys, steps as "step/loss" and "step/lr", and sets as "name/score".

    Every point is placed at the number of steps done.
    """

    _reports = True

    def __init__(self, log_every: int) -> None:
        self.log_every = whole_number("log_every", log_every)

    def _send(self, points: Iterable[Point]) -> None:
        raise NotImplementedError

    def on_steps(self, run: Run, steps: Steps) -> None:
        if run.epochs and steps.split == TRAIN:
            chosen = range(-steps.first % self.log_every, len(steps), self.log_every)
            columns = {"step/loss": steps.loss, "step/lr": steps.lr}
            self._send((k, float(v[i]), steps.first + i) for i in chosen for k, v in columns.items() if v[i] == v[i])

    def on_split_end(self, run: Run, split: str, scores: Scores) -> None:
        if not run.epochs:
            self._send_scores(f"{_safe(split)}/", scores, run.step)
        elif run._is_between_steps:
            self._send_scores("step/val_", scores, run.step)

    def on_epoch_end(self, run: Run, scores: Scores) -> None:
        self._send_scores("", {"epoch": float(run.epoch), **scores}, run.step)

    def _send_scores(self, prefix: str, scores: Mapping[str, Any], step: int) -> None:
        self._send((prefix + _safe(name), value, step) for name, value in scores.items())

    def on_evaluate_begin(self, run: Run) -> None:
        self.on_fit_begin(run)

    def on_evaluate_end(self, run: Run, result: Any) -> None:
        self.on_fit_end(run, result)


class TensorBoard(_Tracker):
    """Write event files to `directory`, by default "tensorboard" in the trainer's. Needs the `tensorboard` extra."""

    def __init__(self, directory: str | os.PathLike[str] | None = None, *, log_every: int = 1) -> None:
        super().__init__(log_every)
        self.directory = None if directory is None else Path(directory).expanduser().resolve()
        self._events = optional("tensorboard.compat.proto.event_pb2", "tensorboard")

    def on_fit_begin(self, run: Run) -> None:
        if self.directory is None and run.directory is None:
            raise ValueError("TensorBoard has nowhere to write. Give it a directory, or give the Trainer one.")
        self._path = self.directory or (run.directory or Path()) / "tensorboard"
        self._path.mkdir(parents=True, exist_ok=True)
        self._file: Any = None
        self._purge_from = run.step + 1 if run.epochs else None

    def _send(self, points: Iterable[Point]) -> None:
        event, now = self._events.Event, time.time()
        if self._file is None:
            records = optional("tensorboard.summary.writer.record_writer", "tensorboard")
            self._file = records.RecordWriter((self._path / f"events.out.tfevents.{time.time_ns()}.fitkit").open("wb"))
            self._file.write(event(wall_time=now, file_version="brain.Event:2").SerializeToString())
            if self._purge_from is not None:  # TensorBoard then drops what a killed run wrote from this step on.
                restart = event(wall_time=now, step=self._purge_from, session_log={"status": "START"})
                self._file.write(restart.SerializeToString())
        for tag, value, step in points:
            content: dict[str, Any] = {"simple_value": value}
            if isinstance(value, str):
                tensor = {"dtype": "DT_STRING", "string_val": [f"    {value}".replace("\n", "\n    ").encode()]}
                content = {"tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
            self._file.write(
                event(wall_time=now, step=step, summary={"value": [{"tag": tag, **content}]}).SerializeToString()
            )
        self._file.flush()

    def on_fit_end(self, run: Run, result: FitResult | Evaluation) -> None:
        if self._file is not None:
            self._file.close()


class MLflow(_Tracker):
    """Log to an MLflow run, at `tracking_uri` or MLflow's own default. Needs the `mlflow` extra.

    A trainer's later fits and evaluations, and a resumed fit, go on in the same run; `run_id` names it.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        experiment: str = "fitkit",
        run_name: str | None = None,
        log_every: int = 1,
    ) -> None:
        super().__init__(log_every)
        self.tracking_uri, self.experiment, self.run_name = tracking_uri, experiment, run_name
        self.run_id: str | None = None
        self._has_trained = False
        self._mlflow = optional("mlflow", "mlflow")

    def on_fit_begin(self, run: Run) -> None:
        self._client = self._mlflow.MlflowClient(self.tracking_uri)
        self._waiting: list[Any] = []
        self._sent_at = time.monotonic()
        self._logged_up_to: dict[str, int] = {}
        is_new_trainer = run.step == 0 and self._has_trained
        self._has_trained = bool(run.epochs or run.step)
        if not run.resumed and (self.run_id is None or is_new_trainer):
            found = self._client.get_experiment_by_name(self.experiment)
            experiment = found.experiment_id if found else self._client.create_experiment(self.experiment)
            self.run_id = self._client.create_run(experiment, run_name=self.run_name or run.label).info.run_id
            self._client.log_param(self.run_id, "model", run.model)

    def get_state(self) -> str | None:
        self._flush()
        return self.run_id

    def set_state(self, state: str) -> None:
        """MLflow cannot delete points. The resumed run would repeat them exactly, so they are not sent again."""
        self.run_id = state
        for key in self._client.get_run(state).data.metrics:
            self._logged_up_to[key] = max(point.step for point in self._client.get_metric_history(state, key))

    def _send(self, points: Iterable[Point]) -> None:
        now = int(time.time() * 1000)
        for key, value, step in points:
            if isinstance(value, str):
                self._client.set_tag(self.run_id, key, value)
            elif step > self._logged_up_to.get(key, -1):
                self._waiting.append(self._mlflow.entities.Metric(key, value, now, step))
        if time.monotonic() - self._sent_at > 5:
            self._flush()

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        for start in range(0, len(waiting), 1000):
            self._client.log_batch(self.run_id, metrics=waiting[start : start + 1000])
        self._sent_at = time.monotonic()

    def on_fit_end(self, run: Run, result: FitResult | Evaluation) -> None:
        if self.run_id is not None:
            self._flush()
            self._client.set_terminated(self.run_id, "FINISHED" if result.error is None else "FAILED")
