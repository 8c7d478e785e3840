"""The layout of the dashboard's screen, and its keys."""

import asyncio
import os
import signal
import time
from collections.abc import Sequence
from enum import Enum
from typing import ClassVar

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

_SECONDS_PER_FRAME = 0.1
_SCORES_WIDTH = 23
_TAB_ID_PREFIX = "metric-"

# The plot is the costly part of a frame. It is put off while this process has used more than this share of a core
# since the last plot, though never for longer than the delay below.
_MAX_CPU_SHARE = 0.12
_MAX_PLOT_DELAY_SECONDS = 1


class Mode(Enum):
    """The ways to show the selected metric. The values are their captions."""

    WHOLE_RUN = "whole run"
    RECENT_STEPS = "recent steps"
    BY_SPLIT = "by split"


class Board(App[None]):
    """The screen that shows one or more runs. Subclasses bring the views up to date in `poll`.

    Attributes:
        views: The runs that are shown.
        metrics: The metrics that have a tab, in the order of the tabs.
        metric: The metric whose tab is selected.
        mode: How that metric is shown.
        is_log: Whether the plot has a logarithmic y axis.
    """

    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = None
    CSS = """
    #heading, #texts, #bars, #legend { height: auto; padding: 0 1; text-wrap: nowrap; text-overflow: ellipsis; }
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
        self.animation_level = "none"
        self.views = views
        self.metrics: list[str] = []
        self.metric = "loss"
        self.mode = Mode.WHOLE_RUN
        self.is_log = False
        self._panel_texts: dict[str, Text] = {}
        self._is_plot_stale = False
        self._wall_time_at_plot = 0.0
        self._cpu_time_at_plot = 0.0

    def poll(self) -> bool:
        """Bring the views up to date, and return whether any has changed. It is called once per frame."""
        return False

    def show_output(self, text: Text) -> None:
        """Append text to the output panel, which is hidden until it has some."""
        self._output_panel.display = True
        self.call_after_refresh(self._output_panel.write, text)

    def compose(self) -> ComposeResult:
        self._panels = {name: Static(id=name) for name in ("heading", "table", "legend", "scores", "texts", "bars")}
        self._tabs = Tabs()
        self._chart = Chart()
        self._plot_area = Vertical(self._chart, self._panels["table"], self._panels["legend"])
        self._side = VerticalScroll(self._panels["scores"], id="side")
        self._output_panel = RichLog(max_lines=2000, wrap=True, min_width=20)
        self._output_panel.border_title = "output"
        for widget in (self._tabs, self._side, self._output_panel):
            widget.can_focus = False  # With the focus, it would take the arrow keys.

        yield self._panels["heading"]
        yield self._tabs
        yield Horizontal(self._plot_area, self._side, id="middle")
        yield self._panels["texts"]
        yield self._panels["bars"]
        yield self._output_panel
        yield Footer()

    def on_mount(self) -> None:
        if not self.is_headless:
            for signal_number in (signal.SIGTERM, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(signal_number, self.exit)
        self.set_interval(_SECONDS_PER_FRAME, self._draw_frame)
        self.call_after_refresh(self._redraw)

    def on_resize(self) -> None:
        self.call_after_refresh(self._redraw)

    def on_tabs_tab_activated(self, event: Tabs.TabActivated) -> None:
        index = int(str(event.tab.id).removeprefix(_TAB_ID_PREFIX))
        self.metric = self.metrics[index]
        self._draw_plot()

    def action_metric(self, direction: int) -> None:
        if direction > 0:
            self._tabs.action_next_tab()
        else:
            self._tabs.action_previous_tab()

    def action_mode(self, direction: int) -> None:
        modes = list(Mode)
        self.mode = modes[(modes.index(self.mode) + direction) % len(modes)]
        self._draw_plot()
        self.call_after_refresh(self._draw_plot)  # The chart has no size until it has been laid out again.

    def action_page(self, direction: int) -> None:
        self._side.scroll_relative(y=direction * self._side.size.height)

    def action_log_scale(self) -> None:
        self.is_log = not self.is_log
        self._draw_plot()

    def action_interrupt(self) -> None:
        self.exit(return_code=128 + signal.SIGINT)

    async def _draw_frame(self) -> None:
        if self.poll():
            self._is_plot_stale = True
            await self._draw_texts()
        if self._is_plot_stale and self._can_afford_plot():
            self._draw_plot()

    def _can_afford_plot(self) -> bool:
        wall_seconds = time.monotonic() - self._wall_time_at_plot
        cpu_seconds = time.process_time() - self._cpu_time_at_plot
        return cpu_seconds <= _MAX_CPU_SHARE * wall_seconds or wall_seconds > _MAX_PLOT_DELAY_SECONDS

    async def _redraw(self) -> None:
        await self._draw_texts()
        self._draw_plot()

    async def _draw_texts(self) -> None:
        width = self.size.width - 2
        self._update_panel("heading", panels.heading(self.views, width))
        self._update_panel("scores", panels.scores(self.views, _SCORES_WIDTH))
        texts = panels.logged_texts(self.views, width)
        self._panels["texts"].display = bool(texts)
        self._update_panel("texts", texts)
        self._update_panel("bars", panels.progress_bars(self.views, width))
        for metric in [metric for view in self.views for metric in view.metrics()]:
            if metric not in self.metrics:
                tab = Tab(Content(printable(metric)[:24]), id=f"{_TAB_ID_PREFIX}{len(self.metrics)}")
                self.metrics.append(metric)
                await self._tabs.add_tab(tab)

    def _draw_plot(self) -> None:
        self._is_plot_stale = False
        self._wall_time_at_plot = time.monotonic()
        self._cpu_time_at_plot = time.process_time()
        if self.mode is Mode.BY_SPLIT:
            self._draw_table()
        else:
            self._draw_chart()

    def _draw_table(self) -> None:
        width = self._plot_area.size.width
        curves = panels.curves_of(self.views, self.metric, by_epoch=True, recent=False)
        self._update_panel("legend", panels.legend([], self.mode.value, width - 2))
        self._chart.display = False
        self._panels["table"].display = True
        self._update_panel("table", panels.split_table(curves, self.metric, width - 4))

    def _draw_chart(self) -> None:
        width, height = self._plot_area.size
        is_recent = self.mode is Mode.RECENT_STEPS
        curves = panels.curves_of(self.views, self.metric, by_epoch=False, recent=is_recent)
        caption = f"{self.mode.value}, log" if self.is_log else self.mode.value
        self._update_panel("legend", panels.legend(curves, caption, width - 2))
        has_room = width > 14 and height > 6
        self._chart.display = has_room
        self._panels["table"].display = False
        if has_room:
            last_step = max(view.run.step for view in self.views)
            since = max(0, last_step - RECENT_STEPS) if is_recent else None
            self._chart.draw(curves, since, self.is_log)

    def _update_panel(self, name: str, text: Text) -> None:
        previous = self._panel_texts.get(name)
        if text == previous:
            return
        self._panel_texts[name] = text
        height_changed = previous is None or previous.plain.count("\n") != text.plain.count("\n")
        self._panels[name].update(text, layout=height_changed)
