"""How far a run has come, and how long the rest will take."""

from fitkit.base.scores import TRAIN
from fitkit.records.events import Run

# A forward pass costs about a third of a training step.
_COST_OF_A_VALIDATION_ROW = 1 / 3


def share_done(run: Run, split: str, steps: int) -> float:
    """Return the share of the whole run, from 0 to 1, that is done after `steps` steps of this pass over `split`."""
    if run.last_step is not None:  # Its validations are spread evenly, so the pace takes them in.
        return (run.step + 1 - run.first_step) / (run.last_step + 1 - run.first_step)
    costs = _pass_costs(run)
    names = list(costs)
    cost_of_earlier_passes = sum(costs[name] for name in names[: names.index(split)])

    steps_in_pass = run.splits[split].steps
    share_of_pass = min(1, steps / steps_in_pass) if steps_in_pass else 0.0
    share_of_epoch = (cost_of_earlier_passes + costs[split] * share_of_pass) / sum(costs.values())
    if run.kind == "evaluation":
        return share_of_epoch

    epochs_done = run.epoch - run.first_epoch
    epochs_in_fit = run.epochs - run.first_epoch + 1
    return (epochs_done + share_of_epoch) / epochs_in_fit


def is_measured(run: Run) -> bool:
    """Return whether progress bars follow the current pass. Those of an epoch leave out any validation within it."""
    return run.counts_steps or not run.is_mid_epoch


def _pass_costs(run: Run) -> dict[str, float]:
    """Return the relative cost of a pass over each split. It goes by rows if all splits know theirs, else by steps."""
    all_know_their_rows = all(info.rows for info in run.splits.values())
    costs: dict[str, float] = {}
    for name, info in run.splits.items():
        size = info.rows if all_know_their_rows else info.steps
        costs[name] = size or 1
        if run.kind == "fit" and name != TRAIN:
            costs[name] *= _COST_OF_A_VALIDATION_ROW
    return costs


class Pace:
    """Estimates the time that a run has left from reports of its progress.

    The clock starts at the first report, since neither compiling nor the work before a resume tells what is left.

    Attributes:
        share: The share of the run that was done at the last report.
        seconds_left: The estimate, or None until there has been progress since the first report.
    """

    def __init__(self) -> None:
        self._first_report: tuple[float, float] | None = None
        self.share = 0.0
        self.seconds_left: float | None = None

    @property
    def has_begun(self) -> bool:
        """Whether there has been a report."""
        return self._first_report is not None

    def report(self, share: float, now: float) -> None:
        """Note that `share` of the run is done at the time `now`, in seconds."""
        if self._first_report is None:
            self._first_report = (share, now)
        first_share, first_time = self._first_report
        self.share = share
        if share > first_share:
            self.seconds_left = (1 - share) * (now - first_time) / (share - first_share)
        else:
            self.seconds_left = None


def clock_time(seconds: float) -> str:
    """Return a duration as "02:05", or from an hour on as "1:02:05"."""
    total_minutes, second = divmod(max(0, round(seconds)), 60)
    hours, minute = divmod(total_minutes, 60)
    if hours:
        return f"{hours}:{minute:02}:{second:02}"
    return f"{minute:02}:{second:02}"
