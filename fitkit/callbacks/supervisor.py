"""How a trainer learns that it is one of several that work side by side, as those of a cross-validation do.

The user's own function builds those trainers, so nothing can be passed to them. They ask `current_supervisor`.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

from fitkit.callbacks.base import Callback


class Stopped(KeyboardInterrupt):
    """Unwinds work that its supervisor has called off. A fit answers it as it does Ctrl-C, with a checkpoint."""


class Supervisor:
    """Oversees the trainers of one thread. This base class is that of a trainer on its own, and changes nothing."""

    @property
    def is_stopping(self) -> bool:
        """Whether the work has been called off, so that a fit must save and raise `Stopped`."""
        return False

    def admit_trainer(self, model: Any, directory: Any) -> None:
        """Hear of a trainer that is being built, with its model and its `directory` argument. It may be refused."""

    def fitting(self, trainer: Any, callbacks: Sequence[Callback]) -> AbstractContextManager[None]:
        """Return a context that surrounds one fit of a trainer. `callbacks` are those that the user gave."""
        return nullcontext()

    def with_shared_display(self, callbacks: list[Callback]) -> list[Callback]:
        """Return the callbacks of a fit or an evaluation, with any display replaced by the supervisor's."""
        return callbacks

    def all_rows(self) -> object | None:
        """Return the data of which this thread has a part, if there is any. Only its class labels may be learned."""
        return None


SUPERVISOR: ContextVar[Supervisor] = ContextVar("fitkit_supervisor")
_NOBODY = Supervisor()


def current_supervisor() -> Supervisor:
    """Return the supervisor of the calling thread."""
    return SUPERVISOR.get(_NOBODY)
