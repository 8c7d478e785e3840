"""Each step's sums: packed into one vector on the device, added up in float64 on the host."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.metrics.base import Metric, Totals, add_in_order
from fitkit.results import Scores


def pack(sums: Any) -> jax.Array:
    """One vector costs a step one write, however many metrics there are."""
    return jnp.concatenate([jnp.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(sums)])


def unpack(layout: Any, packed: np.ndarray) -> dict[str, Any]:
    """Undo `pack` for a block of steps; each array gains a first axis."""
    specs, tree = jax.tree.flatten(layout)
    parts = np.split(packed.astype(np.float64), np.cumsum([spec.size for spec in specs[:-1]]), axis=1)
    return jax.tree.unflatten(
        tree, [part.reshape(len(part), *spec.shape) for part, spec in zip(parts, specs, strict=True)]
    )


def step_losses(sums: dict[str, Any]) -> np.ndarray:
    return (sums["loss"] / np.where(sums["weight"] > 0, sums["weight"], 1)).astype(np.float32)


@dataclass(frozen=True)
class Tally:
    """The totals of a pass so far. Immutable, so that running scores can be read later."""

    metrics: tuple[Metric, ...]
    loss_totals: Totals | None = None
    metric_totals: tuple[Totals, ...] | None = None

    def plus(self, sums: dict[str, Any]) -> "Tally":
        # No term can be called "loss" or begin with "val_".
        parts = {"val_weight": sums["weight"], "loss": sums["loss"], **sums["terms"]}
        loss_totals = {key: add_in_order((self.loss_totals or {}).get(key), part) for key, part in parts.items()}
        before = self.metric_totals or [None] * len(self.metrics)
        merged = zip(self.metrics, before, sums["metrics"], strict=True)
        metric_totals = tuple(metric.merge(totals, batches) for metric, totals, batches in merged)
        return replace(self, loss_totals=loss_totals, metric_totals=metric_totals)

    def scores(self) -> Scores:
        assert self.loss_totals is not None and self.metric_totals is not None
        totals = dict(self.loss_totals)
        weight = totals.pop("val_weight")
        values: dict[str, Any] = {k: float(total / weight) if weight else math.nan for k, total in totals.items()}
        with np.errstate(all="ignore"):
            for metric, metric_totals in zip(self.metrics, self.metric_totals, strict=True):
                values[metric.name] = metric.compute(metric_totals)
        return Scores(values)
