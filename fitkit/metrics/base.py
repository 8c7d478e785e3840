"""The metric protocol: sums over a batch on the device, added up in float64 on the host."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.rowwise import RowFunction, call_aligned, name_of, per_row, weighted_sum
from fitkit.tasks import Task

Totals = dict[str, np.ndarray]


@dataclass(frozen=True)
class Batch:
    """One batch as a metric sees it, inside the compiled step. Text labels arrive as class numbers."""

    outputs: jax.Array
    targets: jax.Array
    task: Task
    _weights: jax.Array | None = None

    @property
    def weights(self) -> jax.Array:
        """One weight per row; ones if the data has none."""
        return jnp.ones(len(self.outputs)) if self._weights is None else self._weights


class Metric:
    """A score of a whole set. Subclasses give `name`, `measure` and `compute`, and keep no state."""

    name: str
    higher_is_better: bool | None = None
    format: str = ".4f"
    needs_classes: bool = False

    def measure(self, batch: Batch) -> dict[str, Any]:
        """Return this batch's sums, as arrays whose shapes do not depend on the number of rows. Traced."""
        raise NotImplementedError

    def merge(self, totals: Totals | None, batches: Totals) -> Totals:
        """Return new totals, given the old ones and further batches' sums stacked on a first axis."""
        return {key: add_in_order(None if totals is None else totals[key], sums) for key, sums in batches.items()}

    def compute(self, totals: Totals) -> float | str:
        """Turn the totals into the score, with NumPy. NaN means undefined."""
        raise NotImplementedError


def add_in_order(total: np.ndarray | None, values: np.ndarray) -> np.ndarray:
    """Add one at a time, so that the grouping of steps into calls changes no bit."""
    return np.cumsum(values if total is None else np.concatenate([total[None], values]), axis=0)[-1].copy()


class RowMean(Metric):
    """A metric that is the weighted mean of a value per row."""

    def rows(self, batch: Batch) -> Any:
        raise NotImplementedError

    def measure(self, batch: Batch) -> dict[str, Any]:
        what, count = f"The metric {self.name}", len(batch.outputs)
        total = weighted_sum(what, per_row(what, self.rows(batch), count), batch._weights, count)
        return {"sum": total, "weight": count if batch._weights is None else batch._weights.sum()}

    def compute(self, totals: Totals) -> float:
        return float(totals["sum"] / totals["weight"])


class FromRows(RowMean):
    def __init__(self, function: RowFunction) -> None:
        self.name = name_of(function)
        self._function = function

    def rows(self, batch: Batch) -> Any:
        return call_aligned(self._function, batch.outputs, batch.targets)
