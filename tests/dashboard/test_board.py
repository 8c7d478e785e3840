"""The screen, driven by Textual's pilot."""

import asyncio

import pytest
from helpers import blobs, net_trainer

import fitkit as fk
from fitkit.dashboard.chart import Chart
from fitkit.dashboard.following import Follower
from fitkit.dashboard.watching import Watcher

NAME_WITH_MARKUP = "[red]\x1b[2J[/]"


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    """A trainer that has logged a fit and an evaluation, with names that look like markup."""
    trainer = net_trainer(directory=tmp_path_factory.mktemp("run"), label="[b]mine")
    trainer.add_metric(fk.metrics.from_numpy(lambda targets, decoded: "[/]words", name="remark"))
    trainer.add_metric(fk.metrics.from_rows(lambda outputs, targets: 0 * targets + 1e9, name=NAME_WITH_MARKUP))
    trainer.fit(5)
    trainer.evaluate_all({"[/test]": blobs(20, 2)})
    return trainer


def watch(trainer, use):
    """Open the screen on the trainer's directory, and await `use(app, pilot)`."""

    async def session():
        app = Watcher([Follower(trainer.directory)])
        async with app.run_test(size=(120, 40)) as pilot:
            await pilot.pause(0.4)
            await use(app, pilot)
        assert app.return_code in (None, 0)

    asyncio.run(session())


def text_of(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


def test_a_finished_run_is_shown_with_its_names_as_plain_text(trainer):
    async def use(app, pilot):
        assert app.metrics[:4] == ["loss", "accuracy", NAME_WITH_MARKUP, "lr"]
        for expected in ("finished", "[b]mine", "[/]words", "[/test]", r"[red]\x1b[2J[/]", "checkpoint: step 35"):
            assert expected in text_of(app)

    watch(trainer, use)


def test_arrow_keys_reach_the_table_of_another_metric(trainer):
    async def use(app, pilot):
        await pilot.press("right", "up")
        row = next(line for line in text_of(app).splitlines() if line.startswith("  valid"))
        scores = trainer.history["val_accuracy"]
        assert row.split()[1:4] == [f"{value:.4f}" for value in (scores[-1], min(scores), max(scores))]

    watch(trainer, use)


def test_the_down_key_leads_from_the_table_back_to_the_whole_run(trainer):
    async def use(app, pilot):
        await pilot.press("up", "down", "l")
        assert "whole run, log" in text_of(app)

    watch(trainer, use)


def test_a_clicked_metric_can_be_shown_on_a_log_scale(trainer):
    async def use(app, pilot):
        await pilot.click("#metric-2")
        await pilot.press("l")
        assert app.metric == NAME_WITH_MARKUP
        assert "whole run, log" in text_of(app)

    watch(trainer, use)


def test_the_screen_survives_any_size(trainer):
    async def use(app, pilot):
        await pilot.press("l")
        for width, height in [(1, 1), (30, 8), (42, 14), (300, 5), (10, 90), (80, 24)]:
            await pilot.resize_terminal(width, height)
            await pilot.press("down", "right")
        await pilot.pause(0.3)
        assert app.query_one(Chart).display
        assert not app.poll()

    watch(trainer, use)
