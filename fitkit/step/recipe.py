"""What is trained and how it is scored: the engine's view of a compiled model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from fitkit.adapters.base import ModelAdapter
from fitkit.data.encoder import Encoder, Vocabulary
from fitkit.metrics.base import Metric
from fitkit.metrics.names import check_distinct
from fitkit.metrics.whole_set import WholeSetMetric
from fitkit.parallel.devices import Devices
from fitkit.runtime.programs import ProgramCache, is_eager
from fitkit.step.optimizers import Optimizer
from fitkit.step.supervised import Head, with_metrics


@dataclass(frozen=True, eq=False)
class Recipe:
    adapter: ModelAdapter
    heads: tuple[Head, ...]
    optimizer: Optimizer
    rewrite_ops: bool = True
    precision: str = "float32"
    accumulate: int = 1
    trainable: Any = None
    lr_scales: tuple[tuple[Any, float], ...] = ()
    body: tuple[Any, float] | None = None  # A head's filter, and a further factor for the rate of all else.
    ema: float | None = None
    augment: tuple[Callable[..., Any], ...] = ()
    tta: int = 0
    grad_norm: bool = False
    devices: Devices = field(default_factory=Devices)
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    # Found by the forward pass alone, which spares a second fit the tracing of gradients and updates.
    programs: ProgramCache = field(default_factory=lambda: ProgramCache(32))

    def __post_init__(self) -> None:
        check_distinct(metric.name for metric in self.metrics)

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return tuple(metric for head in self.heads for metric in head.metrics)

    def metrics_for(self, *, train: bool) -> tuple[Metric, ...]:
        return tuple(metric for metric in self.metrics if not (train and isinstance(metric, WholeSetMetric)))

    def on(self, devices: Devices) -> "Recipe":
        """Plain Python steps, for a debugger, run on one device."""
        return replace(self, devices=Devices() if is_eager() and devices.team.is_alone else devices)

    def with_metrics(self, metrics: Any) -> "Recipe":
        return replace(self, heads=with_metrics(self.heads, metrics))

    def keeping_metric(self, name: Any = None) -> "Recipe":
        heads = (replace(head, metrics=tuple(m for m in head.metrics if m.name == name)) for head in self.heads)
        return replace(self, heads=tuple(head for head in heads if head.loss or head.metrics))

    @property
    def encoder(self) -> Encoder:
        return Encoder(self.vocabulary, tuple(head.target_spec for head in self.heads))
