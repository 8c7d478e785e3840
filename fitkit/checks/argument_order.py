"""Warning of a loss or a metric whose arguments are named in the other order, as in Keras's `(y_true, y_pred)`."""

from collections.abc import Callable, Sequence

from fitkit.base.trees import PyTree
from fitkit.base.warner import Warner
from fitkit.losses.argument_names import describe_swap
from fitkit.losses.base import FromFunction
from fitkit.metrics.base import FromRows
from fitkit.metrics.whole_set import FromNumpy
from fitkit.step.heads import Head

_NAME = "argument_order"


def warn_of_argument_order(heads: Sequence[Head], y: PyTree, warner: Warner) -> None:
    """Warn of each of the user's functions that seems to expect the other order. `y` has the shapes of the targets."""

    def check(subject: str, function: Callable[..., object], *, passes_outputs_first: bool) -> None:
        if not warner.is_due(_NAME, subject):
            return
        if finding := describe_swap(function, y, passes_outputs_first=passes_outputs_first):
            warner.warn(_NAME, f"{subject} {finding}", subject)

    for head in heads:
        if isinstance(head.loss, FromFunction):
            check(f"The loss {head.loss}", head.loss.function, passes_outputs_first=True)
        for metric in head.metrics:
            if isinstance(metric, FromRows | FromNumpy):
                check(f"The metric {metric.name!r}", metric.function, passes_outputs_first=isinstance(metric, FromRows))
