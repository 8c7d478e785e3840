"""What the loaders of other libraries expect of the loop that reads them. They are recognized by their attributes."""

import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from fitkit.base.trees import PyTree, named_leaves
from fitkit.errors import warn

# An iterable of batches, or a function that returns one. Loaders share no base class.
Batches: TypeAlias = Any

# The last number that fitkit gave to each object's `set_epoch`. Any other but 0 shows that the user sets it.
_last_epoch_set: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def length_of(batches: Batches) -> int | None:
    """Return the number of batches that a loader reports, or None. A Keras `PyDataset` may have no `len` for it."""
    try:
        return batches.num_batches if _is_py_dataset(batches) else len(batches)
    except (TypeError, NotImplementedError):
        return None


def is_read_by_index(batches: Batches, batch_limit: int | None) -> bool:
    """Return whether a pass is `batches[0]` up to the loader's length.

    Python itself would go on until an IndexError, which many loaders never raise. That is left to it only if
    `batch_limit` asks for more batches than the length.
    """
    if not hasattr(batches, "__getitem__"):
        return False
    has_own_iteration = isinstance(batches, Iterable) and type(batches).__iter__ is not Sequence.__iter__
    # Keras's image iterators are endless, and Keras reads them by index. A limit says to read them as iterators.
    is_keras_iterator = isinstance(batches, Iterator) and hasattr(batches, "on_epoch_end") and batch_limit is None
    if has_own_iteration and not is_keras_iterator:
        return False
    length = length_of(batches)
    return length is not None and length >= (batch_limit or 0)


def iterate(batches: Batches, batch_limit: int | None) -> Iterator[PyTree]:
    """Return an iterator over one pass of a loader."""
    if is_read_by_index(batches, batch_limit):
        return _by_index(batches, length_of(batches) or 0)
    return iter(batches)


def _by_index(batches: Batches, length: int) -> Iterator[PyTree]:
    for index in range(length):
        try:
            batch = batches[index]
        except IndexError as error:
            if not index:
                raise
            warn(
                f"The loader's length is {length}, but its batch {index} raised {error!r}, so the pass ends there. "
                "Mend its __getitem__, or make __len__ return the number of batches."
            )
            return
        yield batch


def is_collated(batches: Batches, batch: PyTree) -> bool:
    """Return whether PyTorch's default collation made this batch, so that a list in it was a tuple in each row."""
    if getattr(getattr(batches, "collate_fn", None), "__name__", None) == "default_collate":
        return True
    if not isinstance(batch, list) or hasattr(batches, "collate_fn"):
        return False
    return any(hasattr(leaf, "detach") for leaf in named_leaves("", batch[:1]).values())


class EpochHooks:
    """Tells a loader of the epochs, as its own library's loop or manual would.

    A Keras `PyDataset` has `on_epoch_begin` and `on_epoch_end`. PyTorch's `DistributedSampler` and Hugging Face's
    `IterableDataset` have `set_epoch`, without which they shuffle alike in every epoch.

    Args:
        batches: The loader, or None if there is none to tell.
    """

    def __init__(self, batches: Batches | None) -> None:
        self._batches = batches
        self._shufflers = [part for part in _parts_of(batches) if callable(getattr(part, "set_epoch", None))]
        self._epoch: int | None = None
        self._is_within_epoch = False

    @property
    def exist(self) -> bool:
        """Whether the loader has any such method, so that its batches may depend on the epoch."""
        return bool(self._shufflers) or self._has_keras_hooks

    def has_ended(self, epoch: int) -> bool:
        """Return whether the loader was told of this epoch's end, so that its batches cannot be had again."""
        if self._epoch is None or not self._has_keras_hooks:
            return False
        return self._epoch > epoch or (self._epoch == epoch and not self._is_within_epoch)

    def advance_to(self, epoch: int) -> None:
        """Begin an epoch, unless it has begun. Any that a resumed fit skips are begun and ended first."""
        if self._epoch is None:
            self._epoch = epoch - 1
        while self._epoch < epoch:
            self.end()
            self._epoch += 1
            self.begin()

    def begin(self) -> None:
        """Call `on_epoch_begin`, unless an epoch is under way."""
        if not self._is_within_epoch:
            self._call("on_epoch_begin")
            self._is_within_epoch = True

    def end(self) -> None:
        """Call `on_epoch_end`, if an epoch is under way."""
        if self._is_within_epoch:
            self._is_within_epoch = False
            self._call("on_epoch_end")

    def set_epoch(self, epoch: int) -> None:
        """Give the number of fitkit's `epoch`, counted from 0, to each `set_epoch` that the user does not call."""
        for shuffler in self._shufflers:
            ours = {0, max(0, epoch - 2), epoch - 1}  # This stands in for the record, if the object cannot have one.
            with suppress(TypeError):
                ours = {0, _last_epoch_set.get(shuffler, 0)}
            if getattr(shuffler, "epoch", None) in (None, *ours):
                shuffler.set_epoch(epoch - 1)
                with suppress(TypeError):
                    _last_epoch_set[shuffler] = epoch - 1

    @property
    def _has_keras_hooks(self) -> bool:
        return hasattr(self._batches, "on_epoch_begin") or hasattr(self._batches, "on_epoch_end")

    def _call(self, name: str) -> None:
        if hook := getattr(self._batches, name, None):
            hook()


def _is_py_dataset(batches: Batches) -> bool:
    return hasattr(type(batches), "num_batches") and hasattr(batches, "on_epoch_end")


def _parts_of(loader: Batches) -> list[Any]:
    """Return a loader, and the data set and the samplers that it has if it is a PyTorch `DataLoader`."""
    sampling = [getattr(loader, name, None) for name in ("sampler", "batch_sampler")]
    inner_samplers = [getattr(sampler, "sampler", None) for sampler in sampling]
    parts = itertools.chain([loader, getattr(loader, "dataset", None)], sampling, inner_samplers)
    return list({id(part): part for part in parts}.values())
