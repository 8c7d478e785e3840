"""How far a run has come, and how long the rest will take."""

import math

from fitkit.base.scores import TRAIN
from fitkit.records.events import Run

# A forward pass costs about a third of a training step.
_COST_OF_A_SCORED_ROW = 1 / 3


def share_done(run: Run, split: str, steps: int) -> float:
    """The share of the whole run that is done after so many steps of this pass."""
    has_rows = all(info.rows for info in run.splits.values())
    sizes = {name: (info.rows if has_rows else info.steps) or 1 for name, info in run.splits.items()}
    costs = {
        name: size * (_COST_OF_A_SCORED_ROW if run.epochs and name != TRAIN else 1) for name, size in sizes.items()
    }
    before = sum(list(costs.values())[: list(costs).index(split)])
    of_epoch = (before + costs[split] * min(1, steps / (run.splits[split].steps or math.inf))) / sum(costs.values())
    return (run.epoch - run.first_epoch + of_epoch) / (run.epochs - run.first_epoch + 1) if run.epochs else of_epoch


class Pace:
    """The clock starts at the first report, since neither compiling nor work before a resume tells what is left."""

    def __init__(self) -> None:
        self._first: tuple[float, float] | None = None
        self.share = 0.0
        self.seconds_left: float | None = None

    @property
    def has_begun(self) -> bool:
        return self._first is not None

    def report(self, share: float, now: float) -> None:
        self.share, self._first = share, self._first or (share, now)
        share_then, then = self._first
        self.seconds_left = (1 - share) * (now - then) / (share - share_then) if share > share_then else None


def clock_time(seconds: float) -> str:
    minutes, second = divmod(max(0, round(seconds)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}" if minutes >= 60 else f"{minutes:02}:{second:02}"
