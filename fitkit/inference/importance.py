"""Permutation importance: scoring a dataset again and again, each time with one feature shuffled."""

from collections.abc import Hashable

import numpy as np

from fitkit.analysis.importance import Importance
from fitkit.base.arguments import seed_number, whole_number
from fitkit.base.trees import PyTree, named_leaves
from fitkit.data.dataset import Dataset, arrays_of, copy_arrays_in_place
from fitkit.data.encoder import Vocabulary
from fitkit.data.memmap import is_on_disk
from fitkit.data.ragged.array import has_ragged
from fitkit.data.source_dataset import SourceDataset
from fitkit.data.stream import Data
from fitkit.errors import DataError
from fitkit.inference.evaluate import Evaluator
from fitkit.metrics.names import MetricLike
from fitkit.prepare.base import column_groups_of
from fitkit.runtime.parts import ModelParts

_MOST_REPEATS = 100_000


def permutation_importance(
    parts: ModelParts, data: Data, batch_size: int, metric: MetricLike, repeats: int, seed: int, axis: int
) -> Importance:
    """Measure each feature's importance, as `CompiledModel.permutation_importance` describes."""
    repeats = whole_number("repeats", repeats, most=_MOST_REPEATS)
    generator = np.random.default_rng(seed_number(seed))
    own_copy = _copy_in_memory(data)
    if not parts.objective.heads and metric != "loss":
        raise ValueError(
            f'With objective= or phases=, importance is measured by "loss" alone, but metric is {metric!r}. For '
            "another score, compile the module again with that as its objective, or with loss= and the metric."
        )
    objective = parts.objective.without_metrics(but=metric)
    if not objective.metrics and metric != "loss":
        objective = objective.with_metrics([metric])
    name = objective.metrics[0].name if objective.metrics else "loss"
    higher_is_better = objective.metrics[0].higher_is_better if objective.metrics else False
    if higher_is_better is None:
        raise ValueError(f"The direction of {name!r} is unknown, so worse has no meaning. Give it a higher_is_better.")
    evaluator = Evaluator(parts.with_objective(objective), "", own_copy, batch_size)
    source = evaluator.split.source

    def score() -> float:
        if source.resident:
            source.resident.forget()  # The device's copy of the rows does not have the last shuffle.
        evaluated = evaluator.run()
        assert evaluated is not None
        return float(evaluated.scores[name])

    baseline = score()
    features = _features(evaluator.split.parts, source.rows.x, axis)
    scores = np.empty((len(features), repeats))
    for number, (array, columns) in enumerate(features.values()):
        original = array[..., columns].copy()
        for repeat in range(repeats):
            array[..., columns] = original[generator.permutation(len(array))]
            scores[number, repeat] = score()
        array[..., columns] = original
    worsening = baseline - scores if higher_is_better else scores - baseline
    return Importance(name, baseline, list(features), worsening)


def _copy_in_memory(data: Data) -> Dataset:
    """Return a copy of the rows, whose features can be shuffled in place."""
    if (
        not isinstance(data, Dataset)
        or isinstance(data, SourceDataset)
        or any(map(is_on_disk, arrays_of(data).values()))
    ):
        raise DataError("Shuffling a feature needs the rows in memory. Pass some of them as fk.Dataset(x, y).")
    if has_ragged(data.x, data.y):
        raise DataError("A feature cannot be shuffled among rows of different lengths. Crop the rows to one length.")
    own_copy = data[:]
    copy_arrays_in_place(own_copy)
    return own_copy


def _features(parts: ModelParts, x: PyTree, axis: int) -> dict[Hashable, tuple[np.ndarray, slice | list[int]]]:
    """Return for each feature a writable array, and the entries of its last axis that are shuffled together."""
    groups = None if parts.preparation is None else column_groups_of(parts.preparation)
    if groups is not None:
        return {name: (x, list(columns)) for name, columns in groups.items()}
    return {name: (view, slice(None)) for name, view in _views_of_features(parts.vocabulary, x, axis).items()}


def _views_of_features(vocabulary: Vocabulary, x: PyTree, axis: int) -> dict[Hashable, np.ndarray]:
    """Return a writable view of each feature along `axis`, by its column's name or else its index."""
    features: dict[Hashable, np.ndarray] = {}
    for name, array in named_leaves("x", x).items():
        if array.ndim == 1:
            features[name] = array
            continue
        own_axis = whole_number("axis", axis, least=-array.ndim, most=array.ndim - 1) % array.ndim
        if own_axis == 0:
            raise DataError(f"{name} is {array.shape}, and the first axis is the rows. Choose the features' axis.")
        names = vocabulary.columns.get(name, ())
        are_named = own_axis == array.ndim - 1 and len(names) == array.shape[-1]
        labels = names if are_named else range(array.shape[own_axis])
        for label, view in zip(labels, np.moveaxis(array, own_axis, 0), strict=True):
            features[label if name == "x" else f"{name} {label}"] = view
    return features
