"""A trainer's validation data: none, one set, or several by name."""

from collections.abc import Mapping

from fitkit.base.arguments import known_name
from fitkit.base.scores import TRAIN, VALID, VALID_PREFIX, split_and_name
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

    def is_meant_by(self, data: object) -> bool:
        """Return whether a method's `data` argument stands for one of these sets, and is not data of its own."""
        return data is None or (isinstance(data, str) and bool(self.names))

    def chosen(self, name: object) -> tuple[str, Data]:
        """Return the name and the data of a set. With None it is the first, which "val_loss" is of."""
        if not self.by_split:
            raise DataError("This trainer has no validation set. Pass the data to use, such as trainer.train_data.")
        split = next(iter(self.by_split)) if name is None else known_name("validation set", name, self.names)
        return split, self.by_split[split]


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
    """Refuse a set's name if a key in the history could then be read as either of two scores."""
    if not run.named_sets:
        return
    first = run.named_sets[0]
    keys = [(name, TRAIN, name) for name in run.splits[TRAIN].scores]
    keys += [(VALID_PREFIX + name, first, name) for name in run.splits[first].scores]
    keys += [(f"{split}_{name}", split, name) for split in run.named_sets for name in run.splits[split].scores]
    for key, split, name in keys:
        other, other_name = split_and_name(key, run.named_sets)
        if other != split and other in run.named_sets and key.startswith(f"{other}_"):
            raise ValueError(
                f"The validation set's name {other!r} clashes with the score {name!r} of {split!r}, whose key in the "
                f"history, {key!r}, would also mean {other_name!r} of {other!r}. Give the set another name."
            )
