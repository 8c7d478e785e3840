"""The rule for the gradient of a convolution's bias, in a model that has its channels first."""

import jax
import jax.numpy as jnp
from jax import lax

from fitkit.tracing.cpu.windows import Sizes

_LEAST_VALUES = 1 << 15


def channel_sums(x: jax.Array, *, axes: Sizes, out_sharding: jax.NamedSharding | None = None) -> jax.Array | None:
    """Compute a `reduce_sum` over all axes but the second with that axis last, or return None for any other sum.

    The rewritten convolutions keep their channels last. XLA would compute `x` a second time, with its channels first,
    just for this sum.
    """
    is_over_all_but_channels = x.ndim > 2 and tuple(axes) == (0, *range(2, x.ndim))
    if not is_over_all_but_channels or x.size < _LEAST_VALUES or x.dtype != jnp.float32 or out_sharding is not None:
        return None
    rows = jnp.moveaxis(x, 1, -1).reshape(-1, x.shape[1])
    return lax.optimization_barrier(rows).sum(0)  # Without the barrier, XLA folds the move back into the sum.
