"""The screen and its keys."""

import asyncio
import os
import signal
import time
from collections.abc import Sequence
from typing import Any, ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.content import Content
from textual.widgets import Footer, RichLog, Static, Tab, Tabs

from fitkit.base.text import printable
from fitkit.dashboard import panels
from fitkit.dashboard.chart import Chart
from fitkit.dashboard.series import RECENT_STEPS
from fitkit.dashboard.view import RunView

MODES = ("whole run", "recent steps", "by split")
_SECONDS_PER_FRAME = 0.1
# The plot is the dear part of a frame, so it waits while this process has used more than its share of a core.
_SHARE_OF_A_CORE = 0.12


class Board(App[None]):
    """Shows `views`. Subclasses bring them up to date in `poll`, and say what leaving means."""

    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = None
    CSS = """
    #heading, #bars, #legend { height: auto; padding: 0 1; text-wrap: nowrap; text-overflow: ellipsis; }
    #middle { height: 1fr; }
    #side { width: 26; padding: 0 1; scrollbar-size-vertical: 1; }
    #scores, #table { text-wrap: nowrap; text-overflow: ellipsis; }
    #table { height: 1fr; padding: 1 2; }
    #legend { max-height: 3; }
    Tab.-active:nocolor { text-style: bold reverse; }
    Chart { height: 1fr; }
    Chart > .plot--axis { color: #585858; }
    Chart > .plot--tick { color: #a0a0a0; text-style: none; }
    RichLog { display: none; height: auto; max-height: 20%; padding: 0 1; border-top: solid #585858; overflow-x: hidden;
              border-title-color: #a0a0a0; background: $background; scrollbar-size-vertical: 1; }
    """
    BINDINGS: ClassVar = [
        Binding("left", "metric(-1)", show=False),
        Binding("right", "metric(1)", "metric", key_display="←→"),
        Binding("up", "mode(-1)", show=False),
        Binding("down", "mode(1)", "view", key_display="↑↓"),
        Binding("l", "log_scale", "log scale"),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", "scores", key_display="PgUp/Dn"),
        Binding("q", "quit", "quit"),
        Binding("ctrl+c", "interrupt", show=False, priority=True),
    ]

    def __init__(self, views: Sequence[RunView]) -> None:
        # In its ANSI mode Textual drops colours for NO_COLOR. Otherwise it turns them grey, and fails on the chart.
        super().__init__(ansi_color="NO_COLOR" in os.environ)
        self.views, self.animation_level = views, "none"
        self.metrics: list[str] = []
        self.metric, self.mode, self.is_log = "loss", 0, False
        self._shown: dict[str, Text] = {}
        self._is_plot_stale, self._plotted_at = False, (0.0, 0.0)

    def poll(self) -> bool:
        """Return whether a view has changed."""
        return False

    def compose(self) -> ComposeResult:
        self._texts = {name: Static(id=name) for name in ("heading", "table", "legend", "scores", "bars")}
        self._tabs, self._chart, self.output = Tabs(), Chart(), RichLog(max_lines=2000, wrap=True, min_width=20)
        self._side = VerticalScroll(self._texts["scores"], id="side")
        self._tabs.can_focus = self.output.can_focus = self._side.can_focus = False
        self.output.border_title = "output"
        self._plot_area = Vertical(self._chart, self._texts["table"], self._texts["legend"])
        yield from (self._texts["heading"], self._tabs, Horizontal(self._plot_area, self._side, id="middle"))
        yield from (self._texts["bars"], self.output, Footer())

    def on_mount(self) -> None:
        if not self.is_headless:
            for number in (signal.SIGTERM, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(number, self.exit)
        self.set_interval(_SECONDS_PER_FRAME, self._frame)
        self.call_after_refresh(self.redraw)

    def on_resize(self) -> None:
        self.call_after_refresh(self.redraw)

    async def _frame(self) -> None:
        if self.poll():
            self._is_plot_stale = True
            await self._draw_texts()
        waited, used = time.monotonic() - self._plotted_at[0], time.process_time() - self._plotted_at[1]
        if self._is_plot_stale and (used <= _SHARE_OF_A_CORE * waited or waited > 1):
            self._draw_plot()

    async def redraw(self) -> None:
        await self._draw_texts()
        self._draw_plot()

    def _show(self, name: str, text: Text) -> None:
        if (before := self._shown.get(name)) != text:
            self._shown[name] = text
            self._texts[name].update(text, layout=before is None or before.plain.count("\n") != text.plain.count("\n"))

    async def _draw_texts(self) -> None:
        width = self.size.width - 2
        self._show("heading", panels.heading(self.views, width))
        self._show("scores", panels.scores(self.views, 23))
        self._show("bars", panels.bars(self.views, width))
        for metric in dict.fromkeys(name for view in self.views for name in view.metrics()):
            if metric not in self.metrics:
                self.metrics.append(metric)
                await self._tabs.add_tab(Tab(Content(printable(metric)[:24]), id=f"metric-{len(self.metrics) - 1}"))

    def _draw_plot(self) -> None:
        self._is_plot_stale, self._plotted_at = False, (time.monotonic(), time.process_time())
        is_recent, is_table = self.mode == 1, self.mode == 2
        curves = list(panels.curves_of(self.views, self.metric, by_epoch=is_table, recent=is_recent))
        room, mode = self._plot_area.size, MODES[self.mode] + (", log" if self.is_log and not is_table else "")
        self._show("legend", panels.legend([] if is_table else curves, mode, room.width - 2))
        self._chart.display, self._texts["table"].display = (
            not is_table and min(room.width - 14, room.height - 6) > 0,
            is_table,
        )
        if is_table:
            self._show("table", panels.by_split(curves, self.metric, room.width - 4))
        elif self._chart.display:
            since = max(0, max(view.run.step for view in self.views) - RECENT_STEPS) if is_recent else None
            self._chart.draw(curves, since, self.is_log)

    def on_tabs_tab_activated(self, event: Any) -> None:
        self.metric = self.metrics[int(event.tab.id.removeprefix("metric-"))]
        self._draw_plot()

    def action_metric(self, by: int) -> None:
        (self._tabs.action_next_tab if by > 0 else self._tabs.action_previous_tab)()

    def action_mode(self, by: int) -> None:
        self.mode = (self.mode + by) % len(MODES)
        self._draw_plot()
        self.call_after_refresh(self._draw_plot)  # The chart has no size until it has been laid out again.

    def action_page(self, by: int) -> None:
        self._side.scroll_relative(y=by * self._side.size.height)

    def action_log_scale(self) -> None:
        self.is_log = not self.is_log
        self._draw_plot()

    def action_interrupt(self) -> None:
        self.exit(return_code=128 + signal.SIGINT)
