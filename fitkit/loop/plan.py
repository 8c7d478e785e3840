"""What a fit is to do (`Plan`), and how far it has come (`Cursor`)."""

import enum
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from fitkit.base.scores import TRAIN, VALID, ScoreValue
from fitkit.schedules import Schedule


class Stage(enum.Enum):
    """What a fit does next. It can be stopped, saved and resumed in each of these."""

    BETWEEN_EPOCHS = enum.auto()
    TRAINING = enum.auto()
    VALIDATING_MID_EPOCH = enum.auto()
    VALIDATING = enum.auto()


# A checkpoint stores the stage as two values: the split that has begun, and whether a validation interrupts it.
_STORED_STAGES = {
    Stage.BETWEEN_EPOCHS: (None, False),
    Stage.TRAINING: (TRAIN, False),
    Stage.VALIDATING_MID_EPOCH: (TRAIN, True),
    Stage.VALIDATING: (VALID, False),
}


@dataclass
class EpochProgress:
    """How far the training pass of one epoch has come, or that since the last validation.

    Attributes:
        steps: The number of its steps that have been reported.
        totals: The sums of the loss and the metrics over those steps, or None before the first.
        last_lr: The learning rate of the last of them. It is NaN if fitkit sets none.
        rolled_back: Whether a rollback has just happened. The totals then start again with the next step, since the
            steps that blew up would swamp the epoch's scores.
    """

    steps: int = 0
    totals: dict[str, Any] | None = None
    last_lr: float = math.nan
    rolled_back: bool = False


