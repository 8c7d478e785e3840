"""The processes of one run, and how they agree.

A program with collectives waits until every process has started it. So each is preceded by a meeting, and all
meetings have one size: a process that has failed attends the others' next one, whichever that is, and tells them.
"""

import atexit
import faulthandler
import functools
import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np

from fitkit.base.interrupt import Interrupter
from fitkit.errors import DataError, WorkerError
from fitkit.parallel import exchange

_PRESENT, _FAILED, _EXITING = range(3)
_BYTES_PER_MEETING, _BYTES_PER_STATEMENT = 64, 4096
_SECONDS_TO_TELL, _SECONDS_TO_CLEAN_UP = 30, 1
_MOST_DIFFERENCES_SHOWN = 12
_ABOUT_A_PEER = re.compile(r"gloo|nccl|connection|socket|peer|unavailable", re.I)
_RESTART = 'Start all the processes again; with if_exists="resume" the run goes on from its last checkpoint.'


class Team:
    """A topic names a meeting. Processes that come with different ones have taken different paths."""

    def __init__(self, size: int = 1, rank: int = 0) -> None:
        self.size, self.rank, self.is_alone, self.is_leader = size, rank, size == 1, rank == 0
        self._controls: list[Interrupter] = []
        self._ended: BaseException | None = None  # Why the run under way has no more meetings.
        self._gone: WorkerError | None = None  # Why no run ever will.
        self._told: BaseException | None = None
        self._has_met = self._is_cut_off = False

    def gather(self, topic: str, *numbers: int) -> np.ndarray:
        """Each process's numbers, a line for each. It raises the error of a run that has one."""
        if self.is_alone:
            return np.array([numbers])
        for control in self._controls:
            if control.error is not None:
                self.leave(control.error)
        if error := self._ended or self._gone:
            raise error
        return self._meet(_PRESENT, topic, numbers)

    def any(self, topic: str, is_true: Any) -> bool:
        return bool(is_true if self.is_alone else self.gather(topic, bool(is_true)).any())

    def any_still_there(self, topic: str, is_true: bool) -> bool:
        """For clearing up, which goes on alone after a failure."""
        try:
            return self.any(topic, is_true)
        except BaseException as error:
            if error is not self._ended:
                raise
            self._controls[-1].fail(error)
            return is_true

    def share(self, topic: str, value: Any) -> list[Any]:
        """Each process's value, which may be whatever a checkpoint can hold."""
        if self.is_alone:
            return [value]
        data = exchange.pack(value)
        size = exchange.room_for(int(self.gather(topic, len(data)).max()))
        with self._communicating():
            parts = exchange.all_gather(data, size)
        return [*map(exchange.unpack, parts)]

    def from_leader(self, topic: str, value: Any) -> Any:
        if self.is_alone:
            return value
        data = exchange.pack(value) if self.is_leader else b""
        size = int(self.gather(topic, len(data))[0, 0])
        with self._communicating():
            data = exchange.broadcast(data, size)
        return value if self.is_leader else exchange.unpack(data)

    def require_same(self, what: str, facts: Mapping[str, Any], fix: str, kind: type[Exception] = DataError) -> None:
        """Raise on every process unless all have these facts."""
        own = {name: str(value) for name, value in facts.items()}
        if len(set(self.gather(what, zlib.crc32(exchange.pack(sorted(own.items()))))[:, 0])) == 1:
            return
        first, *others = self.share(what, own)
        lines = [
            f"\n  {name}: {first.get(name, 'absent')} in process 0, but {other.get(name, 'absent')} in process {rank}"
            for rank, other in enumerate(others, 1)
            for name in first | other
            if first.get(name) != other.get(name)
        ]
        raise kind(f"The processes differ in {what}:{''.join(lines[:_MOST_DIFFERENCES_SHOWN])}\n{fix}")

    @contextmanager
    def together(self, control: Interrupter | None = None) -> Iterator[None]:
        """Around all that has meetings. No process returns from it unless all do."""
        if self.is_alone:
            yield
            return
        self._controls.append(control or Interrupter())
        try:
            yield
            if self._ended is None:
                self.gather("the end of a run")
        except BaseException as error:
            self.leave(error)
            raise
        finally:
            self._controls.pop()
            self._ended = self._ended if self._controls else None

    def leave(self, error: BaseException, *, is_orderly: bool = False) -> None:
        """Tell the others, once. After a Ctrl-C that was not agreed, nobody knows what they are waiting in."""
        if self.is_alone or self._ended or self._gone:
            self._ended = None if self.is_alone else self._ended or error
            return
        if isinstance(error, KeyboardInterrupt) and not is_orderly:
            self._cut_off({self.rank: "was interrupted"})
        else:
            with suppress(WorkerError):
                self._meet(_FAILED, _in_words(error))
        self._ended = self._told = error

    @contextmanager
    def collectively(self, topic: str) -> Iterator[None]:
        """Around programs with collectives, and nothing else that could fail in one process only."""
        self.gather(topic)
        with self._communicating():
            yield

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if blamed := self.blame(error):
                raise blamed from error
            raise

    def blame(self, error: Exception) -> WorkerError | None:
        """After a device's failure the collectives are unusable. Return an error if another process was the cause."""
        if self.is_alone:
            return None
        if not _ABOUT_A_PEER.search(str(error)):
            self._cut_off({self.rank: _in_words(error)})
            return None
        # A broken connection does not say whose it was.
        which = 1 - self.rank if self.size == 2 else None
        self._ended = self._cut_off({which: f"died or lost its connection ({str(error).strip()[-300:]})"})
        return self._ended

    def _cut_off(self, failures: dict[int | None, str]) -> WorkerError:
        self._is_cut_off, self._gone = True, self._gone or _worker_error(failures, _RESTART)
        return self._gone

    def _meet(self, status: int, words: str, numbers: tuple[int, ...] = ()) -> np.ndarray:
        statement = words.encode(errors="backslashreplace")[:_BYTES_PER_STATEMENT]
        own = np.array([status, zlib.crc32(statement), *numbers], np.int64).tobytes()
        with self._communicating():
            if not self._has_met:
                exchange.wait_for_all()
            table = np.frombuffer(b"".join(exchange.all_gather(own, _BYTES_PER_MEETING)), np.int64)
            table, self._has_met = table.reshape(self.size, -1), True
            if (table[:, :2] == (_PRESENT, table[0, 1])).all():
                return table[:, 2 : 2 + len(numbers)]
            said = exchange.all_gather(statement, _BYTES_PER_STATEMENT)
        texts = [text.rstrip(b"\0").decode(errors="replace") for text in said]
        failures: dict[int | None, str] = {rank: text for rank, text in enumerate(texts) if table[rank, 0]}
        self._ended = self._told = error = _worker_error(
            failures or {rank: f"has come to {text}" for rank, text in enumerate(texts)},
            _RESTART if failures else "Every process must make the same calls, with the same settings.",
        )
        self._gone = error if _EXITING in table[:, 0] else None
        raise error

    def say_goodbye(self, error: BaseException | None) -> None:
        """At exit, before JAX's own shutdown, which would wait minutes for processes that are dead or waiting."""
        if self._gone is None:
            if error is not None and error is not self._told:
                _exit_in(_SECONDS_TO_TELL)
            with suppress(WorkerError):
                self._meet(_EXITING, _in_words(error) if error else "has ended its script without making this call")
            faulthandler.cancel_dump_traceback_later()
        if self._is_cut_off:
            _exit_in(_SECONDS_TO_CLEAN_UP)


def _exit_in(seconds: float) -> None:
    """With status 1. Python starts no thread at exit, and the main one may be stuck; this watchdog needs neither."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    faulthandler.dump_traceback_later(seconds, file=os.open(os.devnull, os.O_WRONLY), exit=True)


def _in_words(error: BaseException) -> str:
    return "\n  ".join([f"raised {type(error).__name__}: {error}", *getattr(error, "__notes__", ())])


def _worker_error(failures: dict[int | None, str], fix: str) -> WorkerError:
    lines = (f"{'Another process' if rank is None else f'Process {rank}'} {what}" for rank, what in failures.items())
    return WorkerError("\n".join([*lines, fix]), failures)


ALONE = Team()


@functools.cache
def everyone() -> Team:
    """There is one, since the order of collectives is the whole process's."""
    return Team(jax.process_count(), jax.process_index())


@atexit.register
def _at_exit() -> None:
    """A script may fail before it has made a trainer, while the other processes already wait in theirs."""
    error = getattr(sys, "last_value", None)
    if jax.distributed.is_initialized() and (error or everyone.cache_info().currsize) and not everyone().is_alone:
        everyone().say_goodbye(error)
