"""What `fk.compile(prepare=...)` takes: something that has learned from the training rows how to prepare raw data."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

from fitkit.base import jsontext
from fitkit.base.jsontext import JsonValue
from fitkit.base.warner import Warner
from fitkit.data.dataset import Dataset


@dataclass(frozen=True)
class TargetScale:
    """The centre and the scale of a numeric target. The module learns `(target - center) / scale`.

    Each holds one number for each entry of the target's last axis, or one number for all. Every scale is above 0.
    """

    center: tuple[float, ...]
    scale: tuple[float, ...]


class Preparation(ABC):
    """Turns raw data into a module's inputs. It learns in its constructor, and never changes afterwards.

    A preparation leaves the targets in their own units. It only states their scale, and the compiled model then scales
    the targets for the gradient, and converts the module's outputs back.

    What it has learned is plain data, which `_to_fields` returns. Two preparations with equal fields act alike.
    The class method `load(path)`, which reads one back from a saved model, is the same for all and belongs here.
    """

    # The stored form is a JSON document with "format": "fitkit.<_kind>" and "version": <_version>.
    _kind: ClassVar[str]
    _version: ClassVar[int]

    @abstractmethod
    def _prepare(self, data: object, what: str, warner: Warner) -> Dataset:
        """Return raw data as the module takes it, with the rows' order, index and weights, and any classes.

        Args:
            data: What the user gave: a frame or records, with or without the target's column; arrays; a pair
                `(x, y)` of such inputs and their targets; or a `Dataset`. A form that is not taken is a `DataError`.
            what: The name of the data in messages, such as "train", "valid" or "data".
            warner: Gives the warnings, such as that of an unseen category.

        Returns:
            A dataset whose `y` is in the target's own units or labels, or is None if the data has no target.
        """

    @abstractmethod
    def _to_fields(self) -> dict[str, JsonValue]:
        """Return all that was learned as JSON values. The same training rows give the same values, bit for bit."""

    @classmethod
    @abstractmethod
    def _from_fields(cls, fields: dict[str, JsonValue]) -> Self:
        """Return the preparation that `_to_fields` described, after a round trip through JSON."""

    @abstractmethod
    def _widths(self) -> dict[str, int]:
        """Return the size of the last axis of each prepared input by its array's name, such as `{"x": 37}`."""

    def _target_scales(self) -> dict[str, TargetScale]:
        """Return the scale of each numeric target by its array's name, such as "y". Classes have none."""
        return {}

    def _target_classes(self) -> tuple[JsonValue, ...] | None:
        """Return the target's classes in the order of the module's outputs, if it is known to hold classes."""
        return None

    def _column_groups(self) -> dict[str, tuple[int, ...]] | None:
        """Return the columns of the prepared array that each raw column gave, or None if they are the same."""
        return None


def to_json(preparation: Preparation) -> JsonValue:
    """Return the versioned document in which a preparation is stored, as JSON values."""
    return json.loads(jsontext.dump(preparation._kind, preparation._version, preparation._to_fields()))


def from_json(document: JsonValue) -> Preparation:
    """Return the preparation that `to_json` described. An unknown kind or a newer version is a ValueError."""
    for kind in Preparation.__subclasses__():
        if document["format"] == f"fitkit.{kind._kind}":
            return kind._from_fields(jsontext.load(kind._kind, kind._version, json.dumps(document)))
    raise ValueError(f"This release of fitkit does not know {document['format']!r}. Upgrade fitkit to open it.")
