"""Calling an Optax transformation in the way that it expects.

All have `init(params)` and `update(grads, state, params)`, but they differ in the keyword arguments that `update` needs
or refuses, and `optax.lookahead` wants two sets of parameters.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, NoReturn, Protocol, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import optax
from optax.contrib import DifferentiallyPrivateAggregateState

from fitkit.base.trees import PyTree

LossFunction = Callable[[PyTree], jax.Array]
_State = TypeVar("_State")

# What Optax's line searches, Polyak steps and plateau schedules read. A transformation gets others only if it asks.
_USUAL_KEYWORDS = ("value", "grad", "value_fn")


class Transformation(Protocol):
    """An `optax.GradientTransformation`, or any other object with these two methods, such as `optax.MultiSteps`."""

    @property
    def init(self) -> Callable[..., optax.OptState]: ...

    @property
    def update(self) -> Callable[..., tuple[PyTree, optax.OptState]]: ...


class WithSlowParams(NamedTuple):
    """The state of a transformation that has `optax.lookahead` in it, and its slow parameters. The fast ones train."""

    state: optax.OptState
    slow: PyTree


def is_transformation(value: object) -> TypeGuard[Transformation]:
    """Return whether a value has the two methods. A class that has them is a function of the learning rate."""
    return not isinstance(value, type) and all(callable(getattr(value, name, None)) for name in ("init", "update"))


def states_of_type(state: optax.OptState, kind: type[_State]) -> list[_State]:
    """Return the states of one kind of transformation, however deep they are in chains and wrappers."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def without_slow_params(state: optax.OptState) -> optax.OptState:
    """Return the state as the transformation's own `init` would have made it."""

    def is_wrapped(node: object) -> bool:
        return isinstance(node, WithSlowParams)

    return jax.tree.map(lambda node: node.state if is_wrapped(node) else node, state, is_leaf=is_wrapped)


def initial_state(transformation: Transformation, params: PyTree) -> optax.OptState:
    """Return the state before the first update."""
    with _without_lookaheads_complaint():
        state = transformation.init(params)
    if states_of_type(state, DifferentiallyPrivateAggregateState):
        raise ValueError(
            "The optimizer is differentially private, so it needs a gradient for each row, but fitkit gives it the "
            "batch's gradient. It would take the first axis of each weight for the rows, and give no privacy. Train "
            "with a loop of your own over jax.vmap(jax.grad(loss))."
        )
    if not states_of_type(state, optax.LookaheadState):
        return state
    return WithSlowParams(transformation.init(optax.LookaheadParams.init_synced(params)), params)


def transform(
    transformation: Transformation,
    grads: PyTree,
    state: optax.OptState,
    params: PyTree,
    loss: jax.Array,
    loss_fn: LossFunction | None,
) -> tuple[PyTree, optax.OptState]:
    """Return the updates of the parameters, and the new state. `loss_fn` is None under accumulation."""
    value_fn = loss_fn or _refuse_second_look
    keywords = {
        "value": loss,
        "loss": loss,
        "grad": grads,
        "value_fn": value_fn,
        "obj_fn": value_fn,
        "grad_fn": lambda params, _: conjugated(jax.grad(value_fn)(params)),
    }
    if not isinstance(state, WithSlowParams):
        return _update(transformation, (grads, state, params), keywords)
    both = optax.LookaheadParams(fast=params, slow=state.slow)
    updates, inner_state = _update(transformation, (grads, state.state, both), keywords)
    return updates.fast, WithSlowParams(inner_state, optax.apply_updates(state.slow, updates.slow))


def conjugated(grads: PyTree) -> PyTree:
    """Return the direction of steepest ascent, which for a complex parameter is the conjugate of JAX's gradient."""
    return jax.tree.map(lambda grad: grad.conj() if jnp.iscomplexobj(grad) else grad, grads)


def _update(
    transformation: Transformation, arguments: tuple[PyTree, ...], keywords: Mapping[str, object]
) -> tuple[PyTree, optax.OptState]:
    """Call `update` with those of the keywords that it takes.

    Its signature cannot tell which they are, since a chain or a wrapper hands all of them on. So each one that an
    error refuses is left out, and each one that an error asks for is added.
    """
    if type(transformation) is optax.GradientTransformation:  # By Optax's protocol, this kind takes none.
        return transformation.update(*arguments)
    given = set(_USUAL_KEYWORDS)
    unsettled = list(keywords)
    while True:
        try:
            return transformation.update(*arguments, **{name: keywords[name] for name in keywords if name in given})
        except (TypeError, ValueError) as error:
            named = next((name for name in unsettled if _is_about(error, name)), None)
            if named is None:
                raise
            unsettled.remove(named)
            given ^= {named}


def _is_about(error: Exception, keyword: str) -> bool:
    """Return whether an error names a keyword: in quotes, as Python does, or as its first word, as Optax does."""
    return re.search(rf"'{keyword}'|^{keyword} must be provided", str(error)) is not None


def _refuse_second_look(*_: object, **__: object) -> NoReturn:
    raise ValueError(
        "An optimizer that computes the loss again, as a line search does, cannot accumulate. Use a larger "
        "batch_size instead."
    )


@contextmanager
def _without_lookaheads_complaint() -> Iterator[None]:
    """Only its state shows that a transformation is a lookahead, which logs a warning if it gets plain parameters."""

    def is_kept(record: logging.LogRecord) -> bool:
        return "has no attribute `fast`" not in str(record.msg)

    logger = logging.getLogger("absl")
    logger.addFilter(is_kept)
    try:
        yield
    finally:
        logger.removeFilter(is_kept)
