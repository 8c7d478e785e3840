"""A network for the rows of an `fk.Table`.

It draws on Gorishniy, Rubachev and Babenko, "On Embeddings for Numerical Features in Tabular Deep Learning" (2022), and
on Holzmüller, Grinsztajn and Steinwart, "Better by Default" (2024).
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fitkit.base.arguments import number_within, whole_number
from fitkit.prepare.tables.categories import CategoryColumn
from fitkit.prepare.tables.table import Table, layout

_FREQUENCIES = 16
_PERIODIC_WIDTH = 4
_CATEGORY_WIDTH = 8
# A parameter that is stored divided by its pace learns that many times as fast, under an optimizer such as Adam.
_GATE_PACE = 10.0


class _Defaults(NamedTuple):
    """The settings that depend on the kind of target."""

    dropout: float
    feature_dropout_ratio: float
    frequency_spread: float
    mixture_pace: float


# A quantity needs fine detail, which noise in the features would blur. A classifier soon grows too sure of itself.
_FOR_QUANTITY = _Defaults(dropout=0.15, feature_dropout_ratio=0.0, frequency_spread=1.0, mixture_pace=5.0)
_FOR_CLASSES = _Defaults(dropout=0.3, feature_dropout_ratio=0.5, frequency_spread=0.3, mixture_pace=1.0)


class TableNet(nnx.Module):
    """A network for a table, which serves as a strong default.

    Each number gets learned periodic features, with which the network can follow sharp changes. A column of many
    categories gets a learned embedding. A learned gate on each feature lets the network fade out useless columns, and a
    multilayer perceptron with dropout follows. It takes (rows, `table.width`) and returns (rows, `table.outputs`).

    Args:
        table: The `fk.Table` whose rows it takes. Pass the same one to `fk.compile(prepare=...)`.
        hidden: The width of each hidden layer.
        dropout: The share of the hidden units that is dropped in training. The default is 0.15 for a quantity and 0.3
            for classes. For classes, half of that share of the features is dropped too.
        outputs: The number of outputs, in place of `table.outputs`. "binary_cross_entropy" needs 1.
        rngs: The source of the initial weights and of the dropout. The default is `nnx.Rngs(0)`.

    Example:
        >>> table = Table({"area": [50, 80, 65], "price": [210.0, 330.0, 250.0]}, target="price")
        >>> TableNet(table, hidden=(8,))(np.zeros((2, table.width), np.float32)).shape
        (2, 1)
    """

    def __init__(
        self,
        table: Table,
        *,
        hidden: Sequence[int] = (256, 256),
        dropout: float | None = None,
        outputs: int | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if not isinstance(table, Table):
            raise TypeError(
                f"TableNet needs an fk.Table, but got a {type(table).__name__}. "
                "Use fk.nets.TableNet(fk.Table(train_frame, target=...))."
            )
        if not isinstance(hidden, Sequence):
            raise ValueError(f"hidden is {hidden!r}, but it must list the width of each layer, as (256, 256) does.")
        widths = [whole_number("a width in hidden", width) for width in hidden]
        defaults = _FOR_QUANTITY if table.classes is None else _FOR_CLASSES
        dropout = defaults.dropout if dropout is None else number_within("dropout", dropout, 0, 0.99)
        outputs = table.outputs if outputs is None else whole_number("outputs", outputs)
        rngs = nnx.Rngs(0) if rngs is None else rngs

        self.features = Features(table, defaults, rngs=rngs)
        width = self.features.width
        self.gates = nnx.Param(jnp.zeros(width))
        self.layers: nnx.List[nnx.Linear] = nnx.List()
        for next_width in widths:
            self.layers.append(nnx.Linear(width, next_width, rngs=rngs))
            width = next_width
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.feature_dropout = nnx.Dropout(dropout * defaults.feature_dropout_ratio, rngs=rngs)
        self.head = nnx.Linear(width, outputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.features(x) * (1 + _GATE_PACE * self.gates[...])
        x = self.feature_dropout(x)
        for layer in self.layers:
            x = self.dropout(nnx.gelu(layer(x)))
        return self.head(x)


class Positions(nnx.Variable):
    """Where some floats lie in a prepared row. They never train, and are saved and loaded with the weights.

    A loaded model also takes the stored table, whose columns may lie in another order.
    """


class Features(nnx.Module):
    """A table's floats, with periodic features of its quantities, and embeddings in place of its categories' codes."""

    def __init__(self, table: Table, defaults: _Defaults, *, rngs: nnx.Rngs) -> None:
        plain: list[int] = []
        continuous: list[int] = []
        self.embeddings: nnx.List[CategoryEmbedding] = nnx.List()
        for column, start in layout(table):
            continuous += range(start, start + column.continuous)
            if isinstance(column, CategoryColumn) and column.bits:
                plain.append(start)
                self.embeddings.append(CategoryEmbedding(start + 1, len(column.categories), rngs=rngs))
            else:
                plain += range(start, start + column.width)

        self.table_width = table.width
        self.plain = Positions(jnp.array(plain, jnp.int32))
        self.continuous = Positions(jnp.array(continuous, jnp.int32)) if continuous else None
        self.periodic = Periodic(len(continuous), defaults, rngs=rngs) if continuous else None
        self.width = len(plain) + _PERIODIC_WIDTH * len(continuous) + _CATEGORY_WIDTH * len(self.embeddings)

    def __call__(self, x: jax.Array) -> jax.Array:
        if x.shape[-1] != self.table_width:
            raise ValueError(
                f"This TableNet takes rows of {self.table_width} floats, but got {x.shape[-1]}. Pass the table that it "
                "was built from to fk.compile, as prepare=table."
            )
        parts = [_take(x, self.plain), *(embedding(x) for embedding in self.embeddings)]
        if self.periodic is not None and self.continuous is not None:
            parts.append(self.periodic(_take(x, self.continuous)))
        return jnp.concatenate(parts, axis=-1)


class Periodic(nnx.Module):
    """Turns each quantity into a few learned mixtures of waves, whose frequencies and phases are learned too."""

    def __init__(self, count: int, defaults: _Defaults, *, rngs: nnx.Rngs) -> None:
        shape = (count, _FREQUENCIES)
        self.pace = defaults.mixture_pace
        self.frequencies = nnx.Param(jax.random.normal(rngs.params(), shape) * defaults.frequency_spread)
        self.phases = nnx.Param(jax.random.uniform(rngs.params(), shape))
        mixtures = jax.random.normal(rngs.params(), (*shape, _PERIODIC_WIDTH)) / _FREQUENCIES
        self.mixtures = nnx.Param(mixtures / self.pace)

    def __call__(self, x: jax.Array) -> jax.Array:
        waves = jnp.cos(2 * np.pi * (x[..., None] * self.frequencies[...] + self.phases[...]))
        mixed = jnp.einsum("...cf,cfw->...cw", waves, self.pace * self.mixtures[...])
        return mixed.reshape(*x.shape[:-1], -1)


class CategoryEmbedding(nnx.Module):
    """Looks up a learned vector for a category, by the number that the signs from position `start` spell.

    The signs, unlike a number in one float, survive half precision. Rare and unseen categories share the number 0.
    """

    def __init__(self, start: int, count: int, *, rngs: nnx.Rngs) -> None:
        self.bits = count.bit_length()
        self.signs = Positions(jnp.arange(start, start + self.bits, dtype=jnp.int32))
        # The vectors start at zero, so that a category tells the network only what was learned about it.
        self.vectors = nnx.Embed(count + 1, _CATEGORY_WIDTH, embedding_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        is_set = _take(x, self.signs) > 0
        numbers = (is_set * (1 << np.arange(self.bits, dtype=np.int32))).sum(-1)
        return self.vectors(numbers)


def _take(x: jax.Array, positions: Positions) -> jax.Array:
    return jnp.take(x, positions[...], axis=-1, mode="clip")
