"""The requests that fitkit makes of an MLflow tracking store. Any of them may block for minutes."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain, count
from typing import TYPE_CHECKING, Literal

import numpy as np

from fitkit.base.extras import import_optional

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param, RunTag

# The limits of the oldest MLflow that we support.
MAX_POINTS_PER_REQUEST = 1000
_MAX_PARAMETERS_PER_REQUEST = 100
_MAX_PARAMETER_BYTES = 6000
_MAX_TAG_BYTES = 5000

_ID_TAG = "fitkit.id"
_PROBE_SECONDS = 5.0


class StoreUnavailable(Exception):
    """The store takes nothing now, but it may later."""


class RunNotFound(Exception):
    """The store has no such run, not even among the deleted ones that can be restored."""


class Store:
    """A tracking store. `rejection` names the last key that it has refused for good, with the reason."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.rejection: str | None = None
        self._mlflow = import_optional("mlflow", "mlflow")

    @cached_property
    def _client(self) -> "MlflowClient":
        return self._mlflow.MlflowClient(self.uri)

    def require_reachable(self) -> None:
        """Fail fast if the server is down. MLflow's client would retry for minutes, and has no option to stop it."""
        if not self.uri.startswith(("http://", "https://")):
            return
        requests = import_optional("requests", "mlflow")
        try:
            response = requests.get(f"{self.uri.rstrip('/')}/health", timeout=_PROBE_SECONDS, allow_redirects=False)
        except requests.exceptions.SSLError:
            return  # Something answers, and MLflow's client may have the certificates that this probe lacks.
        except requests.Timeout:
            raise StoreUnavailable(f"the server did not answer within {_PROBE_SECONDS:g} s") from None
        except requests.ConnectionError:
            raise StoreUnavailable("the server cannot be reached") from None
        if response.status_code >= 500:
            raise StoreUnavailable(f"the server answers with HTTP status {response.status_code}")

    def experiment_id(self, name: str, known_id: str | None) -> str:
        """Return `known_id`, or else the id of the experiment `name`, which is created if it is missing."""
        found = self._client.get_experiment(known_id) if known_id else self._client.get_experiment_by_name(name)
        if found is None:
            try:
                return self._client.create_experiment(name)
            except self._mlflow.MlflowException:
                found = self._client.get_experiment_by_name(name)  # Another job may have just created it.
                if found is None:
                    raise
        if found.lifecycle_stage != "active":
            raise StoreUnavailable(f"the experiment {found.name!r} is deleted, so restore it or choose another")
        return found.experiment_id

    def find_run(self, experiment_id: str, own_id: str) -> str | None:
        everything = self._mlflow.entities.ViewType.ALL
        runs = self._client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{own_id}'", everything)
        return runs[0].info.run_id if runs else None

    def create_run(self, experiment_id: str, own_id: str, name: str | None) -> str:
        return self._client.create_run(experiment_id, tags={_ID_TAG: own_id}, run_name=name).info.run_id

    def require_run(self, run_id: str) -> Mapping[str, str]:
        """Raise unless the run can be logged to. Return its parameters."""
        try:
            run = self._client.get_run(run_id)
        except self._mlflow.MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                raise RunNotFound(f"the run {run_id} does not exist, so a new run takes its place") from None
            raise
        if run.info.lifecycle_stage != "active":
            raise StoreUnavailable(f"the run {run_id} or its experiment is deleted, so restore it")
        return run.data.params

    def history(self, run_id: str, key: str) -> np.ndarray:
        """Return a row of step and value for each point that the run has under `key`."""
        points = self._client.get_metric_history(run_id, key)
        return np.array([(point.step, point.value) for point in points], np.float64).reshape(-1, 2)

    def set_status(self, run_id: str, status: str, time_ms: int) -> None:
        self.require_run(run_id)
        if status == "RUNNING":
            self._client.update_run(run_id, status=status)
        else:
            self._client.set_terminated(run_id, status, time_ms)

    def log_settings(self, run_id: str, first_step: int, settings: Mapping[str, str]) -> None:
        """MLflow refuses to change a parameter, so a value that differs goes under "<name>_at_step_<first_step>"."""
        logged = self.require_run(run_id)
        parameters = []
        for name, text in settings.items():
            value = _cut(text, _MAX_PARAMETER_BYTES)
            suffixed = f"{name}_at_step_{first_step}"
            keys = chain([name, suffixed], map(f"{suffixed}_{{}}".format, count(2)))
            key = next(key for key in keys if logged.get(key, value) == value)
            if key not in logged:
                parameters.append(self._mlflow.entities.Param(key, value))
        for start in range(0, len(parameters), _MAX_PARAMETERS_PER_REQUEST):
            self._log(run_id, "params", parameters[start : start + _MAX_PARAMETERS_PER_REQUEST])

    def log_tag(self, run_id: str, key: str, value: str) -> None:
        self._log(run_id, "tags", [self._mlflow.entities.RunTag(key, _cut(value, _MAX_TAG_BYTES))])

    def log_points(self, run_id: str, points: Mapping[str, np.ndarray]) -> None:
        """Log each key's rows of step, value and time in milliseconds."""
        metrics = [
            self._mlflow.entities.Metric(key, value, int(time_ms), int(step))
            for key, rows in points.items()
            for step, value, time_ms in rows.tolist()
        ]
        if metrics:
            self._log(run_id, "metrics", metrics)

    def _log(
        self, run_id: str, kind: Literal["metrics", "params", "tags"], entities: "Sequence[Metric | Param | RunTag]"
    ) -> None:
        """Log one batch. If it is refused, leave out only the keys that are at fault."""
        try:
            self._client.log_batch(run_id, synchronous=True, **{kind: entities})  # type: ignore[arg-type]
        except self._mlflow.MlflowException as error:
            if error.get_http_status_code() < 500 or error.error_code == "INVALID_STATE":
                self.require_run(run_id)  # A deleted run gives the same error code as a bad value.
            if error.error_code not in ("INVALID_PARAMETER_VALUE", "BAD_REQUEST"):
                raise
            keys = dict.fromkeys(entity.key for entity in entities)
            if len(keys) > 1:
                for key in keys:
                    self._log(run_id, kind, [entity for entity in entities if entity.key == key])
            else:
                self.rejection = f"{entities[0].key!r} ({error.message})"


def _cut(text: str, most_bytes: int) -> str:
    return text.encode(errors="replace")[:most_bytes].decode(errors="ignore")
