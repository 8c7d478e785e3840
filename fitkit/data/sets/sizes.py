"""Telling sets of different sizes from arrays whose rows should match and do not."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np

from fitkit.base.trees import PyTree, named_arrays
from fitkit.errors import ShapeError

_SETS_ADVICE = (
    "Only objective= and phases= take sets of different sizes, by name and without row weights, as in "
    'fk.Dataset({"interior": a, "boundary": b}, {"boundary": targets}).'
)
TUPLE_ADVICE = (
    "A tuple is read as (x, y) or (x, y, weights). To give an objective sets of different sizes, use a dict, such as "
    '{"interior": a, "boundary": b}.'
)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Largest:
    """Marks the largest set, by whose rows a batch counts. In a short last batch, another set may have more rows.

    Attributes:
        index: The position of one of its arrays among the leaves of the inputs and the targets.
    """

    index: int

    @classmethod
    def among(cls, x: PyTree, y: PyTree) -> "Largest":
        """Return the mark for the first of the arrays with the most rows."""
        sizes = [len(array) for array in jax.tree.leaves((x, y))]
        return cls(sizes.index(max(sizes)))


def common_length(arrays: Mapping[str, np.ndarray], advice: str = "") -> int:
    """Return the number of rows, or raise a ShapeError if these named arrays differ in it."""
    first_name, first = next(iter(arrays.items()))
    for name, array in arrays.items():
        if len(array) != len(first):
            if not advice and name.startswith("x"):
                advice = _SETS_ADVICE
            raise ShapeError(
                f"{first_name} has {len(first)} rows but {name} has {len(array)} (shapes {first.shape} and "
                f"{array.shape}). They need the same length, with the rows on the first axis. {advice}".rstrip()
            )
    return len(first)


def may_be_sets(parts: object) -> bool:
    """Return whether `parts` is a tuple of arrays of different lengths, which a user may have meant as sets."""
    if not isinstance(parts, tuple):
        return False
    return len({len(part) for part in parts if getattr(part, "shape", ())}) > 1


def are_named_sets(x: PyTree, y: PyTree) -> bool:
    """Return whether `x` is a dict of sets, each of one size, and any targets go by the names of their sets."""
    targets = {} if y is None else y
    if not (isinstance(x, Mapping) and isinstance(targets, Mapping) and targets.keys() <= x.keys()):
        return False
    sets = (named_arrays(inputs, targets.get(name)) for name, inputs in x.items())
    return all(len(set(map(len, arrays.values()))) <= 1 for arrays in sets)
