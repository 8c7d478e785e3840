"""Batches from a loader of the user's own."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from fitkit.base.arguments import flag, optional_count
from fitkit.data.dataset import Dataset
from fitkit.data.labels import Classes, given_classes
from fitkit.errors import DataError

_ENDLESS = 1 << 40


def can_seek(iterator: Any) -> bool:
    return hasattr(iterator, "get_state") and hasattr(iterator, "set_state")


def _wants_the_epoch(function: Any) -> bool:
    first = next(iter(inspect.signature(function).parameters.values()), None)
    is_positional = first is not None and first.kind <= first.POSITIONAL_OR_KEYWORD
    return first is not None and is_positional and (first.default is first.empty or first.name == "epoch")


class Stream:
    """Ready batches `(x, y[, weights])`, read in a background thread and checked as they arrive.

    `batches` is something that can be iterated again and again, such as a list, a Grain dataset or a DataLoader; or a
    function that returns an iterable, given the epoch's number or nothing. An epoch is one pass. With
    `steps_per_epoch` it is that many batches, and the next epoch goes on from there, unless the function takes the
    epoch. Text labels need `classes`, in the outputs' order, since the first batch may not show them all.

    With several processes, each must get the same batches; or, with `per_process`, its own share of the data.

    >>> Stream([([[1.0], [2.0]], [0, 1])] * 3)
    Stream(list, 3 batches an epoch)
    """

    def __init__(
        self,
        batches: Any,
        *,
        steps_per_epoch: int | None = None,
        classes: Sequence[str] | None = None,
        allow_nan: bool = False,
        per_process: bool = False,
    ) -> None:
        self._batches, self._given_classes = batches, given_classes(classes)
        self._allow_nan, self._per_process = flag("allow_nan", allow_nan), flag("per_process", per_process)
        self._reader: Any = None
        self._limit = optional_count("steps_per_epoch", steps_per_epoch)
        self._is_function = callable(batches) and not isinstance(batches, Iterable)
        self._takes_epoch = self._is_function and _wants_the_epoch(batches)
        self._is_one_shot = isinstance(batches, Iterator)
        self._start = copy.deepcopy(batches.get_state()) if self._is_one_shot and can_seek(batches) else None
        if isinstance(batches, Dataset | str) or (hasattr(batches, "shape") and not hasattr(batches, "features")):
            raise DataError(
                f"A Stream takes batches, not a {type(batches).__name__}. For whole arrays, use fk.Dataset."
            )
        if not (self._is_function or isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
            raise DataError(f"A Stream needs an iterable of batches or a function, but got {batches!r}.")
        self._is_one_shot &= self._start is None
        if self._is_one_shot and self._limit is None:
            raise DataError(
                f"A {type(batches).__name__} can be read only once, so a second epoch would be empty. Pass the "
                "function that makes it, as in fk.Stream(make_batches); or, if it is endless, give steps_per_epoch."
            )

    @property
    def steps_per_epoch(self) -> int | None:
        """As given, or the loader's own length; None if it has none."""
        try:
            length = self._limit or len(self._batches)
        except TypeError:
            return None
        return length if length < _ENDLESS else None

    def _open(self, epoch: int) -> Iterator[Any]:
        if self._start is not None:
            self._batches.set_state(copy.deepcopy(self._start))
        if not self._is_function:
            return iter(self._batches)
        return iter(self._batches(epoch) if self._takes_epoch else self._batches())

    def _classes(self, name: str) -> Classes | None:
        return self._given_classes

    def __repr__(self) -> str:
        length = "unknown length" if self.steps_per_epoch is None else f"{self.steps_per_epoch} batches an epoch"
        return f"Stream({type(self._batches).__name__}, {length})"


Data = Dataset | Stream


def classes_of(data: Data, target: str) -> Classes | None:
    """Return the classes of the target with this name, or None if its labels are class indices already."""
    return data._classes(target)


def allows_nan(stream: Stream) -> bool:
    return stream._allow_nan


def is_per_process(data: Data) -> bool:
    """Return whether each process reads its own share of the data."""
    return isinstance(data, Stream) and data._per_process


def is_one_shot(data: Data | None) -> bool:
    """Return whether the data is an iterator that cannot be rewound, so that each batch comes only once."""
    return isinstance(data, Stream) and data._is_one_shot


def as_data(name: str, data: Any) -> Data:
    """Accept a `Dataset`, a `Stream` or a plain `(x, y)` pair."""
    if isinstance(data, Dataset | Stream):
        return data
    if isinstance(data, tuple) and len(data) == 2:
        return Dataset(*data)
    once = ", which can be read only once, so a second epoch would be empty" if isinstance(data, Iterator) else ""
    raise DataError(
        f"{name} is a {type(data).__name__}{once}. Pass fk.Dataset(x, y) or an (x, y) tuple of whole arrays; or, for "
        "ready batches, fk.Stream(loader) or fk.Stream(function_that_makes_them)."
    )


def as_inputs(name: str, data: Any, narrowed: Callable[[Any], Any]) -> Data:
    """Accept what `as_data` does, or inputs alone. Plain inputs pass through `narrowed` first."""
    if isinstance(data, tuple) and len(data) == 2:
        return Dataset(narrowed(data[0]), data[1])
    return as_data(name, data) if isinstance(data, Dataset | Stream | tuple) else Dataset(narrowed(data))
