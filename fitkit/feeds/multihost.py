"""A feed whose batches several processes read together."""

import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from fitkit.data.arrays import checksum_of
from fitkit.data.batch import Rows
from fitkit.errors import DataError, ShapeError
from fitkit.feeds.base import HostBatch, HostFeed, Layout, Origin
from fitkit.parallel.devices import Devices

_WAITING, _READY, _OVER = range(3)
STREAM_ADVICE = (
    "Give every process the same batches, with a seeded shuffle. If each one's stream has its own share of the data, "
    "say so: fk.Stream(..., per_process=True)."
)


def joined_across(devices: Devices, own: list[Any], example: Any) -> list[Any]:
    """The processes' first batches as one, in the processes' order, then their second ones, and so on."""
    everyone = devices.team.share("batches of uneven sizes", [jax.tree.leaves(batch) for batch in own])
    try:
        lines = ([leaves for leaves in line if leaves] for line in itertools.zip_longest(*everyone))
        columns = ([*map(np.concatenate, zip(*line, strict=True))] for line in lines)
        return [jax.tree.unflatten(jax.tree.structure(example), leaves) for leaves in columns]
    except ValueError as error:
        raise ShapeError(
            f"The processes' batches differ in more than their number of rows ({error}). Pad them to one shape."
        ) from error


def in_every_process(devices: Devices, pieces: Iterator[Any], *, is_joined: bool) -> Iterator[Any]:
    """Trees of arrays, either joined with the other processes' or checked against them."""
    team, example = devices.team, None
    while team.any("more inputs", (piece := next(pieces, None)) is not None):
        example = example if piece is None else piece
        if is_joined and not team.is_alone:
            piece = joined_across(devices, [] if piece is None else [piece], example)[0]
        elif not team.is_alone:
            team.require_same("their inputs", {"checksum": f"{checksum_of(piece):08x}"}, STREAM_ADVICE)
        yield piece


class SharedFeed(HostFeed):
    """Every process takes the same number of batches, of one layout, each of which all have read their share of."""

    def __init__(self, devices: Devices, produce: Callable[..., Iterator[HostBatch]], *rest: Any) -> None:
        super().__init__(produce, *rest)
        self._devices, self._team = devices, devices.team

    def upcoming(self) -> Layout | None:
        layout = super().upcoming()
        state = _READY if layout else _OVER if self.is_over else _WAITING
        table = self._team.gather("the next batch", state, zlib.crc32(str(layout).encode()), self._is_even(layout))
        self.is_over = bool((table[:, 0] == _OVER).all())
        if self.is_over or _WAITING in table[:, 0]:
            return None
        return layout if (table == table[0]).all() and table[0, 2] else self._uneven(layout)

    def _is_even(self, layout: Layout | None) -> bool:
        return True

    def _uneven(self, layout: Layout | None) -> Layout | None:
        shapes = {"the next batch": layout and [shape for shape, _ in layout.leaves]}
        self._team.require_same("their data", shapes, STREAM_ADVICE)
        raise DataError(f"The processes' batches differ in their types. {STREAM_ADVICE}")

    def _agreed(self, arrivals: list[HostBatch]) -> list[HostBatch]:
        arrivals = arrivals[: self._team.gather("a call's steps", len(arrivals)).min()]
        if arrivals[0].checksum is not None:
            checksum = checksum_of(np.array([arrival.checksum for arrival in arrivals]))
            facts = {f"the checksum from {arrivals[0].origin().text} on": f"{checksum:08x}"}
            self._team.require_same("their data", facts, STREAM_ADVICE)
        return arrivals


class JoinedFeed(SharedFeed):
    """Each process has a stream of its own, and a batch is theirs joined.

    Batches of one size that fill their process's devices evenly stay where they are. Others are first exchanged.
    """

    def __init__(self, devices: Devices, example: Rows, place: Any, *rest: Any) -> None:
        super().__init__(devices, *rest)
        self._example, self._place = example, place
        self._joined: HostBatch | None = None
        self._takes_one = False

    def upcoming(self) -> Layout | None:
        if self._joined is None:
            layout = super().upcoming()
        return self._joined.layout if self._joined else layout and layout.times(self._team.size)

    def _is_even(self, layout: Layout | None) -> bool:
        counts = {shape[0] for shape, _ in layout.leaves} if layout else ()
        devices, team = self._devices, self._team
        return all(np.array_equal(devices.own_rows(n * team.size), np.arange(n) + n * team.rank) for n in counts)

    def _uneven(self, layout: Layout | None) -> None:
        own = super()._ready(1)[0] if layout else None
        batches = [] if own is None else [own.batch] if isinstance(own.batch, Rows) else list(own.batch)
        is_grouped = self._team.any("batches of uneven sizes", own and not isinstance(own.batch, Rows))
        batches = joined_across(self._devices, batches, self._example)
        whole = tuple(batches) if is_grouped else batches[0]
        origin = own.origin if own else lambda: Origin(None, "a batch of another process's stream")
        share, place = self._devices.share_of(whole), own.place if own else self._place
        self._joined, self._takes_one = HostBatch(share, Layout.of(whole), origin, place), bool(own)

    def _ready(self, most: int) -> list[HostBatch]:
        return [self._joined] if self._joined else super()._ready(most)

    def _agreed(self, arrivals: list[HostBatch]) -> list[HostBatch]:
        arrivals = super()._agreed(arrivals)
        self._place = arrivals[-1].place
        return arrivals if self._joined else [a._replace(layout=a.layout.times(self._team.size)) for a in arrivals]

    def _drop(self, count: int) -> None:
        super()._drop(self._takes_one if self._joined else count)
        self._joined = None
