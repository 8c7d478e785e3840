"""A trainer's training data: how it is cut into steps, and where the next fit goes on."""

import copy
from dataclasses import replace

from fitkit.base.arguments import flag, whole_number
from fitkit.base.scores import TRAIN
from fitkit.data.images.folder_dataset import image_shape_of
from fitkit.data.stream import Data, Stream, as_data
from fitkit.data.stream_reader import StreamReader, second_reader, training_reader
from fitkit.errors import DataError
from fitkit.feeds.choose import BatchSpec, source_of, steps_per_epoch
from fitkit.loop.plan import Length
from fitkit.loop.splits.bookmark import Bookmark
from fitkit.parallel.team import Team
from fitkit.runtime.parts import ModelParts
from fitkit.runtime.preflight import BoundSplit


class TrainingData:
    """The checked form of a trainer's `train` argument, and of those that say how it is batched.

    Attributes:
        data: The rows or the stream.
        spec: How rows become steps.
    """

    def __init__(
        self, train: object, team: Team, *, shuffle: bool, drop_last: bool, seed: int, accumulate: int
    ) -> None:
        self.data = as_data("train", train)
        self.spec = BatchSpec(1, flag("drop_last", drop_last), seed if flag("shuffle", shuffle) else None, accumulate)
        self._seed = seed
        self._team = team
        self._reader = training_reader(self.data) if isinstance(self.data, Stream) else None
        self._bookmark: Bookmark | None = None

    def set_batch_size(self, value: int) -> None:
        size = whole_number("batch_size", value)
        if self.spec.drop_last and not isinstance(self.data, Stream) and size > len(self.data):
            raise DataError(
                f"With drop_last=True, batch_size={size} leaves no step, since there are only {len(self.data)} "
                "training rows. Lower batch_size, or leave drop_last off."
            )
        self.spec = replace(self.spec, batch_size=size)

    def steps_per_epoch(self) -> int | None:
        """Return the length of an epoch, if it is known. All processes must call it together."""
        return steps_per_epoch(self.data, self.spec, self._team)

    def bookmark(self) -> Bookmark | None:
        """Return where in an unfinished epoch the next fit begins, at the batch size that it will have."""
        if self._bookmark is None or isinstance(self.data, Stream):
            return self._bookmark
        return self._bookmark.for_batches(self.spec.batch_size, self.steps_per_epoch())

    def move_to(self, bookmark: Bookmark | None) -> None:
        self._bookmark = bookmark

    def length(self, epochs: int | None, steps: int | None = None, *, is_next: bool = True) -> Length:
        """Check a fit's arguments and return its length. Only the fit that `is_next` may begin within an epoch."""
        if epochs is None and steps is None:
            raise ValueError("A fit needs its length. Give it epochs, as in fit(10), or steps, as in fit(steps=1000).")
        if epochs is not None and steps is not None:
            raise ValueError(
                f"The fit was given both epochs={epochs!r} and steps={steps!r}, but it takes one of them. With steps, "
                "pass the other arguments by name. To set the length of an epoch, use "
                "fk.Stream(batches, steps_per_epoch=...)."
            )
        if epochs is None:
            return Length(None, whole_number("steps", steps))

        epochs = whole_number("epochs", epochs)
        per_epoch = self.steps_per_epoch()
        total = None if per_epoch is None else epochs * per_epoch
        start = self.bookmark() if is_next else None
        if start is None:
            return Length(epochs, total)
        if start.is_at_end:  # That epoch has still to end, but has no step left, so it is not one of those asked for.
            return Length(epochs + 1, total)
        return Length(epochs, total and max(1, total - start.progress.steps))

    def bind(self, parts: ModelParts, epoch: int) -> BoundSplit:
        """Join the data to a model, for a fit that begins in this epoch."""
        return self._bind(parts, self._reader or self.data, epoch)

    def bind_aside(self, parts: ModelParts) -> BoundSplit:
        """Join the data to a model, for a fit from the first row that leaves the trainer's place as it is."""
        data = second_reader(self.data, for_training=True) if isinstance(self.data, Stream) else self.data
        return self._bind(parts, data, epoch=1)

    def forget_what_was_read(self) -> None:
        """Make the next fit read a stream's first batch anew, since the user may have mended it."""
        if self._reader is not None:
            self._reader.close()

    def independent_copy(self) -> "TrainingData":
        """Return the same data at the same place, from which another trainer can go on."""
        twin = copy.copy(self)
        if self._reader is not None:
            reader = training_reader(self._reader.stream)
            reader.position = self._reader.position
            vars(twin).update(_reader=reader)
        return twin

    def _bind(self, parts: ModelParts, data: Data | StreamReader, epoch: int) -> BoundSplit:
        parts = replace(parts, vocabulary=replace(parts.vocabulary, image_shape=image_shape_of(data)))
        try:
            source = source_of(parts.encoder, parts.devices, TRAIN, data, self.spec, epoch)
        except DataError:
            if parts.own_vocabulary is None:
                raise
            # Some of another model's weights were loaded, and this data shows that they serve a new task.
            return self._bind(replace(parts, vocabulary=parts.own_vocabulary, own_vocabulary=None), data, epoch)
        return BoundSplit(parts, source, self._seed)
