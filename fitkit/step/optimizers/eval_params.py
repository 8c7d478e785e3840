"""The evaluation weights of an optimizer that takes its gradients at other weights than those it has to offer."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import optax
from optax.contrib import ScheduleFreeState, schedule_free_eval_params

from fitkit.base.trees import PyTree
from fitkit.step.optimizers.protocol import WithSlowParams, states_of_type

# What `fk.compile` takes as `eval_params`: a function of the optimizer's state and the parameters.
EvalParams: TypeAlias = Callable[[optax.OptState, PyTree], PyTree]


def has_known_eval_params(state: optax.OptState, params: PyTree) -> bool:
    """Return whether Optax's own types of state show evaluation weights that `eval_params_of` can compute."""
    if states_of_type(state, WithSlowParams):
        return True
    return bool(states_of_type(state, ScheduleFreeState)) and not has_unknown_eval_params(state, params)


def has_unknown_eval_params(state: optax.OptState, params: PyTree) -> bool:
    """Return whether a schedule-free optimizer is so wrapped that it works on other arrays than the parameters."""
    shapes = {(path, param.shape) for path, param in jax.tree.leaves_with_path(params)}
    iterates = [jax.tree.leaves_with_path(part.z) for part in states_of_type(state, ScheduleFreeState)]
    return any((path, array.shape) not in shapes for arrays in iterates for path, array in arrays)


def eval_params_of(state: optax.OptState, params: PyTree, function: EvalParams | None) -> PyTree:
    """Return the parameters to score and save: what the user's function gives, or else what Optax recommends."""
    if function is not None:
        return _checked(_call(function, state, params), params)
    if isinstance(state, WithSlowParams):
        return state.slow
    # Under `optax.masked` or `optax.partition`, and in a phase, each state has only some of the parameters.
    by_path = dict(jax.tree.leaves_with_path(params))
    for lookahead in states_of_type(state, WithSlowParams):
        by_path.update(jax.tree.leaves_with_path(lookahead.slow))
    for part in states_of_type(state, ScheduleFreeState):
        for path, iterate in jax.tree.leaves_with_path(part.z):
            by_path[path] = schedule_free_eval_params(part._replace(z=iterate), by_path[path])
    return jax.tree.unflatten(jax.tree.structure(params), by_path.values())


def _call(function: EvalParams, state: optax.OptState, params: PyTree) -> PyTree:
    try:
        if isinstance(state, WithSlowParams):
            return function(state.state, optax.LookaheadParams(fast=params, slow=state.slow))
        return function(state, params)
    except Exception as error:
        error.add_note(
            "It was raised by eval_params, which is called with the whole state of the optimizer and with the "
            "parameters that train. The state of an optax.chain is a tuple with an entry for each of its parts."
        )
        raise


def _checked(result: PyTree, params: PyTree) -> PyTree:
    def shapes_of(tree: PyTree) -> list[str]:
        return [
            f"{jax.tree_util.keystr(path, simple=True, separator='.')} of shape {getattr(leaf, 'shape', None)}".strip()
            for path, leaf in jax.tree.leaves_with_path(tree)
        ]

    pairs = zip([*shapes_of(result), "nothing"], [*shapes_of(params), "nothing"], strict=False)
    for found, expected in pairs:
        if found != expected:
            raise TypeError(
                f"eval_params must return a tree like its argument params, but it has {found} where that has "
                f"{expected}. Build the result with jax.tree.map over params."
            )
    return result
