"""Keeping the feeds of several processes in step. Every process must make each call here together with the others."""

import enum
import itertools
import zlib
from collections.abc import Iterator
from typing import TypeVar

import jax
import numpy as np

from fitkit.data.arrays import checksum_of
from fitkit.data.batch import Rows
from fitkit.data.stream_reader import StreamPosition
from fitkit.errors import DataError, ShapeError
from fitkit.feeds.base import Layout, Origin
from fitkit.feeds.host import BatchQueue, HostBatch, LocalQueue, Producer, batches_in
from fitkit.parallel.devices import Devices
from fitkit.parallel.team import Team

STREAM_ADVICE = (
    "Give every process the same batches, with a seeded shuffle. If each one's stream has its own share of the data, "
    "say so: fk.Stream(..., per_process=True)."
)

Tree = TypeVar("Tree")


class _Next(enum.IntEnum):
    """The state of the next batch, in one process or in the whole team."""

    WAITING = 0
    READY = 1
    OVER = 2
    UNEVEN = 3  # Of the team only: no process is waiting, but the batches cannot be used as they are.


def queue_of(produce: Producer, team: Team, chunk_bytes: int) -> BatchQueue:
    """Start reading data that is the same in every process."""
    local = LocalQueue(produce, chunk_bytes)
    return local if team.is_alone else SharedQueue(local, team)


class SharedQueue:
    """A `BatchQueue` for data that every process has. It gives a batch once all have read their share of it."""

    def __init__(self, local: LocalQueue, team: Team) -> None:
        self.is_over = False
        self._local = local
        self._team = team

    def upcoming(self) -> Layout | None:
        layout = self._local.upcoming()
        state = _agree_on_next(self._team, layout, self._local.is_over)
        self.is_over = state == _Next.OVER
        if state == _Next.UNEVEN:
            shapes = None if layout is None else [shape for shape, _ in layout.leaves]
            self._team.require_same("their data", {"the next batch": shapes}, STREAM_ADVICE)
            raise DataError(f"The processes' batches differ in their types. {STREAM_ADVICE}")
        return layout if state == _Next.READY else None

    def peek(self, most: int) -> list[HostBatch]:
        return self._local.peek(most)

    def pop(self, batches: list[HostBatch]) -> list[HostBatch]:
        batches = _as_many_as_all_have(self._team, batches)
        if batches[0].checksum is not None:
            checksum = checksum_of(np.array([batch.checksum for batch in batches]))
            facts = {f"the checksum from {batches[0].origin().text} on": f"{checksum:08x}"}
            self._team.require_same("their data", facts, STREAM_ADVICE)
        return self._local.pop(batches)

    def close(self) -> None:
        self._local.close()


