"""Which way an optimizer of the user's own moves a weight, found by trying it on a single number, with NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.contrib import SAMState

from fitkit.step.optimizers.optimizer import Optimizer
from fitkit.step.optimizers.protocol import initial_state, states_of_type, transform
from fitkit.tracing.host_eval import evaluate_in_numpy

_TRIAL_LR = 0.1
_TRIAL_LOSS = 1e6  # Far above any least loss that an optimizer has been told of.


def trial_updates(optimizer: Optimizer, counts: np.ndarray) -> np.ndarray | None:
    """Return the first update of a weight of 0 whose gradient is 1, with the optimizer's schedules at each count.

    It is None for an optimizer that cannot be tried in this way, such as one that needs the model's own parameters.
    """

    def update_at(count: jax.Array) -> jax.Array:
        def is_schedule(node: object) -> bool:
            return isinstance(node, optax.ScaleByScheduleState)

        transformation = optimizer.at_rate(_TRIAL_LR)
        weight = jnp.zeros(())
        state = initial_state(transformation, weight)
        if states_of_type(state, SAMState):
            raise ValueError("Some of its steps go uphill on purpose.")
        state = jax.tree.map(
            lambda node: node._replace(count=count) if is_schedule(node) else node, state, is_leaf=is_schedule
        )
        loss = weight + _TRIAL_LOSS
        update, _ = transform(transformation, weight + 1, state, weight, loss, lambda _: loss)
        return update

    try:
        return evaluate_in_numpy(update_at, counts)
    except Exception:  # If the optimizer is at fault, the trace of the real step will say so.
        return None


def schedule_count(state: optax.OptState) -> int:
    """Return how many steps the schedules in an optimizer's state have counted, or 0 if there are none."""
    return max((int(part.count) for part in states_of_type(state, optax.ScaleByScheduleState)), default=0)
