"""Each step's sums: packed into one vector on the device, added up in float64 on the host."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.errors import MetricError
from fitkit.metrics.base import Metric, Totals, add_in_order, as_score, traits_of
from fitkit.metrics.whole_set import WholeSet, WholeSetMetric
from fitkit.records.results import Scores


def pack(sums: Any) -> jax.Array:
    """One vector costs a step one write, however many metrics there are."""
    return jnp.concatenate([jnp.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(sums)])


def unpack(layout: Any, packed: np.ndarray) -> dict[str, Any]:
    """Undo `pack` for a block of steps; each array gains a first axis."""
    specs, tree = jax.tree.flatten(layout)
    parts = np.split(packed.astype(np.float64), np.cumsum([spec.size for spec in specs[:-1]]), axis=1)
    return jax.tree.unflatten(tree, [p.reshape(len(p), *spec.shape) for p, spec in zip(parts, specs, strict=True)])


def step_losses(sums: dict[str, Any]) -> np.ndarray:
    return (sums["loss"] / np.where(sums["weight"] > 0, sums["weight"], 1)).astype(np.float32)


def for_each_metric(
    metrics: Iterable[Metric], split: str, action: Callable[[Metric], Any], *, passing: Any = ()
) -> dict[str, Any]:
    """Give every metric its turn, then raise one error for all that failed."""
    results, failures = {}, {}
    for metric in metrics:
        try:
            with np.errstate(all="ignore"):
                results[metric.name] = action(metric)
        except passing:
            raise
        except Exception as error:
            failures[metric.name] = error
    if failures:
        lines = (f"The metric {name!r} failed on {split!r}: {type(e).__name__}: {e}" for name, e in failures.items())
        raise MetricError("\n".join(lines), tuple(failures), split) from next(iter(failures.values()))
    return results


@dataclass(frozen=True)
class Tally:
    """The totals of a pass so far. Immutable, so that running scores can be read later."""

    metrics: tuple[Metric, ...]
    split: str
    totals: dict[str, Any] | None = None

    def plus(self, sums: dict[str, Any]) -> "Tally":
        before: dict[str, Any] = self.totals or {"weight": None, "losses": {}, "metrics": {}}
        losses = {"loss": sums["loss"], **sums["terms"]}

        def merge(metric: Metric) -> Totals:
            return metric.merge(before["metrics"].get(metric.name), sums["metrics"][metric.name])

        totals = {
            "weight": add_in_order(before["weight"], sums["weight"]),
            "losses": {key: add_in_order(before["losses"].get(key), part) for key, part in losses.items()},
            "metrics": for_each_metric(self.metrics, self.split, merge),
        }
        if heads := sums.get("heads"):
            start = before.get("heads") or jax.tree.map(lambda _: np.zeros(()), heads)
            totals["heads"] = jax.tree.map(add_in_order, start, heads)
        return replace(self, totals=totals)

    def scores(self, rows: Mapping[str, WholeSet] | None = None) -> Scores:
        """Metrics that need every row are left out unless `rows` is given."""
        if self.totals is None:
            return Scores({})
        weight, totals = self.totals["weight"], self.totals["metrics"]
        losses = {key: float(total / weight) if weight else math.nan for key, total in self.totals["losses"].items()}
        if heads := self.totals.get("heads"):  # Each has its own weight, such as its number of real tokens.
            losses["loss"] = float(sum(own["share"] / own["weight"] for own in heads.values() if own["weight"]))
            losses |= {
                k: float(own["total"] / own["weight"]) if own["weight"] else math.nan for k, own in heads.items()
            }

        def compute(metric: Metric) -> float | str:
            if traits_of(metric).needs_classes and math.isnan(losses["loss"]):  # An argmax would read NaN as a class.
                return math.nan
            if isinstance(metric, WholeSetMetric) and rows is not None:
                return as_score(metric.score(rows[metric.name]))
            return as_score(metric.compute({key: np.copy(value) for key, value in totals[metric.name].items()}))

        metrics = [metric for metric in self.metrics if rows is not None or not isinstance(metric, WholeSetMetric)]
        return Scores(losses | for_each_metric(metrics, self.split, compute))
