"""A trainer's life in its directory: matching fit calls with the recorded ones, and giving each its log and keeper."""

import functools
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from fitkit.base.scores import VALID
from fitkit.callbacks.base import Callback
from fitkit.callbacks.checkpoint import Checkpoint
from fitkit.callbacks.early_stopping import EarlyStopping
from fitkit.callbacks.logs.run_log import RunLog
from fitkit.callbacks.monitor import Monitor
from fitkit.errors import CheckpointError, warn
from fitkit.history import History, history_from_checkpoint, slice_history
from fitkit.loop import drift
from fitkit.loop.fit import Fit
from fitkit.loop.identity import callback_defaults, differences, identity, keyed_callbacks
from fitkit.loop.saver import FitKeeper, put_back
from fitkit.parallel.team import Team
from fitkit.records.results import FitResult, new_fit_result
from fitkit.storage.checkpoint_store import Loaded
from fitkit.storage.run_directory import RunDirectory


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
        self._has_skipped_a_fit = False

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
                yield [RunLog(self.directory, self._history)]

    def fit(self, fit: Fit, settings: dict[str, Any], defaults: dict[str, Any]) -> FitResult:
        """Run, resume or replay a fit. `defaults` stand for the settings that a recorded fit does not mention."""
        policy, monitor = _policy(fit)
        with self._locked():
            self._store.wait()
            own = identity(fit, settings, fit.hooks.callbacks) | drift.starting_point(fit)
            defaults = defaults | callback_defaults(fit.hooks.callbacks)
            loaded = self._for_all(self._matching(fit, own, defaults) if self._is_behind() else None)
            keeper = functools.partial(
                FitKeeper, fit, self._store, policy, monitor.key, monitor.merit, [*self._fits, own]
            )
            if loaded and len(self._fits) + 1 < len(loaded.state["fits"]):
                return self._replay(fit, own, loaded, keeper)
            if loaded:
                self._warn_of_drift(fit, own, loaded, loaded)
                put_back(fit, loaded)
            self._store.last_saved = loaded.path if loaded else None
            claim = _Claim(lambda: self._claim(fit, settings, loaded))
            logs = [RunLog(self.directory, self._history)] if self._team.is_leader else []
            fit.hooks.callbacks += [claim, *logs]
            fit.keeper = keeper(loaded, read_only=False)
            try:
                return fit.execute()
            finally:
                if claim.is_made:
                    self._fits = [*self._fits, {**own, "outcome": _outcome(fit, self._store.last_saved)}]

    def _warn_of_drift(self, fit: Fit, call: dict[str, Any], own: Loaded, newest: Loaded) -> None:
        """Compare a call with its record, before the fit's `own` checkpoint replaces the module's weights."""
        recorded = newest.state["fits"][len(self._fits)]
        packages = self._team.from_leader("the run's versions", self.directory.first_versions())
        recorded = {**recorded, "traces": {"packages": packages, **recorded["traces"]}}
        losses = own.state["history"]["steps"]["loss"][fit.state.step :]
        # After a fit that failed or lost its checkpoint, the module need not be where it was the first time.
        starts_alike = not self._has_skipped_a_fit and not any(past["outcome"]["error"] for past in self._fits)
        if starts_alike:
            drift.warn_of_other_frozen_weights(fit, recorded, call, [own.state["weights"], newest.state["weights"]])
        drift.warn_of_other_samples(fit, recorded, call)
        drift.warn_of_other_code(fit, recorded, call, float(losses[0]) if starts_alike and len(losses) else None)

    def _claim(self, fit: Fit, settings: dict[str, Any], loaded: Loaded | None) -> None:
        self._team.gather("the directory")  # The other processes' callbacks have accepted the fit too.
        if not self._team.is_leader:
            return
        if not self._fits or not self.directory.is_claimed:
            self._store.prove_round_trip(fit.learner.split.parts.adapter.named_arrays())
        if loaded:
            self._store.go_back_to(loaded.path)
        self.directory.claim(settings, afresh=loaded is None)
        self._newest = None

    def _matching(self, fit: Fit, call: dict[str, Any], defaults: dict[str, Any]) -> Loaded:
        """Return the newest whole checkpoint, if this call repeats the next fit that it records.

        A recorded fit that failed may have been taken out of the script since, so it is passed over if it differs.
        """
        if self._newest is None or self._listed != self._store.paths():
            self._listed = self._store.paths()
            self._newest = self._store.load_first(self._listed[::-1])
        recorded, changes = self._newest.state["fits"], ["the checkpoints changed while they were being resumed"]
        # The first release recorded MLflow and what the module had sown, which have no effect on training.
        ignored = {"callback MLflow", *(f"model {name}" for name in fit.learner.split.parts.adapter.transient_names())}
        ignored |= {
            f"callback {key}" for key, callback in keyed_callbacks(fit.hooks.callbacks).items() if callback.is_observer
        }
        number = len(self._fits) + 1
        for number in range(len(self._fits) + 1, len(recorded) + 1):
            changes = list(differences(recorded[number - 1], call, defaults, ignored, is_last=number == len(recorded)))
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

    def _replay(self, fit: Fit, call: dict[str, Any], newest: Loaded, keeper: Callable[..., FitKeeper]) -> FitResult:
        """End a fit as it ended before, writing nothing: a later one has built on it.

        One that failed is run on to its failure, so that the script takes the same path.
        """
        recorded = newest.state["fits"][: len(self._fits) + 1]
        outcome, name, own = recorded[-1]["outcome"], f"Fit number {len(recorded)}", None
        with suppress(CheckpointError):
            if outcome["checkpoint"] and self._team.is_leader:
                own = self._store.load_first([self._store.path / outcome["checkpoint"]])
        if own := self._for_all(own):
            self._warn_of_drift(fit, call, own, newest)
            put_back(fit, own)
        self._fits = recorded
        if not own and not outcome["error"]:
            self._has_skipped_a_fit = True
            warn(
                f"{name} has ended, but its checkpoint is missing or damaged. Its result is from the history; the "
                "module gets its weights in the next fit."
            )
            epochs, steps = outcome["span"]
            history = slice_history(
                history_from_checkpoint(newest.state["history"]), epochs, steps, [*fit.run.scores, "lr"]
            )
            return new_fit_result(
                history,
                fit.run.model,
                fit.run.definitions,
                stop_reason=outcome["stop_reason"],
                best_epoch=outcome["best_epoch"],
            )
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
