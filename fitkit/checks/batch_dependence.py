"""Warning where a result changes with the batch size, which scores, predictions and accumulation promise it does not.

A contrastive loss needs its batch, and is right as long as one batch size is used. So a loss is only asked once a
second size appears, or under accumulation.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fitkit.base.trees import PyTree
from fitkit.base.warner import Warner
from fitkit.losses.base import FromFunction
from fitkit.losses.dependence import Dependence, dependence_of
from fitkit.losses.rowwise import RowFunction
from fitkit.metrics.base import FromRows
from fitkit.step.heads import Head
from fitkit.tracing.dataflow import Graph, Node, ancestors
from fitkit.tracing.rows import Mixing, carried_across_rows, follow_rows

_NAME = "batch_dependence"

_WHAT_IT_DOES = {
    Mixing.SUM: "is a sum over the rows of a batch",
    Mixing.RATIO: "divides one sum over the batch by another, as a masked mean does",
    Mixing.POOLED: "is a function of the whole batch and not a mean over its rows",
    Mixing.MIXED: "makes the rows of a batch depend on each other",
}


def check_model(graph: Graph, x: Sequence[Node], outputs: Sequence[Node], warner: Warner) -> bool:
    """Warn if a row's output depends on other rows. Return whether adding rows to a batch would change any output.

    Args:
        graph: A trace of the model in evaluation mode.
        x: Its inputs that hold the rows.
        outputs: The model's outputs.
        warner: Gives the warning.
    """
    flows = follow_rows(graph, x)
    carried = carried_across_rows(graph, flows)
    if carried and not carried.isdisjoint(ancestors(outputs)):
        warner.warn(
            _NAME,
            "A recurrent layer of the model runs along the rows of a batch, as if they were time steps, so each row's "
            "output depends on the rows before it. Give each row a whole sequence, in inputs of shape (rows, time, "
            "features); for a series of single values that is x[..., None]. Leave time_major off.",
            subject="the model",
        )
        return True
    known = [flows[node] for node in outputs if node in flows and flows[node].mixing is not Mixing.UNKNOWN]
    # A total alone, such as a penalty that is repeated for each row, is no row's answer. Nor is it a mistake to
    # return the similarity of every two rows.
    if any(mixing is Mixing.MIXED or (mixing is Mixing.MEAN and axes) for mixing, axes in known):
        warner.warn(
            _NAME,
            "In evaluation mode, the model's output for a row depends on the other rows of its batch, so predictions "
            "and scores change with the batch size and the order of the rows. Look for a softmax, mean, normalisation "
            "or attention over axis 0, or over all axes, and name the axis of the features instead, such as axis=-1. "
            "A BatchNorm needs use_running_average=not train, where train is an argument of the model's __call__.",
            subject="the model",
        )
    return any(mixing is not Mixing.NONE or len(axes) > 1 for mixing, axes in known)


def pairs_rows(graph: Graph, x: Sequence[Node], outputs: Sequence[Node]) -> bool:
    """Return whether a model has an output for every two rows, as the logits of a two-tower model are."""
    if not any(node.shape.count(x[0].shape[0]) > 1 for node in outputs):
        return False
    flows = follow_rows(graph, x)
    return any(len(flows[node].axes) > 1 for node in outputs if node in flows)


class _Function(NamedTuple):
    """A user's loss or metric. `subject` is its name in a sentence, and `values` calls it as the step does."""

    subject: str
    head: Head
    values: RowFunction


@dataclass(frozen=True, eq=False)
class FunctionChecks:
    """The checks of the user's own losses and metrics, on one split.

    Attributes:
        warner: Gives the warnings.
        heads: The model's outputs, with their losses and metrics.
        outputs: The shapes of the model's outputs for one batch.
        y: The shapes of that batch's targets.
        pairs_rows: Whether the model has an output for every two rows, which makes any loss depend on the batch.
    """

    warner: Warner
    heads: Sequence[Head]
    outputs: PyTree
    y: PyTree
    pairs_rows: bool

    def check_metrics(self) -> None:
        """Warn of a metric function whose mean over several batches is not its value for the whole set."""
        for subject, dependence in self._dependent(self._metrics()):
            if not dependence.compares_rows:
                self.warner.warn(
                    _NAME,
                    f"{subject} {_WHAT_IT_DOES[dependence.mixing]}. Its score is the mean of its values for the "
                    "batches, which changes with the batch size and is not its value for the whole set. Return a "
                    'value for each row; or use a built-in metric such as "rmse" or "r2", fk.metrics.from_numpy, or '
                    "a subclass of fk.metrics.Metric, which all score the whole set.",
                    subject,
                )

    def check_accumulation(self, accumulate: int, batch_size: int) -> None:
        """Warn of a loss for which accumulated batches are not the same as one large batch."""
        for subject, dependence in self._dependent_losses():
            self.warner.warn(
                _NAME,
                f"{subject} {_WHAT_IT_DOES[dependence.mixing]}, so the batch size matters. With "
                f"accumulate={accumulate} it still sees {batch_size} rows at a time, and the step differs from that of "
                f"one batch of {accumulate * batch_size}. Raise batch_size in place of accumulate, or return a value "
                "for each row that needs no other row, or for a masked mean fk.losses.Weighted(values, mask).",
                f"{subject} under accumulation",
            )

    def check_batch_size(self, batch_size: int, earlier_size: int | None) -> None:
        """Warn of scores that cannot be compared with those at an earlier batch size, or if None with any others."""
        if earlier_size is None:
            finding = f"This score is the mean over batches of {batch_size} rows, the default. Pass batch_size="
        else:
            finding = (
                f"This score is for batch_size={batch_size}, and cannot be compared with those for "
                f"batch_size={earlier_size}, which the model had before. Pass the same batch_size"
            )
        for subject, dependence in [*self._dependent_losses(), *self._dependent(self._metrics())]:
            self.warner.warn(
                _NAME,
                f"{subject} {_WHAT_IT_DOES[dependence.mixing]}, so the batch size matters. {finding} wherever scores "
                "are to be compared.",
                subject,
            )

    def _dependent(self, functions: Sequence[_Function]) -> Iterator[tuple[str, Dependence]]:
        for subject, head, values in functions:
            if self.warner.is_due(_NAME, subject):
                dependence = dependence_of(values, head.output(self.outputs), head.target(self.y))
                if dependence.needs_the_batch:
                    yield subject, dependence

    def _dependent_losses(self) -> Iterable[tuple[str, Dependence]]:
        if self.pairs_rows:
            return [("The model", Dependence(Mixing.MIXED, compares_rows=True))]
        losses = [
            _Function(f"The loss {head.loss}", head, head.loss.values)
            for head in self.heads
            if isinstance(head.loss, FromFunction)
        ]
        return self._dependent(losses)

    def _metrics(self) -> list[_Function]:
        return [
            _Function(f"The metric {metric.name!r}", head, metric.values)
            for head in self.heads
            for metric in head.metrics
            if isinstance(metric, FromRows)
        ]
