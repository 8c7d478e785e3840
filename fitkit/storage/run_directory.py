"""A run's directory: who may write to it, and what in it is ours."""

import functools
import importlib.metadata
import os
import platform
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fitkit.base import eventlog, jsontext
from fitkit.base.arguments import as_path, known_name
from fitkit.base.files import DRAFT, replace_file
from fitkit.base.run_files import APPLICATION_LOG, CHECKPOINTS, EPOCHS, EVENTS, LOCK, SETTINGS
from fitkit.errors import warn
from fitkit.storage.checkpoint_store import CheckpointStore
from fitkit.version import __version__

_LOGS = (EVENTS, EPOCHS, APPLICATION_LOG)
_VERSION = 1


@functools.cache
def versions() -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax", "numpy")}
    return {"fitkit": __version__, "python": platform.python_version(), **found}


def _head_of(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(100)


class RunDirectory:
    def __init__(self, path: Any, if_exists: str) -> None:
        self.path = as_path("directory", path)
        self.if_exists = known_name("value of if_exists", if_exists, ("error", "overwrite", "resume"))
        self.checkpoints = CheckpointStore(self.path / CHECKPOINTS)
        self.is_claimed = False
        self.lost_its_settings = False
        self._id = uuid.uuid4().hex
        self._as_left: tuple[str | None, int] = (None, 0)

    def _stored_id(self) -> str | None:
        return self._stored_fields().get("id")

    def _stored_fields(self) -> dict[str, Any]:
        """Return what run.json holds, or nothing if it is missing or damaged. A resume needs only the checkpoints."""
        try:
            return jsontext.load("run", _VERSION, (self.path / SETTINGS).read_text())
        except (OSError, ValueError):
            return {}

    def first_versions(self) -> dict[str, str]:
        """Return the versions of the packages that began the run, if they are known."""
        return self._stored_fields().get("versions", {})

    def holds_a_run(self) -> bool:
        """Any one of a run's parts shows it, since the others may be lost."""
        marks = {SETTINGS: b'"fitkit.run"', EVENTS: b'"fitkit.events"'}
        return bool(self.checkpoints.paths()) or any(mark in _head_of(self.path / name) for name, mark in marks.items())

    def has_finished_a_fit(self) -> bool:
        kind = None
        with suppress(OSError, ValueError, KeyError):
            for event in eventlog.read_events(self.path, damaged_lines=[]):
                kind = event.get("kind", kind)
                if kind == "fit" and event["event"] == "end" and event["error"] is None:
                    return True
        return False

    def check(self) -> None:
        existing = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            kind = PermissionError if existing.is_dir() else NotADirectoryError
            raise kind(f"The directory {self.path} cannot be written, because of {existing}. Choose another.")
        if not self.holds_a_run():
            if foreign := [name for name in (SETTINGS, *_LOGS) if os.path.lexists(self.path / name)]:
                raise FileExistsError(
                    f"{self.path} holds {', '.join(foreign)}, but no fitkit run, and a run would write over that. "
                    "Move it away, or choose another directory."
                )
        elif self.if_exists == "error":
            raise FileExistsError(
                f'{self.path} already holds a run. Pass if_exists="resume" to go on with it, if_exists="overwrite" '
                "to replace it, or another directory."
            )

    def _stamp(self) -> tuple[str | None, int]:
        """Return what changes when another trainer writes here: the run's id, and the size of its event log."""
        events = self.path / EVENTS
        return self._stored_id(), events.stat().st_size if events.is_file() else 0

    def _was_taken_over(self) -> bool:
        """Return whether another trainer has written here since this one did. Lost or cut files do not count."""
        run_id, log_size = self._stamp()
        own_id, own_log_size = self._as_left
        return run_id not in (None, own_id) or log_size > own_log_size

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when the process dies, so a kill leaves none behind."""
        import fcntl

        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise type(error)(f"The directory {self.path} cannot be written ({error}). Choose another.") from error
        try:
            try:
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:  # `fitkit watch` holds it for an instant, to see whether a run is alive.
                    time.sleep(0.3)
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BlockingIOError(
                    f"Another fit is writing to {self.path} just now. Wait for it, or choose another directory."
                ) from None
            except OSError as error:
                warn(f"{self.path} cannot be locked ({error}), so nothing keeps another fit from writing to it.")
            if not self.is_claimed:
                self.check()
            elif self._was_taken_over():
                raise FileExistsError(
                    f"{self.path} has been changed since this trainer last wrote to it. Make a new Trainer, with "
                    'if_exists="resume" or "overwrite", or with another directory.'
                )
            try:
                yield
            finally:
                self._as_left = self._stamp()
        finally:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may hold the descriptor too.
            os.close(descriptor)

    def claim(self, settings: dict[str, Any], *, afresh: bool) -> None:
        """Take the directory over, under the lock. `afresh` removes what an earlier run wrote, and nothing else."""
        if self.is_claimed:
            return
        self.lost_its_settings = not afresh and self._stored_id() is None
        try:
            if afresh:
                self.checkpoints.clear()
                for path in (*(self.path / name for name in _LOGS), *self.path.glob("tensorboard/events.*.fitkit")):
                    path.unlink(missing_ok=True)
            if afresh or self.lost_its_settings:
                fields = {"id": self._id, "versions": versions(), "settings": settings}
                text = jsontext.dump("run", _VERSION, fields, indent=2) + "\n"
                replace_file(self.path / SETTINGS, lambda draft: draft.write_text(text))
            for path in self.path.iterdir():
                if DRAFT.fullmatch(path.name):
                    path.unlink()
        except OSError as error:
            raise type(error)(f"The directory {self.path} cannot be written ({error}). Choose another.") from error
        self.is_claimed = True
