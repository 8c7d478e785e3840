"""What a fit is to do (`Plan`), and how far it has come (`Cursor`)."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fitkit.base.scores import TRAIN, VALID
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
    """How far the training pass of one epoch has come.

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
        validated_steps: How many steps of the current validation the callbacks have been told of.
        lr_scale: The factor by which callbacks have multiplied the schedule's learning rate.
        lr_floor: That factor lowers no learning rate below this.
    """

    first_epoch: int
    first_step: int
    finished_epochs: int
    step: int
    stage: Stage = Stage.BETWEEN_EPOCHS
    training: EpochProgress = field(default_factory=EpochProgress)
    validated_steps: int = 0
    lr_scale: float = 1
    lr_floor: float = 0

    @classmethod
    def after(cls, epoch: int, step: int) -> "Cursor":
        """Return the start of a fit by a trainer that has done so many epochs and steps."""
        return cls(first_epoch=epoch + 1, first_step=step + 1, finished_epochs=epoch, step=step)

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or between epochs the one that ended last."""
        return self.finished_epochs if self.stage is Stage.BETWEEN_EPOCHS else self.finished_epochs + 1

    @property
    def epoch_of_the_last_step(self) -> int:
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
        self.validated_steps = saved["validated"]
        self.lr_scale, self.lr_floor = saved.get("rate_scale", (1, 0))


@dataclass(frozen=True)
class Plan:
    """The length of a fit, its learning rates, and when it validates.

    Attributes:
        epochs: How many epochs to train.
        schedule: The learning rate and momentum of each step.
        steps_per_call: How many steps one call of a compiled program runs. None chooses by the clock.
        validate_every: Validate at the end of each epoch whose number is a multiple of this, and of the last.
        validate_every_steps: Also validate after each step whose number is a multiple of this.
        expects_divergence: True for a learning rate sweep, which needs neither advice nor a diagnosis.
    """

    epochs: int
    schedule: Schedule
    steps_per_call: int | None = None
    validate_every: int = 1
    validate_every_steps: int | None = None
    expects_divergence: bool = False

    def last_epoch(self, cursor: Cursor) -> int:
        return cursor.first_epoch + self.epochs - 1

    def is_finished(self, cursor: Cursor) -> bool:
        return cursor.finished_epochs == self.last_epoch(cursor)

    def validates_after_epoch(self, cursor: Cursor) -> bool:
        return cursor.epoch % self.validate_every == 0 or cursor.epoch == self.last_epoch(cursor)

    def validates_after_step(self, cursor: Cursor) -> bool:
        return self.validate_every_steps is not None and cursor.step % self.validate_every_steps == 0
