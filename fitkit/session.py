"""A trainer's life in its directory: matching fit calls with the recorded ones, and giving each its log and keeper."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fitkit.callbacks.base import Callback
from fitkit.callbacks.checkpoint import Checkpoint
from fitkit.callbacks.early_stopping import EarlyStopping
from fitkit.callbacks.monitor import Monitor
from fitkit.callbacks.run_log import RunLog
from fitkit.engine.identity import differences, identity
from fitkit.engine.keeping import FitKeeper, history_from, put_back
from fitkit.engine.loop import Fit
from fitkit.errors import CheckpointError, warn
from fitkit.history import History
from fitkit.results import FitResult
from fitkit.scoring import VALID
from fitkit.storage.checkpoints import Loaded
from fitkit.storage.directory import RunDirectory


class _Claim(Callback):
    """Takes the directory over only once the other callbacks have accepted the fit, so a refusal destroys nothing."""

    def __init__(self, claim: Callable[[], None]) -> None:
        self._claim = claim

    def on_fit_begin(self, run: Any) -> None:
        self._claim()


class Session:
    def __init__(self, directory: Any, if_exists: str, history: History) -> None:
        self.directory = RunDirectory(directory, if_exists)
        self._store, self._history = self.directory.checkpoints, history
        self._fits: list[dict[str, Any]] = []
        self._newest: Loaded | None = None
        self._listed: list[Path] = []

    def _is_behind(self) -> bool:
        """Whether the directory holds work that this trainer has yet to reach."""
        return not self.directory.is_claimed and self.directory.if_exists == "resume" and bool(self._store.paths())

    @contextmanager
    def evaluating(self, settings: dict[str, Any]) -> Iterator[list[Callback]]:
        """Yield the log; or nothing, if a restarted script is repeating what the log already has."""
        with self.directory.locked():
            if self._is_behind():
                yield []
            else:
                self.directory.claim(settings, afresh=True)
                yield [RunLog(self.directory.path, self._history)]

    def fit(self, fit: Fit, settings: dict[str, Any]) -> FitResult:
        policy, monitor = _policy(fit)
        with self.directory.locked():
            self._store.wait()
            fits = [*self._fits, identity(fit, settings, fit.hooks.callbacks)]
            keeper = functools.partial(FitKeeper, fit, self._store, policy, monitor.key, monitor.merit, fits)
            loaded = self._matching(fits) if self._is_behind() else None
            if loaded and len(fits) < len(loaded.state["fits"]):
                return self._replay(fit, loaded, keeper)
            if loaded:
                put_back(fit, loaded)
            self._store.last_saved = loaded.path if loaded else None
            fit.hooks.callbacks += [
                _Claim(lambda: self._claim(settings, loaded)),
                RunLog(self.directory.path, self._history),
            ]
            fit.keeper = keeper(loaded, read_only=False)
            try:
                return fit.execute()
            finally:
                # A fit that left no checkpoint could not be matched after a restart, so it does not count.
                if self.directory.is_claimed and self._store.last_saved:
                    self._fits = [*self._fits, {**fits[-1], "outcome": _outcome(fit, self._store.last_saved)}]

    def _claim(self, settings: dict[str, Any], loaded: Loaded | None) -> None:
        if loaded:
            self._store.go_back_to(loaded.path)
        self.directory.claim(settings, afresh=loaded is None)
        self._newest = None

    def _matching(self, fits: list[dict[str, Any]]) -> Loaded:
        """Return the newest whole checkpoint, if this call repeats the fit that it records in this place."""
        if self._newest is None or self._listed != self._store.paths():
            self._listed = self._store.paths()
            self._newest = self._store.load_first(self._listed[::-1])
        recorded, number = self._newest.state["fits"], len(fits)
        if number > len(recorded):
            raise CheckpointError(
                f"{self._store.path} changed while it was being resumed. Start again.", self._store.path
            )
        if changes := list(differences(recorded[number - 1], fits[-1], is_last=number == len(recorded))):
            raise CheckpointError(
                f"Fit number {number} differs from the one recorded in {self.directory.path}, which is untouched:"
                + "".join(f"\n  {change}" for change in changes)
                + '\nUndo these changes, or start anew with another directory or if_exists="overwrite". Only the '
                "epochs of the last fit may be raised, if its rate is constant.",
                self.directory.path,
            )
        return self._newest

    def _replay(self, fit: Fit, newest: Loaded, keeper: Callable[..., FitKeeper]) -> FitResult:
        """End a fit as it ended before, however that was: a later one has built on it."""
        self._fits = newest.state["fits"][: len(self._fits) + 1]
        outcome = self._fits[-1]["outcome"]
        try:
            own = self._store.load_first([self._store.path / outcome["checkpoint"]])
        except CheckpointError:
            warn(
                f"Fit number {len(self._fits)} has finished, but its checkpoint {outcome['checkpoint']} is missing or "
                "damaged. Its result is from the history; the module gets its weights in the next fit."
            )
            epochs, steps = outcome["span"]
            history = history_from(newest.state["history"])._part(epochs, steps, [*fit.run.scores, "lr"])
            return FitResult(history, outcome["stop_reason"], outcome["best_epoch"], None, *fit.run._about)
        put_back(fit, own)
        fit.control.stop(outcome["stop_reason"] or "interrupted")
        fit.keeper = keeper(own, read_only=True)
        return fit.execute()


def _outcome(fit: Fit, checkpoint: Path) -> dict[str, Any]:
    run, state = fit.run, fit.state
    return {
        "checkpoint": checkpoint.name,
        "span": [[run.first_epoch, state.epoch], [run.first_step, state.step]],
        "stop_reason": None if state.epoch == run.epochs else fit.control.interruption or "interrupted",
        "best_epoch": run.best_epoch,
    }


def _policy(fit: Fit) -> tuple[Checkpoint, Monitor]:
    """The last `Checkpoint` among the callbacks rules, so a fit's own overrides the trainer's."""
    callbacks = fit.hooks.callbacks
    policy = next((callback for callback in callbacks[::-1] if isinstance(callback, Checkpoint)), Checkpoint())
    if policy.monitor is not None:
        return policy, Monitor(fit.run, policy.monitor, policy.mode)
    if stopper := next((callback for callback in callbacks if isinstance(callback, EarlyStopping)), None):
        return policy, Monitor(fit.run, stopper.monitor, stopper.mode)
    return policy, Monitor(fit.run, "val_loss" if VALID in fit.run.splits else "loss", policy.mode)
