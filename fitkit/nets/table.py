"""A network for the rows of an `fk.Table`.

It draws on Gorishniy, Rubachev and Babenko, "On Embeddings for Numerical Features in Tabular Deep Learning" (2022), and
on Holzmüller, Grinsztajn and Steinwart, "Better by Default" (2024).
"""

from collections.abc import Sequence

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
_FREQUENCY_SPREAD = 0.3
_FREQUENCY_PACE = 1.0
_GATE_PACE = 10.0
_CATEGORY_PACE = 1.0
_MIX_PACE = 1.0
_ACT = nnx.gelu


class TableNet(nnx.Module):
    """A network for a table, which serves as a strong default.

    Each number gets learned periodic features, with which the network can follow sharp changes. A column of many
    categories gets a learned embedding. A learned gate on each feature lets the network fade out useless columns, and a
    multilayer perceptron with dropout follows. It takes (rows, `table.width`) and returns (rows, `table.outputs`).

    Args:
        table: The `fk.Table` whose rows it takes. Pass the same one to `fk.compile(prepare=...)`.
        hidden: The width of each hidden layer.
        dropout: The share of the hidden units that is dropped in training.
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
        dropout: float = 0.15,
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
        dropout = number_within("dropout", dropout, 0, 0.99)
        outputs = table.outputs if outputs is None else whole_number("outputs", outputs)
        rngs = nnx.Rngs(0) if rngs is None else rngs

        self.features = Features(table, rngs=rngs)
        width = self.features.width
        self.gates = nnx.Param(jnp.zeros(width))
        self.layers: nnx.List[nnx.Linear] = nnx.List()
        for next_width in widths:
            self.layers.append(nnx.Linear(width, next_width, rngs=rngs))
            width = next_width
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(width, outputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.features(x) * (1 + _GATE_PACE * self.gates[...])
        for layer in self.layers:
            x = self.dropout(_ACT(layer(x)))
        return self.head(x)


class Features(nnx.Module):
    """A table's floats, with periodic features of its quantities, and embeddings in place of its categories' codes."""

    def __init__(self, table: Table, *, rngs: nnx.Rngs) -> None:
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
        self.plain = tuple(plain)
        self.continuous = tuple(continuous)
        self.periodic = Periodic(len(continuous), rngs=rngs) if continuous else None
        self.width = len(plain) + _PERIODIC_WIDTH * len(continuous) + _CATEGORY_WIDTH * len(self.embeddings)

    def __call__(self, x: jax.Array) -> jax.Array:
        if x.shape[-1] != self.table_width:
            raise ValueError(
                f"This TableNet takes rows of {self.table_width} floats, but got {x.shape[-1]}. Pass the table that it "
                "was built from to fk.compile, as prepare=table."
            )
        parts = [x[..., np.array(self.plain)], *(embedding(x) for embedding in self.embeddings)]
        if self.periodic is not None:
            parts.append(self.periodic(x[..., np.array(self.continuous)]))
        return jnp.concatenate(parts, axis=-1)


class Periodic(nnx.Module):
    """Turns each quantity into a few learned mixtures of waves, whose frequencies and phases are learned too."""

    def __init__(self, count: int, *, rngs: nnx.Rngs) -> None:
        shape = (count, _FREQUENCIES)
        self.frequencies = nnx.Param(jax.random.normal(rngs.params(), shape) * _FREQUENCY_SPREAD / _FREQUENCY_PACE)
        self.phases = nnx.Param(jax.random.uniform(rngs.params(), shape))
        self.mixtures = nnx.Param(
            jax.random.normal(rngs.params(), (*shape, _PERIODIC_WIDTH)) / _FREQUENCIES / _MIX_PACE
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        waves = jnp.cos(2 * np.pi * (x[..., None] * (_FREQUENCY_PACE * self.frequencies[...]) + self.phases[...]))
        mixed = jnp.einsum("...cf,cfw->...cw", waves, _MIX_PACE * self.mixtures[...])
        return mixed.reshape(*x.shape[:-1], -1)


class CategoryEmbedding(nnx.Module):
    """Looks up a learned vector for a category, by the number that the signs from position `start` spell.

    The signs, unlike a number in one float, survive half precision. Rare and unseen categories share the number 0.
    """

    def __init__(self, start: int, count: int, *, rngs: nnx.Rngs) -> None:
        self.start = start
        self.bits = count.bit_length()
        # The vectors start at zero, so that a category tells the network only what was learned about it.
        self.vectors = nnx.Embed(count + 1, _CATEGORY_WIDTH, embedding_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        is_set = x[..., self.start : self.start + self.bits] > 0
        numbers = (is_set * (1 << np.arange(self.bits, dtype=np.int32))).sum(-1)
        return _CATEGORY_PACE * self.vectors(numbers)
