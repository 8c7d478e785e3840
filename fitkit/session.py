"""A trainer's life in its directory: matching fit calls with the recorded ones, and giving each its log and keeper."""

import functools
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from fitkit.callbacks.base import Callback
from fitkit.callbacks.checkpoint import Checkpoint
from fitkit.callbacks.early_stopping import EarlyStopping
from fitkit.callbacks.monitor import Monitor
from fitkit.callbacks.run_log import RunLog
from fitkit.engine.identity import differences, identity
from fitkit.engine.keeping import FitKeeper, put_back
from fitkit.engine.loop import Fit
from fitkit.errors import CheckpointError, warn
from fitkit.history import History
from fitkit.parallel.team import Team
from fitkit.results import FitResult
from fitkit.scoring import VALID
from fitkit.storage.checkpoints import Loaded
from fitkit.storage.directory import RunDirectory


class _Claim(Callback):
    """Takes the directory over only once the other callbacks have accepted the fit, so a refusal destroys nothing."""

    def __init__(self, claim: Callable[[], None]) -> None:
        self._claim, self.is_made = claim, False

    def on_fit_begin(self, run: Any) -> None:
        self._claim()
        self.is_made = True


class Session:
    """Of several processes only the first touches the directory. It sends the others what it reads there."""

    def __init__(self, directory: Any, if_exists: str, history: History, team: Team) -> None:
        self.directory, self._team = RunDirectory(directory, if_exists), team
        if team.is_leader:
            self.directory.check()
        self._store, self._history = self.directory.checkpoints, history
        self._fits: list[dict[str, Any]] = []
        self._newest: Loaded | None = None
        self._listed: list[Path] = []

    def _is_behind(self) -> bool:
        """Whether the directory holds work that this trainer has yet to reach."""
        if not self._team.is_leader or self.directory.is_claimed or self.directory.if_exists != "resume":
            return False
        if not self._store.paths() and self.directory.has_finished_a_fit():
            raise CheckpointError(
                f"The run in {self.directory.path} has finished a fit, but its checkpoints are gone, so it cannot be "
                'resumed. Put them back, or start again with another directory or if_exists="overwrite".',
                self._store.path,
            )
        return bool(self._store.paths())

    def _locked(self) -> AbstractContextManager[None]:
        return self.directory.locked() if self._team.is_leader else nullcontext()

    def _for_all(self, loaded: Loaded | None) -> Loaded | None:
        """The first process's checkpoint, and the fits that it has matched."""
        if self._team.is_alone:
            return loaded
        own = loaded and (loaded.path.name, json.dumps(loaded.encoded), loaded.arrays)
        sent, self._fits = self._team.from_leader("a checkpoint to resume from", (own, self._fits))
        return loaded or (sent and Loaded(self._store.path / sent[0], json.loads(sent[1]), sent[2]))

    @contextmanager
    def evaluating(self, settings: dict[str, Any]) -> Iterator[list[Callback]]:
        """Yield the log; or nothing, if a restarted script is repeating what the log already has."""
        with self._locked():
            if self._is_behind() or not self._team.is_leader:
                yield []
            else:
                self.directory.claim(settings, afresh=True)
                yield [RunLog(self.directory.path, self._history)]

    def fit(self, fit: Fit, settings: dict[str, Any]) -> FitResult:
        policy, monitor = _policy(fit)
        with self._locked():
            self._store.wait()
            own = identity(fit, settings, fit.hooks.callbacks)
            loaded = self._for_all(self._matching(own) if self._is_behind() else None)
            keeper = functools.partial(
                FitKeeper, fit, self._store, policy, monitor.key, monitor.merit, [*self._fits, own]
            )
            if loaded and len(self._fits) + 1 < len(loaded.state["fits"]):
                return self._replay(fit, loaded, keeper)
            if loaded:
                put_back(fit, loaded)
            self._store.last_saved = loaded.path if loaded else None
            claim = _Claim(lambda: self._claim(settings, loaded))
            logs = [RunLog(self.directory.path, self._history)] if self._team.is_leader else []
            fit.hooks.callbacks += [claim, *logs]
            fit.keeper = keeper(loaded, read_only=False)
            try:
                return fit.execute()
            finally:
                if claim.is_made:
                    self._fits = [*self._fits, {**own, "outcome": _outcome(fit, self._store.last_saved)}]

    def _claim(self, settings: dict[str, Any], loaded: Loaded | None) -> None:
        self._team.gather("the directory")  # The other processes' callbacks have accepted the fit too.
        if not self._team.is_leader:
            return
        if loaded:
            self._store.go_back_to(loaded.path)
        self.directory.claim(settings, afresh=loaded is None)
        self._newest = None

    def _matching(self, call: dict[str, Any]) -> Loaded:
        """Return the newest whole checkpoint, if this call repeats the next fit that it records.

        A recorded fit that failed may have been taken out of the script since, so it is passed over if it differs.
        """
        if self._newest is None or self._listed != self._store.paths():
            self._listed = self._store.paths()
            self._newest = self._store.load_first(self._listed[::-1])
        recorded, changes = self._newest.state["fits"], ["the checkpoints changed while they were being resumed"]
        number = len(self._fits) + 1
        for number in range(len(self._fits) + 1, len(recorded) + 1):
            changes = list(differences(recorded[number - 1], call, is_last=number == len(recorded)))
            if not changes:
                self._fits = recorded[: number - 1]
                return self._newest
            if not recorded[number - 1].get("outcome", {}).get("error"):
                break
        raise CheckpointError(
            f"Fit number {number} differs from the one recorded in {self.directory.path}, which is untouched:"
            + "".join(f"\n  {change}" for change in changes)
            + '\nUndo these changes, or start anew with another directory or if_exists="overwrite". Only the '
            "epochs of the last fit may be raised, if its rate is constant.",
            self.directory.path,
        )

    def _replay(self, fit: Fit, newest: Loaded, keeper: Callable[..., FitKeeper]) -> FitResult:
        """End a fit as it ended before, writing nothing: a later one has built on it.

        One that failed is run on to its failure, so that the script takes the same path.
        """
        self._fits = newest.state["fits"][: len(self._fits) + 1]
        outcome, name, own = self._fits[-1]["outcome"], f"Fit number {len(self._fits)}", None
        with suppress(CheckpointError):
            if outcome["checkpoint"] and self._team.is_leader:
                own = self._store.load_first([self._store.path / outcome["checkpoint"]])
        if own := self._for_all(own):
            put_back(fit, own)
        elif not outcome["error"]:
            warn(
                f"{name} has ended, but its checkpoint is missing or damaged. Its result is from the history; the "
                "module gets its weights in the next fit."
            )
            epochs, steps = outcome["span"]
            history = History._from_state(newest.state["history"])._part(epochs, steps, [*fit.run.scores, "lr"])
            return FitResult(history, outcome["stop_reason"], outcome["best_epoch"], None, *fit.run._about)
        if not outcome["error"]:
            fit.control.stop(outcome["stop_reason"] or "finished")
        fit.keeper = keeper(own, read_only=True)
        result = fit.execute()
        if outcome["error"]:
            warn(f"{name} raised {outcome['error']} before, but not now. The next fit goes on from its own checkpoint.")
        return result


def _outcome(fit: Fit, checkpoint: Path | None) -> dict[str, Any]:
    run, state = fit.run, fit.state
    return {
        "checkpoint": checkpoint and checkpoint.name,
        "error": type(fit.control.error).__name__ if isinstance(fit.control.error, Exception) else None,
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
