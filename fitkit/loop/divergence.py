"""Putting into words a step whose loss, gradient or weights are not finite."""

import numpy as np

from fitkit.errors import NonFiniteLossError
from fitkit.loop.training_pass import Sent, TrainingPass, as_written
from fitkit.parallel.devices import without_spare_rows
from fitkit.runtime.learner import Learner

ADVICE = "Lower the rate, set grad_clip, scale the data, or look for a log, root or division at 0."


def _error_at(sent: Sent, epoch: int, what: str) -> NonFiniteLossError:
    rate = as_written(np.float32(sent.call.settings[sent.line, 0]))
    rows, origin = sent.call.block.origin(sent.line)
    at_rate = "" if np.isnan(rate) else f" at the rate {rate:.3g},"
    return NonFiniteLossError(
        f"{what} step {sent.step}, in epoch {epoch},{at_rate} on {origin}.", sent.step, rate, rows
    )


def divergence_error(
    learner: Learner, training: TrainingPass, epoch: int, *, explains: bool
) -> NonFiniteLossError | None:
    """The error for a loss or for weights that are not finite, if there are any."""
    if learner.has_non_finite_weights and training.last:
        sent, what = training.last, "The weights are not finite after"
    elif training.divergence:
        sent, what = training.divergence[0], f"The loss is {training.divergence[1]} at"
    else:
        return None
    layer, finding = None, ""
    try:
        if explains and learner.split.parts.devices.team.is_alone:  # Else this process has only a share of the batch.
            batch = without_spare_rows(sent.call.block.batch(sent.line), sent.call.block.layout.specs())
            layer, finding = learner.find_fault(batch, sent.step)
    except Exception as failure:  # The divergence is what the user must hear of.
        finding = f"A replay of the step failed ({type(failure).__name__})."
    error = _error_at(sent, epoch, "The gradient is not finite at" if "gradient" in finding else what)
    error.layer, error.args = layer, (f"{error} {finding}",)
    return error
