"""Outages of a real MLflow server on loopback, which the tests kill, restart and freeze."""

import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress

import pytest
from helpers import hook, level_trainer

import fitkit as fk

pytestmark = pytest.mark.slow


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


class Server:
    def __init__(self, folder):
        self.folder = folder
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port = free.getsockname()[1]
        self.uri = f"http://127.0.0.1:{self.port}"
        self.process = None

    def start(self):
        command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", "sqlite:///mlflow.db"]
        command += ["--host", "127.0.0.1", "--port", str(self.port), "--workers", "1"]
        environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self.process = subprocess.Popen(command, cwd=self.folder, env=environment, start_new_session=True)
        wait_until(self.is_up)

    def is_up(self):
        assert self.process.poll() is None, "The server has exited."
        with suppress(OSError), urllib.request.urlopen(f"{self.uri}/health", timeout=5):
            return True
        return False

    def send(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        if self.process is not None:
            self.send(signal.SIGKILL)
            self.process.wait()
            self.process = None

    def summary(self, experiment):
        """Return the status and the logged steps of the experiment's only run."""
        from mlflow import MlflowClient

        client = MlflowClient(self.uri)
        (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
        return run.info.status, sorted(point.step for point in client.get_metric_history(run.info.run_id, "step/loss"))


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        server = Server(tmp_path_factory.mktemp("server"))
        yield server
        server.kill()


@pytest.fixture
def server(shared_server):
    if shared_server.process is None:
        shared_server.start()
    shared_server.send(signal.SIGCONT)
    return shared_server


def resumable(directory, tracker, rows=4):
    return level_trainer(rows, directory=directory, if_exists="resume", callbacks=[tracker, fk.Checkpoint(rows)])


def count_fit_warnings(caught):
    return sum(warning.category is fk.FitWarning for warning in caught)


def before_epochs(actions):
    return hook(on_epoch_begin=lambda run: actions.get(run.epoch, lambda: None)())


def test_a_frozen_server_delays_no_save_and_catches_up(tmp_path, server):
    times = []

    def freeze():
        server.send(signal.SIGSTOP)
        time.sleep(6)  # By then a request is waiting for the server.
        times.append(time.monotonic())

    outage = before_epochs({2: freeze, 5: lambda: times.append(time.monotonic())})
    with pytest.warns(fk.FitWarning, match="answer") as caught:
        resumable(tmp_path, fk.MLflow(server.uri, experiment="frozen")).fit(5, callbacks=[outage])
    assert count_fit_warnings(caught) == 1
    assert times[1] - times[0] < 3

    server.send(signal.SIGCONT)
    wait_until(lambda: server.summary("frozen") == ("FINISHED", list(range(1, 21))))


def test_ctrl_c_does_not_wait_for_a_frozen_server(server):
    times = []

    def freeze_and_interrupt():
        server.send(signal.SIGSTOP)
        times.append(time.monotonic())
        signal.raise_signal(signal.SIGINT)

    trainer = level_trainer(callbacks=[fk.MLflow(server.uri, experiment="interrupted")])
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(3, callbacks=[before_epochs({2: freeze_and_interrupt})])
    assert time.monotonic() - times[0] < 4

    server.send(signal.SIGCONT)
    wait_until(lambda: server.summary("interrupted")[0] == "KILLED")


def test_a_fit_that_fails_during_an_outage_resumes_into_one_complete_run(tmp_path, server):
    def trainer():
        return resumable(tmp_path, fk.MLflow(server.uri, experiment="restarted"), rows=400)

    with pytest.warns(fk.FitWarning, match="cannot be reached"), pytest.raises(ZeroDivisionError):
        trainer().fit(4, callbacks=[before_epochs({1: server.kill}), hook(1000, on_interval=lambda run: 1 / 0)])

    with pytest.warns(fk.FitWarning, match="cannot be reached") as caught:
        trainer().fit(4, callbacks=[before_epochs({4: server.start})])
    assert count_fit_warnings(caught) == 1
    assert server.summary("restarted") == ("FINISHED", list(range(1, 1601)))
