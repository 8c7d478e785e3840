"""How much a score suffers when one feature is shuffled among the rows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fitkit.base.arguments import whole_number
from fitkit.base.extras import optional
from fitkit.base.text import abridged, table
from fitkit.render.html import card, html_table
from fitkit.render.plots.values import plot_bars

_HEADER = ("feature", "worsening", "std")


class Importance(Mapping[Any, float]):
    """Maps each feature, the most important first, to the mean worsening of `metric` from its `baseline`.

    `std` maps it to the spread over the repeats.
    """

    def __init__(self, metric: str, baseline: float, names: Sequence[Any], worsenings: np.ndarray) -> None:
        self.metric, self.baseline = metric, baseline
        order = np.argsort(-worsenings.mean(1), kind="stable")
        self._means = {names[place]: float(worsenings[place].mean()) for place in order}
        self.std = {names[place]: float(worsenings[place].std()) for place in order}

    def __getitem__(self, name: Any) -> float:
        return self._means[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._means)

    def __len__(self) -> int:
        return len(self._means)

    def to_pandas(self) -> Any:
        return optional("pandas", "pandas").DataFrame({"mean": self._means, "std": self.std}).rename_axis("feature")

    def plot(self, k: int = 20, *, ax: Any = None) -> Any:
        """Draw the `k` most important as bars, and return the axes."""
        names = list(self)[: whole_number("k", k)]
        means, spreads = ([values[name] for name in names] for values in (self._means, self.std))
        return plot_bars(ax, names, means, spreads, f"worsening of {self.metric} when shuffled")

    def _rows(self) -> list[Sequence[object]]:
        rows = [(name, f"{mean:.4g}", f"{self.std[name]:.2g}") for name, mean in self.items()]
        return abridged(len(rows), rows.__getitem__)

    def __repr__(self) -> str:
        return f"Importance for {self.metric!r}, from {self.baseline:.4g}\n{table(_HEADER, self._rows(), '<>>')}"

    def _repr_html_(self) -> str:
        return card(
            "Importance", f"for {self.metric}, from {self.baseline:.4g}", html_table(_HEADER, self._rows(), "<")
        )
