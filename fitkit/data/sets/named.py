"""Reading a dict of sets by name, which an objective is to get together, as one `Dataset`."""

from collections.abc import Mapping

from fitkit.data.dataset import Dataset, side_by_side
from fitkit.data.sets.sizes import TUPLE_ADVICE, may_be_sets
from fitkit.data.source_dataset import SourceDataset
from fitkit.data.stream import Stream, as_data
from fitkit.errors import DataError, ShapeError


def joining_sets(data: object, takes_sets: bool) -> object:
    """Return a dict of sets as one `Dataset` if the model takes sets, and anything else as it is."""
    if takes_sets and isinstance(data, tuple) and may_be_sets(data):
        shapes = [getattr(part, "shape", None) for part in data]
        raise ShapeError(f"The data's arrays have the shapes {shapes}, but need the same length. {TUPLE_ADVICE}")
    if not (takes_sets and isinstance(data, Mapping)):
        return data
    if not data or not all(isinstance(name, str) for name in data):
        raise DataError(
            f"The data is a dict with the names {list(data)}, but it needs sets by name, such as "
            '{"interior": points, "boundary": (x, y)}.'
        )
    return side_by_side({name: _one_set(name, value) for name, value in data.items()})


def joining_each(named: object, takes_sets: bool) -> object:
    """Return a dict of data by name, in which each dict of sets has become one `Dataset`."""
    if not isinstance(named, Mapping):
        return named
    return {name: joining_sets(data, takes_sets) for name, data in named.items()}


def joining_validation_sets(valid: object, train: object, takes_sets: bool) -> object:
    """Return `valid` with its dicts of sets joined. `train` is the training data, whose sets are joined already.

    A dict as `valid` usually holds whole validation sets. It is one piece of data if it has the names of the training
    sets. A stream's names are not known yet, so there it is one piece if it holds a bare array, as no named set is.
    """
    if not isinstance(valid, Mapping):
        return valid
    if isinstance(train, Stream):
        is_one_piece = any(not isinstance(value, Dataset | Stream | tuple | Mapping) for value in valid.values())
    else:
        x = train.x if isinstance(train, Dataset) and not isinstance(train, SourceDataset) else None
        is_one_piece = isinstance(x, Mapping) and x.keys() == valid.keys()
    return joining_sets(valid, takes_sets) if is_one_piece else joining_each(valid, takes_sets)


def _one_set(name: str, value: object) -> Dataset:
    try:
        data = as_data("it", value) if isinstance(value, Dataset | Stream | tuple) else Dataset(value)
    except DataError as error:
        raise type(error)(f"In the set {name!r}: {error}") from None
    if isinstance(data, Stream | SourceDataset):
        raise DataError(
            f"The set {name!r} is {data!r}, but sets in a dict must be arrays. To read them as the fit goes, make one "
            f"fk.Stream whose batches are dicts, such as {{{name!r}: batch, ...}}."
        )
    if data.weights is not None:
        raise DataError(
            f"The set {name!r} has row weights, but only the objective knows which of its terms they belong to. Put "
            'them among the inputs, as in {"points": x, "weights": weights}, and apply them there.'
        )
    return data
