"""The screen through Textual's pilot, and the values behind it."""

import asyncio
import json
import tracemalloc

import numpy as np
import pytest
from helpers import blobs, hook, net_trainer, output_of

import fitkit as fk
from fitkit.cli import main
from fitkit.dashboard.chart import Chart
from fitkit.dashboard.following import Follower
from fitkit.dashboard.series import Series
from fitkit.dashboard.watching import Watcher

NAME = "[red]\x1b[2J[/]"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    trainer = net_trainer(directory=tmp_path_factory.mktemp("run"), label="[b]mine")
    trainer.add_metric(fk.metrics.from_numpy(lambda targets, decoded: "[/]words", name="remark"))
    trainer.add_metric(fk.metrics.from_rows(lambda outputs, targets: 0 * targets + 1e9, name=NAME))
    result = trainer.fit(5)
    trainer.evaluate_all({"[/test]": blobs(20, 2)})
    return trainer, result


def text_of(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


def test_keys_mouse_and_any_size(run):
    trainer, result = run

    async def use():
        app = Watcher([Follower(trainer.directory)])
        async with app.run_test(size=(120, 40)) as pilot:
            await pilot.pause(0.4)
            assert app.metrics[:4] == ["loss", "accuracy", NAME, "lr"]
            for expected in ("finished", "[b]mine", "[/]words", "[/test]", r"[red]\x1b[2J[/]", "checkpoint: step 35"):
                assert expected in text_of(app)
            await pilot.press("right", "up")
            row = next(line for line in text_of(app).splitlines() if line.startswith("  valid"))
            scores = result.history["val_accuracy"]
            assert row.split()[1:4] == [f"{value:.4f}" for value in (scores[-1], min(scores), max(scores))]
            await pilot.click("#metric-2")
            await pilot.press("down", "l")
            assert (app.metric, "whole run, log" in text_of(app)) == (NAME, True)
            for size in [(1, 1), (30, 8), (42, 14), (300, 5), (10, 90), (80, 24)]:
                await pilot.resize_terminal(*size)
                await pilot.press("down", "right")
            await pilot.pause(0.3)
            assert app.query_one(Chart).display
            assert not app.poll()
        assert app.return_code in (None, 0)

    asyncio.run(use())


def test_a_series_keeps_its_spikes_in_bounded_memory():
    series, generator = Series(), np.random.default_rng(0)
    tracemalloc.start()
    for first in range(0, 5_000_000, 1000):
        values = generator.random(1000)
        values[7] = {123_000: 50, 3_000_000: -9}.get(first, np.nan)
        series.add(np.arange(first, first + 1000), values)
    x, mean, low, high = series.points(100)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert (high.max(), low.min(), held < 500_000, 50 <= len(x) <= 101) == (50, -9, True, True)
    assert abs(x[high.argmax()] - 123_000) < 70_000
    np.testing.assert_allclose(mean, 0.5, atol=0.02)
    assert series.points(2000, since=4_999_900).x.tolist() == list(range(4_999_900, 5_000_000))


def test_a_follower_sees_a_live_run_and_a_log_that_is_cut_back(tmp_path):
    seen, followers = [], []

    def look(run):
        followers.append(followers[0] if followers else Follower(tmp_path))
        followers[0].catch_up()
        seen.append((followers[0].view.activity, followers[0].view.run.step))

    net_trainer(directory=tmp_path).fit(2, callbacks=[hook(5, on_interval=look)])
    assert seen == [("training", 5), ("training", 10)]
    history = net_trainer(directory=tmp_path, if_exists="overwrite", seed=1).fit(3).history
    followers[0].catch_up()
    assert followers[0].view.history["val_loss"] == history["val_loss"]


def test_summary_prints_the_merged_table_or_json(run, capsys):
    trainer, result = run
    assert main(["summary", str(trainer.directory)]) == 0
    assert capsys.readouterr().out == f"{result.summary()}\nfinished at step 35\n"
    main(["summary", "--json", str(trainer.directory)])
    printed = json.loads(capsys.readouterr().out)
    assert (printed["status"], printed["best_epoch"]) == ("finished", result.best_epoch)
    assert printed["scores"][0]["lowest"] == min(result.history["loss"])


def test_an_evaluation_does_not_finish_a_stopped_fit(tmp_path, capsys):
    trainer = net_trainer(directory=tmp_path)
    trainer.fit(3, callbacks=[hook(6, on_interval=lambda run: run.stop("lunch"))])
    trainer.evaluate()
    main(["summary", str(tmp_path)])
    assert capsys.readouterr().out.endswith("stopped at step 6: lunch\n")


@pytest.mark.parametrize("command", ["watch", "summary"])
@pytest.mark.parametrize("log", [None, "", '{"a": 1}\n', '{"format": "fitkit.events", "version": 1}\n[1]\n'])
def test_a_missing_or_foreign_directory_is_an_error(command, log, tmp_path, capsys):
    if log:
        (tmp_path / "events.jsonl").write_text(log)
    assert main([command, str(tmp_path / "absent" if log is None else tmp_path)]) == 1
    assert str(tmp_path) in capsys.readouterr().err


def test_the_command_imports_no_jax(run):
    script = """
        import runpy, sys, fitkit.dashboard.watching, fitkit.dashboard.attached
        try:
            runpy.run_module("fitkit", run_name="__main__")
        finally:
            assert "jax" not in sys.modules
    """
    assert output_of(script, "watch", run[0].directory).startswith("epoch 1  loss")


def test_without_a_terminal_it_prints_plain_lines(capfd):
    net_trainer(progress="dashboard").fit(2)
    output = capfd.readouterr().out
    assert [line[:9] for line in output.splitlines()[:2]] == ["epoch 1/2", "epoch 2/2"]
    assert "\x1b" not in output
