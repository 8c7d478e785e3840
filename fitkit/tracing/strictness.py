"""JAX's debugging modes, which forbid implicit casts, broadcasts and transfers, and NaN.

A user turns them on to check their own code. fitkit's casts, broadcasts and transfers are meant, so it lifts the bans
for its own work, and puts those on promotion back while the user's model and functions run.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple

import jax


class _Promotion(NamedTuple):
    of_dtypes: str = "standard"
    of_ranks: str = "allow"


_lifted: ContextVar[_Promotion | None] = ContextVar("lifted", default=None)


@contextmanager
def lenient() -> Iterator[None]:
    """Allow implicit casts, broadcasts and transfers, as JAX does by default."""
    current = _Promotion(jax.numpy_dtype_promotion.value, jax.numpy_rank_promotion.value)
    with ExitStack() as stack:
        stack.enter_context(jax.transfer_guard("allow"))
        if current != _Promotion():
            stack.callback(_lifted.reset, _lifted.set(current))
            stack.enter_context(_promoting(_Promotion()))
        yield


def as_the_user_chose() -> AbstractContextManager[None]:
    """Return a context in which the bans on promotion that `lenient` has lifted hold again."""
    chosen = _lifted.get()
    return nullcontext() if chosen is None else _promoting(chosen)


@contextmanager
def tolerating_nan() -> Iterator[None]:
    """Turn off `jax.debug_nans` and `jax.debug_infs`, for code that makes such values on purpose or looks for them."""
    if not (jax.debug_nans.value or jax.debug_infs.value):
        yield
        return
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


@contextmanager
def _promoting(promotion: _Promotion) -> Iterator[None]:
    with jax.numpy_dtype_promotion(promotion.of_dtypes), jax.numpy_rank_promotion(promotion.of_ranks):
        yield
