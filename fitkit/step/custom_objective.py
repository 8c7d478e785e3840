"""The objective that a user writes as a function of the module and the batch."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fitkit.adapters.base import ModelCopy, Module, Weights
from fitkit.base.trees import PyTree
from fitkit.data.batch import Rows
from fitkit.errors import ShapeError
from fitkit.losses.results import Weighted, checked_arrays, read_result, split_result
from fitkit.losses.sums import accurate_sum, as_float, weighted_sum
from fitkit.metrics.names import check_distinct
from fitkit.step.objective import Objective, Scored, Sums, TotalWeight, product_of_weights, total_weight_of
from fitkit.step.objective_batch import ObjectiveBatch, ObjectiveFunction, call_function
from fitkit.step.penalties import compute_penalties, with_own_loss, with_penalties
from fitkit.step.positions import weighted_by_position
from fitkit.step.pure_model import PureModel, StepKeys
from fitkit.tracing.dataflow import descendants, graph_of

_LOSS = "loss"


class _Total(NamedTuple):
    """A value's sum over a batch, and what that is divided by."""

    total: jax.Array
    weight: TotalWeight


@dataclass(frozen=True, eq=False)
class CustomObjective(Objective):
    """Minimises what `function(module, batch)` returns. It has no outputs, and so no heads and no metrics.

    Attributes:
        function: The user's function.
        title: What to call it at the start of a message, such as "The objective denoise".
    """

    function: ObjectiveFunction = field(kw_only=True)
    title: str = field(kw_only=True)

    def __call__(self, model: PureModel, weights: Weights, batch: Rows, keys: StepKeys) -> Scored:
        """Call the function and any penalties on a prepared batch."""
        (values, penalties, own_loss), variables = self._run(model, weights, batch, keys)
        weighed = set() if batch.weights is None else self._values_that_use_row_weights(model, weights, batch, keys)
        for name, value in values.items():
            what = self.title if name == _LOSS else f"{self.title}, in the term {name!r},"
            values[name] = weighted_by_position(what, value, batch.padding, model.extents)
        totals = {name: self._total_of(name, value, batch, name in weighed) for name, value in values.items()}
        loss = totals.pop(_LOSS)
        sums: Sums = {
            "loss": loss.total,
            "weight": loss.weight,
            "terms": {name: term.total for name, term in totals.items()} | self.reserved_sums(),
            "term_weights": {name: term.weight for name, term in totals.items()},
            "metrics": {},
        }
        scored = Scored(None, variables, [loss.total], [loss.weight], sums)
        return with_penalties(with_own_loss(scored, own_loss), penalties)

    def use_module(self, module: Module, rows: Rows) -> None:
        """Call the function once in training mode, for a model that makes its arrays as it is called."""
        call_function(self.title, self.function, module, ObjectiveBatch.of(rows, StepKeys(), train=True))

    @property
    def loss_titles(self) -> list[str]:
        return [self.title, *super().loss_titles]

    def _run(self, model: PureModel, weights: Weights, batch: Rows, keys: StepKeys) -> tuple[PyTree, list[jax.Array]]:
        """Return the loss and the terms by name, the penalties by name and the model's own loss; and its variables."""

        def run(copy: ModelCopy, inputs: tuple[Rows, StepKeys]) -> PyTree:
            rows, keys = inputs
            given = ObjectiveBatch.of(rows, keys, model.train)
            loss, terms = split_result(
                copy.apply(lambda module: call_function(self.title, self.function, module, given))
            )
            check_distinct([*terms, *self.reserved_terms])
            values = {_LOSS: loss, **terms}
            for name, value in values.items():
                self._require_numbers(name, value)
            return values, compute_penalties(self.penalties, copy, rows, keys, train=model.train), copy.own_loss()

        return model.run(weights, keys, run, (batch, keys), gathers=bool(self.penalties))

    def _values_that_use_row_weights(self, model: PureModel, weights: Weights, batch: Rows, keys: StepKeys) -> set[str]:
        """Return the names of the values that the function computes from `batch.weights`, and so has weighed itself."""
        unobserved = replace(model, lost=None, sown=None, observer=None)

        def values_for(row_weights: jax.Array) -> PyTree:
            (values, _, _), _ = self._run(unobserved, weights, batch._replace(weights=row_weights), keys)
            return values

        with jax.disable_jit(False):
            traced, shapes = jax.make_jaxpr(values_for, return_shape=True)(batch.weights)
        graph = graph_of(traced)
        dependent = descendants(graph, graph.inputs)
        nodes = jax.tree.unflatten(jax.tree.structure(shapes), graph.outputs)
        return {name for name, value in nodes.items() if not dependent.isdisjoint(jax.tree.leaves(value))}

    def _total_of(self, name: str, value: PyTree, batch: Rows, is_weighed: bool) -> _Total:
        what = self._title_of(name)
        rows = batch.row_count
        row_weights = None if is_weighed else batch.weights
        shape = jnp.shape(value.values if isinstance(value, Weighted) else value)
        if shape[:1] == (rows,):
            losses, own_weights, _ = read_result(what, value, rows)
            row_weights = product_of_weights(own_weights, row_weights)
            return _Total(weighted_sum(what, losses, row_weights, rows), total_weight_of(row_weights, rows))

        # The values belong to something other than the rows, such as pairs of them or points that the function drew.
        if row_weights is not None and name == _LOSS:
            raise ShapeError(
                f"{what} returns shape {shape} for a batch of {rows} rows, so the row weights cannot be applied. "
                "Return one value per row, or apply batch.weights in the function."
            )
        if isinstance(value, Weighted):
            values, own_weights = (array.ravel() for array in checked_arrays(what, value))
            return _Total(weighted_sum(what, values, own_weights, rows), accurate_sum(own_weights))
        weight = total_weight_of(batch.weights, rows)
        return _Total(as_float(value).mean() * weight, weight)

    def _require_numbers(self, name: str, value: PyTree) -> None:
        if not (hasattr(value, "shape") or isinstance(value, Weighted | int | float)):
            raise TypeError(
                f"{self._title_of(name)} returned a {type(value).__name__}, but it must return a value for each row, "
                'their mean or an fk.losses.Weighted. To report further terms, return (loss, {"name": term}).'
            )

    def _title_of(self, name: str) -> str:
        return self.title if name == _LOSS else f"The term {name!r}"
