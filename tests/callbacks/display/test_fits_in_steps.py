"""How a fit in steps, with named validation sets and logged values, is shown. No epoch of it ever ends."""

import asyncio
import contextlib
import io
import itertools
import json

import pytest
from helpers import Level, hook, level_trainer, mean_output, quiet, zeros

import fitkit as fk
from fitkit.callbacks.display.notebook import NotebookProgress
from fitkit.cli import main
from fitkit.dashboard.following import Follower
from fitkit.dashboard.watching import Watcher

SAMPLE = "<b>[red]$x$\n\x1b[2J"


def endless_trainer(**options):
    """Each step lowers the weight, and so every loss, by 1."""
    model = fk.compile(Level(), loss=mean_output, optimizer="sgd", lr=1.0)
    stream = fk.Stream(lambda: itertools.repeat(zeros(1)))
    samples = hook(3, on_interval=lambda run: run.log(bleu=run.step / 8, sample=SAMPLE))
    sets = {"news": zeros(1), "<code>": zeros(1)}
    return quiet(model, stream, sets, batch_size=1, validate_every_steps=3, callbacks=[samples], **options)


@pytest.fixture(scope="module")
def logged_run(tmp_path_factory):
    """The directory of a fit of 7 steps, and the lines that it printed."""
    directory = tmp_path_factory.mktemp("run")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        endless_trainer(directory=directory, progress=True).fit(steps=7)
    return directory, output.getvalue().splitlines()


def test_the_terminal_has_a_line_for_each_validation_and_each_logged_call(logged_run):
    _, lines = logged_run
    assert lines[0].startswith("step 3/7  loss -1.0000  news_loss -3.0000  <code>_loss -3.0000")
    assert lines[1:4] == ["step 3  bleu 0.3750", "  sample: <b>[red]$x$", r"          \x1b[2J"]
    assert [line[:8] for line in lines[4:] if line.startswith("step")] == ["step 6/7", "step 6  ", "step 7/7"]


def test_frequent_values_do_not_flood_the_terminal(capsys):
    level_trainer(progress=True).fit(steps=40, callbacks=[hook(on_steps=lambda run, steps: run.log(seen=run.step))])
    lines = [line for line in capsys.readouterr().out.splitlines() if "seen" in line]
    assert lines == [f"step {step}  seen {step}" for step in range(4, 41, 4)]


def test_the_notebook_goes_by_validations_and_keeps_text_as_text(monkeypatch):
    outputs = []
    monkeypatch.setattr("IPython.display.display", lambda bundle, **_: outputs.append(bundle))
    endless_trainer(progress=NotebookProgress()).fit(steps=7)
    assert outputs[0]["text/plain"].startswith("step 0/7")
    lines = [line.split() for line in outputs[-1]["text/plain"].splitlines()]
    assert lines[1] == ["step", "loss", "news_loss", "<code>_loss", "lr"]
    assert [line[0] for line in lines[2:5]] == ["3", "6", "7"]
    assert lines[6] == ["bleu", "6", "0.7500", "0.3750", "0.7500"]
    assert "&lt;b&gt;[red]" in outputs[-1]["text/html"]
    assert not any("<code>" in output["text/html"] or "$x$" in output["text/html"] for output in outputs)


def test_watch_prints_each_validation(logged_run, capsys):
    assert main(["watch", str(logged_run[0])]) == 0
    output = capsys.readouterr().out
    assert output.startswith("step 3  loss -1.0000  news_loss -3.0000  <code>_loss -3.0000")
    assert "7 steps, best 7" in output
    assert "bleu at step 6: 0.7500" in output


def test_the_summary_has_the_best_step_and_the_newest_values(logged_run, capsys):
    assert main(["summary", str(logged_run[0]), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["best_step"] == 7
    assert summary["logged"] == {"bleu": {"step": 6, "value": 0.75}, "sample": {"step": 6, "value": SAMPLE}}
    assert [row["split"] for row in summary["scores"]] == ["train", "news", "<code>"]


def test_the_dashboard_shows_the_steps_the_sets_and_the_values(logged_run):
    async def screen():
        app = Watcher([Follower(logged_run[0])])
        async with app.run_test(size=(100, 30)) as pilot:
            await pilot.pause(0.4)
            return "\n".join(strip.text for strip in app.screen._compositor.render_strips())

    text = asyncio.run(screen())
    for expected in ("step 7/7", "best: step 7 (news_loss -7.0000)", "<code>", "0.7500", r"<b>[red]$x$\n\x1b[2J"):
        assert expected in text
