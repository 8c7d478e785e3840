"""Gradient clipping by the global norm.

Optax has both functions, but it sums the squares in the gradients' own type, which overflows in 16 bits, and its
clipping adds an entry to the optimizer's state, whose layout checkpoints hold.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fitkit.base.trees import PyTree
from fitkit.losses.sums import as_float


def global_norm(grads: PyTree) -> jax.Array:
    """Return the Euclidean norm of all gradients together, computed in float32 at least."""
    return jnp.sqrt(sum(jnp.sum(abs(as_float(grad)) ** 2) for grad in jax.tree.leaves(grads)))


def clip_by_global_norm(grads: PyTree, max_norm: ArrayLike) -> PyTree:
    """Scale all gradients down by one factor, so that their global norm is at most `max_norm`."""
    norm = global_norm(grads)
    return jax.tree.map(lambda grad: (grad * jnp.minimum(1, max_norm / norm)).astype(grad.dtype), grads)
