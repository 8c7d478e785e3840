"""The scores of `model.evaluate(x, y)`, which a program written for Keras takes for a list."""

import dis
import sys
from collections.abc import Iterator

from fitkit.base.scores import ScoreValue
from fitkit.records.results import Scores

_UNPACKING = (dis.opmap["UNPACK_SEQUENCE"], dis.opmap["UNPACK_EX"])


class ScoresByPosition(Scores):
    """`Scores` that a position can index too, as in `scores[0]` for the loss. A loss alone is also a number."""

    def __getitem__(self, name: str | int) -> ScoreValue:
        return list(self.values())[name] if isinstance(name, int) else super().__getitem__(name)

    def __float__(self) -> float:
        if len(self) != 1:
            raise TypeError(f'The scores are a mapping with the names {list(self)}. Choose one: scores["loss"].')
        return float(self["loss"])

    def __format__(self, specification: str) -> str:
        return format(float(self), specification) if specification else repr(self)

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        # A mapping unpacks to its keys, so `loss, accuracy = scores` would silently give two strings. Only the
        # caller's instruction tells that from a loop over the names.
        caller = sys._getframe(1)  # noqa: SLF001
        if caller.f_code.co_code[caller.f_lasti] in _UNPACKING:
            raise TypeError(
                "The scores are a mapping by name, so unpacking them would give the names. Write "
                'loss, accuracy = model.evaluate(x, y).values(), or scores["loss"].'
            )
        return super().__iter__()
