"""What lies behind a trainer's methods: its settings and state, and starting runs from them."""

import functools
import inspect
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fitkit.adapters.base import Filter
from fitkit.base.arguments import flag, optional_count, seed_number, whole_number
from fitkit.base.interrupt import Interrupter, interrupter_for_run
from fitkit.base.scores import TRAIN, VALID
from fitkit.callbacks.base import Callback, checked_callbacks
from fitkit.callbacks.checkpoint import Checkpoint
from fitkit.callbacks.display.choose import displays, with_displays
from fitkit.callbacks.recorder import Recorder
from fitkit.data.stream import Data, Stream, as_data, is_one_shot
from fitkit.data.stream_reader import training_reader
from fitkit.errors import DataError
from fitkit.feeds.choose import BatchSpec, source_of, steps_per_epoch
from fitkit.history import History
from fitkit.inference.evaluate import Evaluator
from fitkit.loop.evaluate_all import assess
from fitkit.loop.fit import Fit, Plan
from fitkit.loop.identity import callback_facts, defaults_of
from fitkit.loop.resume import Session
from fitkit.model import CompiledModel, parts_of, record_vocabulary
from fitkit.parallel.choosing import choose_devices
from fitkit.parallel.consistency import SAME_SCRIPT
from fitkit.records.events import Run
from fitkit.records.results import Evaluation, FitResult, TrainerState
from fitkit.runtime.learner import BodyScale, Learner, OptimizerState
from fitkit.runtime.parts import ModelParts
from fitkit.runtime.preflight import BoundSplit
from fitkit.schedules import Schedule
from fitkit.step.supervised import Supervised
from fitkit.storage.run_directory import versions


