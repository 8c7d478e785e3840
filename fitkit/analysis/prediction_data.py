"""The arrays behind `Predictions`: checked, completed, and read as class numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np

from fitkit.base import tasks
from fitkit.base.arguments import known_name
from fitkit.base.tasks import Task, same_but_for_trailing_ones
from fitkit.base.text import some
from fitkit.base.trees import map_leaves
from fitkit.data.arrays import as_array, find_first, is_text
from fitkit.data.frames import check_same_rows
from fitkit.data.labels import check_labels, places
from fitkit.errors import DataError, ShapeError

ARRAYS = ("outputs", "preds", "decoded", "targets", "losses", "x", "weights", "indices", "loss_denominators")


@dataclass(frozen=True, eq=False)
class PredictionData:
    """`from_logits` says that `preds` follow from `outputs`. `is_guess` marks a task that targets may yet correct.

    `loss_denominators` says how much each row's loss counts, if not equally. A model with several outputs has the task
    "several", dicts or tuples for arrays, and in `parts` the answers of each output that has a loss.
    """

    outputs: np.ndarray
    preds: np.ndarray
    decoded: np.ndarray
    indices: np.ndarray
    task: Any
    targets: np.ndarray | None = None
    losses: np.ndarray | None = None
    x: np.ndarray | None = None
    weights: np.ndarray | None = None
    classes: tuple[Any, ...] | None = None
    columns: tuple[str, ...] | None = None
    from_logits: bool = True
    is_guess: bool = False
    loss_denominators: np.ndarray | None = None
    ignore_index: int | None = None
    loss_weight: float = 1.0
    has_own_decoded: bool = False
    parts: dict[Any, "PredictionData"] | None = None

    def rows(self, chosen: Any) -> "PredictionData":
        arrays = {name: map_leaves(lambda array: array[chosen], getattr(self, name)) for name in ARRAYS}
        return replace(
            self, **arrays, parts=self.parts and {key: part.rows(chosen) for key, part in self.parts.items()}
        )

    def without_ignored(self) -> "PredictionData":
        """Each position that is not ignored as a row of its own."""
        if self.ignore_index is None or self.targets is None:
            return self
        names = ("outputs", "preds", "decoded", "targets", "weights", "indices")
        kept = tasks.real_positions([getattr(self, name) for name in names], self.encoded("targets"), self.ignore_index)
        return replace(
            self, **dict(zip(names, kept, strict=True)), losses=None, x=None, loss_denominators=None, ignore_index=None
        )

    @property
    def names(self) -> tuple[Any, ...]:
        return self.classes or tuple(range(2 if self.task == "binary" else self.outputs.shape[-1]))

    def logits(self) -> np.ndarray:
        if self.from_logits:
            return self.outputs
        preds, tiny = self.preds.astype(float), np.finfo(np.float32).tiny
        logs = np.log(np.maximum(preds, tiny))
        return logs if self.task == "multiclass" else logs - np.log(np.maximum(1 - preds, tiny))

    def encoded(self, what: str) -> np.ndarray:
        """The targets or the decoded answers, with numbers in place of the classes' names."""
        labels = getattr(self, what)
        is_soft = self.task == "multiclass" and labels.shape == self.outputs.shape
        if self.classes is None or self.task == "multilabel" or is_soft:
            return labels
        if isinstance(self.classes[0], str) and not is_text(labels):
            return labels
        return places(what, labels, self.classes, "pass all the classes as classes=")

    def require(
        self, method: str, *, of: Sequence[str] = (*get_args(Task), "several"), needs: Sequence[str] = ("targets",)
    ) -> None:
        if self.task not in of and self.task == "several":
            fix = (
                f"Choose one, as in predictions.output({next(iter(self.parts))!r})"
                if self.parts
                else "Pass one to fk.Predictions"
            )
            raise DataError(f"{method} is for one output, but the model has several. {fix}.")
        if self.task not in of:
            is_wide = self.outputs.ndim > 1 and self.outputs.shape[-1] > 1
            likeliest = next((task for task in of if task == ("multiclass" if is_wide else "binary")), of[0])
            fix = "plot_predicted, plot_residuals and score('r2')" if self.task == "regression" else "report and score"
            raise DataError(
                f"{method} is for {' or '.join(of)} tasks, but these are {self.task} predictions, for which there are "
                f"{fix}. If the task was misread, as under a loss of your own, name it: "
                f"fk.Predictions(p.outputs, targets=p.targets, task={likeliest!r})."
            )
        for name in needs:
            if getattr(self, name) is None:
                source = "get_preds(..., with_x=True)" if name == "x" else "get_preds on data that has targets"
                raise DataError(f"{method} needs {name}, and there are none. Use {source}, or .with_{name}({name}).")
        if not len(self.indices):
            raise DataError(f"{method} needs at least one row, and this selection has none.")


def for_each_row(name: str, values: Any, count: int) -> np.ndarray:
    array = as_array(name, values, allow_text=name in ("targets", "decoded"))
    if len(array) != count or (name in ("losses", "weights", "indices") and array.size != count):
        raise ShapeError(f"{name} has shape {array.shape}, but it needs one entry for each of the {count} rows.")
    return array.reshape(count) if name in ("losses", "weights", "indices") else array


def _is_distribution(values: np.ndarray) -> bool:
    return bool((values >= 0).all() and (abs(values.sum(-1, dtype=float) - 1) < 0.01).all())


