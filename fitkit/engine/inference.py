"""Outputs and predictions for each row."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fitkit import tasks
from fitkit.analysis.answers import Answers
from fitkit.analysis.predictions import Predictions
from fitkit.data.dataset import Dataset
from fitkit.engine.adapter import Weights, take_apart
from fitkit.engine.evaluation import Evaluator
from fitkit.engine.fingerprint import Fingerprint
from fitkit.engine.forward import Forward, Rows
from fitkit.engine.placement import gather, specs_for
from fitkit.engine.programs import compile_program, trace
from fitkit.engine.recipe import Recipe
from fitkit.engine.split import COUNTER
from fitkit.engine.trace_checks import check_inputs


def predict(recipe: Recipe, data: Dataset, batch_size: int) -> Any:
    """All batches have one size, a power of two for short inputs, so few programs serve all lengths.

    The last is filled up by repeating its rows, which cannot affect the others in evaluation mode.
    """
    x = recipe.inputs("inputs", data)
    blueprint, weights = take_apart(recipe.module)
    forward = Forward(recipe, blueprint, "", len(x))
    size = min(batch_size, max(2, 1 << (len(x) - 1).bit_length()))

    def run(weights: Weights, batch: Any, number: Any) -> Any:
        return forward.outputs(weights, batch, np.uint32(0), number)[0]

    specs = (blueprint.weights, specs_for(Rows(x), size).x, COUNTER)
    traced = trace(run, specs)
    check_inputs(traced.jaxpr.jaxpr, traced.jaxpr.jaxpr.invars[-2], "inputs", x)
    key = (Fingerprint(traced.jaxpr).key, jax.tree.structure((specs, traced.out_info)))
    program = recipe.programs.get(key, lambda: compile_program(traced, recipe.rewrite_ops))
    parts: list[Any] = []
    for number, start in enumerate(range(0, len(x), size)):
        indices = np.resize(np.arange(start, min(start + size, len(x))), size)
        parts.append(program(weights, gather(Rows(x), indices).x, np.uint32(number)))
        if number:
            parts[-2] = jax.device_get(parts[-2])
    return jax.tree.map(lambda *arrays: np.concatenate([np.asarray(a) for a in arrays])[: len(x)], *parts)


def get_preds(recipe: Recipe, name: str, data: Dataset, batch_size: int, with_x: bool) -> Predictions:
    losses = None
    if data.y is None:
        outputs = predict(recipe, data, batch_size)
    else:
        evaluated = Evaluator(replace(recipe, metrics=()), name, data, batch_size, keep_rows=True).run()
        assert evaluated is not None
        outputs, losses = evaluated.outputs, evaluated.losses
    task = recipe.loss.task(outputs.shape)
    decoded = tasks.decode(task, outputs, recipe.classes, None if data.y is None else data.y.shape)
    targets, weights = (None if array is None else array.copy() for array in (data.y, data.weights))
    x, columns = (data.x.copy(), data._columns) if with_x else (None, None)
    arrays = (outputs, tasks.probabilities(task, outputs), decoded, np.arange(len(data)))
    classes = None if task == "regression" else recipe.classes
    return Predictions._of(Answers(*arrays, task, targets, losses, x, weights, classes, columns))
