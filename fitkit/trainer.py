"""A compiled model together with its data."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

from fitkit.analysis.importance import Importance
from fitkit.analysis.predictions import Predictions
from fitkit.analysis.sweep import RateSweep
from fitkit.base.arguments import flag, number_within, positive_number, whole_number
from fitkit.base.interrupt import interrupter_for_run
from fitkit.base.scores import TEST, VALID
from fitkit.base.text import counted
from fitkit.callbacks.base import Callback, checked_callback, checked_callbacks
from fitkit.callbacks.early_stopping import STOPPED_EARLY, EarlyStopping
from fitkit.data.stream import Data, Stream, as_data, as_inputs
from fitkit.data.stream_reader import second_reader
from fitkit.errors import DataError
from fitkit.history import slice_history
from fitkit.inference.get_preds import get_preds
from fitkit.inference.importance import permutation_importance
from fitkit.loop.evaluate_all import named_sets
from fitkit.loop.lr_find import sweep
from fitkit.model import overview_of, parts_of
from fitkit.records.events import Run
from fitkit.records.results import Evaluation, FitResult, Scores, only_scores
from fitkit.render.html import card, name_value_table
from fitkit.runner import Runner
from fitkit.runtime.learner import BodyScale
from fitkit.schedules import Constant, OneCycle, Sweep, known_length, resolve_schedule

_PCT_START, _DIV, _DIV_FINAL, _MOMS = 0.25, 25, 1e5, (0.95, 0.85, 0.95)


class Trainer(Runner):
    """Trains `model.module` in place. Weights, optimizer state and counters carry on from fit to fit.

    Each epoch sees every row once: with `shuffle` in an order that depends on `(seed, epoch)` alone, and with
    `drop_last` without a short last batch. `steps_per_call` fixes how many steps the device runs between reports; it
    changes no bit of the result.

    `callbacks` serve every fit and evaluation. `progress` is True, False, "dashboard" or a callback that takes over
    the display, and `label` names the run there and in logs. Trainers with one `interrupter` stop together.

    `devices` is a count, a list or a `Mesh`, by default all of them; `batch_size` counts the rows of all together.
    `shard` is "data", for a whole copy of the model on each, or "fsdp", to split weights and optimizer state.

    Validation runs every `validate_every` epochs and after the last, and also every `validate_every_steps` steps.
    `track_grad_norm` adds the gradients' norm, before clipping, to the history.

    Nothing is written without `directory`. With it the run is logged and checkpointed, and if it holds a run
    already, `if_exists` is "error", "overwrite" or "resume".

    >>> import fitkit as fk, numpy as np
    >>> from flax import nnx
    >>> x = np.linspace(-1, 1, 64)[:, None]
    >>> model = fk.compile(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), loss="mse", optimizer="sgd", lr=0.5)
    >>> result = fk.Trainer(model, (x, 3 * x), progress=False).fit(20)
    >>> round(float(model.predict([[1.0]])[0, 0]), 2)
    3.0
    """

    def add_callback(self, callback: Callback) -> Self:
        """For every later fit and evaluation of this trainer."""
        self._callbacks.append(checked_callback(callback))
        return self

    def add_metric(self, metric: Any) -> Self:
        """Track one more metric, or `{output: metric}`, in this trainer. The compiled model keeps its own."""
        added = metric if isinstance(metric, Mapping) else [metric]
        self._parts().objective.with_metrics(added)  # Refuses a clash now.
        self._metrics.append(added)
        return self

    def fit(self, epochs: int, *, lr: Any = None, callbacks: Iterable[Callback] = ()) -> FitResult:
        """Train for `epochs` more epochs. `lr` is a number or an Optax schedule, which starts from its step 0."""
        optimizer, steps = parts_of(self._model).update.optimizer, self._steps_in(epochs)
        if lr is None:
            return self._fit(epochs, Constant(optimizer.lr or math.nan), callbacks)
        optimizer.require_rate("fit(lr=...)")
        return self._fit(epochs, resolve_schedule(lr, steps), callbacks)

    def fit_one_cycle(
        self,
        epochs: int,
        max_lr: float | None = None,
        *,
        pct_start: float = _PCT_START,
        div: float = _DIV,
        div_final: float = _DIV_FINAL,
        moms: tuple[float, float, float] | None = _MOMS,
        callbacks: Iterable[Callback] = (),
    ) -> FitResult:
        """Train with a rate that rises from `max_lr / div` to `max_lr`, then falls to `max_lr / div_final`.

        `max_lr` defaults to the compiled rate. The momentum of a named optimizer follows `moms`.
        """
        default = parts_of(self._model).update.optimizer.require_rate("fit_one_cycle")
        peak = default if max_lr is None else max_lr
        cycle = OneCycle.checked(
            known_length("fit_one_cycle", self._steps_in(epochs)), peak, pct_start, div, div_final, moms
        )
        return self._fit(epochs, cycle, callbacks)

    def fit_with_early_stopping(
        self,
        epochs: int,
        patience: int = 5,
        *,
        monitor: str = "val_loss",
        min_delta: float = 1e-3,
        restore_best: bool = True,
        lr: Any = None,
        callbacks: Iterable[Callback] = (),
    ) -> FitResult:
        """`fit` for at most `epochs` epochs, with `fk.EarlyStopping`."""
        stopper = EarlyStopping(patience, monitor=monitor, min_delta=min_delta, restore_best=restore_best)
        return self.fit(epochs, lr=lr, callbacks=[stopper, *checked_callbacks(callbacks)])

    def fine_tune(
        self,
        epochs: int,
        head: Any,
        max_lr: float | None = None,
        *,
        head_epochs: int = 1,
        body_scale: float = 0.1,
        callbacks: Iterable[Callback] = (),
    ) -> FitResult:
        """One cycle of `head_epochs` for the filter `head` alone, then one of `epochs` for all that is trainable.

        In the second, the rate outside the head is multiplied by `body_scale`. The result covers both.
        """
        parts, callbacks = parts_of(self._model), checked_callbacks(callbacks)
        default = parts.update.optimizer.require_rate("fine_tune")
        peak = default if max_lr is None else max_lr
        lengths = [known_length("fine_tune", self._steps_in(count)) for count in (head_epochs, epochs)]
        cycles = [OneCycle.checked(steps, peak, _PCT_START, _DIV, _DIV_FINAL, _MOMS) for steps in lengths]
        body = BodyScale(head, number_within("body_scale", body_scale, 0))
        alone = head if parts.update.trainable is None else parts.adapter.intersect(head, parts.update.trainable)
        epoch, step = self._state.epoch + 1, self._state.step + 1
        result = self._fit(head_epochs, cycles[0], callbacks, trainable=alone)
        if result.stop_reason is None or result.stop_reason.startswith(STOPPED_EARLY):
            result = self._fit(epochs, cycles[1], callbacks, body_scale=body)
        both = slice_history(self.history, (epoch, self._state.epoch), (step, self._state.step), list(result.history))
        self._last_fit = replace(result, history=both)
        return self._last_fit

    def lr_find(self, start_lr: float = 1e-7, end_lr: float = 10.0, steps: int = 100) -> RateSweep:
        """Train a copy of the model at a rate that grows at each step, until the loss blows up. It leaves no trace."""
        parts = self._parts()
        parts = replace(
            parts,
            adapter=parts.adapter.clone(),
            objective=parts.objective.without_metrics(),
            update=replace(parts.update, ema=None),
        )
        parts.update.optimizer.require_rate("lr_find")
        start = positive_number("start_lr", start_lr)
        schedule = Sweep(
            start, number_within("end_lr", end_lr, 2 * start, 1e30), whole_number("steps", steps, least=10)
        )
        data = second_reader(self._train, for_training=True) if isinstance(self._train, Stream) else self._train
        with interrupter_for_run(self._interrupter) as control, self._team.together(control):
            self._require_same_settings(schedule.steps, schedule, [])
            return sweep(
                self._split_of(parts, data, 1), schedule, self._seed, Run(parts.adapter.module, _control=control)
            )

    def get_preds(self, data: Any = None, *, with_x: bool = False, tta: int = 0) -> Predictions:
        """Return predictions for `data`, by default the validation set, in the data's order."""
        name, data = (
            (VALID, self._default_data())
            if data is None
            else ("", as_inputs("data", data, parts_of(self._model).vocabulary.narrowed))
        )
        with self._team.together():
            parts = self._informed_parts()
            return get_preds(parts, name, data, self._batch_size, flag("with_x", with_x), tta)

    def evaluate(self, data: Any = None) -> Scores:
        """Return the loss and the metrics of `data`, by default the validation set."""
        named = {VALID: self._default_data()} if data is None else {TEST: as_data("data", data)}
        return only_scores(self._evaluate(named, None))

    def evaluate_all(self, named: Mapping[str, Any]) -> Evaluation:
        """Score each named set, in order, and add the scores to the last fit's summary."""
        return self._evaluate(named_sets(named), self._last_fit)

    def permutation_importance(
        self, data: Any = None, *, metric: Any = "loss", repeats: int = 5, seed: int = 0, axis: int = -1
    ) -> Importance:
        """As the compiled model's; by default on the validation set."""
        data = self._default_data() if data is None else as_data("data", data)
        with self._team.together():
            return permutation_importance(self._informed_parts(), data, self._batch_size, metric, repeats, seed, axis)

    def stop(self, reason: str = "stop requested") -> None:
        """End the fit or evaluation that is under way, which returns with this reason. Thread-safe."""
        self._interrupter.stop(reason)

    def __repr__(self) -> str:
        rows = f"train={_size(self._train)}" + (f", valid={_size(self._valid)}" if self._valid else "")
        return f"Trainer({self._model!r}, {rows}, batch_size={self._batch_size}, epoch={self._state.epoch})"

    def _repr_html_(self) -> str:
        sets = {"training": self._train, "validation": self._valid}
        rows = ", ".join(f"{name}: {_size(data)}" for name, data in sets.items() if data is not None)
        done = f"{counted(self._state.epoch, 'epoch')}, {counted(self._state.step, 'step')}"
        own = {"data": rows, "batch size": self._batch_size, "trained": done, "directory": self.directory}
        return card(
            "Trainer", parts_of(self._model).adapter.description, name_value_table({**overview_of(self._model), **own})
        )

    def _default_data(self) -> Data:
        if self._valid is None:
            raise DataError("This trainer has no validation set. Pass the data to use, such as trainer.train_data.")
        return self._valid


def _size(data: Data) -> str:
    return repr(data) if isinstance(data, Stream) else counted(len(data), "row")
