"""The classification report: precision, recall and F1 of each class."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fitkit.analysis.cases import Cases
from fitkit.analysis.prediction_data import ClassName
from fitkit.base.extras import import_optional
from fitkit.base.text import abridged, table
from fitkit.metrics.confusion import ClassCounts
from fitkit.render.html import card, html_table

if TYPE_CHECKING:
    import pandas as pd

_RATIOS = ("precision", "recall", "f1")
_HEADER = ("class", *_RATIOS, "support")
_MAX_CLASSES_SHOWN = 100


class Report(Mapping[ClassName, dict[str, float]]):
    """A mapping from each class to a dict of its `precision`, `recall`, `f1` and `support`.

    `Predictions.report` returns it. The support is the number, or the total weight, of a class's actual cases. A ratio
    of 0/0 is NaN for its class, and counts as 0 in the means, as in scikit-learn.

    Attributes:
        macro: The same scores as plain means over the classes.
        weighted: The same scores as means weighted by each class's support.
        accuracy: The share of cases that are right. A multilabel row is right only if all of its labels are.
    """

    def __init__(self, cases: Cases) -> None:
        """Score the cases. A case is one decision of the classifier: a row, or a position or pixel within a row."""
        true_positives, predicted, support = cases.class_counts()
        counts = ClassCounts(true_positives, predicted, support)
        is_predicted_or_actual = predicted + support > 0
        is_in_macro_mean = is_predicted_or_actual | (cases.data.task == "multilabel")
        with np.errstate(invalid="ignore"):
            ratios = np.array([counts.precision(), counts.recall(), counts.f_score()])
            self.macro = _scores(_mean_over_classes(ratios, is_in_macro_mean), support.sum())
            self.weighted = _scores(_mean_over_classes(ratios, support), support.sum())
        self.accuracy = cases.accuracy()
        self._by_class = {
            name: _scores(ratios[:, number], support[number]) for number, name in enumerate(cases.data.class_names)
        }

    def __getitem__(self, name: ClassName) -> dict[str, float]:
        return dict(self._by_class[name])

    def __iter__(self) -> Iterator[ClassName]:
        return iter(self._by_class)

    def __len__(self) -> int:
        return len(self._by_class)

    def to_pandas(self) -> "pd.DataFrame":
        """Return a data frame with a row for each class and a column for each score."""
        frame = import_optional("pandas", extra="pandas").DataFrame.from_dict(self._by_class, orient="index")
        return frame.rename_axis("class")

    def _table_rows(self) -> list[Sequence[object]]:
        rows = [_table_row(name, scores) for name, scores in self._by_class.items()]
        if len(rows) > _MAX_CLASSES_SHOWN:
            rows = abridged(len(rows), rows.__getitem__)
        return [*rows, _table_row("(macro mean)", self.macro), _table_row("(weighted mean)", self.weighted)]

    def __repr__(self) -> str:
        return f"{table(_HEADER, self._table_rows(), align='<>>>>')}\naccuracy {self.accuracy:.4f}"

    def _repr_html_(self) -> str:
        return card("Report", f"accuracy {self.accuracy:.4f}", html_table(_HEADER, self._table_rows(), "<"))


def _mean_over_classes(ratios: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean of each row of `ratios`, which has a row for each score and a column for each class."""
    return np.nansum(ratios * class_weights, axis=1) / class_weights.sum()


def _scores(ratios: np.ndarray, support: np.number) -> dict[str, float]:
    scores = dict(zip(_RATIOS, ratios.tolist(), strict=True))
    scores["support"] = support.item()
    return scores


def _table_row(name: object, scores: Mapping[str, float]) -> Sequence[object]:
    ratios = [f"{scores[key]:.4f}" for key in _RATIOS]
    return [name, *ratios, f"{scores['support']:,.10g}"]
