"""Scoring a set again and again with one feature shuffled."""

from dataclasses import replace
from typing import Any

import numpy as np

from fitkit.analysis.importance import Importance
from fitkit.arguments import seed_number, whole_number
from fitkit.data.dataset import Dataset
from fitkit.engine.evaluation import Evaluator
from fitkit.engine.recipe import Recipe
from fitkit.errors import DataError
from fitkit.metrics.names import resolve_metric


def permutation_importance(
    recipe: Recipe, data: Dataset, batch_size: int, metric: Any, repeats: int, seed: int, axis: int
) -> Importance:
    repeats, generator = whole_number("repeats", repeats), np.random.default_rng(seed_number(seed))
    metrics = [own for own in recipe.metrics if own.name == metric] or (
        [] if metric == "loss" else [resolve_metric(metric)]
    )
    name, higher_is_better = (metrics[0].name, metrics[0].higher_is_better) if metrics else ("loss", False)
    if higher_is_better is None:
        raise ValueError(f"The direction of {name!r} is unknown, so worse has no meaning. Give it a higher_is_better.")
    evaluator = Evaluator(replace(recipe, metrics=tuple(metrics)), "", data[np.arange(len(data))], batch_size)
    x = evaluator.split.rows.x  # Our own copy.
    axis = whole_number("axis", axis, least=-x.ndim, most=x.ndim - 1) % x.ndim
    if axis == 0:
        raise DataError(f"The inputs are {x.shape}, and the first axis is the rows. Choose the axis of the features.")

    def score() -> float:
        evaluator.split.feed.forget()
        evaluated = evaluator.run()
        assert evaluated is not None
        return float(evaluated.scores[name])

    baseline, scores = score(), np.empty((x.shape[axis], repeats))
    for number, feature in enumerate(np.moveaxis(x, axis, 0)):
        original = feature.copy()
        for repeat in range(repeats):
            feature[:] = original[generator.permutation(len(x))]
            scores[number, repeat] = score()
        feature[:] = original
    names = recipe.columns if recipe.columns and len(recipe.columns) == len(scores) else range(len(scores))
    return Importance(name, baseline, names, baseline - scores if higher_is_better else scores - baseline)
