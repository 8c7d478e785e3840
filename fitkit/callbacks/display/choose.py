"""Which display `progress=` means."""

from collections.abc import Sequence
from typing import Any

from fitkit.callbacks.base import Callback, checked_callback
from fitkit.callbacks.display.dashboard import Dashboard
from fitkit.callbacks.display.terminal import plain_display


def displays(progress: Any) -> list[Callback]:
    if isinstance(progress, Callback):
        return [checked_callback(progress)]
    if isinstance(progress, str) and progress == "dashboard":
        dashboard = Dashboard()
        dashboard._spans_runs = False
        return [dashboard]
    if not isinstance(progress, bool):
        raise ValueError(f'progress is {progress!r}, but it must be True, False, "dashboard" or an fk.Callback.')
    return [plain_display()] if progress else []


def with_displays(chosen: Sequence[Callback], callbacks: Sequence[Callback], is_leader: bool) -> list[Callback]:
    """A dashboard among the callbacks takes the place of the display. Only the first process shows or logs."""
    if not is_leader:
        return [callback for callback in callbacks if not callback.is_observer]
    return [*callbacks] if any(isinstance(callback, Dashboard) for callback in callbacks) else [*chosen, *callbacks]