class Runner:
    """The base of `Trainer`, whose docstring explains the arguments."""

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
        devices: Any = None,
        shard: str = "data",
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
        self._model, self._devices = model, choose_devices(devices, shard, parts_of(model).adapter.arrays())
        self._team = self._devices.team
        self._train = as_data("train", train)
        self._valid = None if valid is None else as_data("valid", valid)
        if is_one_shot(self._valid):
            raise DataError(
                "valid is a stream over one iterator, so each validation would see other batches. Give fk.Stream a "
                "list of them, or the function that makes them."
            )
        self._shuffle, self._drop_last = flag("shuffle", shuffle), flag("drop_last", drop_last)
        self.batch_size = batch_size
        self._seed = seed_number(seed)
        self._callbacks = checked_callbacks(callbacks)
        self._displays = displays(progress)
        self._steps_per_call = optional_count("steps_per_call", steps_per_call)
        self._validation: dict[str, Any] = {
            "validate_every": whole_number("validate_every", validate_every),
            "validate_every_steps": optional_count("validate_every_steps", validate_every_steps),
        }
        if self._valid is None and (validate_every != 1 or validate_every_steps):
            raise ValueError("validate_every and validate_every_steps need a validation set, and none was given.")
        self._grad_norm = flag("track_grad_norm", track_grad_norm)
        self._metrics: list[Any] = []
        self._reader = training_reader(self._train) if isinstance(self._train, Stream) else None
        self._state = TrainerState()
        self._optimizer_state = OptimizerState()
        self._busy = threading.Lock()
        self._last_fit: FitResult | None = None
        self._label = None if label is None else str(label)
        self.interrupter = Interrupter() if interrupter is None else interrupter
        if directory is None and if_exists != "error":
            raise ValueError(f"if_exists={if_exists!r} needs a directory, and none was given. Pass directory=.")
        self._session = None if directory is None else Session(directory, if_exists, self._state.history, self._team)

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
    def devices(self) -> list[Any]:
        """Those of all processes."""
        return self._devices.all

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

    def _parts(self) -> ModelParts:
        parts = parts_of(self._model).on(self._devices)
        return parts.with_objective(functools.reduce(Supervised.with_metrics, self._metrics, parts.objective))

    def _split_of(self, parts: ModelParts, data: Any, epoch: int) -> BoundSplit:
        source = source_of(parts.encoder, parts.devices, TRAIN, data, self._batch_spec(parts), epoch)
        return BoundSplit(parts, source, self._seed)

    def _batch_spec(self, parts: ModelParts) -> BatchSpec:
        return BatchSpec(
            self._batch_size, self._drop_last, self._seed if self._shuffle else None, parts.update.accumulate
        )

    def _training_split(self, trainable: Filter | None = None) -> BoundSplit:
        parts = self._parts() if trainable is None else self._parts().with_trainable(trainable)
        return self._split_of(parts, self._reader or self._train, self._state.epoch + 1)

    def _informed_parts(self) -> ModelParts:
        """Before the first fit, the training set has yet to give its names, and a Linen module its variables."""
        return self._parts() if self._state.step or self._busy.locked() else self._training_split().parts

    def _steps_in(self, epochs: int) -> int | None:
        epochs = whole_number("epochs", epochs)
        steps = steps_per_epoch(self._train, self._batch_spec(parts_of(self._model)), self._team)
        return steps and epochs * steps

    def _evaluator(self, parts: ModelParts, name: str, data: Data) -> Evaluator:
        return Evaluator(parts, name, data, self._batch_size, self._steps_per_call)

    def _settings(self, parts: ModelParts) -> dict[str, Any]:
        config = replace(self._model.config, metrics=tuple(metric.name for metric in parts.objective.metrics))
        batches = {"batch_size": self._batch_size, "shuffle": self._shuffle, "drop_last": self._drop_last}
        return {**asdict(config), **batches, "seed": self._seed, **self._validation, "grad_norm": self._grad_norm}

    def _defaults(self) -> dict[str, Any]:
        """What a setting was in a run that was recorded before the setting existed: its default, by its name."""
        defaults = {"grad_norm": False}  # The stored name of track_grad_norm.
        for _, method in inspect.getmembers(type(self), inspect.isfunction):
            defaults |= defaults_of(method)
        return defaults | defaults_of(Runner) | defaults_of(type(self._model.config))

    @contextmanager
    def _running(self) -> Iterator[Run]:
        """Call it with the `_busy` lock held, which it releases."""
        try:
            with interrupter_for_run(self._interrupter) as control:
                about = (parts_of(self._model).adapter.description, self._label, self.directory)
                place = (self._state.epoch, self._state.step)
                with self._team.together(control):
                    yield Run(self._model.module, *about, *place, _control=control, _shared=self._interrupter)
        finally:
            self._busy.release()

    def _evaluate(self, sets: Mapping[str, Data], last_fit: FitResult | None) -> Evaluation:
        with self._team.together():
            parts = self._informed_parts()
            evaluators = [self._evaluator(parts, name, data) for name, data in sets.items()]
            if not self._busy.acquire(blocking=False):  # From a callback: it fires no hook, and no stop is for it.
                return assess(evaluators, Run(parts.adapter.module, parts.adapter.description), [])
            return self._assess(parts, evaluators, last_fit)

    def _assess(self, parts: ModelParts, evaluators: list[Evaluator], last_fit: FitResult | None) -> Evaluation:
        logging: Any = self._session.evaluating(self._settings(parts)) if self._session else nullcontext([])
        with self._running() as run, logging as logs:
            run.settings = self._settings(parts)
            listeners = with_displays(self._displays, [*self._callbacks, *logs], self._team.is_leader)
            return assess(evaluators, run, listeners, last_fit)

    def _require_same_settings(self, epochs: int, schedule: Schedule, callbacks: list[Callback]) -> None:
        if self._team.is_alone:
            return
        facts = self._settings(self._parts()) | {"epochs": epochs, **schedule.describe(), **versions()}
        facts |= {"step": self._state.step, "steps_per_call": self._steps_per_call, "shard": self._devices.shard}
        facts |= {"devices": self._devices.mesh and (self._devices.mesh.shape_tuple, self._devices.mesh.device_ids)}
        facts |= {"if_exists": self._session.directory.if_exists if self._session else "no directory"}
        facts |= callback_facts(callbacks)
        facts |= {"checkpoints": [vars(callback) for callback in callbacks if isinstance(callback, Checkpoint)]}
        self._team.require_same("their settings", facts, SAME_SCRIPT, ValueError)

    def _fit(
        self,
        epochs: int,
        schedule: Schedule,
        callbacks: Iterable[Callback],
        *,
        trainable: Filter | None = None,
        body_scale: BodyScale | None = None,
    ) -> FitResult:
        own = [*self._callbacks, *checked_callbacks(callbacks)]
        listeners = [Recorder(self._state), *with_displays(self._displays, own, self._team.is_leader)]
        if self._session is None and any(isinstance(listener, Checkpoint) for listener in listeners):
            raise ValueError("fk.Checkpoint has nowhere to write. Give the Trainer a directory.")
        if not self._busy.acquire(blocking=False):
            raise RuntimeError("This trainer is busy already. Wait for that run to end, or use another trainer.")
        with self._running() as run:
            self._require_same_settings(int(epochs), schedule, own)
            self._last_fit = None
            learner = Learner(
                self._training_split(trainable),
                self._optimizer_state,
                self._seed,
                track_grad_norm=self._grad_norm,
                body_scale=body_scale,
            )
            parts = learner.split.parts
            run.model, run._continues = parts.adapter.description, body_scale is not None
            run.settings = {**self._settings(parts), "epochs": int(epochs), **schedule.describe()}
            validator = None if self._valid is None else self._evaluator(parts, VALID, self._valid)
            record_vocabulary(self._model, parts.vocabulary)
            plan = Plan(int(epochs), schedule, self._steps_per_call, **self._validation)
            fit = Fit(plan, learner, validator, self._state, run, listeners)
            self._last_fit = (
                self._session.fit(fit, self._settings(parts), self._defaults()) if self._session else fit.execute()
            )
            return self._last_fit
