"""A model's answers for each row of a data set."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self, get_args

import numpy as np

from fitkit.analysis import archive, calibration, rescoring, tables
from fitkit.analysis.cases import ANY_CLASSES, Cases, positive_chances
from fitkit.analysis.prediction_data import (
    ARRAYS,
    PredictionData,
    checked,
    for_each_row,
    from_arrays,
    guess_task,
    named,
)
from fitkit.analysis.report import Report
from fitkit.base.arguments import as_path, number_within, positive_number, whole_number
from fitkit.base.tasks import Task
from fitkit.base.text import counted, table
from fitkit.base.trees import is_tree, map_named
from fitkit.data.arrays import row_selection
from fitkit.errors import DataError
from fitkit.render.html import card, html_table
from fitkit.render.plots import classes as class_plots
from fitkit.render.plots import values as value_plots
from fitkit.render.plots.canvas import label
from fitkit.render.plots.examples import plot_examples

_MOST_EXAMPLES = 100


def _field(name: str, meaning: str) -> Any:
    return property(lambda self: getattr(self._answers, name), doc=meaning)


class Predictions:
    """NumPy arrays in the data's order, from `get_preds` or from arrays of your own. No method changes it.

    `outputs` are logits or values; if they are probabilities already, they are taken as such. `task` is
    "multiclass", "binary", "multilabel" or "regression", and by default follows from the shapes and the targets.
    Counts, curves and scores honour the row weights. Each plot takes matplotlib axes as `ax`, and returns them.

    >>> predictions = Predictions([[2.0, 0.0], [0.0, 1.0], [3.0, 0.0]], targets=["cat", "dog", "dog"])
    >>> predictions.decoded.tolist(), predictions.most_confused()
    (['cat', 'dog', 'cat'], [('dog', 'cat', 1)])
    """

    outputs: np.ndarray = _field("outputs", "What the module returned.")
    preds: np.ndarray = _field("preds", "Probabilities for a classifier, else the outputs.")
    decoded: np.ndarray = _field("decoded", "Your own labels, or for regression the outputs in the targets' shape.")
    targets: Any = _field("targets", "The right answers, or None.")
    losses: Any = _field("losses", "Each row's loss, unweighted, or None.")
    x: Any = _field("x", "The inputs, or None.")
    weights: Any = _field("weights", "The row weights, or None.")
    indices: np.ndarray = _field("indices", "Each row's place in the data, which selecting keeps.")
    task: str = _field("task", "How the outputs are read.")

    def __init__(
        self,
        outputs: Any = None,
        preds: Any = None,
        decoded: Any = None,
        targets: Any = None,
        losses: Any = None,
        x: Any = None,
        *,
        weights: Any = None,
        task: str | None = None,
        classes: Sequence[Any] | None = None,
        ignore_index: int | None = None,
    ) -> None:
        given = (outputs, preds, decoded, targets, losses, x, weights, None, None)
        self._answers = from_arrays(dict(zip(ARRAYS, given, strict=True)), task, classes, ignore_index)

    @classmethod
    def _of(cls, answers: PredictionData) -> Self:
        predictions = cls.__new__(cls)
        predictions._answers = answers
        return predictions

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The classes in the order of the probabilities and the confusion matrix; None for regression."""
        return None if self.task in ("regression", "several") else self._answers.names

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: Any) -> Self:
        """Select rows by a number, a slice, a list of numbers or a mask."""
        return self._of(self._answers.rows(row_selection(rows, len(self))))

    def output(self, key: Any) -> Self:
        """The predictions of one of several outputs, under its own loss."""
        if key not in (parts := self._answers.parts or {}):
            raise KeyError(f"There is no output {key!r} with a loss of its own. There are {list(parts)}.")
        return self._of(parts[key])

    def with_x(self, x: Any) -> Self:
        """With these inputs, one for each row, for `plot_top_losses` to draw."""
        x = map_named(lambda name, leaf: for_each_row(name, leaf, len(self)), "x", x)
        return self._of(replace(self._answers, x=x, columns=None))

    def with_losses(self, losses: Any) -> Self:
        """With these losses, one for each row."""
        return self._of(
            replace(self._answers, losses=for_each_row("losses", losses, len(self)), loss_denominators=None)
        )

    def with_targets(self, targets: Any) -> Self:
        """Losses that belong to earlier targets are dropped."""
        self._answers.require("with_targets", of=get_args(Task), needs=())
        old, targets = self._answers, for_each_row("targets", targets, len(self))
        new = replace(old, targets=targets, losses=old.losses if old.targets is None else None)
        if old.is_guess and old.classes is None and guess_task(old.outputs, targets) != old.task:
            given = {name: getattr(new, name) for name in ARRAYS} | {"preds": None}
            given["decoded"] = old.decoded if old.has_own_decoded else None
            return self._of(from_arrays(given, None, None, old.ignore_index))
        if old.classes is not None:
            new = named(replace(new, has_own_decoded=True), old.classes, are_numbers=False)
        return self._of(checked(new))

    def with_classes(self, names: Sequence[Any]) -> Self:
        """Give the classes names, in their order, for `decoded`, `targets`, tables and plots."""
        return self._of(named(self._answers, names))

    def to_pandas(self) -> Any:
        """A frame of the answers, targets, losses and probabilities, indexed by each row's place in the data."""
        return tables.to_pandas(self._answers)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one .npz file, at exactly this path. It replaces saved predictions, and nothing else."""
        archive.save(self._answers, as_path("path", path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote."""
        return cls._of(archive.load(as_path("path", path)))

    def top_losses(self, k: int = 9) -> Self:
        """The `k` rows with the highest loss, worst first; NaN is the worst. `indices` says which they are."""
        self._answers.require("top_losses", needs=("losses",))
        losses = self.losses.astype(float)
        return self[np.argsort(-np.where(np.isnan(losses), np.inf, losses), kind="stable")[: whole_number("k", k)]]

    def score(self, metric: Any) -> Any:
        """The value of `"loss"`, or of anything that `metrics=` takes."""
        return rescoring.score(self._answers, metric)

    def confusion_matrix(self, normalize: str | None = None) -> np.ndarray:
        """Rows are actual classes. `normalize` is "true" (rows sum to 1), "pred" or "all"."""
        return Cases.of(self._answers, "confusion_matrix").confusion(normalize)

    def most_confused(self, k: int | None = None) -> list[tuple[Any, Any, Any]]:
        """The mistakes as (actual, predicted, count), the commonest first; all, or the first `k`."""
        return Cases.of(self._answers, "most_confused").mistakes()[: None if k is None else whole_number("k", k)]

    def report(self) -> Report:
        """Precision, recall, F1 and support of each class."""
        return Report(Cases.of(self._answers, "report", ANY_CLASSES))

    def calibration_error(self, bins: int = 15) -> float:
        """The mean gap between probability and frequency, over bins of equal width."""
        return calibration.reliability(Cases.of(self._answers, "calibration_error", ANY_CLASSES), bins).error

    def best_temperature(self) -> float:
        """The divisor of the logits that gives these rows the lowest cross-entropy."""
        return calibration.best_temperature(Cases.of(self._answers, "best_temperature", ANY_CLASSES))

    def with_temperature(self, temperature: float) -> Self:
        """Divide the logits. `decoded` stays, and `losses` become the new cross-entropies."""
        self._answers.require("with_temperature", of=ANY_CLASSES, needs=())
        return self._of(calibration.tempered(self._answers, positive_number("temperature", temperature)))

    def best_threshold(self, metric: str = "f1") -> float:
        """The least probability at which to answer with the second of two classes, for the best `metric`."""
        return Cases.of(self._answers, "best_threshold").best_threshold(metric)

    def with_threshold(self, threshold: float) -> Self:
        """Decode as the second of two classes wherever its probability is at least `threshold`."""
        chances = positive_chances(self._answers, "with_threshold")
        numbers = (chances >= number_within("threshold", threshold, 0, 1.001)).astype(int)
        decoded = np.array(self._answers.names)[numbers].reshape(self.decoded.shape)
        return self._of(replace(self._answers, decoded=decoded))

    def plot_confusion_matrix(self, normalize: str | None = None, *, ax: Any = None) -> Any:
        """Draw `confusion_matrix`. Like every plot, it returns the axes."""
        return class_plots.plot_confusion(ax, self.confusion_matrix(normalize), self._answers.names)

    def plot_top_losses(self, k: int = 9, *, kind: str | None = None, ax: Any = None) -> Any:
        """Draw the inputs of the worst rows. `kind` is "image", "series" or "bars"; by default their shape tells."""
        self._answers.require("plot_top_losses", needs=("losses", "x"))
        if is_tree(self.x):
            raise DataError("plot_top_losses draws one input, but there are several. Choose it: p.with_x(p.x[key]).")
        worst = self.top_losses(whole_number("k", k, most=_MOST_EXAMPLES))._answers
        titles = [_title(tables.describe_row(worst, row)) for row in range(len(worst.indices))]
        return plot_examples(ax, np.asarray(worst.x), titles, kind, worst.columns)

    def plot_roc(self, *, ax: Any = None) -> Any:
        """Draw each class's ROC curve against the rest."""
        curves = Cases.of(self._answers, "plot_roc", ANY_CLASSES).curves(is_roc=True)
        return class_plots.plot_curves(ax, list(curves), is_roc=True)

    def plot_precision_recall(self, *, ax: Any = None) -> Any:
        """Draw each class's precision against its recall."""
        curves = Cases.of(self._answers, "plot_precision_recall", ANY_CLASSES).curves(is_roc=False)
        return class_plots.plot_curves(ax, list(curves), is_roc=False)

    def plot_reliability(self, bins: int = 15, *, ax: Any = None) -> Any:
        """Draw observed frequency against predicted probability."""
        found = calibration.reliability(Cases.of(self._answers, "plot_reliability", ANY_CLASSES), bins)
        return class_plots.plot_reliability(ax, *found, found.error)

    def plot_predicted(self, output: int | None = None, *, ax: Any = None) -> Any:
        """Predicted against actual values: of all outputs, or of one place on the last axis."""
        return value_plots.plot_predicted(ax, *self._values("plot_predicted", output))

    def plot_residuals(self, output: int | None = None, *, ax: Any = None) -> Any:
        """Draw the errors: of all outputs, or of one place on the last axis."""
        return value_plots.plot_residuals(ax, *self._values("plot_residuals", output))

    def _values(self, method: str, output: int | None) -> tuple[np.ndarray, np.ndarray]:
        self._answers.require(method, of=("regression",))
        width = self.outputs.shape[-1] if self.outputs.ndim > 1 else 1
        chosen = slice(None) if output is None else whole_number("output", output, least=0, most=width - 1)
        arrays = (checked(self._answers).targets, self.decoded)
        actual, predicted = (np.asarray(array, float).reshape(-1, width)[:, chosen].ravel() for array in arrays)
        return actual, predicted

    def _remark(self) -> str:
        kind = self.task if self.classes is None else f"{self.task}, {len(self.classes):,} classes"
        return f"{counted(len(self), 'row')}, {kind}" + ("" if self.x is None else ", with x")

    def __repr__(self) -> str:
        header, rows = tables.preview(self._answers)
        return f"Predictions: {self._remark()}\n{table(header, rows, '>' * len(header))}"

    def _repr_html_(self) -> str:
        return card("Predictions", self._remark(), html_table(*tables.preview(self._answers)))


def predictions_from(data: PredictionData) -> Predictions:
    """Wrap arrays that are complete already, without the constructor's checks and guesses."""
    return Predictions._of(data)


def _title(cells: dict[str, str]) -> str:
    lines = [f"row {cells['row']}, loss {cells['loss']}"]
    return "\n".join(lines + [f"{key}: {label(cells[key], 16)}" for key in ("predicted", "actual") if key in cells])
