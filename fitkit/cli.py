"""The `fitkit` command. It imports no JAX."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from fitkit.base import jsontext
from fitkit.base.extras import require
from fitkit.base.scores import VALID_PREFIX
from fitkit.base.text import printable
from fitkit.dashboard.following import Follower
from fitkit.dashboard.terminal import has_a_terminal
from fitkit.dashboard.view import RunView
from fitkit.version import __version__


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fitkit", description="Look at the runs that fk.Trainer(directory=...) logs.")
    parser.add_argument("--version", action="version", version=f"fitkit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "Show live or finished runs in the dashboard. Quitting leaves them alone."
    watch = commands.add_parser("watch", help=about, description=f"{about} Without a terminal, print each epoch.")
    watch.add_argument("directories", nargs="+", metavar="DIR", help="a run's directory; several are overlaid")
    about = "Print the lowest and highest value of each of a run's scores."
    summary = commands.add_parser("summary", help=about, description=about)
    summary.add_argument("directory", metavar="DIR", help="a run's directory")
    summary.add_argument("--json", action="store_true", help="print JSON instead of the table")
    return parser


def _report(view: RunView) -> str:
    reason = f": {printable(view.reason)}" if view.reason else ""
    return f"{view.summary()}\n{view.outcome or 'starting'} at step {view.run.step:,}{reason}".lstrip()


def _tell_damage(followers: Sequence[Follower]) -> None:
    for follower in followers:
        if follower.damage:
            print(f"fitkit: {printable(follower.damage)}", file=sys.stderr)


def _summarize(directory: str, as_json: bool) -> int:
    follower = Follower(directory)
    follower.catch_up()
    view, run = follower.view, follower.view.run
    fields = {"status": view.outcome, "reason": view.reason, "label": run.label, "model": run.model, "step": run.step}
    fields |= {"epochs": len(view.history.epochs), "best_epoch": run.best_epoch}
    rows = [row._asdict() for row in view.summary().rows]
    print(jsontext.dump("summary", 1, {**fields, "scores": rows}, indent=2) if as_json else _report(view))
    _tell_damage([follower])
    return 0


def _print_epochs(followers: Sequence[Follower]) -> None:
    printed = dict.fromkeys(followers, 0)
    while printed:
        for follower, count in list(printed.items()):
            follower.catch_up()
            view, columns = follower.view, dict(follower.view.history)
            name = f"{printable(view.name)}  " if len(followers) > 1 else ""
            for place, epoch in list(enumerate(view.history.epochs))[count:]:
                shown = (
                    f"{printable(k)} {view.show(k.removeprefix(VALID_PREFIX), v[place])}" for k, v in columns.items()
                )
                print("  ".join([f"{name}epoch {epoch}", *shown]), flush=True)
            printed[follower] = len(view.history.epochs)
            if view.outcome != "running":
                print(name + _report(view), flush=True)
                del printed[follower]
        time.sleep(0.5 if printed else 0)


def _watch(directories: Sequence[str]) -> int:
    followers = [Follower(directory) for directory in directories]
    shared = os.path.commonpath([Path(directory).resolve().parent for directory in directories])
    for follower, directory in zip(followers, directories, strict=True):
        follower.view.name = str(Path(directory).resolve().relative_to(shared))
        follower.poll()  # A foreign log is refused before the screen opens.
    if not has_a_terminal():
        _print_epochs(followers)
        _tell_damage(followers)
        return 0
    for module in ("textual", "textual_plot"):
        require(module, "dashboard")
    from fitkit.dashboard.watching import Watcher

    watcher = Watcher(followers)
    watcher.run()
    _tell_damage(followers)
    if watcher.failure:
        raise watcher.failure
    return watcher.return_code or 0


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return (
            _watch(options.directories) if options.command == "watch" else _summarize(options.directory, options.json)
        )
    except (KeyboardInterrupt, BrokenPipeError):
        return 130
    except (OSError, ValueError, ImportError) as error:
        print(f"fitkit: {printable(error)}", file=sys.stderr)
        return 1
