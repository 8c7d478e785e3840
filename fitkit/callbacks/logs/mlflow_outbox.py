"""What one MLflow run has yet to receive, and the order in which it is sent."""

import threading
import time
import uuid
from array import array
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypedDict
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

import numpy as np

from fitkit.callbacks.logs.mlflow_store import MAX_POINTS_PER_REQUEST, RunNotFound, Store
from fitkit.callbacks.logs.sender import BackgroundSender
from fitkit.callbacks.logs.tracker import Point

_STALL_SECONDS = 10.0
_LOCAL_STALL_SECONDS = 60.0  # Setting up a new SQLite file takes many seconds on a busy machine.
_COLUMNS = 3  # A point is its step, its value and its time in milliseconds. float64 holds each exactly.


class Destination(NamedTuple):
    """Where a new run is created. `experiment_id` takes precedence over the name `experiment`."""

    uri: str
    experiment: str
    experiment_id: str | None
    run_name: str | None


class OutboxState(TypedDict):
    """An outbox as a checkpoint holds it."""

    run_id: str | None
    own_id: str
    settings: list[tuple[int, dict[str, str]]]
    tags: dict[str, str]
    points: dict[str, np.ndarray]


class Outbox:
    """Collect what is meant for one run, and deliver it in the background. No method waits for the store.

    An item leaves the outbox only after the store has taken it, so `get_state` covers requests in flight too.
    """

    def __init__(self, destination: Destination, run_id: str | None = None) -> None:
        self.run_id = run_id
        self.store = Store(destination.uri)
        is_local = urlsplit(destination.uri).scheme in ("", "file", "sqlite") and destination.uri != "databricks"
        stall_seconds = _LOCAL_STALL_SECONDS if is_local else _STALL_SECONDS
        self.sender = BackgroundSender(self._send_next, self.has_unsent, stall_seconds)
        self._destination = destination
        self._own_id = uuid.uuid4().hex  # The run is tagged with it, so it can be found if its id never reached us.
        self._may_exist = False

        self._lock = threading.Lock()
        self._settings: list[tuple[int, dict[str, str]]] = []
        self._last_settings: list[tuple[int, dict[str, str]]] = []
        self._tags: dict[str, str] = {}
        self._points: dict[str, array[float]] = {}
        self._status: tuple[str, int] | None = None

        self._is_resumed = False
        self._predecessor: BackgroundSender | None = None
        self._logged_before: dict[str, np.ndarray] = {}
        self._evaluation_keys: set[str] = set()
        _outboxes[self._own_id] = self

    @classmethod
    def from_state(cls, destination: Destination, state: OutboxState | str) -> "Outbox":
        """Take up the run of a checkpoint. The checkpoints of fitkit 0.1 hold only the run's id."""
        if isinstance(state, str):
            state = OutboxState(run_id=state, own_id=state, settings=[], tags={}, points={})
        outbox = cls(destination, state["run_id"])
        outbox._own_id = state["own_id"]
        outbox._settings = list(state["settings"])
        outbox._tags = dict(state["tags"])
        outbox._points = {key: array("d", rows.tobytes()) for key, rows in state["points"].items()}
        outbox._is_resumed = True
        outbox._may_exist = True
        # The interrupted fit may still be retrying in this process. It would repeat steps and set a stale status.
        if (predecessor := _outboxes.get(outbox._own_id)) is not None:
            predecessor.sender.cancel()
            outbox._predecessor = predecessor.sender
        _outboxes[outbox._own_id] = outbox
        return outbox

    def get_state(self) -> OutboxState:
        with self._lock:
            return OutboxState(
                run_id=self.run_id,
                own_id=self._own_id,
                settings=list(self._settings),
                tags=dict(self._tags),
                points={key: _as_rows(numbers) for key, numbers in self._points.items()},
            )

    def add_settings(self, first_step: int, settings: Mapping[str, str]) -> None:
        with self._lock:
            self._last_settings = [(first_step, dict(settings))]
            self._settings += self._last_settings
        self.sender.notify()

    def add_points(self, points: Iterable[Point], *, is_evaluation: bool) -> None:
        now = _now_ms()
        with self._lock:
            for key, value, step in points:
                if isinstance(value, str):
                    self._tags[key] = value
                else:
                    self._points.setdefault(key, array("d")).extend((step, value, now))
                if is_evaluation:
                    self._evaluation_keys.add(key)
        self.sender.notify()

    def set_status(self, status: str) -> None:
        """Replace any status that is still unsent."""
        with self._lock:
            self._status = (status, _now_ms())
        self.sender.notify()

    def has_unsent(self) -> bool:
        return self._has_content() or self._status is not None

    def has_begun(self) -> bool:
        """Return whether the run exists, with its settings and its status."""
        return self.run_id is not None and not self._settings and self._status is None

    # The methods below run in the sender's thread. They never hold the lock during a request.

    def _send_next(self) -> bool:
        if self._predecessor is not None:
            self._predecessor.join()
            self._predecessor = None
        self.store.require_reachable()
        if self.run_id is None:
            self.run_id = self._find_or_create_run()
            return True
        try:
            return self._send_to(self.run_id)
        except RunNotFound:
            with self._lock:
                self.run_id = None
                self._settings = self._settings or list(self._last_settings)
                self._logged_before.clear()
            raise

    def _find_or_create_run(self) -> str:
        experiment_id = self.store.experiment_id(self._destination.experiment, self._destination.experiment_id)
        if self._may_exist and (found := self.store.find_run(experiment_id, self._own_id)):
            return found
        self._may_exist = True
        return self.store.create_run(experiment_id, self._own_id, self._destination.run_name)

    def _send_to(self, run_id: str) -> bool:
        """Send the most pressing thing, and return whether more is due at once."""
        status = self._status
        # FINISHED and FAILED go last, so that a run which shows them is complete. KILLED cannot wait for that.
        if status is not None and (status[0] in ("RUNNING", "KILLED") or not self._has_content()):
            self.store.set_status(run_id, *status)
            with self._lock:
                if self._status is status:
                    self._status = None
        elif self._settings:
            self.store.log_settings(run_id, *self._settings[0])
            with self._lock:
                del self._settings[0]
        elif self._tags:
            self._send_tag(run_id)
        else:
            return self._send_points(run_id) or self._status is not None
        return True

    def _has_content(self) -> bool:
        return bool(self._settings or self._tags or self._points)

    def _send_tag(self, run_id: str) -> None:
        with self._lock:
            key, value = next(iter(self._tags.items()))
        self.store.log_tag(run_id, key, value)
        with self._lock:
            if self._tags[key] == value:
                del self._tags[key]

    def _send_points(self, run_id: str) -> bool:
        """Send one batch, and return whether more is due at once."""
        batch: dict[str, np.ndarray] = {}
        room = MAX_POINTS_PER_REQUEST
        with self._lock:
            # Short series go first, so that a backlog of steps does not hold up the epochs' scores.
            for key in sorted(self._points, key=lambda key: len(self._points[key])):
                if room:
                    batch[key] = _as_rows(self._points[key][: room * _COLUMNS])
                    room -= len(batch[key])
        if self._is_resumed and (unread := [key for key in batch if key not in self._logged_before]):
            self._logged_before[unread[0]] = self.store.history(run_id, unread[0])
            return True
        self.store.log_points(run_id, {key: self._without_repeats(key, rows) for key, rows in batch.items()})
        with self._lock:
            for key, rows in batch.items():
                del self._points[key][: rows.size]
                if not self._points[key]:
                    del self._points[key]
        return room == 0

    def _without_repeats(self, key: str, rows: np.ndarray) -> np.ndarray:
        """Leave out the steps that were logged before a resume, because MLflow cannot delete or replace a point."""
        if (logged := self._logged_before.get(key)) is None:
            return rows
        is_repeat = np.isin(rows[:, 0], logged[:, 0])
        if key in self._evaluation_keys:  # Another evaluation at the same step may have used other data.
            is_repeat &= np.isin(rows[:, 1], logged[:, 1])
        return rows[~is_repeat]


_outboxes: WeakValueDictionary[str, Outbox] = WeakValueDictionary()


def _as_rows(numbers: "array[float]") -> np.ndarray:
    return np.array(numbers, np.float64).reshape(-1, _COLUMNS)


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
