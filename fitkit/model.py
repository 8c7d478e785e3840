"""A module together with its loss, optimizer and metrics."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from flax import nnx

from fitkit.analysis.importance import Importance
from fitkit.analysis.predictions import Predictions
from fitkit.arguments import flag, known_name, whole_number
from fitkit.callbacks.base import Callback, checked_callbacks
from fitkit.callbacks.displays import displays, with_displays
from fitkit.config import Config
from fitkit.data.dataset import Dataset, as_dataset, as_inputs
from fitkit.engine import inference
from fitkit.engine.assessment import assess, named_sets
from fitkit.engine.evaluation import Evaluator
from fitkit.engine.exporting import export
from fitkit.engine.overview import overview
from fitkit.engine.permuting import permutation_importance
from fitkit.engine.recipe import Recipe
from fitkit.events import Run
from fitkit.losses import resolve_loss
from fitkit.markup import card, facts
from fitkit.metrics.names import resolve_metric
from fitkit.optimizers import DEFAULT_LR, resolve_optimizer
from fitkit.results import Evaluation, Scores
from fitkit.scoring import TEST
from fitkit.storage import weights
from fitkit.storage.files import as_path
from fitkit.storage.models import StoredModel, load_model, save_model
from fitkit.text import some

_DEFAULT_BATCH_SIZE = 256


class CompiledModel:
    """What `fk.compile` returns. Its methods run the module in evaluation mode; only `load` changes it."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    @property
    def module(self) -> Any:
        """The module that was passed, not a copy."""
        return self._recipe.module

    @property
    def config(self) -> Config:
        loss, optimizer = self._recipe.loss, self._recipe.optimizer
        metrics = tuple(metric.name for metric in self._recipe.metrics)
        return Config(
            loss.name,
            optimizer.name,
            metrics,
            optimizer.lr,
            optimizer.weight_decay,
            optimizer.grad_clip,
            rewrite_ops=self._recipe.rewrite_ops,
        )

    def predict(self, x: Any, *, batch_size: int | None = None) -> Any:
        """Return the module's raw outputs for an array or a `Dataset`, as NumPy."""
        return inference.predict(self._recipe, _inputs(x), _batch_size(batch_size))

    def get_preds(self, data: Any, *, with_x: bool = False, batch_size: int | None = None) -> Predictions:
        """Return outputs, probabilities, labels and losses for each row. Targets are optional."""
        data = as_inputs("data", data)
        recipe = self._recipe.with_names_of(data)
        return inference.get_preds(recipe, "", data, _batch_size(batch_size), flag("with_x", with_x))

    def evaluate(
        self, data: Any, *, batch_size: int | None = None, callbacks: Iterable[Callback] = (), progress: Any = False
    ) -> Scores:
        """Return the loss and the metrics of the whole set."""
        named = {TEST: as_dataset("data", data)}
        return self.evaluate_all(named, batch_size=batch_size, callbacks=callbacks, progress=progress)._only()

    def evaluate_all(
        self,
        named: Mapping[str, Any],
        *,
        batch_size: int | None = None,
        callbacks: Iterable[Callback] = (),
        progress: Any = False,
    ) -> Evaluation:
        """Score each named set, in order. All are checked before the first is scored."""
        sets, listeners = named_sets(named), with_displays(displays(progress), checked_callbacks(callbacks))
        recipe = self._recipe.with_names_of(next(iter(sets.values())))
        evaluators = [Evaluator(recipe, name, data, _batch_size(batch_size)) for name, data in sets.items()]
        return assess(evaluators, Run(self.module, recipe.description), listeners)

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
        data = as_dataset("data", data)
        recipe = self._recipe.with_names_of(data)
        return permutation_importance(recipe, data, _batch_size(batch_size), metric, repeats, seed, axis)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights, statistics, random keys, and class and column names to one safetensors file.

        It replaces, in one move, a model that fitkit saved, and nothing else. A folder gets "model.safetensors".
        """
        stored = StoredModel(weights.named_leaves(self.module), self._recipe.classes, self._recipe.columns)
        save_model(as_path("path", path), stored, self.config.to_json())

    def load(
        self, path: str | os.PathLike[str], *, which: str | None = None, strict: bool = True
    ) -> weights.LoadReport:
        """Read a saved model, any safetensors file, or the "last" or "best" checkpoint of a run's directory.

        Without `which`, a directory gives the model that was saved into it, else its last checkpoint.
        A mismatch changes nothing. With `strict=False`, what matches is loaded and the report has the rest.
        """
        path, which = as_path("path", path), which and known_name("value of which", which, ("last", "best"))
        stored = load_model(path, which)
        report = weights.restore(self.module, stored.weights, path, strict=flag("strict", strict))
        if not report.skipped:  # A new head has classes of its own.
            classes, columns = stored.classes or self._recipe.classes, stored.columns or self._recipe.columns
            self._recipe = replace(self._recipe, classes=classes, columns=columns)
        return report

    def export(self, path: str | os.PathLike[str], x: Any) -> None:
        """Write `predict` as a `jax.export` function for any number of rows like `x`'s. Needs the `export` extra."""
        export(self._recipe, as_path("path", path), self._recipe.inputs("inputs", _inputs(x)))

    def summary(self, x: Any) -> str:
        """Return a table of the layers, with their output shapes for `x` and their sizes. Nothing is computed."""
        return overview(self._recipe, self._recipe.inputs("inputs", _inputs(x)))

    def __repr__(self) -> str:
        config = self.config
        return f"CompiledModel({type(self.module).__name__}, loss={config.loss!r}, optimizer={config.optimizer!r})"

    def _facts(self) -> dict[str, object]:
        config, classes = self.config, self._recipe.classes
        settings = {"rate": config.lr, "weight decay": config.weight_decay, "clipping at": config.grad_clip}
        optimizer = ", ".join([config.optimizer, *(f"{name} {value:g}" for name, value in settings.items() if value)])
        metrics = ", ".join(config.metrics) or None
        return {"loss": config.loss, "optimizer": optimizer, "metrics": metrics, "classes": classes and some(classes)}

    def _repr_html_(self) -> str:
        return card("CompiledModel", self._recipe.description, facts(self._facts()))


