"""The arrays behind `Predictions`, with what is needed to interpret them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, cast, get_args

import numpy as np

from fitkit.base import tasks
from fitkit.base.tasks import Task
from fitkit.base.trees import map_leaves
from fitkit.data.arrays import is_text
from fitkit.data.class_names import positive_class_doubt
from fitkit.data.frames import RowLabels
from fitkit.data.images.decoding import ImageShape
from fitkit.data.labels import class_indices
from fitkit.data.ragged.array import Ragged
from fitkit.errors import DataError, warn
from fitkit.losses.quantile import median_of
from fitkit.metrics.whole_set import WholeSet

ClassName: TypeAlias = Hashable
OutputKey: TypeAlias = Any  # A key of the dict, or an index into the tuple, that a model with several outputs returns.
LabelField: TypeAlias = Literal["targets", "decoded"]

SINGLE_LABEL_TASKS: tuple[Task, ...] = ("multiclass", "binary")
CLASSIFICATION_TASKS: tuple[Task, ...] = (*SINGLE_LABEL_TASKS, "multilabel")
SINGLE_OUTPUT_TASKS: tuple[Task, ...] = get_args(Task)
_ALL_TASKS = (*SINGLE_OUTPUT_TASKS, "several")

# The fields that have one entry for each row.
ROW_FIELDS = ("outputs", "preds", "decoded", "targets", "losses", "x", "weights", "indices", "loss_denominators")
# Those that may have an entry for each position of a row.
_POSITION_FIELDS = ("outputs", "preds", "decoded", "targets")


@dataclass(frozen=True, eq=False)
class PredictionData:
    """A model's outputs for each row of a data set. `archive.py` maps each field to a key of the saved file.

    A model with several outputs has the task "several", and dicts or tuples of arrays in place of arrays. Outputs
    for each position of rows that differ in length are `Ragged`, and so are their predictions and targets.

    Attributes:
        outputs: What the model returned.
        preds: Probabilities for a classifier, and otherwise the outputs.
        decoded: The predicted labels or values, in the user's terms.
        indices: Each row's position in the data that was predicted.
        task: How the outputs are interpreted.
        targets: The true labels or values, in the user's terms.
        losses: Each row's unweighted loss.
        x: The inputs.
        weights: The row weights.
        classes: The names of the classes, if they have any.
        columns: The names of the inputs' columns, if they came from a data frame.
        from_logits: Whether `preds` were computed from `outputs`, and not given by the user.
        task_is_guessed: Whether the task was inferred, so that targets added later may change it.
        loss_denominators: What each row's loss was divided by, such as its number of positions that are not padding.
            A row counts in the mean loss in proportion to this. None means that all rows count equally.
        ignore_index: The target value that marks a position to leave out.
        loss_weight: The factor of this output's loss in the total loss of a model with several outputs.
        decoded_is_given: Whether `decoded` came from the user, and so must not be computed again.
        parts: For a model with several outputs, the data of each output that has a loss.
        index: What identifies each row, as `Dataset.index` does. None stands for `indices`.
        positive_is_unclear: Whether the last of two classes is the positive one by accident. This is not saved.
        output_columns: The names of the outputs' columns, if they are known. This is not saved.
        quantiles: The quantiles along the last axis of the outputs, if there are several.
        target_channels: For the windows of a series, the channel of `x` that holds the past of each target.
        image_shape: If `index` holds the paths of images, the shape to which they were decoded. This is not saved.
    """

    outputs: np.ndarray
    preds: np.ndarray
    decoded: np.ndarray
    indices: np.ndarray
    task: Task | Literal["several"]
    targets: np.ndarray | None = None
    losses: np.ndarray | None = None
    x: np.ndarray | None = None
    weights: np.ndarray | None = None
    classes: tuple[ClassName, ...] | None = None
    columns: tuple[str, ...] | None = None
    from_logits: bool = True
    task_is_guessed: bool = False
    loss_denominators: np.ndarray | None = None
    ignore_index: int | None = None
    loss_weight: float = 1.0
    decoded_is_given: bool = False
    parts: dict[OutputKey, "PredictionData"] | None = None
    index: RowLabels | None = None
    positive_is_unclear: bool = False
    output_columns: tuple[str, ...] | None = None
    quantiles: tuple[float, ...] | None = None
    target_channels: tuple[int, ...] | None = None
    image_shape: ImageShape | None = None

    @property
    def point_outputs(self) -> np.ndarray:
        """The outputs; or, if they hold several quantiles, their median."""
        return median_of(self.outputs, self.quantiles)

    @property
    def row_labels(self) -> RowLabels:
        """The index, or the rows' positions if there is none."""
        return self.indices if self.index is None else self.index

    @property
    def num_rows(self) -> int:
        return len(self.indices)

    @property
    def single_task(self) -> Task:
        """The task, for callers that have ruled out several outputs with `require`."""
        return cast(Task, self.task)

    @property
    def class_names(self) -> tuple[ClassName, ...]:
        """The names of the classes, or their numbers if they have none."""
        if self.classes:
            return self.classes
        count = 2 if self.task == "binary" else self.outputs.shape[-1]
        return tuple(range(count))

    def select_rows(self, rows: slice | np.ndarray | list[int]) -> "PredictionData":
        """Return the data of these rows, in this order."""
        arrays = {name: map_leaves(lambda array: array[rows], getattr(self, name)) for name in ROW_FIELDS}
        parts = self.parts
        if parts:
            parts = {key: part.select_rows(rows) for key, part in parts.items()}
        index = None if self.index is None else self.index[rows]
        return replace(self, **arrays, parts=parts, index=index)

    def by_position(self) -> "PredictionData":
        """Return data in which each position of ragged outputs is a row of its own. Other data stays as it is."""
        if not isinstance(self.outputs, Ragged):
            return self
        lengths = self.outputs.lengths
        arrays = {name: self._values_at_positions(name) for name in _POSITION_FIELDS}
        weights = None if self.weights is None else np.repeat(self.weights, lengths)
        indices = np.repeat(self.indices, lengths)
        return replace(
            self, **arrays, weights=weights, indices=indices, losses=None, x=None, loss_denominators=None, index=None
        )

    def changed_by_position(self, change: Callable[["PredictionData"], "PredictionData"]) -> "PredictionData":
        """Return `change(self)`. For ragged outputs, `change` gets their positions as rows, and the losses stay."""
        if not isinstance(self.outputs, Ragged):
            return change(self)
        changed = change(self.by_position())
        fields = {name: getattr(self, name) for name in (*ROW_FIELDS, "index")}
        for name in _POSITION_FIELDS:
            if (values := getattr(changed, name)) is not None:
                fields[name] = Ragged(values, self.outputs.lengths)
        return replace(changed, **fields)

    def _values_at_positions(self, field: str) -> Any:
        """Return a field's values if it has one for each position of the outputs, and otherwise None."""
        rows = getattr(self, field)
        outputs = cast(Ragged, self.outputs)
        return rows.values if isinstance(rows, Ragged) and np.array_equal(rows.lengths, outputs.lengths) else None

    def without_ignored(self) -> "PredictionData":
        """Return data in which each position whose target is not `ignore_index` is a row of its own."""
        if self.ignore_index is None or self.targets is None:
            return self
        names = ("outputs", "preds", "decoded", "targets", "weights", "indices")
        arrays = [getattr(self, name) for name in names]
        kept = tasks.real_positions(arrays, self.encoded("targets"), self.ignore_index)
        changes = dict(zip(names, kept, strict=True))
        if self.task == "multilabel":  # A label by itself is a question of yes or no.
            changes |= {"task": "binary", "classes": None}
        return replace(self, **changes, losses=None, x=None, loss_denominators=None, ignore_index=None, index=None)

    def with_ignored_labels_absent(self) -> "PredictionData":
        """Return multilabel data in which an ignored label is neither actual nor predicted, so that no count has it."""
        if self.task != "multilabel" or self.ignore_index is None or self.targets is None:
            return self
        is_real = tasks.is_real(self.targets, self.ignore_index)
        targets = np.where(is_real, self.targets, 0)
        return replace(self, targets=targets, decoded=np.where(is_real, self.decoded, 0), ignore_index=None)

    def logits(self) -> np.ndarray:
        """Return the outputs, or if probabilities were given, logits that produce them."""
        if self.from_logits:
            return self.outputs
        probabilities = self.preds.astype(float)
        tiny = np.finfo(np.float32).tiny
        log_probabilities = np.log(np.maximum(probabilities, tiny))
        if self.task == "multiclass":
            return log_probabilities
        return log_probabilities - np.log(np.maximum(1 - probabilities, tiny))

    def are_soft_labels(self, labels: np.ndarray) -> bool:
        """Return whether the labels are distributions over the classes, such as one-hot rows."""
        return self.task == "multiclass" and labels.shape == self.outputs.shape

    def encoded(self, field: LabelField) -> np.ndarray:
        """Return the targets or the decoded labels, with class numbers in place of class names."""
        labels = getattr(self, field)
        if self.classes is None or self.task == "multilabel" or self.are_soft_labels(labels):
            return labels
        are_numbers_already = isinstance(self.classes[0], str) and not is_text(labels)
        if are_numbers_already:
            return labels
        return class_indices(field, labels, self.classes, "pass all the classes as classes=", self.ignore_index)

    def as_whole_set(self) -> WholeSet:
        """Return the arrays in the form that metrics take when they need every row at once."""
        assert self.targets is not None
        return WholeSet(
            outputs=self.logits(),
            targets=self.targets,
            encoded=self.encoded("targets"),
            weights=self.weights,
            task=self.single_task,
            classes=None,
            given_decoded=self.decoded,
            ignore_index=self.ignore_index,
        )

    def require(
        self, method: str, *, allowed_tasks: Sequence[str] = _ALL_TASKS, needs: Sequence[str] = ("targets",)
    ) -> None:
        """Raise a DataError that names `method`, unless the task is allowed and there are rows with these fields."""
        if self.task == "several" and self.task not in allowed_tasks:
            raise self.several_outputs_error(method)
        if self.task not in allowed_tasks:
            raise self._wrong_task_error(method, allowed_tasks)
        for name in needs:
            if getattr(self, name) is None:
                source = "get_preds(..., with_x=True)" if name == "x" else "get_preds on data that has targets"
                if name == "losses" and self.targets is not None:
                    source = "get_preds with a loss that has a value for each row, and not only for a batch"
                raise DataError(f"{method} needs {name}, and there are none. Use {source}, or .with_{name}({name}).")
        if "targets" in needs and isinstance(self.outputs, Ragged) and self._values_at_positions("targets") is None:
            raise DataError(
                f"{method} needs a target for each position of the outputs, but the targets have other lengths. "
                "Score .outputs and .targets row by row."
            )
        if not self.num_rows:
            raise DataError(f"{method} needs at least one row, and this selection has none.")

    def warn_of_unclear_positive(self, score: str) -> None:
        """Warn if nobody chose the positive class. `score` is the words for what depends on it."""
        if self.positive_is_unclear:
            first, last = self.class_names
            warn(
                f"{positive_class_doubt(score, (first, last))} To choose {first!r}, train with fk.Dataset(x, y, "
                f"classes={[last, first]}), or give those classes to fk.Predictions if the outputs are in that order. "
                f"report() scores both classes. If you mean this, call .with_classes({[first, last]}) first."
            )

    def several_outputs_error(self, method: str) -> DataError:
        """Return the error for calling `method`, which needs a single output, on several."""
        if self.parts:
            fix = f"Choose one, as in predictions.output({next(iter(self.parts))!r})"
        else:
            fix = "Pass one to fk.Predictions"
        return DataError(f"{method} is for one output, but the model has several. {fix}.")

    def _wrong_task_error(self, method: str, allowed_tasks: Sequence[str]) -> DataError:
        likeliest = "multiclass" if has_several_columns(self.outputs) else "binary"
        if likeliest not in allowed_tasks:
            likeliest = allowed_tasks[0]
        if self.task == "regression":
            alternatives = "plot_predicted, plot_residuals and score('r2')"
        else:
            alternatives = "report and score"
        return DataError(
            f"{method} is for {' or '.join(allowed_tasks)} tasks, but these are {self.task} predictions, for which "
            f"there are {alternatives}. If the task was misread, as under a loss of your own, name it: "
            f"fk.Predictions(p.outputs, targets=p.targets, task={likeliest!r})."
        )


def has_several_columns(outputs: np.ndarray) -> bool:
    """Return whether the outputs have a last axis that could hold one value for each class."""
    return outputs.ndim > 1 and outputs.shape[-1] > 1
