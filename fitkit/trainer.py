"""A compiled model together with its data."""

import functools
import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from flax import nnx

from fitkit.analysis.importance import Importance
from fitkit.analysis.predictions import Predictions
from fitkit.analysis.sweep import RateSweep
from fitkit.arguments import flag, number_within, positive_number, seed_number, whole_number
from fitkit.callbacks.base import Callback, checked_callback, checked_callbacks
from fitkit.callbacks.checkpoint import Checkpoint
from fitkit.callbacks.displays import displays, with_displays
from fitkit.callbacks.early_stopping import EarlyStopping
from fitkit.callbacks.recorder import Recorder
from fitkit.data.batching import Batching
from fitkit.data.reading import Reader, second_reader
from fitkit.data.stream import Data, Stream, as_data, as_inputs
from fitkit.engine import inference
from fitkit.engine.assessment import assess, named_sets
from fitkit.engine.evaluation import Evaluator
from fitkit.engine.learner import Learner, OptimizerState
from fitkit.engine.loop import Fit, Plan
from fitkit.engine.permuting import permutation_importance
from fitkit.engine.recipe import Recipe
from fitkit.engine.sources import Cutting, source_of
from fitkit.engine.split import Split
from fitkit.engine.sweeping import sweep
from fitkit.errors import DataError
from fitkit.events import Run
from fitkit.history import History
from fitkit.interrupt import Interrupter
from fitkit.markup import card, facts
from fitkit.model import CompiledModel
from fitkit.results import Evaluation, FitResult, Scores, TrainerState
from fitkit.schedules import Constant, OneCycle, Schedule, Sweep, known_length, resolve_schedule
from fitkit.scoring import TEST, TRAIN, VALID
from fitkit.session import Session
from fitkit.text import counted

# Settings that a run records only when they differ from these defaults.
_IF_SET = {"accumulate": 1, "validate_every": 1, "grad_norm": False} | dict.fromkeys(
    ("ema", "trainable", "lr_scales", "augment", "validate_every_steps")
)