def _inputs(x: Any) -> Dataset:
    return x if isinstance(x, Dataset) else Dataset(x)


def _batch_size(value: int | None) -> int:
    return _DEFAULT_BATCH_SIZE if value is None else whole_number("batch_size", value)


def compile(
    module: nnx.Module,
    *,
    loss: str | Callable[..., Any],
    optimizer: Any = "adamw",
    metrics: Any = None,
    lr: float = DEFAULT_LR,
    weight_decay: float | None = None,
    grad_clip: float | None = None,
    rewrite_ops: bool = True,
) -> CompiledModel:
    """Join a Flax NNX module to a loss, an optimizer and metrics. XLA compiles later, on first use.

    `loss` is a name or a function `(outputs, targets)` that gives a loss per row. `optimizer` is a name, a
    function of the rate or a ready Optax transformation. `metrics=None` means accuracy under a classification
    loss. `weight_decay=None` means 0.01 for "adamw" and 0 otherwise. `grad_clip` is a global norm.
    `rewrite_ops=False` leaves convolutions and pooling on the CPU to XLA, which is often several times slower.

    >>> model = compile(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), loss="cross_entropy")
    >>> model.predict([[1.0, 2.0, 3.0, 4.0]]).shape
    (1, 3)
    >>> model.config.weight_decay
    0.01
    """
    if not isinstance(module, nnx.Module) or not callable(module):
        found = f"the class {module.__name__}" if isinstance(module, type) else f"a {type(module).__name__}"
        raise TypeError(
            f"compile needs an instance of flax.nnx.Module that has __call__, but got {found}. "
            "Build one first, as in nnx.Linear(4, 3, rngs=nnx.Rngs(0))."
        )
    resolved = resolve_loss(loss)
    if metrics is None:
        metrics = ["accuracy"] if resolved.classifies else []
    elif isinstance(metrics, str) or not isinstance(metrics, Iterable):
        metrics = [metrics]
    updates = resolve_optimizer(optimizer, lr, weight_decay, grad_clip)
    return CompiledModel(
        Recipe(module, resolved, updates, tuple(map(resolve_metric, metrics)), flag("rewrite_ops", rewrite_ops))
    )
