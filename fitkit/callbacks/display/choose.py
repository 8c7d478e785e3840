"""Choosing the display that `progress=` asks for."""

from collections.abc import Sequence

from fitkit.callbacks.base import Callback, checked_callback
from fitkit.callbacks.display.dashboard import Dashboard, SingleRunDashboard
from fitkit.callbacks.display.terminal import plain_display
from fitkit.callbacks.supervisor import current_supervisor


def displays(progress: bool | str | Callback) -> list[Callback]:
    """Return the callbacks that a `progress=` argument stands for: one, or none for False."""
    if isinstance(progress, Callback):
        return [checked_callback(progress)]
    if isinstance(progress, bool):
        return [plain_display()] if progress else []
    if isinstance(progress, str) and progress == "dashboard":
        return [SingleRunDashboard()]
    raise ValueError(f'progress is {progress!r}, but it must be True, False, "dashboard" or an fk.Callback.')


def with_displays(chosen: Sequence[Callback], callbacks: Sequence[Callback], is_leader: bool) -> list[Callback]:
    """Return the callbacks that this process runs, with the displays first.

    Args:
        chosen: The result of `displays`. A dashboard among `callbacks` takes its place.
        callbacks: All other callbacks of the run.
        is_leader: Whether this is the first process. The others run neither displays nor other observers.
    """
    if not is_leader:
        return [callback for callback in callbacks if not callback.is_observer]
    if any(isinstance(callback, Dashboard) for callback in callbacks):
        chosen = []
    return current_supervisor().with_shared_display([*chosen, *callbacks])