@dataclass
class Cursor:
    """The whole position of a fit. Epochs and steps count from 1, over all of a trainer's fits.

    Attributes:
        first_epoch: The number of this fit's first epoch.
        first_step: The number of this fit's first step.
        finished_epochs: The number of the last epoch that has ended.
        step: The number of the last step that has been reported.
        stage: What comes next.
        training: The progress of the current epoch's training pass.
        continues_epoch: Whether the epoch that begins next is one that an earlier fit took as far as `training`.
        since_validation: In a fit that is counted in steps, the training since its last validation.
        validated_sets: The scores of the sets that the current validation has finished.
        validated_steps: How many steps over its current set the callbacks have been told of.
        lr_scale: The factor by which callbacks have multiplied the schedule's learning rate.
        lr_floor: That factor lowers no learning rate below this.
    """

    first_epoch: int
    first_step: int
    finished_epochs: int
    step: int
    stage: Stage = Stage.BETWEEN_EPOCHS
    training: EpochProgress = field(default_factory=EpochProgress)
    continues_epoch: bool = False
    since_validation: EpochProgress = field(default_factory=EpochProgress)
    validated_sets: dict[str, dict[str, ScoreValue]] = field(default_factory=dict)
    validated_steps: int = 0
    lr_scale: float = 1
    lr_floor: float = 0

    @classmethod
    def after(cls, epoch: int, step: int, unfinished: EpochProgress | None = None) -> "Cursor":
        """Return the start of a fit after so many epochs and steps, of which some may be in an unfinished epoch."""
        cursor = cls(first_epoch=epoch + 1, first_step=step + 1, finished_epochs=epoch, step=step)
        if unfinished is not None:
            cursor.training = replace(unfinished)
            cursor.continues_epoch = True
        return cursor

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or between epochs the one that ended last."""
        return self.finished_epochs if self.stage is Stage.BETWEEN_EPOCHS else self.finished_epochs + 1

    @property
    def epoch_of_the_last_step(self) -> int:
        if self.continues_epoch:
            return self.finished_epochs + 1
        return self.epoch if self.training.steps else self.finished_epochs

    def get_state(self) -> dict[str, Any]:
        """Return the position under the names that checkpoints have for it."""
        split, is_between_steps = _STORED_STAGES[self.stage]
        return {
            "first_epoch": self.first_epoch,
            "first_step": self.first_step,
            "epoch": self.finished_epochs,
            "step": self.step,
            "split": split,
            "is_between_steps": is_between_steps,
            "training": {
                "done": self.training.steps,
                "totals": self.training.totals,
                "last_rate": self.training.last_lr,
                "rolled_back": self.training.rolled_back,
            },
            "continues_epoch": self.continues_epoch,
            "since_validation": asdict(self.since_validation),
            "validated_sets": dict(self.validated_sets),
            "validated": self.validated_steps,
            "rate_scale": (self.lr_scale, self.lr_floor),
        }

    def set_state(self, saved: Mapping[str, Any]) -> None:
        """Go to a position that `get_state` returned. Older checkpoints lack some of its keys."""
        self.first_epoch = saved["first_epoch"]
        self.first_step = saved["first_step"]
        self.finished_epochs = saved["epoch"]
        self.step = saved["step"]
        stored_stage = (saved["split"], saved.get("is_between_steps", False))
        self.stage = next(stage for stage, stored in _STORED_STAGES.items() if stored == stored_stage)
        training = saved["training"]
        self.training = EpochProgress(
            steps=training["done"],
            totals=training["totals"],
            last_lr=training["last_rate"],
            rolled_back=training.get("rolled_back", False),
        )
        self.continues_epoch = saved.get("continues_epoch", False)
        self.since_validation = EpochProgress(**saved.get("since_validation", {}))
        self.validated_sets = dict(saved.get("validated_sets", {}))
        self.validated_steps = saved["validated"]
        self.lr_scale, self.lr_floor = saved.get("rate_scale", (1, 0))


@dataclass(frozen=True)
class Length:
    """How long a fit is.

    Attributes:
        epochs: How many epochs it is to end, or None if it is counted in steps.
        steps: How many steps it takes. That is unknown for epochs of a stream that has no length.
    """

    epochs: int | None
    steps: int | None

    def describe(self) -> dict[str, int | None]:
        """Return the count that the user gave, under the name of its argument."""
        return {"steps": self.steps} if self.epochs is None else {"epochs": self.epochs}


@dataclass(frozen=True)
class Plan:
    """The length of a fit, its learning rates, and when it validates.

    Attributes:
        length: How long to train.
        schedule: The learning rate and momentum of each step.
        steps_per_call: How many steps one call of a compiled program runs. None chooses by the clock.
        validate_every: Validate at the end of each epoch whose number is a multiple of this, and of the last.
        validate_every_steps: Also validate after each step whose number is a multiple of this. A fit that is counted in
            steps then does not validate at the ends of epochs.
        expects_divergence: True for a learning rate sweep, which needs neither advice nor a diagnosis.
    """

    length: Length
    schedule: Schedule
    steps_per_call: int | None = None
    validate_every: int = 1
    validate_every_steps: int | None = None
    expects_divergence: bool = False

    @property
    def counts_steps(self) -> bool:
        return self.length.epochs is None

    def last_step(self, cursor: Cursor) -> int | None:
        """Return the step at which a fit that is counted in steps ends, or None for a fit in epochs."""
        steps = self.length.steps
        return cursor.first_step + steps - 1 if self.counts_steps and steps else None

    def last_epoch(self, cursor: Cursor, steps_per_epoch: int | None = None) -> int:
        """Return the epoch in which the fit ends. If that cannot be known, return the one that it has reached."""
        if self.length.epochs is not None:
            return cursor.first_epoch + self.length.epochs - 1
        steps_left = (self.last_step(cursor) or 0) - cursor.step
        if not steps_per_epoch or not steps_left:
            return max(cursor.epoch, cursor.first_epoch)
        is_within_an_epoch = cursor.stage is not Stage.BETWEEN_EPOCHS or cursor.continues_epoch
        steps_done = cursor.training.steps if is_within_an_epoch else 0
        return cursor.finished_epochs + math.ceil((steps_done + steps_left) / steps_per_epoch)

    def is_at_last_step(self, cursor: Cursor) -> bool:
        return cursor.step == self.last_step(cursor)

    def is_finished(self, cursor: Cursor) -> bool:
        if self.counts_steps:
            return self.is_at_last_step(cursor) and not cursor.since_validation.steps
        return cursor.finished_epochs == self.last_epoch(cursor)

    def validates_after_epoch(self, cursor: Cursor) -> bool:
        is_due = cursor.epoch % self.validate_every == 0
        if not self.counts_steps:
            return is_due or cursor.epoch == self.last_epoch(cursor)
        is_due = is_due and self.validate_every_steps is None
        return (is_due or self.is_at_last_step(cursor)) and cursor.since_validation.steps > 0

    def validates_after_step(self, cursor: Cursor) -> bool:
        is_due = self.validate_every_steps is not None and cursor.step % self.validate_every_steps == 0
        return is_due or self.is_at_last_step(cursor)
