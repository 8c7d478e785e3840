"""A trainer's validation data: none, one set, or several by name."""

from collections.abc import Mapping

from fitkit.base.scores import TRAIN, VALID, VALID_PREFIX
from fitkit.data.stream import Data, as_data, is_one_shot
from fitkit.errors import DataError
from fitkit.records.events import Run

_EXAMPLE = '{"news": (x, y), "code": dataset}'


class ValidationSets:
    """The checked form of a trainer's `valid` argument.

    Attributes:
        by_split: Each set, under the name that hooks get. A set that has no name is "valid".
        names: The names that the user gave, if any.
    """

    def __init__(self, valid: object) -> None:
        self.by_split: dict[str, Data] = {}
        self.names: tuple[str, ...] = ()
        if isinstance(valid, Mapping):
            _check_names(list(valid))
            self.names = tuple(valid)
            self.by_split = {name: _named_set(name, data) for name, data in valid.items()}
        elif valid is not None:
            self.by_split = {VALID: as_data("valid", valid)}
        for name, data in self.by_split.items():
            if is_one_shot(data):
                argument = f"valid[{name!r}]" if self.names else "valid"
                raise DataError(
                    f"{argument} is a stream over one iterator, so each validation would see other batches. "
                    "Give fk.Stream a list of them, or the function that makes them."
                )

    def first(self) -> tuple[str, Data]:
        """Return the name and the data of the set that "val_loss" is of."""
        if not self.by_split:
            raise DataError("This trainer has no validation set. Pass the data to use, such as trainer.train_data.")
        return next(iter(self.by_split.items()))


def _named_set(name: str, data: object) -> Data:
    try:
        return as_data(f"valid[{name!r}]", data)
    except (DataError, TypeError) as error:
        error.add_note(f"A dict as valid holds whole sets by name, such as {_EXAMPLE}. One set is a pair (x, y).")
        raise


def _check_names(names: list[object]) -> None:
    if not names or not all(isinstance(name, str) and name for name in names):
        raise DataError(f"valid is a dict with the names {names}, but it needs sets by name, such as {_EXAMPLE}.")
    if TRAIN in names:
        raise ValueError(
            'A validation set is named "train", as the training split is. Give it another name, such as "seen".'
        )
    if VALID_PREFIX.rstrip("_") in names[1:]:
        raise ValueError(
            'A validation set is named "val", but "val_loss" always means the first set. Put it first, or rename it.'
        )


def require_distinct_keys(run: Run) -> None:
    """Refuse a set's name if one of its scores would have a key in the history that another score has."""
    if not run.named_sets:
        return
    first = run.named_sets[0]
    owners = {key: f"the training score {key!r}" for key in run.splits[TRAIN].scores}
    owners |= {VALID_PREFIX + name: f"{name!r} of the set {first!r}" for name in run.splits[first].scores}
    for split in run.named_sets:
        for name in run.splits[split].scores:
            key = f"{split}_{name}"
            owner = f"{name!r} of the set {split!r}"
            if owners.setdefault(key, owner) != owner:
                raise ValueError(
                    f"The history's key {key!r} would stand for both {owners[key]} and {owner}. Rename the validation "
                    f"set {split!r}."
                )
