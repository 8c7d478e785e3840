"""What the engine needs of a split's data, whatever its kind."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fitkit.base.text import some
from fitkit.base.trees import named_arrays, named_leaves
from fitkit.data.arrays import checksum_of
from fitkit.data.batch import Rows, describe
from fitkit.data.dataset import Dataset
from fitkit.data.encoder import Encoder
from fitkit.data.stream import Data, classes_of
from fitkit.errors import warn
from fitkit.feeds.base import Feed, HostFeed, Layout
from fitkit.feeds.multihost import SharedFeed
from fitkit.feeds.resident import Resident
from fitkit.parallel.devices import Devices

SAME_DATA = "Give every process the whole set, split with the same seed. Each then reads its share of each batch."

Check = Callable[[Rows], None]


@dataclass(frozen=True)
class BatchSpec:
    """How rows become batches. Without a seed they keep their order. A step takes `accumulate` batches."""

    batch_size: int
    drop_last: bool = False
    seed: int | None = None
    accumulate: int = 1

    def steps_for(self, batches: int) -> int:
        """Return the number of steps in an epoch of this many batches. The last step may take fewer batches."""
        return -(-batches // self.accumulate)


class Source:
    """`example` holds the rows that can be checked beforehand, and `layouts` the batches known to come."""

    example: Dataset
    rows: Rows
    layouts: list[Layout]
    one_batch: Rows
    batch_size: int = 0
    batches: int | None = None
    resident: Resident | None = None
    row_count: int | None = None
    steps: int | None = None
    is_whole = False
    allow_nan = False
    _advice = SAME_DATA

    def __init__(self, encoder: Encoder, devices: Devices, name: str, data: Data, example: Dataset) -> None:
        self.devices = devices
        self.encoder, self.name, self.example = encoder.with_names_of(data, example), name, example
        self.rows = self.encoder.rows(name, example)
        for target, labels in named_leaves("y", example.y).items():
            classes = self.encoder.vocabulary.classes.get(target, (0,))
            are_numbers = labels.dtype.kind in "iu" and labels.shape[-1:] != (len(classes),)
            if isinstance(classes[0], str) and are_numbers and classes_of(data, target) != classes:
                warn(
                    f"The {describe(name, 'targets')} are numbers, but the model's classes have names. They are read "
                    f"as places in [{some(classes)}]. If your numbering is another, pass the names."
                )

    def open(self, epoch: int, done: int, check: Check) -> Feed:
        raise NotImplementedError

    def _feed(self, *arguments: Any) -> Feed:
        devices = self.devices
        return HostFeed(*arguments) if devices.team.is_alone else SharedFeed(devices, *arguments)

    @functools.cached_property
    def facts(self) -> dict[str, str]:
        """What must be the same to resume."""
        return checksums(self.name, self.rows)

    def require_same_everywhere(self) -> None:
        names = {"classes": self.encoder.vocabulary.classes, "columns": self.encoder.vocabulary.columns}
        self.devices.team.require_same("their names", names, "List them in one order, such as sorted.")
        self.devices.team.require_same("their data", self.facts, self._advice)

    def sample(self) -> int | None:
        """Return the checksum of the rows that were read beforehand, if `facts` cannot cover their values."""
        return None

    def sample_again(self) -> int | None:
        """Read those rows anew. Another checksum shows that they are random on purpose."""
        return None

    def mark_trained(self, place: Any) -> None:
        """Note that the batches up to this place have been trained on. The next pass goes on after them."""

    def get_state(self) -> Any:
        """Return that place, for a checkpoint."""

    def set_state(self, state: Any, epoch: int) -> None:
        """Go on from a checkpoint's place, which lies in `epoch`."""

    def again(self) -> "Source":
        """The same data batch by batch, for a pass that leaves this one undisturbed."""
        raise NotImplementedError

    def close(self) -> None:
        """Release what a fit or an evaluation opened."""


def described(array: Any) -> str:
    return f"{array.dtype} {array.shape} with checksum {checksum_of([array]):08x}"


def checksums(split: str, rows: Rows) -> dict[str, str]:
    return {
        f"{split} data {name}": described(array) for name, array in named_arrays(rows.x, rows.y, rows.weights).items()
    }
