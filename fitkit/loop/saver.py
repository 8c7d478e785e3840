"""Taking a fit's snapshots, and putting a fit back where one was taken."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fitkit.errors import CheckpointError
from fitkit.history import history_to_checkpoint, restore_history, slice_history
from fitkit.loop.fit import Fit
from fitkit.loop.identity import keyed_callbacks
from fitkit.parallel.arrays import is_finite
from fitkit.parallel.codec import encode, stored_names
from fitkit.records.results import Scores
from fitkit.storage.checkpoint_store import CheckpointStore, Loaded, Snapshot, best_first


class Policy(Protocol):
    every_steps: int | None
    keep_last: int
    keep_best: int

    def _is_time(self, seconds_since_save: float) -> bool: ...
    def _wants_epoch(self, epoch: int, seconds_since_save: float, seconds_per_save: float) -> bool: ...


def put_back(fit: Fit, loaded: Loaded) -> None:
    """Restore all but the callbacks, whose state is set after they have begun."""
    saved, run, state = loaded.state, fit.run, fit.state
    fit.learner.split.parts.adapter.restore(saved["weights"], loaded.path, layout=saved.get("layout"))
    fit.learner.set_optimizer_state(saved["optimizer"])
    state.epoch, state.step, state.best_valid_loss = saved["epoch"], saved["step"], saved["best_valid_loss"]
    restore_history(state.history, saved["history"])  # In place: others hold this object.
    run.first_epoch, run.first_step, run.best_epoch = saved["first_epoch"], saved["first_step"], saved["best_epoch"]
    run.epochs, run.epoch = run.first_epoch + fit.plan.epochs - 1, state.epoch + (saved["split"] is not None)
    run.step, run.resumed = state.step, True
    run.history = slice_history(
        state.history, (run.first_epoch, state.epoch), (run.first_step, state.step), [*run.scores, "lr"]
    )
    fit.split, fit.validated = saved["split"], saved["validated"]
    run._rate_scale, run.is_mid_epoch = saved.get("rate_scale", (1, 0)), saved.get("is_between_steps", False)
    fit.training.begin(**saved["training"])
    is_within_an_epoch = saved["split"] is not None and fit.training.done > 0
    fit.learner.split.source.set_state(saved.get("data"), state.epoch + is_within_an_epoch)
    if saved["final_reason"] is not None:
        run.stop(saved["final_reason"], final=True)


@dataclass(eq=False)
class FitKeeper:
    """`fits` has the identity of each fit so far, this one last. With `read_only` nothing is saved.

    Every process takes part in a snapshot. The first one alone has the store and the clock, and decides.
    """

    fit: Fit
    store: CheckpointStore
    policy: Policy
    monitor: str
    merit_of: Callable[[Scores], float]
    fits: list[dict[str, Any]]
    loaded: Loaded | None
    read_only: bool

    def __post_init__(self) -> None:
        self._team = self.fit.team
        self._callbacks = keyed_callbacks(self.fit.hooks.callbacks)
        self._saved_at, self._snapshot_seconds = time.perf_counter(), 0.0
        self._saved_position = self._position() if self.loaded else None
        self._unsaved_best: list[Snapshot] = []
        self._last_merit: float | None = None
        self._merits: list[float] = []

    def restore(self) -> None:
        abouts = {} if self.read_only or not self._team.is_leader else self.store.abouts()
        self._merits = [abouts[path]["merit"] for path in best_first(abouts) if abouts[path]["monitor"] == self.monitor]
        if self.loaded:  # What on_fit_begin does to the module was done before the checkpoint too.
            saved = self.loaded.state
            self.fit.learner.split.parts.adapter.restore(saved["weights"], self.loaded.path, layout=saved.get("layout"))
        for key, callback in self._callbacks.items():
            if self.loaded and key in self.loaded.state["callbacks"]:  # A tracker may have been added since.
                self.fit.hooks.call(callback, "set_state", self.loaded.state["callbacks"][key])
            else:  # A state that cannot be saved is refused now, not at the first checkpoint.
                encode(self.fit.hooks.call(callback, "get_state"), [], f"{key}.get_state()")
        self.loaded = None

    def is_due(self) -> bool:
        is_time = self.policy._is_time(time.perf_counter() - self._saved_at)
        return self._team.is_leader and is_time and not self.store.is_busy

    def after_steps(self) -> None:
        period = self.policy.every_steps
        if (period and self.fit.state.step % period == 0) or self._team.any("a save by the clock", self.is_due()):
            self._save()

    def after_epoch(self, scores: Scores) -> None:
        merit, keep = min(self.merit_of(scores), np.finfo(float).max), self.policy.keep_best
        is_best = merit > -math.inf and sum(other >= merit for other in self._merits) < keep
        self._last_merit = merit if merit > -math.inf else None
        if is_best:
            self._merits = sorted([*self._merits, merit], reverse=True)[:keep]
        if self.fit.is_over() and self.fit.control.error is None:
            return
        cost = math.inf if self.store.is_busy else self.store.seconds_per_save + self._snapshot_seconds
        is_wanted = self.policy._wants_epoch(self.fit.state.epoch, time.perf_counter() - self._saved_at, cost)
        is_wanted, is_best = self._team.gather("a save after an epoch", is_wanted, is_best)[0]
        if is_wanted:
            self._save()
        elif is_best:  # It goes out with the next save; a kill before that repeats this epoch anyway.
            still_best = [old for old in self._unsaved_best if old.about["merit"] >= self._merits[-1]]
            self._unsaved_best = still_best + self._snapshots()

    def save_now(self) -> None:
        self._save()
        self.store.wait()
        if self.fit.control.error is not None:
            raise self.fit.control.error
        self._team.gather("a save that is on the disk")  # A signal may end the processes next.

    def finish(self) -> None:
        """After an error the state is in doubt, so only what was taken before it is written."""
        if self.fit.control.error is None:
            self._save()
        elif not isinstance(self.fit.control.error, KeyboardInterrupt | CheckpointError):
            self._write([])
        if not isinstance(self.fit.control.error, KeyboardInterrupt):  # A second Ctrl-C waits for nothing.
            self.store.wait()

    def _position(self) -> Any:
        fit = self.fit
        return (
            fit.state.step,
            fit.state.epoch,
            fit.split,
            fit.validated,
            fit.run._final_reason,
            fit.run.is_mid_epoch,
        )

    def _save(self) -> None:
        if not self.read_only and self._team.any("a save", self._position() != self._saved_position):
            self._write(self._snapshots())
            self._saved_position = self._position()

    def _write(self, snapshots: list[Snapshot]) -> None:
        positions = [snapshot.about for snapshot in snapshots]
        snapshots = [best for best in self._unsaved_best if best.about not in positions] + snapshots
        self._unsaved_best = []
        if snapshots and self._team.is_leader:
            self.store.save(snapshots, self.policy.keep_last, self.policy.keep_best, self.fit.control.fail)
            self._saved_at = time.perf_counter()

    def _snapshots(self) -> list[Snapshot]:
        """One, or none if a callback has left parameters that are not finite."""
        fit, run, state, began = self.fit, self.fit.run, self.fit.state, time.perf_counter()
        if self._team.any(
            "a snapshot", not all(map(is_finite, self.fit.learner.split.parts.adapter.named_params().values()))
        ):
            return []
        parts = fit.learner.split.parts
        saved = {
            "fits": self.fits,
            "weights": self.fit.learner.split.parts.adapter.named_arrays(),
            "layout": self.fit.learner.split.parts.adapter.layout(),
            "classes": stored_names(parts.vocabulary.classes, "y"),
            "columns": stored_names(parts.vocabulary.columns, "x"),
            "optimizer": fit.learner.get_optimizer_state(),
            **vars(state),
            "history": history_to_checkpoint(state.history),
            **{key: getattr(run, key) for key in ("first_epoch", "first_step", "best_epoch")},
            "final_reason": run._final_reason,
            "split": fit.split,
            "validated": fit.validated,
            "training": fit.training.get_state(),
            "rate_scale": run._rate_scale,
            "is_between_steps": run.is_mid_epoch,
            "data": fit.learner.split.source.get_state(),
            "callbacks": {key: fit.hooks.call(callback, "get_state") for key, callback in self._callbacks.items()},
        }
        merit = self._last_merit if fit.split is None else None
        about = {
            "fit": len(self.fits),
            "step": state.step,
            "epoch": state.epoch,
            "monitor": self.monitor,
            "merit": merit,
        }
        arrays: list[np.ndarray] = []
        with self._team.collectively("a snapshot's arrays"):
            snapshot = Snapshot(about, encode(saved, arrays), arrays)
        self._snapshot_seconds = time.perf_counter() - began
        return [snapshot] if self._team.is_leader else []
