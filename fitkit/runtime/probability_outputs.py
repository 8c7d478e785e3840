"""Finding the outputs that are probabilities, for the losses that take those as well as logits."""

from collections.abc import Callable
from dataclasses import replace

import jax

from fitkit.adapters.base import Weights
from fitkit.base.trees import PyTree
from fitkit.checks.squashing import squashing_of
from fitkit.data.batch import Rows
from fitkit.step.heads import Head, OutputKey
from fitkit.step.objective import Objective
from fitkit.step.pure_model import PureModel, StepKeys
from fitkit.tracing.dataflow import Node, graph_of


def squashings_of(objective: Objective, model: PureModel, weights: Weights, batch: Rows) -> dict[OutputKey, str | None]:
    """Return `Head.squashing` for each output whose loss accepts probabilities. `batch` holds the shapes of a batch."""
    if not heads_taking_probabilities(objective):
        return {}

    def run(weights: Weights, batch: Rows) -> PyTree:
        keys = StepKeys()
        outputs, _ = replace(model, lost=None)(weights, objective.prepare(model, weights, batch, keys).inputs, keys)
        return outputs

    with jax.disable_jit(False), model.devices.tracing():  # The loss must be the same under a debugger.
        return squashings_in(objective, run, weights, batch)


def heads_taking_probabilities(objective: Objective) -> list[Head]:
    """Return the heads whose losses accept probabilities."""
    return [head for head in objective.heads if head.loss and head.loss.accepts_probabilities]


def squashings_in(objective: Objective, run: Callable[..., PyTree], *arguments: PyTree) -> dict[OutputKey, str | None]:
    """Return what `squashings_of` does, from a trace of a function that returns the outputs."""
    jaxpr, shapes = jax.make_jaxpr(run, return_shape=True)(*arguments)
    outputs = jax.tree.unflatten(jax.tree.structure(shapes), graph_of(jaxpr).outputs)

    squashings: dict[OutputKey, str | None] = {}
    for head in heads_taking_probabilities(objective):
        output = head.output(outputs)
        # The loss decides how probabilities are read, whichever function gave them, as it does in Keras.
        inverted = "sigmoid" if head.loss_kind == "binary" else "softmax"
        squashings[head.key] = inverted if isinstance(output, Node) and squashing_of(output) else None
    return squashings


def with_probability_outputs(objective: Objective, squashings: dict[OutputKey, str | None]) -> Objective:
    """Return the objective with its heads marked as `squashings_of` has found."""
    heads = [replace(head, squashing=squashings.get(head.key, head.squashing)) for head in objective.heads]
    return replace(objective, heads=tuple(heads)) if squashings else objective
