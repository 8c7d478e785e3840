import contextlib
import os
import pty
import re
import termios

import pyte
import pytest
from helpers import hook, net_trainer, python


def test_piped_output_is_a_line_per_epoch(capfd):
    speak = hook(on_epoch_end=lambda run, scores: run.epoch == 2 and print("hello there"))
    history = net_trainer(progress=True).fit(3, callbacks=[speak]).history
    output, errors = capfd.readouterr()
    lines = output.splitlines()
    assert [line[:9] for line in lines[:4]] == ["epoch 1/3", "epoch 2/3", "hello the", "epoch 3/3"]
    assert f"val_accuracy {history['val_accuracy'][2]:.4f}" in lines[3]
    assert not re.search(r"[\r\x1b]", output)
    assert not errors


def test_a_metrics_name_cannot_send_control_codes(capfd):
    def metric(outputs, targets):
        return targets

    metric.__name__ = "\x1b[31m{red}"
    net_trainer(progress=True).add_metric(metric).fit(1)
    output = capfd.readouterr().out
    assert "\x1b" not in output
    assert "{red}" in output


def test_progress_can_be_off(capfd):
    net_trainer(progress=False).fit(1)
    assert capfd.readouterr().out == ""


def test_progress_can_be_the_users_own(capfd):
    epochs = []
    net_trainer(progress=hook(on_epoch_end=lambda run, scores: epochs.append(run.epoch))).fit(2)
    assert epochs == [1, 2]
    assert capfd.readouterr().out == ""


def test_without_a_terminal_the_dashboard_prints_plain_lines(capfd):
    net_trainer(progress="dashboard").fit(2)
    output = capfd.readouterr().out
    assert [line[:9] for line in output.splitlines()[:2]] == ["epoch 1/2", "epoch 2/2"]
    assert "\x1b" not in output


@pytest.fixture(scope="module")
def terminal_output():
    """The bytes that a fit, with a callback that prints, writes to a terminal of 80 columns."""
    screen_end, program_end = pty.openpty()
    termios.tcsetwinsize(program_end, (24, 80))
    script = """
        import time
        from helpers import hook, net_trainer
        from fitkit.records.events import show_compiling
        slow = hook(on_steps=lambda run, steps: time.sleep(0.06))
        talk = hook(4, on_interval=lambda run: run.step == 4 and print("a print"))
        wait = hook(on_split_begin=lambda run, split: split == "valid" and show_compiling(run))
        net_trainer(progress=True, steps_per_call=1).fit(2, callbacks=[slow, talk, wait])
    """
    process = python(script, stdout=program_end, stderr=program_end)
    os.close(program_end)
    raw = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(screen_end, 4096):
            raw += chunk
    os.close(screen_end)
    assert process.wait() == 0
    return raw


def test_a_terminal_shows_a_live_bar(terminal_output):
    bar = r"epoch 2/2 +\d+%\|.+\| \d\d:\d\d left +[\d.]+k? rows/s +loss [\d.]+ +accuracy \d\.\d{4}"
    assert re.search(bar, terminal_output.decode())


def test_the_bar_tells_of_compiling_before_step_1_and_later(terminal_output):
    assert re.search(r"epoch 1/2 +0%\|[^|]+\| compiling", terminal_output.decode())
    assert re.search(r"epoch 2/2 valid +[1-9]\d*%\|[^|]+\| compiling", terminal_output.decode())


def test_only_the_printed_lines_stay_on_a_terminal(terminal_output):
    screen = pyte.Screen(80, 24)
    pyte.ByteStream(screen).feed(terminal_output)
    assert [line[:15].strip() for line in screen.display[:3]] == ["a print", "epoch 1/2  loss", "epoch 2/2  loss"]
    assert not any("%|" in line for line in screen.display)
