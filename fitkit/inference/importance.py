"""Scoring a set again and again with one feature shuffled."""

from typing import Any

import numpy as np

from fitkit.analysis.importance import Importance
from fitkit.base.arguments import seed_number, whole_number
from fitkit.base.trees import named_leaves
from fitkit.data.dataset import Dataset, SourceDataset, arrays_of
from fitkit.data.memmap import is_on_disk
from fitkit.data.stream import Data
from fitkit.errors import DataError
from fitkit.inference.evaluate import Evaluator
from fitkit.step.recipe import Recipe


def permutation_importance(
    recipe: Recipe, data: Data, batch_size: int, metric: Any, repeats: int, seed: int, axis: int
) -> Importance:
    repeats, generator = whole_number("repeats", repeats), np.random.default_rng(seed_number(seed))
    if (
        not isinstance(data, Dataset)
        or isinstance(data, SourceDataset)
        or any(map(is_on_disk, arrays_of(data).values()))
    ):
        raise DataError("Shuffling a feature needs the rows in memory. Pass some of them as fk.Dataset(x, y).")
    recipe = recipe.keeping_metric(metric)
    recipe = recipe if recipe.metrics or metric == "loss" else recipe.with_metrics([metric])
    name, higher_is_better = next(((m.name, m.higher_is_better) for m in recipe.metrics), ("loss", False))
    if higher_is_better is None:
        raise ValueError(f"The direction of {name!r} is unknown, so worse has no meaning. Give it a higher_is_better.")
    evaluator = Evaluator(recipe, "", data[np.arange(len(data))], batch_size)
    source = evaluator.split.source

    def score() -> float:
        if source.resident:
            source.resident.forget()
        evaluated = evaluator.run()
        assert evaluated is not None
        return float(evaluated.scores[name])

    baseline, features = score(), _features(evaluator.split.recipe, source.rows.x, axis)  # The rows are our own copy.
    scores = np.empty((len(features), repeats))
    for line, feature in zip(scores, features.values(), strict=True):
        original = feature.copy()
        for repeat in range(repeats):
            feature[:] = original[generator.permutation(len(feature))]
            line[repeat] = score()
        feature[:] = original
    return Importance(name, baseline, list(features), baseline - scores if higher_is_better else scores - baseline)


def _features(recipe: Recipe, x: Any, axis: int) -> dict[Any, np.ndarray]:
    features: dict[Any, np.ndarray] = {}
    for name, array in named_leaves("x", x).items():
        if array.ndim == 1:
            features[name] = array
            continue
        if (own := whole_number("axis", axis, least=-array.ndim, most=array.ndim - 1) % array.ndim) == 0:
            raise DataError(f"{name} is {array.shape}, and the first axis is the rows. Choose the features' axis.")
        labels = recipe.vocabulary.columns.get(name) or range(array.shape[own])
        features |= {
            k if name == "x" else f"{name} {k}": v for k, v in zip(labels, np.moveaxis(array, own, 0), strict=True)
        }
    return features
