"""Sending the `fitkit` logger's messages to a run's file, with no change to the root logger."""

import contextlib
import logging
import os
import threading
from pathlib import Path
from typing import Any

_logger = logging.getLogger("fitkit")
_lock = threading.Lock()


class _ToRoot(logging.Handler):
    """While the logger is lowered to INFO for the files, the root's handlers get only what they got before."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.root.handlers and logging.root.isEnabledFor(record.levelno):
            logging.root.handle(record)


class ApplicationLog:
    """Takes the messages of the thread that opened it, so that runs side by side keep theirs apart."""

    def __init__(self, path: Path) -> None:
        thread = threading.get_ident()
        self._file = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
        self._file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._file.addFilter(lambda record: record.thread == thread)
        self.info = _logger.info

    @property
    def size(self) -> int:
        """That of the open file, which may have been deleted meanwhile."""
        assert self._file.stream is not None
        return os.fstat(self._file.stream.fileno()).st_size

    def __enter__(self) -> "ApplicationLog":
        with _lock:
            if _logger.level == logging.NOTSET and _logger.propagate and not _logger.isEnabledFor(logging.INFO):
                _logger.setLevel(logging.INFO)
                _logger.propagate = False
                _logger.addHandler(_ToRoot())
            self._file.set_name(f"fitkit.run.{id(self)}")
            _logger.addHandler(self._file)
        return self

    def __exit__(self, *_: Any) -> None:
        with _lock:
            _logger.removeHandler(self._file)
            with contextlib.suppress(OSError):  # The disk is full, which the event log has told.
                self._file.close()
            if not any(str(handler.name).startswith("fitkit.run.") for handler in _logger.handlers):
                for forwarder in [handler for handler in _logger.handlers if isinstance(handler, _ToRoot)]:
                    _logger.removeHandler(forwarder)
                    _logger.setLevel(logging.NOTSET)
                    _logger.propagate = True
