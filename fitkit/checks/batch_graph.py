"""The trace of one batch as a graph of values, with names for its inputs and its results."""

from typing import NamedTuple

import jax
from jax.extend import core

from fitkit.adapters.base import Weights
from fitkit.data.batch import Rows
from fitkit.step.objective import Scored
from fitkit.tracing.activations import activations_between
from fitkit.tracing.dataflow import Graph, Node, graph_of


class BatchGraph(NamedTuple):
    """What the model and the objective compute from one batch. In place of each array there is its `Node`.

    Attributes:
        graph: The whole computation.
        weights: The model's arrays, as they go in.
        batch: The batch, before any augmentation.
        step: The number of the step or the batch, from which the random keys are made.
        scored: The outputs, the losses and the rest of what comes out.
    """

    graph: Graph
    weights: Weights
    batch: Rows
    step: Node
    scored: Scored

    @property
    def losses(self) -> list[Node]:
        """The sum of each loss over the batch."""
        return jax.tree.leaves(self.scored.loss_sums)

    @property
    def activations(self) -> list[str]:
        """The kinds of nonlinear operation between the model's weights and its outputs."""
        return activations_between(self.graph, jax.tree.leaves(self.weights), jax.tree.leaves(self.scored.outputs))

    @property
    def changed_variables(self) -> dict[Node, Node]:
        """For each variable that the model assigns to, as it goes in, its new value."""
        pairs = zip(self.weights.variables, jax.tree.leaves(self.scored.variables), strict=True)
        return {before: after for before, after in pairs if after is not before}


def batch_graph(traced: core.ClosedJaxpr, weights: Weights, batch: Rows, scored: Scored) -> BatchGraph:
    """Return the graph of a function of `(weights, batch, seed, step)`, given the shapes that go in and come out."""
    graph = graph_of(traced)
    weight_nodes, batch_nodes, _, step = jax.tree.unflatten(jax.tree.structure((weights, batch, 0, 0)), graph.inputs)
    return BatchGraph(
        graph, weight_nodes, batch_nodes, step, jax.tree.unflatten(jax.tree.structure(scored), graph.outputs)
    )