def guess_task(outputs: np.ndarray, targets: np.ndarray | None) -> Task:
    is_wide = outputs.ndim > 1 and outputs.shape[-1] > 1
    if targets is None or not same_but_for_trailing_ones(outputs.shape, targets.shape):
        return "multiclass" if is_wide else "regression"
    if is_wide and not is_text(targets) and _is_distribution(targets):
        return "multiclass"
    return tasks.yes_or_no_task(outputs.shape) if is_text(targets) or np.isin(targets, (0, 1)).all() else "regression"


def _are_probabilities(task: Task, values: np.ndarray) -> bool:
    return _is_distribution(values) if task == "multiclass" else bool(((values >= 0) & (values <= 1)).all())


def from_arrays(
    given: dict[str, Any], task: str | None, classes: Any, ignore_index: int | None = None
) -> PredictionData:
    """`given` has an array or None for each of `ARRAYS`."""
    main = "preds" if given["outputs"] is None else "outputs"
    if given[main] is None:
        raise TypeError("Predictions needs outputs (logits or values), or preds (probabilities).")
    outputs = as_array(main, given[main])
    arrays: dict[str, Any] = {
        k: for_each_row(k, value, len(outputs)) for k, value in given.items() if value is not None
    }
    check_same_rows(given)
    read: Any = known_name("task", task, get_args(Task)) if task else guess_task(outputs, arrays.get("targets"))
    is_classifier, are_chances = classes is not None or main == "preds", _are_probabilities("binary", outputs)
    if (
        not task
        and is_classifier
        and (read == "regression" or (main == "preds" and are_chances and not _is_distribution(outputs)))
    ):
        read = "binary"
    read = tasks.yes_or_no_task(outputs.shape) if read in ("binary", "multilabel") else read
    if read == "multiclass" and (outputs.ndim < 2 or outputs.shape[-1] < 2):
        raise ShapeError(f'{main} has shape {outputs.shape}, but "multiclass" needs a column per class. Use "binary".')
    if "preds" not in arrays and read != "regression" and _are_probabilities(read, outputs):
        arrays["preds"] = outputs
    from_logits = "preds" not in arrays or read == "regression"
    preds = arrays["preds"] if "preds" in arrays else tasks.probabilities(read, outputs)
    if preds.shape != outputs.shape or not (from_logits or _are_probabilities(read, preds)):
        raise DataError(f"preds must be probabilities of shape {outputs.shape}. Pass logits as outputs instead.")
    if "weights" in arrays and (found := find_first(arrays["weights"], lambda w: ~(np.isfinite(w) & (w >= 0)))):
        raise DataError(f"weights has {found[0]} at {found[1]}, but a weight must be finite and at least 0.")
    answers = PredictionData(
        **{"indices": np.arange(len(outputs)), "decoded": outputs, **arrays, "outputs": outputs, "preds": preds},
        task=read,
        from_logits=from_logits,
        is_guess=task is None,
        has_own_decoded="decoded" in arrays,
        ignore_index=ignore_index,
    )
    if "decoded" not in arrays:
        like = arrays["targets"].shape if "targets" in arrays else None
        answers = replace(answers, decoded=tasks.decode(read, answers.logits(), None, like))
    return checked(answers if classes is None else named(answers, classes, are_numbers=False))


def named(answers: PredictionData, classes: Any, *, are_numbers: bool = True) -> PredictionData:
    """Name the classes. Unless the targets `are_numbers`, they may be these names already."""
    answers.require("classes", of=("multiclass", "binary", "multilabel"), needs=())
    names = as_array("classes", classes, allow_text=True)
    if names.shape != (len(answers.names),) or len(set(names.tolist())) < len(names):
        raise DataError(f"classes is {some(names.tolist())}, but {len(answers.names)} different names are needed.")
    renamed = {}
    for what in ("decoded", "targets") if answers.task != "multilabel" else ():
        labels = getattr(answers, what)
        if labels is None or (answers.task == "multiclass" and labels.shape == answers.outputs.shape):
            continue
        numbers = answers.encoded(what)
        if answers.ignore_index is not None and what == "targets":
            continue
        is_given = what == "targets" or answers.has_own_decoded
        is_named = is_text(numbers) or (is_given and not are_numbers and not is_text(names))
        if not is_named and np.isin(numbers, np.arange(len(names))).all():
            renamed[what] = names[numbers.astype(int)]
    return replace(answers, classes=tuple(names.tolist()), **renamed)


def checked(answers: PredictionData) -> PredictionData:
    """Refuse targets and decoded answers that the outputs cannot mean. Text labels name the classes if none did."""
    outputs, task = answers.outputs.shape, answers.task
    labels = {what: array for what in ("targets", "decoded") if (array := getattr(answers, what)) is not None}
    if answers.classes is None and (texts := [array.ravel() for array in labels.values() if is_text(array)]):
        answers = named(answers, np.unique(np.concatenate(texts)))
    for what, array in labels.items():
        expected = outputs[:-1] if task == "multiclass" and array.shape != outputs else outputs
        if not same_but_for_trailing_ones(expected, array.shape):
            raise ShapeError(f"{task} outputs of shape {outputs} need {what} of shape {expected}, not {array.shape}.")
        if is_text(array) and not (answers.classes and isinstance(answers.classes[0], str)):
            raise DataError(f"The {what} are text, but the classes are numbers. Label both the same way.")
        check_labels(what, answers.encoded(what), task, outputs[-1], array.shape == outputs, None, answers.ignore_index)
    return answers
