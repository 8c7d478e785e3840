"""What a checkpoint holds, and how a fit is put back where one was taken.

The keys are a stored format: see docs/formats.md. The `storage` package writes the values, whatever they are.
"""

from collections.abc import Sequence
from itertools import count
from typing import Any

from fitkit.callbacks.base import Callback, overrides
from fitkit.history import history_to_checkpoint, restore_history, slice_history
from fitkit.loop.fit import Fit
from fitkit.storage.checkpoint_store import Loaded
from fitkit.storage.vocabulary_format import stored_names

# One fit call, as JSON: its settings, digests of what it computes, and once another has followed it, its outcome.
FitRecord = dict[str, Any]


def checkpoint_state(fit: Fit, records: list[FitRecord]) -> dict[str, Any]:
    """Return everything that is needed to go on from here. All processes must call it together.

    Args:
        fit: Its module must be up to date.
        records: Those of each of the trainer's fits so far, with this one last.
    """
    vocabulary = fit.learner.split.parts.vocabulary
    callbacks = stateful_callbacks(fit.hooks.callbacks)
    return {
        "fits": records,
        "weights": fit.adapter.named_arrays(),
        "layout": fit.adapter.layout(),
        "classes": stored_names(vocabulary.classes, "y"),
        "columns": stored_names(vocabulary.columns, "x"),
        "optimizer": fit.learner.get_optimizer_state(),
        **fit.cursor.get_state(),
        "data": fit.learner.split.source.get_state(),
        "history": history_to_checkpoint(fit.state.history),
        "best_valid_loss": fit.state.best_valid_loss,
        "best_epoch": fit.run.best_epoch,
        "final_reason": fit.stopper.final_reason,
        "callbacks": {key: fit.hooks.call(callback, "get_state") for key, callback in callbacks.items()},
    }


def restore_fit(fit: Fit, loaded: Loaded) -> None:
    """Restore all but the callbacks, which must begin first."""
    saved = loaded.state
    cursor = fit.cursor
    _restore_weights(fit, loaded)
    fit.learner.set_optimizer_state(saved["optimizer"])
    cursor.set_state(saved)
    fit.show_position()
    fit.learner.split.source.set_state(saved.get("data"), cursor.epoch_of_the_last_step)

    restore_history(fit.state.history, saved["history"])
    epochs = (cursor.first_epoch, cursor.finished_epochs)
    steps = (cursor.first_step, cursor.step)
    fit.run.history = slice_history(fit.state.history, epochs, steps, [*fit.run.scores, "lr"])
    fit.state.best_valid_loss = saved["best_valid_loss"]
    fit.run.best_epoch = saved["best_epoch"]
    fit.run.resumed = True
    if saved["final_reason"] is not None:
        fit.stopper.stop(saved["final_reason"], final=True)


def restore_callbacks(fit: Fit, loaded: Loaded) -> None:
    """Give the callbacks their states, after `on_fit_begin`."""
    _restore_weights(fit, loaded)  # What `on_fit_begin` does to the module was done before the checkpoint too.
    states = loaded.state["callbacks"]
    for key, callback in stateful_callbacks(fit.hooks.callbacks).items():
        if key in states:  # A tracker may have been added since.
            fit.hooks.call(callback, "set_state", states[key])


def stateful_callbacks(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Return the callbacks that keep state, by their keys in a checkpoint: "EarlyStopping", "EarlyStopping 2", ..."""
    by_key: dict[str, Callback] = {}
    for callback in callbacks:
        if overrides(callback, "get_state"):
            name = type(callback).__name__
            keys = (f"{name} {number}" if number > 1 else name for number in count(1))
            by_key[next(key for key in keys if key not in by_key)] = callback
    return by_key


def _restore_weights(fit: Fit, loaded: Loaded) -> None:
    fit.adapter.restore(loaded.state["weights"], loaded.path, layout=loaded.state.get("layout"))
