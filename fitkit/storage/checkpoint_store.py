"""A run's checkpoints: written in the background, pruned, and read newest first."""

import functools
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fitkit.base.files import DRAFT, draft_beside
from fitkit.base.run_files import DAMAGED, checkpoint_name, checkpoints_in
from fitkit.errors import CheckpointError, warn
from fitkit.parallel.arrays import is_key
from fitkit.parallel.codec import decode
from fitkit.storage import checkpoint_format as bundle


@dataclass(frozen=True, eq=False)
class Snapshot:
    """`about` has the fit's number, the step and epoch, the monitor, and at an epoch's end its merit."""

    about: dict[str, Any]
    state: Any
    arrays: list[np.ndarray]


@dataclass(frozen=True, eq=False)
class Loaded:
    path: Path
    encoded: Any
    arrays: list[np.ndarray]

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        """The weights and the optimizer's state stay on the host: one device may be too small for them."""
        large = ("weights", "optimizer")
        entries = self.encoded["dict"]
        return {k: decode(v, self.arrays, np.asarray) if k in large else decode(v, self.arrays) for k, v in entries}


def best_first(abouts: dict[Path, dict[str, Any]]) -> list[Path]:
    """The checkpoints that the newest monitor has scored. Of equals, the earlier is better."""
    scored = {path: about for path, about in abouts.items() if about["merit"] is not None}
    monitor = [about["monitor"] for about in scored.values()][-1:]
    return sorted((p for p in scored if [scored[p]["monitor"]] == monitor), key=lambda path: -scored[path]["merit"])


class CheckpointStore:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.seconds_per_save = 0.0
        self.last_saved: Path | None = None
        self._thread: threading.Thread | None = None
        self._abouts: dict[Path, dict[str, Any]] = {}

    def paths(self) -> list[Path]:
        """Oldest first."""
        return [entry.path for entry in checkpoints_in(self.path) if not entry.is_set_aside]

    def abouts(self) -> dict[Path, dict[str, Any]]:
        """Oldest first, leaving out any whose manifest is damaged."""
        found = {}
        for path in self.paths():
            try:
                found[path] = self._abouts.get(path) or bundle.read_manifest(path)["about"]
            except bundle.DamagedError:
                continue
        self._abouts = found
        return found

    def load_first(self, candidates: Iterable[Path]) -> Loaded:
        """Load the first that is whole, with a warning for those before it."""
        damage = []
        for path in candidates:
            try:
                state, arrays = bundle.read(path)
            except bundle.DamagedError as error:
                damage.append(f"{path}: {error}")
                continue
            except ValueError as error:
                raise CheckpointError(f"{path} cannot be opened: {error}", path) from error
            if damage:
                warn(f"A checkpoint is damaged ({'; '.join(damage)}). Using {path.name} instead.")
            return Loaded(path, state, arrays)
        raise CheckpointError(
            "Every checkpoint that could serve is damaged. Restore one from a backup, or start again with "
            'if_exists="overwrite".\n' + "\n".join(damage),
            self.path,
        )

    def prove_round_trip(self, weights: Mapping[str, Any]) -> None:
        """Write a checkpoint, read it back and remove it, so that a folder that cannot keep one fails before step 1.

        It has one small array for each of the weights' types, so its cost does not grow with the model.
        """
        types = {np.dtype(getattr(array, "dtype", type(array))) for array in weights.values() if not is_key(array)}
        arrays = [np.ones(2, dtype) for dtype in types]
        path = draft_beside(self.path / "trial")
        try:
            bundle.write(path, {}, None, arrays)
            found = bundle.read(path)[1]
            if [(a.dtype, a.tobytes()) for a in found] != [(a.dtype, a.tobytes()) for a in arrays]:
                raise bundle.DamagedError("the arrays came back changed")
        except Exception as error:
            raise CheckpointError(
                f"A trial checkpoint could not be written to {self.path} and read back, so this fit's could not "
                f"either: {type(error).__name__}: {error}\nFree some space, or choose another directory.",
                self.path,
            ) from error
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def go_back_to(self, loaded: Path) -> None:
        """Set the newer, damaged checkpoints aside, and remove what a kill left half written."""
        paths = self.paths()
        for path in paths[paths.index(loaded) + 1 :]:
            path.rename(path.with_suffix(DAMAGED))
        self._remove_drafts()

    def clear(self) -> None:
        for entry in checkpoints_in(self.path):
            self._remove(entry.path)
        self._remove_drafts()

    def _remove_drafts(self) -> None:
        for path in self.path.iterdir() if self.path.is_dir() else ():
            if DRAFT.fullmatch(path.name):
                shutil.rmtree(path)

    @staticmethod
    def _remove(path: Path) -> None:
        """Renamed first, so that a kill leaves no half-removed checkpoint."""
        shutil.rmtree(path.rename(draft_beside(path)))

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def save(
        self, snapshots: Sequence[Snapshot], keep_last: int, keep_best: int, on_error: Callable[[Exception], None]
    ) -> None:
        """Wait for the save before, then start writing these. A failure goes to `on_error`, from another thread."""
        self.wait()

        def work() -> None:
            path = self.path
            try:
                began = time.perf_counter()
                for snapshot in snapshots:
                    number = max((entry.number for entry in checkpoints_in(self.path)), default=0) + 1
                    path = self.path / checkpoint_name(number, snapshot.about["step"])
                    bundle.write(path, snapshot.about, snapshot.state, snapshot.arrays)
                    self.last_saved = path
                self._prune(keep_last, keep_best)
                self.seconds_per_save = time.perf_counter() - began
            except Exception as error:
                failure = CheckpointError(
                    f"The checkpoint {path} could not be saved: {type(error).__name__}: {str(error)[:300]}\nEarlier "
                    "checkpoints and the model in memory are intact. Free some space, or use model.save elsewhere.",
                    path,
                )
                failure.__cause__ = error
                on_error(failure)

        self._thread = threading.Thread(target=work, name="fitkit-checkpoint")
        self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _prune(self, keep_last: int, keep_best: int) -> None:
        abouts = self.abouts()
        ends = {about["fit"]: path for path, about in abouts.items()}
        kept = {*list(abouts)[-keep_last:], *best_first(abouts)[:keep_best], *ends.values()}
        for path in abouts.keys() - kept:
            self._remove(path)
