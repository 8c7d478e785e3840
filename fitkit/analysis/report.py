"""Precision, recall and F1 of each class."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fitkit.analysis.cases import Cases
from fitkit.base.extras import optional
from fitkit.base.text import abridged, table
from fitkit.metrics.confusion import ClassCounts
from fitkit.render.html import card, html_table

_COLUMNS = ("precision", "recall", "f1", "support")
_MOST_CLASSES_SHOWN = 100


class Report(Mapping[Any, dict[str, float]]):
    """Maps each class to its `precision`, `recall`, `f1` and `support`; `macro` and `weighted` are their means.

    A ratio of 0/0 is NaN for its class, and counts as 0 in the means, as in scikit-learn.
    """

    def __init__(self, cases: Cases) -> None:
        hits, predicted, actual = cases.counts()
        with np.errstate(invalid="ignore"):
            counts = ClassCounts(hits, predicted, actual)
            ratios = np.array([counts.precision(), counts.recall(), counts.f_score()])
            occurs = (predicted + actual > 0) | (cases.answers.task == "multilabel")
            self.macro, self.weighted = (
                _scores(np.nansum(ratios * shares, 1) / shares.sum(), actual.sum()) for shares in (occurs, actual)
            )
        self._classes = dict(zip(cases.answers.names, map(_scores, ratios.T, actual), strict=True))
        self.accuracy = cases.accuracy()

    def __getitem__(self, name: Any) -> dict[str, float]:
        return dict(self._classes[name])

    def __iter__(self) -> Iterator[Any]:
        return iter(self._classes)

    def __len__(self) -> int:
        return len(self._classes)

    def to_pandas(self) -> Any:
        frame = optional("pandas", "pandas").DataFrame.from_dict(self._classes, orient="index")
        return frame.rename_axis("class")

    def _rows(self) -> list[Sequence[object]]:
        def cells(name: object, scores: Mapping[str, float]) -> list[object]:
            return [name, *(f"{scores[key]:.4f}" for key in _COLUMNS[:3]), f"{scores['support']:,.10g}"]

        rows: list[Sequence[object]] = [cells(*item) for item in self._classes.items()]
        rows = rows if len(rows) <= _MOST_CLASSES_SHOWN else abridged(len(rows), rows.__getitem__)
        return [*rows, cells("(macro mean)", self.macro), cells("(weighted mean)", self.weighted)]

    def __repr__(self) -> str:
        return f"{table(('class', *_COLUMNS), self._rows(), '<>>>>')}\naccuracy {self.accuracy:.4f}"

    def _repr_html_(self) -> str:
        return card("Report", f"accuracy {self.accuracy:.4f}", html_table(("class", *_COLUMNS), self._rows(), "<"))


def _scores(ratios: np.ndarray, support: Any) -> dict[str, float]:
    return dict(zip(_COLUMNS, [*ratios.tolist(), support.item()], strict=True))
