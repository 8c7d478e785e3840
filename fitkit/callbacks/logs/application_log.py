"""Sending the `fitkit` logger's messages to a run's file, with no change to the root logger."""

import contextlib
import logging
import os
import threading
from pathlib import Path

_logger = logging.getLogger("fitkit")
_lock = threading.Lock()
_HANDLER_PREFIX = "fitkit.run."


class _ToRoot(logging.Handler):
    """Passes on to the root logger only the messages that it would have got had our level not been lowered."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.root.handlers and logging.root.isEnabledFor(record.levelno):
            logging.root.handle(record)


class ApplicationLog:
    """A context in which the `fitkit` logger's messages are also appended to a file.

    It takes only the messages of the thread that made it, so that runs side by side keep theirs apart.
    """

    def __init__(self, path: Path) -> None:
        thread = threading.get_ident()
        self._file = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
        self._file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._file.addFilter(lambda record: record.thread == thread)
        self.info = _logger.info  # Bound here, so that a record names the line that wrote it.

    @property
    def size(self) -> int:
        """The size in bytes of the open file, which may have been deleted meanwhile."""
        assert self._file.stream is not None
        return os.fstat(self._file.stream.fileno()).st_size

    def __enter__(self) -> "ApplicationLog":
        with _lock:
            _lower_level_to_info()
            self._file.set_name(f"{_HANDLER_PREFIX}{id(self)}")
            _logger.addHandler(self._file)
        return self

    def __exit__(self, *_: object) -> None:
        with _lock:
            _logger.removeHandler(self._file)
            with contextlib.suppress(OSError):  # The disk is full, of which the event log has warned.
                self._file.close()
            is_another_log_open = any(str(handler.name).startswith(_HANDLER_PREFIX) for handler in _logger.handlers)
            if not is_another_log_open:
                _restore_level()


def _lower_level_to_info() -> None:
    """Let INFO messages through to the files, unless they pass already or the user has configured the logger."""
    is_unconfigured = _logger.level == logging.NOTSET and _logger.propagate
    if is_unconfigured and not _logger.isEnabledFor(logging.INFO):
        _logger.setLevel(logging.INFO)
        _logger.propagate = False
        _logger.addHandler(_ToRoot())


def _restore_level() -> None:
    """Undo `_lower_level_to_info`, if it changed anything."""
    forwarders = [handler for handler in _logger.handlers if isinstance(handler, _ToRoot)]
    for forwarder in forwarders:
        _logger.removeHandler(forwarder)
        _logger.setLevel(logging.NOTSET)
        _logger.propagate = True
