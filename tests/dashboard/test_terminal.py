"""The dashboard in a real pseudo-terminal. Each session takes long to start, so a test follows one to its end."""

import re
import signal

import psutil
import pytest
from helpers import python
from terminals import Terminal

pytestmark = pytest.mark.slow
ENDLESS = """
import logging, os, sys, time, warnings
from helpers import *

def talk(run):
    if run.step == 50:
        print("a print"); logging.warning("a log line"); os.write(2, b"from C\\n")
    if os.path.exists(sys.argv[1] + "/fail"):
        raise ZeroDivisionError("my own fault")
    if os.path.exists(sys.argv[1] + "/hang"):
        print("hanging"); time.sleep(600)

options = {"directory": sys.argv[1], "if_exists": "resume"} if sys.argv[2:] else {}
trainer = quiet(fk.compile(Net(), loss="cross_entropy"), blobs(20_000), blobs(), progress="dashboard", **options)
try:
    print("reason:", trainer.fit(100_000, callbacks=[hook(50, on_interval=talk)]).stop_reason)
except KeyboardInterrupt:
    print("interrupted;", "accuracy" in trainer.model.evaluate(blobs()))
"""


def processes(terminal):
    program = psutil.Process(terminal.shell.pid).children()[0]
    return program, program.children()[0]


def step_on(terminal):
    return int(re.search(r"step ([\d,]+)", terminal.text)[1].replace(",", ""))


def test_a_fit_stopped_from_the_screen_can_be_resumed(tmp_path):
    with Terminal(ENDLESS, tmp_path, "with a directory") as terminal:
        for expected in ("training", " left", "from C", "a log line", "best: epoch", "rows/s"):
            terminal.until(expected)
        terminal.press("\x1b[B")
        terminal.until("recent steps")
        terminal.press("q")
        terminal.until("cancel")
        terminal.press("c")
        terminal.until(lambda: "cancel" not in terminal.text)
        terminal.resize(3, 9)
        terminal.read(0.5)
        terminal.resize(50, 160)
        terminal.until(lambda: "quit" in terminal.screen.display[-1])
        terminal.press("q")
        terminal.until("cancel")
        terminal.press("s")
        assert terminal.exit_code() == 0
        for expected in ("a print", "a log line", "from C", "lowest", "reason: stopped from the dashboard"):
            assert terminal.afterwards.count(expected) == 1
    (saved,) = re.findall(r"step-(\d+)", max(map(str, tmp_path.glob("checkpoints/*"))))
    with Terminal(ENDLESS, tmp_path, "with a directory") as terminal:
        for expected in (" left", "best: epoch", "checkpoint: step"):
            terminal.until(expected)
        assert step_on(terminal) > int(saved)


@pytest.mark.parametrize("how", ["kill", "kill in a callback", "ctrl-c"])
def test_an_interrupt_from_the_screen_leaves_the_model_usable(how, tmp_path):
    with Terminal(ENDLESS, tmp_path, NO_COLOR=1) as terminal:
        terminal.until("a print")
        if how == "kill in a callback":
            (tmp_path / "hang").touch()
            terminal.until("hanging")
        if how != "ctrl-c":
            terminal.press("q")
            terminal.until("cancel")
        terminal.press("\x03" if how == "ctrl-c" else "k")
        assert terminal.exit_code() == 0
        assert "interrupted; True" in terminal.afterwards
        assert not re.search(rb"[34]8;[25];", terminal.raw)


@pytest.mark.parametrize("how", ["exception", "SIGTERM", "SIGTERM to both", "SIGKILL"])
def test_the_output_comes_back_however_the_program_ends(how, tmp_path):
    with Terminal(ENDLESS, tmp_path) as terminal:
        terminal.until("a print")
        if how == "exception":
            (tmp_path / "fail").touch()
        else:
            program, dashboard = processes(terminal)
            program.send_signal(signal.SIGKILL if how == "SIGKILL" else signal.SIGTERM)
            if how == "SIGTERM to both":
                dashboard.send_signal(signal.SIGTERM)
        assert terminal.exit_code() != 0
        terminal.until(lambda: "a print" in terminal.afterwards)
        assert ("my own fault" in terminal.afterwards) == (how == "exception")


def test_training_outlives_a_broken_dashboard(tmp_path):
    with Terminal(ENDLESS, tmp_path, "with a directory") as terminal:
        terminal.until("a print")
        _, dashboard = processes(terminal)
        log = tmp_path / "events.jsonl"
        dashboard.suspend()
        size = log.stat().st_size
        terminal.until(lambda: log.stat().st_size > size + 4_000_000)  # More steps than a socket holds.
        dashboard.kill()
        terminal.until(lambda: terminal.is_restored() and "%|" in terminal.afterwards)
        assert "ended unexpectedly" in terminal.afterwards
        assert "a print" in terminal.afterwards
        terminal.press("\x03")
        assert terminal.exit_code() == 0


def test_a_persistent_dashboard_stays_until_the_user_leaves():
    script = """
        import logging
        from helpers import *
        logging.basicConfig(level=logging.INFO, format="logged %(message)s")
        with fk.Dashboard(persistent=True) as dashboard:
            trainer = net_trainer(progress=dashboard)
            trainer.fit(2)
            trainer.fit(3)
            trainer.evaluate_all({"exam": blobs()})
        print("went on")
    """
    with Terminal(script) as terminal:
        terminal.until("is done")
        terminal.press("x")
        terminal.until(lambda: "is done" not in terminal.text and "exam" in terminal.text)
        terminal.read(1.5)
        drawn = len(terminal.raw)
        terminal.read(1)
        assert len(terminal.raw) == drawn  # An idle screen draws nothing.
        assert step_on(terminal) == 35
        assert terminal.raw.count(b"?1049h") == 1  # All three runs shared one screen.
        terminal.press("q")
        assert terminal.exit_code() == 0
        assert re.search(r"(?s)3 epochs \(3 to 5\).*train .*exam .*logged summary.*went on", terminal.afterwards)


def test_watch_follows_another_process_until_it_dies(tmp_path):
    training = python(ENDLESS.replace('"dashboard"', "False"), tmp_path, "with a directory")
    watch = ("import sys; from fitkit.cli import main; sys.exit(main())", "watch", tmp_path)
    try:
        assert training.stdout.readline()
        with Terminal(*watch) as terminal:
            terminal.until(" left")
            before = step_on(terminal)
            terminal.until(lambda: step_on(terminal) > before)
            terminal.press("q")
            assert terminal.exit_code() == 0
            assert training.poll() is None
        with Terminal(*watch) as terminal:
            terminal.until("training")
            training.kill()
            terminal.until("died")
    finally:
        training.kill()
        training.communicate()
