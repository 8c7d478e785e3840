"""Carries each step's sums from the device to the host, and adds them up there in float64.

A step's sums are a dict with these keys, which checkpoints store in part:

- "loss" and "weight": the weighted sum of the rows' losses, and the sum of their weights.
- "terms": the weighted sum of each further value that is logged beside the loss.
- "term_weights", if there are any: for a term that is not divided by "weight", the sum of its own weights.
- "metrics": what each metric's `measure` returned, by the metric's name.
- "heads", only for a model with several outputs or phases: each one's "total" loss, that total times its loss
  weight as "share", and its own "weight", such as its number of tokens that are not padding.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.base.floats import narrowed
from fitkit.base.trees import PyTree
from fitkit.errors import MetricError
from fitkit.metrics.base import Metric, Totals, add_in_order, as_score, traits_of
from fitkit.metrics.whole_set import WholeSet, WholeSetMetric
from fitkit.records.results import Scores

StepSums = dict[str, PyTree]
_Result = TypeVar("_Result")


def pack(sums: PyTree) -> jax.Array:
    """Return a step's sums as one vector, which costs the step one write however many metrics there are."""
    return jnp.concatenate([jnp.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(sums)])


def unpack(layout: PyTree, packed: np.ndarray) -> StepSums:
    """Undo `pack` for several steps, so that each array gains a first axis of steps.

    Args:
        layout: The shapes of one step's sums.
        packed: The packed vectors, one step to a row.
    """
    specs, structure = jax.tree.flatten(layout)
    boundaries = np.cumsum([spec.size for spec in specs[:-1]])
    parts = np.split(packed.astype(np.float64), boundaries, axis=1)
    leaves = [part.reshape(len(packed), *spec.shape) for part, spec in zip(parts, specs, strict=True)]
    return jax.tree.unflatten(structure, leaves)


def step_losses(sums: StepSums) -> np.ndarray:
    """Return each step's mean loss. That of a step whose rows all have the weight 0 is 0."""
    weights = np.where(sums["weight"] > 0, sums["weight"], 1)
    return narrowed(sums["loss"] / weights)


def step_terms(sums: StepSums, steps: int) -> dict[str, np.ndarray]:
    """Return each term's mean at each of so many steps. Under accumulation, a step has several rows of `sums`."""

    def by_step(values: np.ndarray) -> np.ndarray:
        return values.reshape(steps, -1).sum(1)

    own_weights = sums.get("term_weights", {})
    parts = {name: (head["total"], head["weight"]) for name, head in sums.get("heads", {}).items()}
    parts |= {name: (total, own_weights.get(name, sums["weight"])) for name, total in sums["terms"].items()}
    return {
        name: step_losses({"loss": by_step(total), "weight": by_step(weight)})
        for name, (total, weight) in parts.items()
    }


def for_each_metric(
    metrics: Iterable[Metric],
    split: str,
    action: Callable[[Metric], _Result],
    *,
    passing: type[Exception] | tuple[type[Exception], ...] = (),
) -> dict[str, _Result]:
    """Return `action(metric)` by each metric's name. If any fail, try the rest, and raise one `MetricError` for all.

    Args:
        metrics: The metrics.
        split: The name of the data, for the error.
        action: What to do with each metric. NumPy's warnings are off, since 0/0 is how a score becomes NaN.
        passing: The exceptions that are raised at once, as they are.
    """
    results = {}
    failures = {}
    for metric in metrics:
        try:
            with np.errstate(all="ignore"):
                results[metric.name] = action(metric)
        except passing:
            raise
        except Exception as error:
            failures[metric.name] = error
    if failures:
        message = "\n".join(
            f"The metric {name!r} failed on {split!r}: {type(failure).__name__}: {failure}"
            for name, failure in failures.items()
        )
        first_failure = next(iter(failures.values()))
        raise MetricError(message, tuple(failures), split) from first_failure
    return results


@dataclass(frozen=True)
class Tally:
    """The totals of the steps so far in one pass over the data.

    It is immutable, so that running scores can be computed later, and only if something asks for them.

    Attributes:
        metrics: The metrics that are added up.
        split: The name of the data, for errors.
        totals: The totals under "weight", "losses", "metrics" and perhaps "heads" and "term_weights", or None before
            the first step. Checkpoints store them.
    """

    metrics: tuple[Metric, ...]
    split: str
    totals: dict[str, PyTree] | None = None

    def plus(self, sums: StepSums) -> "Tally":
        """Return the tally after further steps, given their sums from `unpack`."""
        before: dict[str, PyTree] = self.totals or {"weight": None, "losses": {}, "metrics": {}}
        losses = {"loss": sums["loss"], **sums["terms"]}

        def merge(metric: Metric) -> Totals:
            return metric.merge(before["metrics"].get(metric.name), sums["metrics"][metric.name])

        totals = {
            "weight": add_in_order(before["weight"], sums["weight"]),
            "losses": {name: add_in_order(before["losses"].get(name), values) for name, values in losses.items()},
            "metrics": for_each_metric(self.metrics, self.split, merge),
        }
        for key in ("heads", "term_weights"):
            if part := sums.get(key):
                part_before = before.get(key) or jax.tree.map(lambda _: np.zeros(()), part)
                totals[key] = jax.tree.map(add_in_order, part_before, part)
        return replace(self, totals=totals)

    def scores(self, rows: Mapping[str, WholeSet] | None = None) -> Scores:
        """Return the mean losses and the metrics' scores.

        Args:
            rows: The whole set for each metric that needs every row, by the metric's name. Without it, those metrics
                are left out.
        """
        if self.totals is None:
            return Scores({})
        losses = _mean_losses(self.totals)
        metric_totals = self.totals["metrics"]

        def compute(metric: Metric) -> float | str:
            # The outputs behind a NaN loss are not answers, though argmax would read them as a class.
            if traits_of(metric).needs_classes and math.isnan(losses["loss"]):
                return math.nan
            if isinstance(metric, WholeSetMetric) and rows is not None:
                return as_score(metric.score(rows[metric.name]))
            # A user's metric may change its argument in place.
            copies = {key: np.copy(total) for key, total in metric_totals[metric.name].items()}
            return as_score(metric.compute(copies))

        metrics = [metric for metric in self.metrics if rows is not None or not isinstance(metric, WholeSetMetric)]
        return Scores(losses | for_each_metric(metrics, self.split, compute))


def _mean_losses(totals: dict[str, PyTree]) -> dict[str, float]:
    """Return the means of the loss, of its logged terms and of each output's loss, from `Tally.totals`."""
    own_weights = totals.get("term_weights", {})
    losses = {name: _mean(total, own_weights.get(name, totals["weight"])) for name, total in totals["losses"].items()}
    if heads := totals.get("heads"):
        # Each output has its own weight, so the loss is a sum of their means.
        losses["loss"] = float(sum(head["share"] / head["weight"] for head in heads.values() if head["weight"]))
        for name, head in heads.items():
            losses[name] = _mean(head["total"], head["weight"])
    return losses


def _mean(total: np.ndarray, weight: np.ndarray) -> float:
    return float(total / weight) if weight else math.nan
