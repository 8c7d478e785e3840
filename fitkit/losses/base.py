"""What the engine needs of a loss, and users' functions behind that interface."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from fitkit.base.tasks import Shape, Task, same_but_for_trailing_ones, yes_or_no_task
from fitkit.data.labels import Classes
from fitkit.errors import ShapeError
from fitkit.losses.rowwise import RowFunction, call_aligned, name_of
from fitkit.losses.sums import as_float, count_of, per_row


class RowLosses(NamedTuple):
    """`losses` has each row's mean, or the batch's. `row_weights` says how much each row counts, if not equally."""

    losses: Any
    row_weights: Any = None
    terms: Mapping[str, Any] = {}


class Loss:
    plain_name: str
    kind: Literal["multiclass", "binary", "regression", "custom"]
    ignore_index: int | None = None

    @property
    def name(self) -> str:
        """The plain name, with the settings that differ from their defaults."""
        defaults = {name: p.default for name, p in inspect.signature(type(self)).parameters.items()}
        changed = [f"{name}={value!r}" for name, value in vars(self).items() if value != defaults.get(name, value)]
        return self.plain_name + (f"({', '.join(changed)})" if changed else "")

    def __repr__(self) -> str:
        return self.name

    @property
    def classifies(self) -> bool:
        return self.kind in ("multiclass", "binary")

    def task(self, output_shape: Shape) -> Task:
        """How the outputs are to be read. Those of a user's own loss are left as they are."""
        if self.kind == "binary":
            return yes_or_no_task(output_shape)
        return "multiclass" if self.kind == "multiclass" else "regression"

    def check_shapes(self, what: str, outputs: Shape, targets: Shape) -> None:
        if not same_but_for_trailing_ones(outputs, targets):
            raise ShapeError(
                f'The model returns {outputs} but the {what} are {targets}. "{self.name}" needs equal shapes. Change '
                'the model\'s last layer; or, if these are class labels, use loss="cross_entropy".'
            )

    def _positions(self, outputs: jax.Array, targets: jax.Array, classes: Classes | None) -> tuple[jax.Array, Any]:
        """The loss at each position, and the weight of each, or None if they are equal."""
        raise NotImplementedError

    def row_losses(self, outputs: Any, targets: Any, classes: Classes | None) -> RowLosses:
        losses, weights = self._positions(as_float(outputs), targets, classes)
        if weights is None:
            return RowLosses(per_row(self.name, losses, len(outputs)))
        within = tuple(range(1, losses.ndim))
        row_weights = weights.sum(within)
        totals = jnp.where(weights > 0, losses * weights, 0).sum(within)
        return RowLosses(totals / jnp.where(row_weights > 0, row_weights, 1), row_weights)


class FromFunction(Loss):
    kind = "custom"

    def __init__(self, function: RowFunction) -> None:
        self._function, self.plain_name = function, name_of(function)

    def row_losses(self, outputs: Any, targets: Any, classes: Classes | None) -> RowLosses:
        result, count = call_aligned(self._function, outputs, targets), count_of(outputs)
        has_terms = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        losses, terms = result if has_terms else (result, {})
        terms = {str(name): per_row(f"The term {name!r}", term, count) for name, term in terms.items()}
        return RowLosses(per_row(f"The loss {self.name}", losses, count), None, terms)