class JoinedQueue:
    """A `BatchQueue` for processes that each have a stream of their own. A batch is theirs, joined by rank.

    Batches of one size that fill their process's devices evenly stay where they are. Others are exchanged, one step
    at a time, and so are the batches that come after some stream has ended.

    Args:
        local: This process's own batches.
        devices: The devices of the run.
        example: Any batch, for its structure.
        position: Where this process's stream stands before the first batch.
    """

    def __init__(self, local: LocalQueue, devices: Devices, example: Rows, position: StreamPosition | None) -> None:
        self.is_over = False
        self._local = local
        self._devices = devices
        self._team = devices.team
        self._example = example
        self._position = position
        self._exchanged: HostBatch | None = None  # The next batch, if it had to be exchanged.
        self._contributed: list[HostBatch] = []  # What this process gave to it: one batch, or none.

    def upcoming(self) -> Layout | None:
        if self._exchanged is not None:
            return self._exchanged.layout
        layout = self._local.upcoming()
        fits = layout is None or self._fits_own_devices(layout)
        state = _agree_on_next(self._team, layout, self._local.is_over, fits=fits)
        self.is_over = state == _Next.OVER
        if state == _Next.UNEVEN:
            self._contributed = [] if layout is None else self._local.peek(1)
            self._exchanged = self._exchange(self._contributed[0] if self._contributed else None)
            return self._exchanged.layout
        if state == _Next.READY and layout is not None:
            return layout.times(self._team.size)
        return None

    def peek(self, most: int) -> list[HostBatch]:
        return self._local.peek(most) if self._exchanged is None else [self._exchanged]

    def pop(self, batches: list[HostBatch]) -> list[HostBatch]:
        batches = _as_many_as_all_have(self._team, batches)
        self._position = batches[-1].position
        if self._exchanged is not None:
            self._exchanged = None
            self._local.pop(self._contributed)
            return batches
        self._local.pop(batches)
        return [batch._replace(layout=batch.layout.times(self._team.size)) for batch in batches]

    def close(self) -> None:
        self._local.close()

    def _fits_own_devices(self, layout: Layout) -> bool:
        """Return whether this process's rows are those that its devices get, if all processes have this layout."""
        for count in {shape[0] for shape, _ in layout.leaves}:
            read_here = np.arange(count) + count * self._team.rank
            if not np.array_equal(read_here, self._devices.own_rows(count * self._team.size)):
                return False
        return True

    def _exchange(self, own: HostBatch | None) -> HostBatch:
        """Join all processes' next batches, and return this process's share. `own` is None after its stream's end."""
        has_group = own is not None and not isinstance(own.share, Rows)
        is_grouped = self._team.any("batches of uneven sizes", has_group)
        joined = joined_across(self._team, [] if own is None else batches_in(own.share), self._example)
        whole = tuple(joined) if is_grouped else joined[0]
        share = self._devices.share_of(whole)
        if own is None:
            origin = Origin(None, "a batch of another process's stream")
            return HostBatch(share, Layout.of(whole), lambda: origin, self._position)
        return HostBatch(share, Layout.of(whole), own.origin, own.position)


def joined_across(team: Team, own: list[Tree], example: Tree) -> list[Tree]:
    """Return all processes' first batches joined by rank, then their second ones, and so on.

    A process may have fewer batches than the others, or none. `example` gives the structure of a batch.
    """
    by_rank = team.share("batches of uneven sizes", [jax.tree.leaves(batch) for batch in own])
    structure = jax.tree.structure(example)
    joined = []
    try:
        for parts in itertools.zip_longest(*by_rank):
            present = [arrays for arrays in parts if arrays]
            leaves = [np.concatenate(column) for column in zip(*present, strict=True)]
            joined.append(jax.tree.unflatten(structure, leaves))
    except ValueError as error:
        raise ShapeError(
            f"The processes' batches differ in more than their number of rows ({error}). Pad them to one shape."
        ) from error
    return joined


def in_every_process(devices: Devices, pieces: Iterator[Tree], *, is_joined: bool) -> Iterator[Tree]:
    """Yield trees of arrays that are the same in every process.

    With `is_joined`, each is all processes' next pieces, joined. Otherwise the pieces are checked to be the same.
    """
    team = devices.team
    if team.is_alone:
        yield from pieces
        return
    example = None
    while True:
        piece = next(pieces, None)
        if not team.any("more inputs", piece is not None):
            return
        own = [] if piece is None else [piece]
        if is_joined:
            example = own[0] if own else example
            yield joined_across(team, own, example)[0]  # type: ignore[arg-type, misc]
        else:
            team.require_same("their inputs", {"checksum": f"{checksum_of(piece):08x}"}, STREAM_ADVICE)
            yield from own


def _agree_on_next(team: Team, layout: Layout | None, is_over: bool, *, fits: bool = True) -> _Next:
    """Return the state of the team's next batch, given the layout of this process's own if that is ready."""
    if layout is not None:
        own = _Next.READY
    elif is_over:
        own = _Next.OVER
    else:
        own = _Next.WAITING
    table = team.gather("the next batch", own, zlib.crc32(str(layout).encode()), fits)
    states = set(table[:, 0].tolist())
    if states == {_Next.OVER}:
        return _Next.OVER
    if _Next.WAITING in states:
        return _Next.WAITING
    are_alike = (table == table[0]).all()
    return _Next.READY if are_alike and fits else _Next.UNEVEN


def _as_many_as_all_have(team: Team, batches: list[HostBatch]) -> list[HostBatch]:
    return batches[: team.gather("a call's steps", len(batches)).min()]
