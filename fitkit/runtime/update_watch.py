"""Warnings for an optimizer that does not do what the history says it does."""

import jax.numpy as jnp
import numpy as np

from fitkit.adapters.base import dotted
from fitkit.base.text import counted, short_list
from fitkit.base.warner import Warner
from fitkit.step.optimizers.eval_params import has_unknown_eval_params
from fitkit.step.optimizers.rounding import narrow_indices
from fitkit.step.update import Update
from fitkit.tracing.strictness import lenient

# A weight counts as stuck while all its updates together have moved it by less than this share of its size. One that
# has moved further, and only then stalls, has come as near to its optimum as its type allows.
_MOST_MOVEMENT_WHEN_STUCK = 0.1
# Some skipped steps at the start are how the loss scale finds its level.
_MOST_SHARE_SKIPPED = 2 / 3


@lenient()
def warn_of_optimizer(update: Update, warner: Warner) -> None:
    """Give the warnings that the traces of a user's optimizer call for."""
    for name in [rule.optimizer.name for rule in update.rules if rule.rate_use.effect == "none"]:
        warner.warn(
            "ignored_lr",
            f"The optimizer {name} is a function of the learning rate, but it does not use its "
            "argument. So lr and schedules have no effect, and the history shows a learning rate that was not used. "
            "Use the argument, as in `lambda lr: optax.adam(lr)`, or pass the transformation itself as the optimizer.",
        )
    _, state = update.traced_init
    params = update.model.named_params(update.model.blueprint.weights.params)
    if not update.has_eval_params and has_unknown_eval_params(state.optimizer, params):
        warner.warn(
            "training_weights",
            "The optimizer is schedule-free, but it is so wrapped that its evaluation weights cannot be found. The "
            "model will be scored and saved at its training weights, which are worse. Pass eval_params to fk.compile: "
            "a function (state, params) that applies optax.contrib.schedule_free_eval_params.",
        )


class UpdateWatch:
    """Follows the steps that share one optimizer state, from fit to fit, and warns if they have no effect."""

    def __init__(self) -> None:
        self._last_lr: float | None = None
        self._applied_and_lost: np.ndarray | float = 0.0
        self._skipped = 0

    def add_steps(
        self, update: Update, warner: Warner, learning_rates: np.ndarray, records: dict[str, np.ndarray]
    ) -> None:
        """Take in consecutive steps, given the learning rate of each and what `Update.step` recorded."""
        before = np.append(learning_rates[0] if self._last_lr is None else self._last_lr, learning_rates[:-1])
        self._last_lr = learning_rates[-1]
        if "skipped" in records:
            self._skipped += int(records["skipped"].sum())
        if "rounding" in records and warner.is_due("untrained_weights", "rounding"):
            self._check_rounding(update, warner, records["rounding"], is_warming_up=learning_rates > before)
        fixed = [rule.optimizer.name for rule in update.rules if rule.rate_use.effect == "at first"]
        if fixed and (learning_rates != before).any():
            warner.warn(
                "ignored_lr",
                f"The learning rate has changed, but the optimizer {fixed[0]} reads it only when its "
                "state is made, and goes its own way from there. So the history shows a learning rate that was not "
                "used. Keep lr constant, or start a new Trainer for another.",
            )

    def warn_if_mostly_skipped(self, warner: Warner, steps: int) -> None:
        """Warn if the loss scale has skipped most of the trainer's `steps` steps."""
        if self._skipped > _MOST_SHARE_SKIPPED * steps:
            warner.warn(
                "untrained_weights",
                f"Of {counted(steps, 'step')}, {min(self._skipped, steps)} changed nothing: their gradients overflowed "
                "float16, so they were skipped while the loss scale shrank. Scale the inputs and targets to about 1, "
                'train for more steps, or use precision="bfloat16".',
                subject="skipped",
            )

    def _check_rounding(self, update: Update, warner: Warner, rounding: np.ndarray, is_warming_up: np.ndarray) -> None:
        """Judge the totals after each step, so that the verdict does not depend on how steps were grouped in calls."""
        totals = self._applied_and_lost + np.cumsum(rounding[..., :2], axis=0, dtype=np.float64)
        self._applied_and_lost = totals[-1]
        applied, lost = np.moveaxis(totals, -1, 0)
        magnitude = rounding[..., 2]

        blueprint = update.model.blueprint
        indices = narrow_indices(blueprint.weights.params)
        dtypes = [blueprint.weights.params[index].dtype for index in indices]
        one_rounding = magnitude * np.array([float(jnp.finfo(dtype).eps) for dtype in dtypes]) / 2
        is_stuck = (lost > applied) & (lost > one_rounding) & (applied < _MOST_MOVEMENT_WHEN_STUCK * magnitude)
        stuck = np.flatnonzero(is_stuck[~is_warming_up].any(0))
        if len(stuck):
            names = [dotted(blueprint.param_paths[indices[row]]) for row in stuck]
            warner.warn(
                "untrained_weights",
                f"Most updates of {short_list(names, 3)} are lost: they are too small to change a weight that is "
                f"stored as {dtypes[stuck[0]]}. Keep the weights in float32 (Flax's param_dtype), and pass "
                'precision="bfloat16" to fk.compile for 16-bit arithmetic.',
                subject="rounding",
            )
