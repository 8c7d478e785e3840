"""What is trained and how it is scored: the engine's view of a compiled model."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from flax import nnx

from fitkit.data.dataset import Dataset
from fitkit.data.frames import Columns, in_order
from fitkit.data.labels import Classes, vocabulary
from fitkit.engine.programs import ProgramCache
from fitkit.losses import Loss
from fitkit.metrics.base import Metric
from fitkit.metrics.names import check_distinct
from fitkit.metrics.whole_set import WholeSetMetric
from fitkit.optimizers import Optimizer
from fitkit.text import counted


@dataclass(frozen=True, eq=False)
class Recipe:
    module: Any
    loss: Loss
    optimizer: Optimizer
    metrics: tuple[Metric, ...]
    rewrite_ops: bool = True
    classes: Classes | None = None
    columns: Columns | None = None
    # Found by the forward pass alone, which spares a second fit the tracing of gradients and updates.
    programs: ProgramCache = field(default_factory=lambda: ProgramCache(32))

    def __post_init__(self) -> None:
        check_distinct(metric.name for metric in self.metrics)
        for metric in self.metrics:
            if metric._needs_classes and self.loss.kind == "regression":
                raise ValueError(
                    f"The metric {metric.name!r} needs classes, but {self.loss.name!r} is a regression loss. "
                    'Use loss="cross_entropy" or "binary_cross_entropy", or drop the metric.'
                )

    def with_names_of(self, data: Dataset) -> "Recipe":
        """Take the names of the classes and columns from this data, unless they are known already."""
        return replace(self, classes=self.classes or vocabulary(data.y), columns=self.columns or data._columns)

    @property
    def description(self) -> str:
        count = sum(np.size(leaf) for leaf in jax.tree.leaves(nnx.state(self.module, nnx.Param)))
        return f"{type(self.module).__name__} with {counted(count, 'parameter')}"

    def metrics_for(self, *, train: bool) -> tuple[Metric, ...]:
        return tuple(metric for metric in self.metrics if not (train and isinstance(metric, WholeSetMetric)))

    def inputs(self, what: str, data: Dataset) -> np.ndarray:
        return in_order(what, data.x, data._columns, self.columns)
