"""What is trained and how it is scored: the engine's view of a compiled model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from fitkit.adapters.modes import kind_of
from fitkit.base.scores import TRAIN, VALID
from fitkit.base.text import counted
from fitkit.base.trees import map_named, named_leaves
from fitkit.data.arrays import is_text
from fitkit.data.causes import why_not_numbers
from fitkit.data.dataset import Dataset
from fitkit.data.frames import Columns, in_order, only_columns
from fitkit.data.labels import Classes, encode
from fitkit.data.memmap import is_on_disk
from fitkit.data.stream import Data
from fitkit.errors import DataError
from fitkit.metrics.base import Metric, float32_remainder, traits_of
from fitkit.metrics.names import check_distinct
from fitkit.metrics.whole_set import WholeSetMetric
from fitkit.parallel.devices import Devices
from fitkit.runtime.programs import ProgramCache, is_eager
from fitkit.step.optimizers import Optimizer
from fitkit.step.supervised import Head, with_metrics


class Rows(NamedTuple):
    """A batch or a whole split: on the host, on the device, or as shapes."""

    x: Any
    y: Any = None
    weights: Any = None
    remainder: Any = None  # What float32 lost of each target, by its name, for metrics of values with a large offset.


def describe(split: str, part: str) -> str:
    """Name a split's inputs or targets for a message."""
    return {TRAIN: f"training {part}", VALID: f"validation {part}", "": part}.get(split, f"{part} of {split!r}")


@dataclass(frozen=True, eq=False)
class Recipe:
    """`classes` and `columns` go by the names of the data's arrays, such as "y" or "x['table']"."""

    module: Any
    heads: tuple[Head, ...]
    optimizer: Optimizer
    rewrite_ops: bool = True
    forward: Callable[..., Any] | None = None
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
    classes: Mapping[str, Classes] = field(default_factory=dict)
    columns: Mapping[str, Columns] = field(default_factory=dict)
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

    def with_names_of(self, data: Data, example: Dataset) -> "Recipe":
        """Take the names of the classes and columns from this data, unless they are known already."""
        labels = named_leaves("y", example.y)
        classified = {head.target_name(example.y) for head in self.heads if head.loss and head.loss.classifies}
        unknown = (k for k, y in labels.items() if k not in self.classes and (is_text(y) or k in classified))
        found = {name: classes for name in unknown if (classes := data._classes(name))}
        return replace(self, classes={**found, **self.classes}, columns={**example._columns, **self.columns})

    @property
    def description(self) -> str:
        count = sum(np.size(leaf) for leaf in jax.tree.leaves(nnx.state(self.module, nnx.Param)))
        return f"{self.module_name} with {counted(count, 'parameter')}"

    @property
    def module_name(self) -> str:
        return kind_of(self.module).__name__

    def narrowed(self, x: Any) -> Any:
        """Inputs as a user gave them, less the columns that the model does not take."""
        return map_named(lambda name, value: only_columns(value, self.columns.get(name)), "x", x)

    def inputs(self, what: str, data: Dataset) -> Any:
        return self._in_order(what, "x", data.x, data)

    def targets(self, what: str, data: Dataset) -> Any:
        return self._in_order(what, "y", data.y, data)

    def _in_order(self, what: str, root: str, tree: Any, data: Dataset) -> Any:
        if not data._columns:
            return tree
        return map_named(lambda k, array: in_order(what, array, data._columns.get(k), self.columns.get(k)), root, tree)

    def rows(self, split: str, data: Dataset) -> Rows:
        """As the step takes them: columns in order, and numbers for labels."""
        what, remainders = describe(split, "targets"), {}
        y = self.targets(what, data)
        for head in self.heads:
            target = head.target(y)
            if head.loss and head.loss.kind == "regression" and hasattr(target, "dtype") and is_text(target):
                row, cause = why_not_numbers(np.ravel(target).tolist())
                raise DataError(
                    f"The {what} are text, such as {str(np.ravel(target)[row])!r} at row {row}, but {head.loss.name!r} "
                    f'needs numbers. {cause} For class labels, use loss="cross_entropy".'
                )
            is_exact = any(traits_of(metric).needs_exact_targets for metric in head.metrics)
            if is_exact and isinstance(target, np.ndarray) and not is_text(target) and not is_on_disk(target):
                remainders[head.target_name(y)] = float32_remainder(target)
        y = map_named(lambda name, labels: encode(what, labels, self.classes.get(name)), "y", y)
        weights = None if data.weights is None else data.weights.astype(jax.dtypes.canonicalize_dtype(float))
        return Rows(self.inputs(describe(split, "inputs"), data), y, weights, remainders or None)
