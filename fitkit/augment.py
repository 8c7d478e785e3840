"""Random changes to training batches, for `compile(augment=)`. Each is a function `(key, x, y) -> (x, y)`.

They run on the device, and take arrays with the rows first and the channels last. A list applies them in order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from fitkit.base.arguments import flag, number_within, positive_number, whole_number
from fitkit.errors import ShapeError
from fitkit.losses.sums import as_float

__all__ = ["crop", "cutmix", "flip", "mixup", "noise"]


@dataclass(frozen=True)
class Augmentation:
    """One that `mixes` rows needs targets that can be averaged."""

    name: str
    function: Callable[[jax.Array, jax.Array, Any], tuple[Any, Any]]
    least_axes: int = 1
    mixes: bool = False
    moves_targets: bool = False

    def __call__(self, key: jax.Array, x: Any, y: Any = None) -> tuple[Any, Any]:
        if getattr(x, "ndim", 0) < self.least_axes:
            raise ShapeError(
                f"{self.name} needs one array of at least {self.least_axes} axes, with the channels last, but the "
                f"inputs are {jax.tree.map(jnp.shape, x)}. Reshape them, or call it from a function of your own."
            )
        return self.function(key, jnp.asarray(x), y)

    def __repr__(self) -> str:
        return self.name


def _by_row(values: jax.Array, like: jax.Array) -> jax.Array:
    return values.reshape(-1, *[1] * (like.ndim - 1))


def _also(change: Callable[[jax.Array], jax.Array], x: jax.Array, y: Any, targets: bool) -> tuple[Any, Any]:
    return change(x), jax.tree.map(change, y) if targets else y


def flip(axis: int = 2, *, p: float = 0.5, targets: bool = False) -> Augmentation:
    """Mirror each row with probability `p`; by default images from left to right. `targets` flips masks too."""
    axis, p, targets = whole_number("axis", axis), number_within("p", p, 0, 1), flag("targets", targets)

    def apply(key: jax.Array, x: jax.Array, y: Any) -> tuple[Any, Any]:
        chosen = jax.random.bernoulli(key, p, x.shape[:1])
        return _also(lambda array: jnp.where(_by_row(chosen, array), jnp.flip(array, axis), array), x, y, targets)

    return Augmentation(f"flip(axis={axis}, p={p:g})", apply, axis + 1, moves_targets=targets)


def crop(padding: int = 4, *, targets: bool = False) -> Augmentation:
    """Pad the axes between rows and channels with zeros, and cut out a random piece of the old size."""
    padding, targets = whole_number("padding", padding), flag("targets", targets)

    def apply(key: jax.Array, x: jax.Array, y: Any) -> tuple[Any, Any]:
        space = x.ndim - 2
        starts = jax.random.randint(key, (len(x), space), 0, 2 * padding + 1)

        def shift(row: jax.Array, start: jax.Array) -> jax.Array:
            rest = row.ndim - space
            padded = jnp.pad(row, [(padding, padding)] * space + [(0, 0)] * rest)
            return jax.lax.dynamic_slice(padded, jnp.pad(start, (0, rest)), row.shape)

        return _also(lambda array: jax.vmap(shift)(array, starts), x, y, targets)

    return Augmentation(f"crop(padding={padding})", apply, 3, moves_targets=targets)


def noise(std: float = 0.1) -> Augmentation:
    """Add Gaussian noise."""
    std = number_within("std", std, 0)
    return Augmentation(f"noise(std={std:g})", lambda key, x, y: (x + std * jax.random.normal(key, x.shape), y))


def _shares_and_partners(key: jax.Array, alpha: float, count: int) -> tuple[jax.Array, jax.Array]:
    """Each row keeps the larger share."""
    first, second = jax.random.split(key)
    shares = jax.random.beta(first, alpha, alpha, (count,))
    return jnp.maximum(shares, 1 - shares), jax.random.permutation(second, count)


def _blend(tree: Any, shares: jax.Array, partners: jax.Array) -> Any:
    def blend(array: jax.Array) -> jax.Array:
        return _by_row(shares, array) * array + _by_row(1 - shares, array) * array[partners]

    return jax.tree.map(lambda array: blend(as_float(array)), tree)


def mixup(alpha: float = 0.2) -> Augmentation:
    """Blend each row and its target with another's. Under a named loss, class numbers become one-hot first."""
    alpha = positive_number("alpha", alpha)

    def apply(key: jax.Array, x: jax.Array, y: Any) -> tuple[Any, Any]:
        return _blend((x, y), *_shares_and_partners(key, alpha, len(x)))

    return Augmentation(f"mixup(alpha={alpha:g})", apply, mixes=True)


def cutmix(alpha: float = 1.0) -> Augmentation:
    """Paste a box from another row into each, and blend their targets by its area."""
    alpha = positive_number("alpha", alpha)

    def apply(key: jax.Array, x: jax.Array, y: Any) -> tuple[Any, Any]:
        (first, second), space = jax.random.split(key), x.shape[1:-1]
        shares, partners = _shares_and_partners(first, alpha, len(x))
        side, inside = _by_row((1 - shares) ** (1 / len(space)), x), jnp.ones((len(x), *space, 1), bool)
        for axis, corners in enumerate(jax.random.uniform(second, (len(space), len(x))), 1):
            places = (jax.lax.broadcasted_iota(jnp.float32, inside.shape, axis) + 0.5) / x.shape[axis]
            start = _by_row(corners, x) * (1 - side)
            inside &= (places >= start) & (places < start + side)

        def target(array: jax.Array) -> jax.Array:
            if array.shape[1 : 1 + len(space)] == space and array.ndim > 2:  # A mask is cut as its image is.
                return jnp.where(
                    inside.reshape(*inside.shape[:-1], *[1] * (array.ndim - x.ndim + 1)), array[partners], array
                )
            return _blend(array, 1 - inside.reshape(len(x), -1).mean(1), partners)

        return jnp.where(inside, x[partners], x), jax.tree.map(target, y)

    return Augmentation(f"cutmix(alpha={alpha:g})", apply, 3, mixes=True)
