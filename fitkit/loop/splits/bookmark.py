"""The place within an epoch at which a fit in steps has ended, and from which the next fit goes on."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from fitkit.loop.plan import EpochProgress


@dataclass(frozen=True)
class Bookmark:
    """How far an unfinished epoch has come.

    Attributes:
        progress: Its steps, and the sums of their scores.
        batch_size: The rows in each of its batches, or 0 for a stream, whose batches are its own.
        is_at_end: Whether all of its steps are done, so that a stop has only kept it from ending.
        sums: The form of the sums, which changes if a metric is added.
    """

    progress: EpochProgress
    batch_size: int
    is_at_end: bool = False
    sums: Hashable = field(default=None, repr=False)

    def for_batches(self, batch_size: int, steps_per_epoch: int | None) -> "Bookmark":
        """Return the same place in steps of another size. It is rounded down, so that no row is left out."""
        if not self.batch_size or batch_size == self.batch_size or steps_per_epoch is None:
            return self
        steps = min(self.progress.steps * self.batch_size // batch_size, steps_per_epoch - 1)
        if self.is_at_end:
            steps = steps_per_epoch
        return replace(self, progress=replace(self.progress, steps=steps), batch_size=batch_size)

    def progress_for(self, sums: Hashable) -> EpochProgress:
        """Return the progress for a fit with these sums. If they are others, the epoch's scores start again."""
        return self.progress if sums == self.sums else replace(self.progress, totals=None)
