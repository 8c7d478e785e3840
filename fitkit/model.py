"""A module together with its loss, optimizer and metrics."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fitkit.adapters import adapter_for
from fitkit.adapters.base import LoadReport
from fitkit.adapters.filters import resolve_scales
from fitkit.analysis.importance import Importance
from fitkit.analysis.predictions import Predictions
from fitkit.base.arguments import as_path, flag, known_name, number_within, whole_number
from fitkit.base.scores import TEST
from fitkit.base.text import some
from fitkit.callbacks.base import Callback, checked_callbacks
from fitkit.callbacks.display.choose import displays, with_displays
from fitkit.data.dataset import Dataset
from fitkit.data.encoder import Vocabulary
from fitkit.data.stream import Data, Stream, as_data, as_inputs
from fitkit.inference import predict as inference
from fitkit.inference.evaluate import Evaluator
from fitkit.inference.export import export
from fitkit.inference.importance import permutation_importance
from fitkit.inference.summary import layer_table
from fitkit.loop.evaluate_all import assess, named_sets
from fitkit.parallel.arrays import to_host
from fitkit.parallel.choosing import devices_of
from fitkit.records.config import Config
from fitkit.records.events import Run
from fitkit.records.results import Evaluation, Scores, only_scores
from fitkit.render.html import card, name_value_table
from fitkit.runtime.preflight import initialize
from fitkit.step.augment import resolve_augment
from fitkit.step.optimizers import DEFAULT_LR, resolve_optimizer
from fitkit.step.recipe import Recipe
from fitkit.step.supervised import resolve_heads, with_metrics
from fitkit.storage.saved_model import StoredModel, load_model, save_model
from fitkit.tracing.precision import PRECISIONS

_DEFAULT_BATCH_SIZE = 256


class CompiledModel:
    """What `fk.compile` returns. Its methods run the module in evaluation mode; only `load` changes it."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    @property
    def module(self) -> Any:
        """The module that was passed, not a copy. A Linen module is wrapped in an NNX one that holds its variables."""
        return self._recipe.adapter.module

    @property
    def variables(self) -> dict[str, Any]:
        """A Linen module's variables, as its `apply` takes them. They can be set too."""
        return self._recipe.adapter.get_variables()

    @variables.setter
    def variables(self, variables: Any) -> None:
        self._recipe.adapter.set_variables(variables)

    @contextmanager
    def _where_it_is(self) -> Iterator[Recipe]:
        recipe = self._recipe.on(devices_of(self._recipe.adapter.arrays()))
        with recipe.devices.team.together():
            yield recipe

    def _example(self, x: Any) -> Any:
        inputs = self._recipe.vocabulary.inputs("inputs", inference.first_piece(_inputs(x)))
        initialize(self._recipe, inputs)
        return inputs

    @property
    def config(self) -> Config:
        """The settings, frozen."""
        recipe = self._recipe
        optimizer, heads = recipe.optimizer, [head for head in recipe.heads if head.loss]
        losses = (
            f"{head.loss}" if head.key is None else f"{head.key}: {head.weight:g} * {head.loss}" for head in heads
        )
        metrics = tuple(metric.name for metric in self._recipe.metrics)
        return Config(
            loss=", ".join(losses),
            optimizer=optimizer.name,
            metrics=metrics,
            lr=optimizer.lr,
            weight_decay=optimizer.weight_decay,
            grad_clip=optimizer.grad_clip,
            precision=recipe.precision,
            rewrite_ops=recipe.rewrite_ops,
            accumulate=recipe.accumulate,
            ema=recipe.ema,
            trainable=None if recipe.trainable is None else _named(recipe.trainable),
            lr_scales=", ".join(f"{_named(chosen)}: {factor:g}" for chosen, factor in recipe.lr_scales) or None,
            augment=", ".join(map(_named, recipe.augment)) or None,
        )

    def predict(self, x: Any, *, batch_size: int | None = None, method: Any = None) -> Any:
        """Return the raw outputs of the module, or of its `method`, for inputs, a `Dataset` or a `Stream`, as NumPy."""
        with self._where_it_is() as recipe:
            return inference.predict(recipe, _inputs(recipe.vocabulary.narrowed(x)), _batch_size(batch_size), method)

    def get_preds(self, data: Any, *, with_x: bool = False, batch_size: int | None = None, tta: int = 0) -> Predictions:
        """Return outputs, probabilities, labels and losses for each row. Targets are optional.

        With `tta`, they are the mean over each row and so many augmented copies of it.
        """
        data = as_inputs("data", data, self._recipe.vocabulary.narrowed)
        with self._where_it_is() as recipe:
            return inference.get_preds(recipe, "", data, _batch_size(batch_size), flag("with_x", with_x), tta)

    def evaluate(
        self, data: Any, *, batch_size: int | None = None, callbacks: Iterable[Callback] = (), progress: Any = False
    ) -> Scores:
        """Return the loss and the metrics of the whole set."""
        named = {TEST: as_data("data", data)}
        return only_scores(self.evaluate_all(named, batch_size=batch_size, callbacks=callbacks, progress=progress))

    def evaluate_all(
        self,
        named: Mapping[str, Any],
        *,
        batch_size: int | None = None,
        callbacks: Iterable[Callback] = (),
        progress: Any = False,
    ) -> Evaluation:
        """Score each named set, in order. All are checked before the first is scored."""
        sets, shown, callbacks, evaluators = named_sets(named), displays(progress), checked_callbacks(callbacks), []
        with self._where_it_is() as recipe:
            for name, data in sets.items():
                evaluators.append(Evaluator(recipe, name, data, _batch_size(batch_size)))
                recipe = evaluators[-1].split.recipe  # The first set names the classes, if no fit has.
            run, team = Run(self.module, recipe.adapter.description), recipe.devices.team
            with team.together(run._control):
                return assess(evaluators, run, with_displays(shown, callbacks, team.is_leader))

    def permutation_importance(
        self,
        data: Any,
        *,
        metric: Any = "loss",
        repeats: int = 5,
        seed: int = 0,
        axis: int = -1,
        batch_size: int | None = None,
    ) -> Importance:
        """How much `metric` worsens when each feature or channel, along `axis`, is shuffled among the rows."""
        data = as_data("data", data)
        with self._where_it_is() as recipe:
            return permutation_importance(recipe, data, _batch_size(batch_size), metric, repeats, seed, axis)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights, statistics, random keys, and class and column names to one safetensors file.

        It replaces, in one move, a model that fitkit saved, and nothing else. A folder gets "model.safetensors".
        """
        self._recipe.adapter.require_initialized()
        leaves = self._recipe.adapter.named_arrays()
        with self._where_it_is() as recipe, recipe.devices.team.collectively("saving the model"):
            arrays = {name: to_host(leaf) for name, leaf in leaves.items()}
        stored = StoredModel(arrays, recipe.vocabulary.classes, recipe.vocabulary.columns, recipe.adapter.layout())
        save_model(as_path("path", path), stored, self.config.to_json())

    def load(self, path: str | os.PathLike[str], *, which: str | None = None, strict: bool = True) -> LoadReport:
        """Read a saved model, any safetensors file, or the "last" or "best" checkpoint of a run's directory.

        Without `which`, a directory gives the model that was saved into it, else its last checkpoint.
        A mismatch changes nothing. With `strict=False`, what matches is loaded and the report has the rest.
        What a module gathers as it runs, such as sown values and caches, may differ between it and the file.
        """
        path, which = as_path("path", path), which and known_name("value of which", which, ("last", "best"))
        stored = load_model(path, which)
        strict = flag("strict", strict)
        report = self._recipe.adapter.restore(
            stored.weights, path, layout=stored.layout, strict=strict, excuse_added=True
        )
        if not report.skipped:  # A new head has classes of its own.
            classes, columns = (
                stored.classes or self._recipe.vocabulary.classes,
                stored.columns or self._recipe.vocabulary.columns,
            )
            self._recipe = replace(self._recipe, vocabulary=Vocabulary(classes, columns))
        return report

    def export(self, path: str | os.PathLike[str], x: Any) -> None:
        """Write `predict` as a `jax.export` function for any number of rows like `x`'s. Needs the `export` extra."""
        with self._where_it_is() as recipe, recipe.devices.tracing():
            export(recipe, as_path("path", path), self._example(x))

    def summary(self, x: Any) -> str:
        """Return a table of the layers, with their output shapes for `x` and their sizes. Nothing is computed."""
        return layer_table(self._recipe.on(devices_of(self._recipe.adapter.arrays())), self._example(x))

    def __repr__(self) -> str:
        config = self.config
        return f"CompiledModel({self._recipe.adapter.name}, loss={config.loss!r}, optimizer={config.optimizer!r})"

    def _facts(self) -> dict[str, object]:
        config, classes = self.config, self._recipe.vocabulary.classes
        settings = {"rate": config.lr, "weight decay": config.weight_decay, "clipping at": config.grad_clip}
        optimizer = ", ".join([config.optimizer, *(f"{name} {value:g}" for name, value in settings.items() if value)])
        metrics = ", ".join(config.metrics) or None
        return {
            "loss": config.loss,
            "optimizer": optimizer,
            "metrics": metrics,
            "classes": "; ".join(map(some, classes.values())) or None,
        }

    def _repr_html_(self) -> str:
        return card("CompiledModel", self._recipe.adapter.description, name_value_table(self._facts()))


