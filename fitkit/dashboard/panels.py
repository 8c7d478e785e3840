"""The dashboard's texts. Users' names only ever enter as plain segments, never as markup."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.text import Text

from fitkit.base.scores import TRAIN, VALID
from fitkit.base.text import printable, shortened, table
from fitkit.dashboard.series import Series
from fitkit.dashboard.view import RunView
from fitkit.records.eta import clock_time

# A bright and a faint shade of each.
_PALETTE = [
    ("#5fb3ff", "#2a4d6e"),
    ("#ffa040", "#6e4a22"),
    ("#6fdc8c", "#2f5c3b"),
    ("#f584e0", "#653960"),
    ("#f5e663", "#66602c"),
    ("#56e0d8", "#285e5b"),
    ("#ff7b72", "#6b3734"),
    ("#b8a4ff", "#4d466b"),
]
_MARKS = "─•◆■▲▼★+"
_OUTCOMES = {"running": "#5fb3ff", "finished": "#6fdc8c", "stopped": "#f5e663", "interrupted": "#f5e663"}


class Curve(NamedTuple):
    """`mark` tells it from the others where there is no colour."""

    name: str
    series: Series
    colour: str
    faint: str
    mark: str
    view: RunView


def _numbered(views: Sequence[RunView]) -> dict[tuple[int, str], int]:
    pairs = [(number, split) for number, view in enumerate(views) for split in (TRAIN, VALID)]
    pairs += [(number, split) for number, view in enumerate(views) for split in view.splits()]
    return {pair: place % len(_PALETTE) for place, pair in enumerate(dict.fromkeys(pairs))}


def curves_of(views: Sequence[RunView], metric: str, **which: bool) -> Iterator[Curve]:
    places = _numbered(views)
    for number, view in enumerate(views):
        for split, series in view.curves(metric, **which).items():
            name, place = (
                f"{shortened(view.name, 16, keep_end=True)} {split}" if len(views) > 1 else split,
                places[number, split],
            )
            yield Curve(printable(name), series, *_PALETTE[place], _MARKS[place], view)


def _lines(lines: Sequence[Text]) -> Text:
    return Text("\n", no_wrap=True, overflow="ellipsis").join(lines)


def _state(view: RunView) -> Text:
    run = view.run
    parts = [f"epoch {run.epoch}/{run.epochs}"] if run.epochs else []
    parts += [f"step {run.step:,}"] if run.step else []
    colour = _OUTCOMES.get(view.outcome or "running", "#ff7b72")
    return Text.assemble((f" {shortened(view.activity, 30)} ", f"bold reverse {colour}"), "  ", " · ".join(parts))


def heading(views: Sequence[RunView], width: int) -> Text:
    if len(views) > 1:
        return _lines([Text.assemble((f"{shortened(v.name, 24, keep_end=True)}  ", "bold"), _state(v)) for v in views])
    view, facts = views[0], []
    if (best := view.run.best_epoch) in view.history.epochs:
        losses = view.history.get("val_loss")
        loss = f" (val_loss {view.show('loss', losses[view.history.epochs.index(best)])})" if losses else ""
        facts.append(f"best: epoch {best}{loss}")
    if view.directory:
        facts.append("no checkpoint yet" if view.checkpoint is None else f"checkpoint: step {view.checkpoint:,}")
    first = _state(view)
    title = shortened(view.run.label or view.run.model, max(2, width - len(first) - 2))
    first.append(title.rjust(width - len(first)), "bold")
    reason = [Text(printable(view.reason), _OUTCOMES.get(str(view.outcome), "#ff7b72"))] if view.reason else []
    return _lines([first, *reason, Text(" · ".join(facts), "dim")])


def scores(views: Sequence[RunView], width: int) -> Text:
    lines, places = [], _numbered(views)
    for number, view in enumerate(views):
        lines += [Text(shortened(view.name, width, keep_end=True), "bold underline")] if len(views) > 1 else []
        for split in (*(view.splits() if view.run.epochs else reversed(view.splits())), ""):
            if values := view.latest.get(split):
                style = f"bold {_PALETTE[places[number, split]][0]}" if split else "bold"
                lines.append(Text(printable(split or "now"), style))
                for name, value in values.items():
                    shown = view.show(name, value)
                    name = shortened(name, max(8, width - len(shown) - 2))
                    lines.append(Text.assemble((f" {name} ", "dim"), shown.rjust(width - len(name) - 2)))
    return _lines(lines)


def _bar(name: str, share: float, remark: str, width: int, colour: str) -> Text:
    room = max(4, width - 34)
    filled = round(min(max(share, 0), 1) * room)
    parts = [("━" * filled, colour), ("─" * (room - filled), "#484848"), f" {min(share, 1):4.0%} {remark}"]
    return Text.assemble(f"{shortened(name, 11):<12}", *parts)  # type: ignore[arg-type]


def bars(views: Sequence[RunView], width: int) -> Text:
    lines = []
    for view in views:
        if len(views) == 1 and view.split is not None:
            total, colour = view.run.splits[view.split].steps, _PALETTE[_numbered(views).get((0, view.split), 2)][0]
            lines.append(
                _bar(view.split, view.done / total if total else 0, f"{view.done}/{total or '?'}", width, colour)
            )
        left = view.pace.seconds_left if view.outcome == "running" else None
        remark = "" if left is None else f"{clock_time(left)} left"
        lines.append(_bar("run" if len(views) == 1 else view.name, view.share, remark, width, "#d0d0d0"))
    return _lines(lines)


def legend(curves: Sequence[Curve], mode: str, width: int) -> Text:
    lines = [Text.assemble((mode, "dim"))]
    for curve in curves:
        entry = Text(f"{curve.mark} {shortened(curve.name, 30)}", curve.colour)
        if len(lines[-1]) + 2 + len(entry) > width:
            lines.append(Text.assemble(entry))
        else:
            lines[-1].append("  ").append(entry)
    return _lines(lines)


def by_split(curves: Sequence[Curve], metric: str, width: int) -> Text:
    """Each split's last, lowest and highest value, and a bar for the last."""
    points = [curve.series.points(4096) for curve in curves]
    lasts = [curve.series.points(4096, since=0).mean[-1] for curve in curves]
    rows = [
        [shortened(c.name, 22), *(c.view.show(metric, value) for value in (last, p.low.min(), p.high.max()))]
        for c, p, last in zip(curves, points, lasts, strict=True)
    ]
    head, *texts = table(("split", "last", "lowest", "highest"), rows, "<>>>").split("\n")
    room, longest = max(0, width - len(head) - 4), max(map(abs, lasts), default=1) or 1
    lines = [
        Text(f"{text}  {'█' * round(room * abs(last) / longest)}", curve.colour)
        for text, curve, last in zip(texts, curves, lasts, strict=True)
    ]
    return _lines([Text(head, "bold"), *lines])
