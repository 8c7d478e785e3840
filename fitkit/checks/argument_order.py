"""Warning of a loss or a metric whose arguments are named in the other order, as in Keras's `(y_true, y_pred)`."""

import inspect
import re
from collections.abc import Callable, Sequence

import jax
import numpy as np

from fitkit.base.trees import PyTree
from fitkit.base.warner import Warner
from fitkit.losses.base import FromFunction
from fitkit.metrics.base import FromRows
from fitkit.metrics.whole_set import FromNumpy
from fitkit.step.heads import Head
from fitkit.tracing.eager import is_eager
from fitkit.tracing.symmetry import is_symmetric

_NAME = "argument_order"

# What the words in a name suggest: above 0 the outputs, below 0 the targets, and 2 or -2 clearly. The first line that
# has a word of the name decides, so "predicted_labels" are outputs and "true_scores" are targets.
_LEANINGS = (
    (2, "pred preds prediction predictions predicted ypred yhat hat estimate forecast"),
    (-2, "true truth ytrue target targets gt actual actuals observed gold groundtruth"),
    (2, "output outputs out logit logits"),
    (1, "score scores prob probs proba probas probabilities p o"),
    (-2, "label labels"),
    (-1, "y ys t"),
)


def warn_of_argument_order(heads: Sequence[Head], y: PyTree, warner: Warner) -> None:
    """Warn of each of the user's functions that seems to expect the other order. `y` has the shapes of the targets."""
    for head in heads:
        if isinstance(head.loss, FromFunction):
            _check(f"The loss {head.loss}", head.loss.function, y, warner, passes_outputs_first=True)
        for metric in head.metrics:
            if isinstance(metric, FromRows | FromNumpy):
                subject = f"The metric {metric.name!r}"
                _check(subject, metric.function, y, warner, passes_outputs_first=isinstance(metric, FromRows))


def _check(
    subject: str, function: Callable[..., object], y: PyTree, warner: Warner, *, passes_outputs_first: bool
) -> None:
    names = _first_two_names(function)
    if names is None or not warner.is_due(_NAME, subject):
        return
    first, second = names
    gets_outputs, gets_targets = (first, second) if passes_outputs_first else (second, first)
    if not _are_swapped(gets_outputs, gets_targets) or _order_is_irrelevant(function, y):
        return
    order = "(outputs, targets)" if passes_outputs_first else "(targets, predictions)"
    warner.warn(
        _NAME,
        f"{subject} takes ({first}, {second}), but fitkit passes {order}, so {gets_outputs} gets the model's "
        f"outputs. Swap its arguments, or pass lambda {second}, {first}: function({first}, {second}).",
        subject,
    )


def _first_two_names(function: Callable[..., object]) -> tuple[str, str] | None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Some callables, such as those written in C, have no signature.
        return None
    names = [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    return (names[0], names[1]) if len(names) > 1 else None


def _are_swapped(gets_outputs: str, gets_targets: str) -> bool:
    """Return whether two names show that each gets what was meant for the other. A bare `y` may be either."""
    wrong_for_outputs = -_leaning(gets_outputs)
    wrong_for_targets = _leaning(gets_targets)
    return wrong_for_outputs > 0 and wrong_for_targets >= 0 and wrong_for_outputs + wrong_for_targets >= 2


def _leaning(name: str) -> int:
    words = {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}
    return next((leaning for leaning, known in _LEANINGS if words.intersection(known.split())), 0)


def _order_is_irrelevant(function: Callable[..., object], y: PyTree) -> bool:
    """Return whether the function gives the same for either order, as a squared error does."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(y)]
    if is_eager() or not shapes:
        return False
    spec = jax.ShapeDtypeStruct(shapes[0], np.float32)
    try:
        traced = jax.make_jaxpr(lambda first, second: function(first, second))(spec, spec)
    except Exception:  # It needs other arguments than two like arrays, or it cannot be traced.
        return False
    return is_symmetric(traced)