def _named(value: Any) -> str:
    """The same in every process."""
    return re.sub(r" at 0x[0-9a-f]+", "", getattr(value, "__name__", None) or repr(value))


def _inputs(x: Any) -> Data:
    return x if isinstance(x, Dataset | Stream) else Dataset(x)


def _batch_size(value: int | None) -> int:
    return _DEFAULT_BATCH_SIZE if value is None else whole_number("batch_size", value)


def compile(
    module: Any,
    *,
    loss: Any,
    optimizer: Any = "adamw",
    metrics: Any = None,
    lr: float = DEFAULT_LR,
    weight_decay: float | None = None,
    grad_clip: float | None = None,
    precision: str = "float32",
    accumulate: int = 1,
    trainable: Any = None,
    lr_scales: Any = None,
    ema: float | None = None,
    augment: Any = None,
    forward: Callable[[Any, Any, bool], Any] | None = None,
    loss_weights: Any = None,
    variables: Any = None,
    rewrite_ops: bool = True,
) -> CompiledModel:
    """Join a Flax module to a loss, an optimizer and metrics. XLA compiles later, on first use.

    `loss` is a name, an object from `fk.losses`, a function `(outputs, targets)` that gives a loss per row, or a dict
    of these by output, weighted by `loss_weights`; `metrics` may then be a dict too. `optimizer` is a name, a
    function of the rate or a ready Optax transformation. `metrics=None` means accuracy under a classification
    loss. `weight_decay=None` means 0.01 for "adamw" and 0 otherwise. `grad_clip` is a global norm.
    `precision` is that of the matrix products. `accumulate` batches make one step. `trainable` is a filter of the
    parameters that train, and `lr_scales` maps filters to factors of the rate. With `ema`, a decay, the module gets
    averaged weights. `augment(key, x, y) -> (x, y)`, or a list of such, changes each training batch.
    `forward(module, x, train)` overrides how the module is called. A Linen module is initialised from the first
    data, unless its `variables` are given.
    `rewrite_ops=False` leaves convolutions and pooling on the CPU to XLA, which is often several times slower.

    >>> model = compile(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), loss="cross_entropy")
    >>> model.predict([[1.0, 2.0, 3.0, 4.0]]).shape
    (1, 3)
    >>> model.config.weight_decay
    0.01
    """
    adapter = adapter_for(module, variables, forward)
    heads = with_metrics(resolve_heads(loss, loss_weights), metrics)
    updates = resolve_optimizer(optimizer, lr, weight_decay, grad_clip)
    options: dict[str, Any] = {
        "precision": known_name("precision", precision, PRECISIONS),
        "accumulate": whole_number("accumulate", accumulate),
        "trainable": trainable,
        "lr_scales": resolve_scales(lr_scales),
        "ema": None if ema is None else number_within("ema", ema, 1e-6, 0.999999),
        "augment": resolve_augment(augment),
    }
    if adapter.is_initialized:  # Else the first fit checks them.
        adapter.split(trainable)
        adapter.lr_scale_of_each(options["lr_scales"])
    return CompiledModel(Recipe(adapter, heads, updates, flag("rewrite_ops", rewrite_ops), **options))
