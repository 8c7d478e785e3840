"""What is trained and how it is scored: the engine's view of a compiled model."""

from dataclasses import dataclass, field, replace
from typing import Any

from fitkit.data.labels import Classes, vocabulary
from fitkit.engine.programs import ProgramCache
from fitkit.losses import Loss
from fitkit.metrics.base import Metric
from fitkit.metrics.names import check_distinct
from fitkit.optimizers import Optimizer


@dataclass(frozen=True, eq=False)
class Recipe:
    module: Any
    loss: Loss
    optimizer: Optimizer
    metrics: tuple[Metric, ...]
    classes: Classes | None = None
    # Found by the forward pass alone, which spares a second fit the tracing of gradients and updates.
    programs: ProgramCache = field(default_factory=lambda: ProgramCache(32))

    def __post_init__(self) -> None:
        check_distinct(metric.name for metric in self.metrics)
        for metric in self.metrics:
            if metric.needs_classes and self.loss.kind == "regression":
                raise ValueError(
                    f"The metric {metric.name!r} needs classes, but {self.loss.name!r} is a regression loss. "
                    'Use loss="cross_entropy" or "binary_cross_entropy", or drop the metric.'
                )

    def with_classes_of(self, targets: Any) -> "Recipe":
        """Take the vocabulary from these targets, unless there is one already."""
        return self if self.classes is not None else replace(self, classes=vocabulary(targets))
