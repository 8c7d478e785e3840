"""Keeping compiled programs from one process to the next, in the folder that FITKIT_CACHE_DIR names.

JAX's persistent cache stores and finds the programs. Its key covers the whole lowered program with its constants, the
compiler's version, and its flags and options, so a changed model or rule never finds an old program. But JAX writes
entries in place, never replaces a damaged one, and has no checksum where it compresses with Zstandard. So each whole
entry gets a checksum here, and an entry that does not match its checksum is removed before JAX can read it.
"""

import contextlib
import hashlib
import importlib
import os
import platform
import sys
import tempfile
import threading
import zlib
from pathlib import Path

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from fitkit.base.cores import usable_cores
from fitkit.errors import warn

VARIABLE = "FITKIT_CACHE_DIR"
MOST_BYTES = 256_000_000  # Each process reads all entries once, so this also bounds the time that it takes to start.

_FORMAT_VERSION = 1
_ENTRY_SUFFIX = "-cache"
_CHECKSUM_SUFFIX = ".crc32"
_ZSTANDARD_MAGIC = b"\x28\xb5\x2f\xfd"
_CPU_DESCRIPTION = Path("/proc/cpuinfo")
# JAX reports the first event before it writes an entry, and the second when that compilation is over.
_WRITE_EVENT = "/jax/compilation_cache/cache_misses"
_COMPILED_EVENT = "/jax/core/compile/backend_compile_duration"


class CacheFolder:
    """A folder of JAX's cache entries, which other processes may be using too.

    An entry's checksum is in the name of an empty file beside it, so that it appears whole or not at all.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def add_checksums(self) -> None:
        """Give a checksum to each entry that has none, unless it is cut short."""
        names = os.listdir(self.path)
        checked = {name.rsplit(".", 2)[0] for name in names if name.endswith(_CHECKSUM_SUFFIX)}
        for name in names:
            if name.endswith(_ENTRY_SUFFIX) and name not in checked:
                with contextlib.suppress(FileNotFoundError):
                    content = (self.path / name).read_bytes()
                    if _is_whole(content):
                        (self.path / _checksum_name(name, content)).touch()

    def clean(self, most_bytes: int = MOST_BYTES) -> None:
        """Keep the newest entries that match their checksums, up to `most_bytes`, and remove the others."""
        names = set(os.listdir(self.path))
        unused_checksums = {name for name in names if name.endswith(_CHECKSUM_SUFFIX)}
        entries = [self.path / name for name in names if name.endswith(_ENTRY_SUFFIX)]
        room = most_bytes
        for entry in sorted(entries, key=_time_written, reverse=True):
            with contextlib.suppress(OSError):  # An entry that cannot be read counts as damaged.
                content = entry.read_bytes()
                checksum = _checksum_name(entry.name, content)
                if checksum in names and len(content) <= room:
                    room -= len(content)
                    unused_checksums.remove(checksum)
                    continue
            entry.unlink(missing_ok=True)
        for name in unused_checksums:
            (self.path / name).unlink(missing_ok=True)


class _Switch:
    """Points JAX's cache at the folder that the environment names. It is thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._setting = ""
        self._folder: CacheFolder | None = None
        self._is_listening = False
        self._writing_threads: set[int] = set()

    def follow_environment(self) -> None:
        """Turn the cache on, off or to another folder, if the variable has changed since the last call."""
        with self._lock:
            setting = os.environ.get(VARIABLE, "")
            if setting == self._setting:
                return
            self._setting = setting
            if self._folder and jax.config.values["jax_compilation_cache_dir"] == str(self._folder.path):
                _set_jax_folder(None)
            self._folder = None
            if setting:
                self._turn_on(setting)

    def _turn_on(self, setting: str) -> None:
        if own_folder := jax.config.values["jax_compilation_cache_dir"]:
            warn(
                f"{VARIABLE} is ignored, since JAX's own cache is already set to {own_folder!r}. "
                "Unset either it or JAX_COMPILATION_CACHE_DIR."
            )
            return
        try:
            folder = _open_folder(setting)
        except OSError as error:
            warn(
                f"Compiled programs are not kept, since {VARIABLE} is {setting!r}, which cannot be written ({error}). "
                "Set it to a local folder that you can write to."
            )
            return
        self._folder = folder
        if not self._is_listening:
            self._is_listening = True
            jax.monitoring.register_event_listener(self._note_write)
            jax.monitoring.register_event_duration_secs_listener(self._finish_write)
        # By default JAX keeps only programs that took a second to compile, and a fit also waits for many smaller ones.
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        _set_jax_folder(str(folder.path))

    def _note_write(self, event: str, **details: str | int) -> None:
        if event == _WRITE_EVENT:
            self._writing_threads.add(threading.get_ident())

    def _finish_write(self, event: str, duration_secs: float, **details: str | int) -> None:
        thread = threading.get_ident()
        if event == _COMPILED_EVENT and thread in self._writing_threads:
            self._writing_threads.remove(thread)
            if folder := self._folder:
                with contextlib.suppress(OSError):  # An entry with no checksum costs the next process a compilation.
                    folder.add_checksums()


def _open_folder(setting: str) -> CacheFolder:
    """Return the cleaned folder for this kind of machine. Raise an OSError if it cannot be written."""
    if "://" in setting:
        raise OSError("it is a URL")
    path = Path(os.path.expanduser(setting)).absolute() / f"v{_FORMAT_VERSION}-{_machine_digest()}"
    path.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path).close()
    folder = CacheFolder(path)
    folder.clean()
    return folder


def _set_jax_folder(path: str | None) -> None:
    jax.config.update("jax_compilation_cache_dir", path)
    compilation_cache.reset_cache()


def _machine_digest() -> str:
    """Return a hash of the CPU's features and of its usable cores, over which XLA splits operations as it compiles."""
    lines = _CPU_DESCRIPTION.read_text().splitlines() if _CPU_DESCRIPTION.exists() else []
    features = sorted({line for line in lines if line.startswith(("flags", "Features", "model name", "CPU part"))})
    vector_extensions = np.show_config(mode="dicts").get("SIMD Extensions")
    thread_limits = [os.environ.get(name) for name in ("NPROC", "PJRT_NPROC")]
    machine = (sys.platform, platform.machine(), features, vector_extensions, usable_cores(), thread_limits)
    return hashlib.sha256(repr(machine).encode()).hexdigest()[:16]


def _checksum_name(entry_name: str, content: bytes) -> str:
    return f"{entry_name}.{zlib.crc32(content):08x}{_CHECKSUM_SUFFIX}"


def _time_written(entry: Path) -> float:
    try:
        return entry.stat().st_mtime
    except FileNotFoundError:  # Another process has removed it.
        return 0.0


def _is_whole(content: bytes) -> bool:
    """Return whether an entry decompresses. One that is still being written, or met a full disk, does not."""
    codec = "zlib"
    if content.startswith(_ZSTANDARD_MAGIC):
        codec = "compression.zstd" if sys.version_info >= (3, 14) else "zstandard"
    try:
        importlib.import_module(codec).decompress(content)
    except Exception:  # Each codec has its own error.
        return False
    return True


follow_environment = _Switch().follow_environment
follow_environment()  # This early, the cache also holds the small programs that draw a model's first weights.