class Trainer:
    """Trains `model.module` in place. Weights, optimizer state and counters carry on from fit to fit.

    Each epoch sees every row once, in an order that depends on `(seed, epoch)` alone. `steps_per_call` fixes
    how many steps the device runs between reports; it changes no bit of the result. `progress` is True,
    False, "dashboard" or a callback that takes over the display. `label` names the run in displays and logs.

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

    def __init__(
        self,
        model: CompiledModel,
        train: Any,
        valid: Any = None,
        *,
        batch_size: int = 32,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        callbacks: Iterable[Callback] = (),
        progress: bool | str | Callback = True,
        directory: str | os.PathLike[str] | None = None,
        if_exists: str = "error",
        steps_per_call: int | None = None,
        validate_every: int = 1,
        validate_every_steps: int | None = None,
        track_grad_norm: bool = False,
        label: str | None = None,
        interrupter: Interrupter | None = None,
    ) -> None:
        if not isinstance(model, CompiledModel):
            raise TypeError(
                f"Trainer needs a compiled model, but got a {type(model).__name__}. "
                "Use fk.Trainer(fk.compile(module, loss=...), train)."
            )
        self._model = model
        self._train = as_data("train", train)
        self._valid = None if valid is None else as_data("valid", valid)
        self._shuffle, self._drop_last = flag("shuffle", shuffle), flag("drop_last", drop_last)
        self.batch_size = batch_size
        self._seed = seed_number(seed)
        self._callbacks = checked_callbacks(callbacks)
        self._displays = displays(progress)
        self._steps_per_call = None if steps_per_call is None else whole_number("steps_per_call", steps_per_call)
        self._validation: dict[str, Any] = {
            "validate_every": whole_number("validate_every", validate_every),
            "validate_every_steps": validate_every_steps
            if validate_every_steps is None
            else whole_number("validate_every_steps", validate_every_steps),
        }
        if self._valid is None and (validate_every != 1 or validate_every_steps):
            raise ValueError("validate_every and validate_every_steps need a validation set, and none was given.")
        self._grad_norm = flag("track_grad_norm", track_grad_norm)
        self._metrics: list[Any] = []
        self._reader = Reader(self._train, goes_on=True) if isinstance(self._train, Stream) else None
        self._state = TrainerState()
        self._optimizer_state = OptimizerState()
        self._busy = threading.Lock()
        self._last_fit: FitResult | None = None
        self._label = None if label is None else str(label)
        self.interrupter = Interrupter() if interrupter is None else interrupter
        if directory is None and if_exists != "error":
            raise ValueError(f"if_exists={if_exists!r} needs a directory, and none was given. Pass directory=.")
        self._session = None if directory is None else Session(directory, if_exists, self._state.history)

    @property
    def model(self) -> CompiledModel:
        return self._model

    @property
    def train_data(self) -> Data:
        return self._train

    @property
    def valid_data(self) -> Data | None:
        return self._valid

    @property
    def directory(self) -> Path | None:
        return self._session.directory.path if self._session else None

    @property
    def interrupter(self) -> Interrupter:
        """The object behind `stop`. Give one to several trainers to stop them together."""
        return self._interrupter

    @interrupter.setter
    def interrupter(self, value: Interrupter) -> None:
        if not isinstance(value, Interrupter):
            raise TypeError(f"interrupter is {value!r}, but it must be an fk.Interrupter.")
        self._interrupter = value

    @property
    def state(self) -> TrainerState:
        return self._state

    @property
    def history(self) -> History:
        """The history of all this trainer's fits."""
        return self._state.history

    @property
    def batch_size(self) -> int:
        """A new value holds from the next fit on."""
        return self._batch_size

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        size = whole_number("batch_size", value)
        if self._drop_last and not isinstance(self._train, Stream) and size > len(self._train):
            raise DataError(
                f"With drop_last=True, batch_size={size} leaves no step, since there are only {len(self._train)} "
                "training rows. Lower batch_size, or leave drop_last off."
            )
        self._batch_size = size

    def add_callback(self, callback: Callback) -> Self:
        self._callbacks.append(checked_callback(callback))
        return self

    def add_metric(self, metric: Any) -> Self:
        """Track one more metric, or `{output: metric}`, in this trainer. The compiled model keeps its own."""
        added = metric if isinstance(metric, Mapping) else [metric]
        self._recipe().with_metrics(added)  # Refuses a clash now.
        self._metrics.append(added)
        return self

    def fit(self, epochs: int, *, lr: Any = None, callbacks: Iterable[Callback] = ()) -> FitResult:
        """Train for `epochs` more epochs. `lr` is a number or an Optax schedule, which starts from its step 0."""
        optimizer, steps = self._model._recipe.optimizer, self._steps_in(epochs)
        if lr is None:
            return self._fit(epochs, Constant(optimizer.lr or math.nan), callbacks)
        optimizer.require_rate("fit(lr=...)")
        return self._fit(epochs, resolve_schedule(lr, steps), callbacks)

    def fit_one_cycle(
        self,
        epochs: int,
        max_lr: float | None = None,
        *,
        pct_start: float = 0.25,
        div: float = 25,
        div_final: float = 1e5,
        moms: tuple[float, float, float] | None = (0.95, 0.85, 0.95),
        callbacks: Iterable[Callback] = (),
    ) -> FitResult:
        """Train with a rate that rises from `max_lr / div` to `max_lr`, then falls to `max_lr / div_final`.

        `max_lr` defaults to the compiled rate. The momentum of a named optimizer follows `moms`.
        """
        default = self._model._recipe.optimizer.require_rate("fit_one_cycle")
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
        recipe, callbacks = self._model._recipe, checked_callbacks(callbacks)
        default = recipe.optimizer.require_rate("fine_tune")
        peak = default if max_lr is None else max_lr
        lengths = [known_length("fine_tune", self._steps_in(count)) for count in (head_epochs, epochs)]
        cycles = [OneCycle.checked(steps, peak, 0.25, 25, 1e5, (0.95, 0.85, 0.95)) for steps in lengths]
        scales = ((head, 1.0), *recipe.lr_scales, (..., number_within("body_scale", body_scale, 0)))
        epoch, step = self._state.epoch + 1, self._state.step + 1
        result = self._fit(head_epochs, cycles[0], callbacks, trainable=head)
        if result.stop_reason is None or result.stop_reason.startswith("early stopping"):
            result = self._fit(epochs, cycles[1], callbacks, lr_scales=scales)
        both = self.history._part((epoch, self._state.epoch), (step, self._state.step), list(result.history))
        self._last_fit = replace(result, history=both)
        return self._last_fit

    def lr_find(self, start_lr: float = 1e-7, end_lr: float = 10.0, steps: int = 100) -> RateSweep:
        """Train a copy of the model at a rate that grows at each step, until the loss blows up. It leaves no trace."""
        recipe = replace(self._recipe().keeping_metric(), module=nnx.clone(self._model.module), ema=None)
        recipe.optimizer.require_rate("lr_find")
        start = positive_number("start_lr", start_lr)
        schedule = Sweep(
            start, number_within("end_lr", end_lr, 2 * start, 1e30), whole_number("steps", steps, least=10)
        )
        data = second_reader(self._train) if isinstance(self._train, Stream) else self._train
        with self._interrupter._running() as control:
            return sweep(self._split_of(recipe, data, 1), schedule, self._seed, Run(recipe.module, _control=control))

    def get_preds(self, data: Any = None, *, with_x: bool = False, tta: int = 0) -> Predictions:
        """Return predictions for `data`, by default the validation set, in the data's order."""
        name, data = (VALID, self._default_data()) if data is None else ("", as_inputs("data", data))
        return inference.get_preds(self._informed_recipe(), name, data, self._batch_size, flag("with_x", with_x), tta)

    def evaluate(self, data: Any = None) -> Scores:
        """Return the loss and the metrics of `data`, by default the validation set."""
        named = {VALID: self._default_data()} if data is None else {TEST: as_data("data", data)}
        return self._evaluate(named, None)._only()

    def evaluate_all(self, named: Mapping[str, Any]) -> Evaluation:
        """Score each named set, in order, and add the scores to the last fit's summary."""
        return self._evaluate(named_sets(named), self._last_fit)

    def permutation_importance(
        self, data: Any = None, *, metric: Any = "loss", repeats: int = 5, seed: int = 0, axis: int = -1
    ) -> Importance:
        """As the compiled model's; by default on the validation set."""
        data = self._default_data() if data is None else as_data("data", data)
        return permutation_importance(self._informed_recipe(), data, self._batch_size, metric, repeats, seed, axis)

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
        return card("Trainer", self._model._recipe.description, facts({**self._model._facts(), **own}))

    def _default_data(self) -> Data:
        if self._valid is None:
            raise DataError("This trainer has no validation set. Pass the data to use, such as trainer.train_data.")
        return self._valid

    def _recipe(self) -> Recipe:
        return functools.reduce(Recipe.with_metrics, self._metrics, self._model._recipe)

    def _split_of(self, recipe: Recipe, data: Any, epoch: int) -> Split:
        cutting = Cutting(self._batch_size, self._drop_last, self._seed if self._shuffle else None, recipe.accumulate)
        return Split(source_of(recipe, TRAIN, data, cutting, epoch), self._seed)

    def _training_split(self, **changes: Any) -> Split:
        recipe = replace(self._recipe(), grad_norm=self._grad_norm, **changes)
        return self._split_of(recipe, self._reader or self._train, self._state.epoch + 1)

    def _informed_recipe(self) -> Recipe:
        """Before the first fit, the training set has yet to give its names, and a Linen module its variables."""
        return self._recipe() if self._state.step or self._busy.locked() else self._training_split().recipe

    def _steps_in(self, epochs: int) -> int | None:
        epochs = whole_number("epochs", epochs)
        if isinstance(self._train, Stream):
            batches = self._train.steps_per_epoch
        else:
            batches = Batching.of(len(self._train), self._batch_size, drop_last=self._drop_last).steps
        return batches and epochs * -(-batches // self._model._recipe.accumulate)

    def _evaluator(self, recipe: Recipe, name: str, data: Data) -> Evaluator:
        return Evaluator(recipe, name, data, self._batch_size, self._steps_per_call)

    def _settings(self, recipe: Recipe) -> dict[str, Any]:
        config = replace(self._model.config, metrics=tuple(metric.name for metric in recipe.metrics))
        batches = {"batch_size": self._batch_size, "shuffle": self._shuffle, "drop_last": self._drop_last}
        settings = {**asdict(config), **batches, "seed": self._seed, **self._validation, "grad_norm": self._grad_norm}
        return {name: value for name, value in settings.items() if name not in _IF_SET or value != _IF_SET[name]}

    @contextmanager
    def _running(self) -> Iterator[Run]:
        """Call it with the `_busy` lock held, which it releases."""
        try:
            with self._interrupter._running() as control:
                about = (
                    self._model._recipe.description,
                    self._label,
                    self.directory,
                    self._state.epoch,
                    self._state.step,
                )
                yield Run(self._model.module, *about, _control=control, _shared=self._interrupter)
        finally:
            self._busy.release()

    def _evaluate(self, sets: Mapping[str, Data], last_fit: FitResult | None) -> Evaluation:
        recipe = self._informed_recipe()
        evaluators = [self._evaluator(recipe, name, data) for name, data in sets.items()]
        if not self._busy.acquire(blocking=False):  # From a callback: it fires no hook, and no stop is meant for it.
            return assess(evaluators, Run(recipe.module, recipe.description), [])
        logging: Any = self._session.evaluating(self._settings(recipe)) if self._session else nullcontext([])
        with self._running() as run, logging as logs:
            return assess(evaluators, run, with_displays(self._displays, [*self._callbacks, *logs]), last_fit)

    def _fit(self, epochs: int, schedule: Schedule, callbacks: Iterable[Callback], **changes: Any) -> FitResult:
        own = [*self._callbacks, *checked_callbacks(callbacks)]
        listeners = [Recorder(self._state), *with_displays(self._displays, own)]
        if self._session is None and any(isinstance(listener, Checkpoint) for listener in listeners):
            raise ValueError("fk.Checkpoint has nowhere to write. Give the Trainer a directory.")
        if not self._busy.acquire(blocking=False):
            raise RuntimeError("This trainer is busy already. Wait for that run to end, or use another trainer.")
        with self._running() as run:
            self._last_fit, learner = None, Learner(self._training_split(**changes), self._optimizer_state, self._seed)
            recipe = learner.split.recipe
            run.model = recipe.description
            validator = None if self._valid is None else self._evaluator(recipe, VALID, self._valid)
            self._model._recipe = replace(self._model._recipe, classes=recipe.classes, columns=recipe.columns)
            plan = Plan(int(epochs), schedule, self._steps_per_call, **self._validation)
            fit = Fit(plan, learner, validator, self._state, run, listeners)
            self._last_fit = self._session.fit(fit, self._settings(recipe)) if self._session else fit.execute()
            return self._last_fit


def _size(data: Data) -> str:
    return repr(data) if isinstance(data, Stream) else counted(len(data), "row")
